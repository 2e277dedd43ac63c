// Package replication shares the state that a node needs in an outage and that its own
// store replies do not contain: bans, resets, and each node's share of the traffic.
//
// One goroutine makes every store call, so no method waits for the store. It runs from
// the first use until the store is closed or the [Replicator] is unreachable. No client key
// is sent to the store, and all state is bounded.
package replication

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"
	"weak"

	"github.com/weir/weir/internal/control/kvstore"
	"github.com/weir/weir/store"
)

const (
	pollInterval = 250 * time.Millisecond
	// After maxConsecutiveFailures on a healthy store, as when an ACL denies a command,
	// the store is polled once per backoffInterval.
	maxConsecutiveFailures = 8
	backoffInterval        = 5 * time.Second
	warningInterval        = time.Minute
)

// A Replicator is one node's replica. It is safe for concurrent use.
type Replicator struct {
	// worker is nil if the store has no tables. It must not refer to the Replicator.
	worker  *worker
	started atomic.Bool
}

// A worker is the state that the background goroutine keeps reachable.
type worker struct {
	backend  store.Store
	log      *slog.Logger
	counters *counterReplica
	traffic  *trafficShares
	// publishRequests wakes the goroutine, so that a record does not wait for a poll.
	publishRequests chan struct{}

	// Only runLoop's goroutine accesses the following fields.
	consecutiveFailures     int
	nextPollAt, nextWarning time.Time
}

// New returns a replicator on backend's key-value tables. If backend has none, the
// replicator shares nothing.
func New(backend store.Store, log *slog.Logger) *Replicator {
	kv := kvstore.FromBackend(backend)
	if kv == nil {
		return new(Replicator)
	}
	return &Replicator{worker: &worker{
		backend: backend, log: log, counters: newCounterReplica(kv), traffic: newTrafficShares(kv),
		publishRequests: make(chan struct{}, 1),
	}}
}

// Start begins polling, and is idempotent. A node must call it once it holds usage that
// another node may reset, or has a policy with a ban.
func (r *Replicator) Start() {
	if r.worker != nil && !r.started.Load() && r.started.CompareAndSwap(false, true) {
		go r.worker.runLoop(weak.Make(r))
	}
}

// Publish sends c.Usage to every node as the state of c's counter, without blocking.
func (r *Replicator) Publish(c *store.Check) {
	if r.worker != nil && r.worker.counters.addLocalState(c) {
		r.Start()
		r.worker.requestPublish()
	}
}

// Lookup returns the last state that any node published for c's counter.
func (r *Replicator) Lookup(c *store.Check) (usage store.State, found bool) {
	if r.worker == nil {
		return usage, false
	}
	return r.worker.counters.lookupState(c)
}

// JoinTrafficSharing registers this node as one of those that divide the named global limit.
func (r *Replicator) JoinTrafficSharing(name string) {
	if r.worker != nil {
		r.worker.traffic.getOrAddLimit(name)
		r.Start()
	}
}

// CountRequest counts one request to the named global limit, and registers this node as
// JoinTrafficSharing does. After the first call for a name, it takes no lock and does not
// allocate.
func (r *Replicator) CountRequest(name string) {
	if r.worker == nil {
		return
	}
	if limit := r.worker.traffic.getOrAddLimit(name); limit != nil {
		limit.requestCount.Add(1)
	}
	r.Start()
}

// GetShare returns this node's share of the named global limit, in (0, 1].
func (r *Replicator) GetShare(name string) float64 {
	if r.worker == nil {
		return 1
	}
	return r.worker.traffic.getShare(name)
}

func (w *worker) requestPublish() {
	select {
	case w.publishRequests <- struct{}{}:
	default:
	}
}

// runLoop polls and publishes until the store is closed or owner has been collected.
func (w *worker) runLoop(owner weak.Pointer[Replicator]) {
	ctx, ticks := context.Background(), time.Tick(pollInterval)
	w.pollStore(ctx)
	for !errors.Is(w.backend.Err(), store.ErrClosed) {
		select {
		case <-w.publishRequests:
			if w.consecutiveFailures < maxConsecutiveFailures {
				_ = w.publishStates(ctx) // the next poll retries, and counts a failure
			}
		case <-ticks:
			if owner.Value() == nil && (!w.counters.hasUnpublished() || w.consecutiveFailures >= maxConsecutiveFailures) {
				return
			}
			w.pollStore(ctx)
		}
	}
}

func (w *worker) publishStates(ctx context.Context) error {
	err := w.counters.publishBatch(ctx)
	if err == nil && w.counters.hasUnpublished() {
		w.requestPublish()
	}
	return err
}

// pollStore syncs both tables. It does not log a store outage, because the limiter logs it.
func (w *worker) pollStore(ctx context.Context) {
	now := time.Now()
	w.counters.deleteExpired(now)
	w.traffic.sampleRequests(now)
	if now.Before(w.nextPollAt) {
		return
	}
	err := errors.Join(w.counters.readChanges(ctx), w.publishStates(ctx), w.traffic.syncTable(ctx))
	if err == nil || w.backend.Err() != nil {
		w.consecutiveFailures = 0
	} else if w.consecutiveFailures++; w.consecutiveFailures >= maxConsecutiveFailures {
		w.nextPollAt = now.Add(backoffInterval)
		if w.consecutiveFailures == maxConsecutiveFailures {
			w.log.Warn("cannot replicate bans, resets and traffic shares; in an outage this node will use only its own", "error", err)
		}
	}
	if now.After(w.nextWarning) {
		if count := w.counters.droppedCount.Swap(0); count > 0 {
			w.nextWarning = now.Add(warningInterval)
			w.log.Warn("too many bans or resets to replicate; in an outage other nodes will not apply the excess",
				"dropped", count, "maximum", maxRecordsPerKind)
		}
	}
}
