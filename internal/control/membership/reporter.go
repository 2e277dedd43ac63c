// Package membership lists the nodes that share a store, with their statistics and
// top keys.
//
// Each node writes a heartbeat to the key-value store every second, in the
// background, so no decision waits for it. A node is listed until it shuts down or
// its last heartbeat is 5 seconds old.
package membership

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/weir/weir/internal/control/kvstore"
	"github.com/weir/weir/internal/engine"
)

const (
	// tableName is part of the stored format.
	tableName         = "nodes"
	heartbeatInterval = time.Second
	heartbeatTTL      = 5 * time.Second
	// topKeysRotationInterval is the length of a top-keys window. Counts cover the
	// current window and the previous one.
	topKeysRotationInterval = time.Minute

	// MaxTopKeys is the maximum length of each of a limit's rankings in a
	// heartbeat: by requests, by refusals and by shed requests.
	MaxTopKeys = 50
	minTopKeys = 3
	// topKeysBudget is divided among the limits of a heartbeat to bound its size.
	topKeysBudget = 1000
)

// Options configure a [Reporter]. Engine, KV and StoreErr are required.
type Options struct {
	Engine *engine.Engine
	KV     kvstore.Store
	// Version is the version of the binary.
	Version string
	// StoreKind is the type of the counter store, such as "redis" or "memory".
	StoreKind string
	// StoreErr returns the cause of the current store outage, or nil if there is none.
	StoreErr func() error
	// StoreDecisionCount returns the number of decisions sent to the store. It is nil
	// if the store is not shared.
	StoreDecisionCount func() uint64
}

// A Reporter publishes this node's heartbeats and reads those of the other nodes. It
// is safe for concurrent use.
type Reporter struct {
	opts         Options
	id, hostname string
	startTime    time.Time
}

// NewReporter returns a Reporter, and enables top-key tracking in opts.Engine.
func NewReporter(opts Options) *Reporter {
	hostname, _ := os.Hostname()
	opts.Engine.TrackKeys()
	return &Reporter{opts: opts, id: strings.ToLower(rand.Text()[:8]), hostname: hostname, startTime: time.Now()}
}

// ID returns the node's random identifier, which distinguishes nodes on one host.
func (r *Reporter) ID() string { return r.id }

// Run publishes heartbeats and rotates the top-keys window until ctx is done, and
// then deregisters the node.
func (r *Reporter) Run(ctx context.Context) {
	var loops sync.WaitGroup
	startLoop := func(interval time.Duration, task func()) {
		loops.Go(func() {
			for ticks := time.Tick(interval); ; {
				select {
				case <-ticks:
					task()
				case <-ctx.Done():
					return
				}
			}
		})
	}
	startLoop(heartbeatInterval, func() { r.publishHeartbeat(ctx, heartbeatTTL) })
	startLoop(topKeysRotationInterval, r.opts.Engine.RotateTopKeys)
	r.publishHeartbeat(ctx, heartbeatTTL)
	loops.Wait()
	r.publishHeartbeat(context.WithoutCancel(ctx), 0)
}

// ListNodes returns all nodes in order of start time. This node's entry is current;
// the others are their last heartbeats. If the store read fails, it returns only this
// node, with the error.
func (r *Reporter) ListNodes(ctx context.Context) ([]Node, error) {
	records, err := kvstore.ReadAll(ctx, r.opts.KV, tableName)
	nodes := []Node{r.buildHeartbeat()}
	for _, record := range records {
		var node Node
		if record.Name != r.id && json.Unmarshal(record.Value, &node) == nil {
			nodes = append(nodes, node)
		}
	}
	slices.SortFunc(nodes, func(a, b Node) int { return cmp.Or(a.StartTime.Compare(b.StartTime), strings.Compare(a.ID, b.ID)) })
	return nodes, err
}

// publishHeartbeat writes a heartbeat that expires after ttl. It ignores a write
// error, whose only effect is that other nodes may stop listing this one.
func (r *Reporter) publishHeartbeat(ctx context.Context, ttl time.Duration) {
	node := r.buildHeartbeat()
	value, _ := json.Marshal(node)
	revision := time.Since(r.startTime).Microseconds() + 1
	_, _ = r.opts.KV.Put(ctx, tableName, kvstore.Record{Name: r.id, Revision: revision, ExpiresAt: node.ReportTime.Add(ttl), Value: value})
}

func (r *Reporter) buildHeartbeat() Node {
	e := r.opts.Engine
	stats := e.Stats()
	node := Node{
		ID: r.id, Host: r.hostname, Version: r.opts.Version,
		StartTime: r.startTime, ReportTime: time.Now(), PolicyHash: e.Policy().Hash,
		Store:    StoreStatus{Kind: r.opts.StoreKind, Healthy: !e.Limiter().Degraded()},
		Requests: make(map[string]uint64),
		Limits:   []engine.LimitStats{},
	}
	if err := r.opts.StoreErr(); err != nil {
		node.Store.Error = err.Error()
	}
	if r.opts.StoreDecisionCount != nil {
		node.Store.Shared, node.Store.DecisionCount = true, r.opts.StoreDecisionCount()
	}
	for outcome, count := range stats.Requests {
		node.Requests[engine.Outcome(outcome).String()] = count
	}
	for _, limit := range stats.Limits {
		if !limit.IsEmpty() {
			node.Limits = append(node.Limits, limit)
		}
	}
	keysPerLimit := min(max(topKeysBudget/max(len(node.Limits), 1), minTopKeys), MaxTopKeys)
	node.TopKeys, node.ShedKeys = e.ListTopKeys(keysPerLimit), e.ListShedKeys(keysPerLimit)
	return node
}
