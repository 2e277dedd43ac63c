package replication

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"maps"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/control/kvstore"
)

// This file counts the requests to global limits, and computes this node's shares.

const (
	// The window of recent traffic is windowSamples × sampleInterval long.
	sampleInterval = time.Second
	windowSamples  = 10
	// equalShareWeight is the part of a limit that is divided evenly, so that a node without
	// recent traffic still admits some requests.
	equalShareWeight = 0.1
	// smoothingFactor is the part of a change in traffic that one poll applies. An outage
	// can stop the nodes' updates one poll apart; the factor bounds the resulting error in
	// the sum of their shares.
	smoothingFactor = 0.2
	// maxLimits bounds the global limits whose traffic a node publishes. Additional limits
	// are divided evenly.
	maxLimits = 10_000
)

// A limitID is the first 48 bits of the SHA-256 of a limit's name.
type limitID uint64

// A sharedLimit is one global limit on this node.
type sharedLimit struct {
	id           limitID
	requestCount atomic.Uint64 // requests since the last sample
	share        atomic.Uint64 // the bits of a float64, or 0 before the first read

	// Only the worker's goroutine accesses the following fields.
	samples [windowSamples]uint64
	// skew is the smoothed difference between this node's part of the traffic and an even
	// part. The skews of all nodes add up to 0, even when a node joins.
	skew float64
}

// trafficShares holds this node's share of each global limit.
type trafficShares struct {
	limits atomic.Pointer[map[string]*sharedLimit] // copied on write, under addMu
	addMu  sync.Mutex
	table  *trafficTable

	// Only the worker's goroutine accesses the following fields.
	sampleIndex  int
	nextSampleAt time.Time
}

func newTrafficShares(kv kvstore.Store) *trafficShares {
	t := &trafficShares{table: newTrafficTable(kv)}
	t.limits.Store(&map[string]*sharedLimit{})
	return t
}

// getOrAddLimit returns the named limit, adding it if absent. It returns nil if that would
// exceed maxLimits.
func (t *trafficShares) getOrAddLimit(name string) *sharedLimit {
	limits := *t.limits.Load()
	if limit := limits[name]; limit != nil || len(limits) >= maxLimits {
		return limit
	}
	t.addMu.Lock()
	defer t.addMu.Unlock()
	updated := maps.Clone(*t.limits.Load())
	if updated[name] == nil && len(updated) < maxLimits {
		sum := sha256.Sum256([]byte(name))
		updated[name] = &sharedLimit{id: limitID(binary.BigEndian.Uint64(sum[:]) >> countBits)}
		t.limits.Store(&updated)
	}
	return updated[name]
}

func (t *trafficShares) getShare(name string) float64 {
	if limit := (*t.limits.Load())[name]; limit != nil && limit.share.Load() != 0 {
		return math.Float64frombits(limit.share.Load())
	}
	return 1 / float64(t.table.peerCount.Load()+1)
}

// sampleRequests advances the window of recent traffic, if a sample is due.
func (t *trafficShares) sampleRequests(now time.Time) {
	if now.Before(t.nextSampleAt) {
		return
	}
	t.nextSampleAt = now.Add(sampleInterval - pollInterval/2) // rounds to the nearest poll
	t.sampleIndex = (t.sampleIndex + 1) % windowSamples
	for _, limit := range *t.limits.Load() {
		limit.samples[t.sampleIndex] = limit.requestCount.Swap(0)
	}
}

func (l *sharedLimit) countRecentRequests() (count uint64) {
	for _, sample := range l.samples {
		count += sample
	}
	return count
}

// syncTable publishes this node's traffic and updates the shares, which do not change
// if the table cannot be read. A node without a global limit makes no call.
func (t *trafficShares) syncTable(ctx context.Context) error {
	limits := *t.limits.Load()
	if len(limits) == 0 {
		return nil
	}
	publishErr := t.table.publishRecords(ctx, limits)
	if err := t.table.readChanges(ctx); err != nil {
		return err
	}
	totals := t.table.sumTraffic(limits)
	for _, limit := range limits {
		limit.updateShare(totals[limit.id])
	}
	return publishErr
}

func (l *sharedLimit) updateShare(total *limitTraffic) {
	equalShare, skew := 1/float64(total.nodeCount), 0.0
	if total.allRequests > 0 {
		skew = total.ownRequests/total.allRequests - equalShare
	}
	if l.skew += smoothingFactor * (skew - l.skew); total.nodeCount == 1 {
		l.skew = 0
	}
	recentShare := min(max(equalShare+l.skew, 0), 1)
	l.share.Store(math.Float64bits(min((1-equalShareWeight)*recentShare+equalShareWeight*equalShare, 1)))
}
