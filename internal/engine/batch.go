package engine

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/internal/policy"
)

const (
	// maxGroupSize is the maximum length of Batch.pending. It is large enough to amortize
	// a round trip to the store.
	maxGroupSize = 128
	// maxWorkers bounds the worker goroutines of all batches, so that they cannot fill the
	// store's queue. That many pending decisions already saturate the store's calls.
	maxWorkers = 1024
)

// A Batch decides requests in order, each independently. The order of consecutive
// requests that share no key is unobservable, so they are sent to a remote store
// concurrently and share its round trips.
type Batch struct {
	engine  *Engine
	ctx     context.Context
	respond func(*Admission)

	pending     []*Admission
	pendingKeys map[string]bool
	workers     sync.WaitGroup
	arrivedAt   time.Duration
}

// NewBatch returns a batch that calls respond with each admission in order, and then
// calls its Finish. After ctx is done, no more decisions are started.
func (e *Engine) NewBatch(ctx context.Context, respond func(*Admission)) *Batch {
	return &Batch{engine: e, ctx: ctx, respond: respond, pendingKeys: make(map[string]bool)}
}

// Add is [Engine.DecideInput] or [Engine.DryRun], with a result that may be deferred
// until Flush.
func (b *Batch) Add(in policy.Input, dryRun bool) {
	admission := b.engine.evaluateInput(&in)
	admission.dryRun = dryRun
	matches := admission.evaluation.Matches
	if admission.policy.HasQueues && slices.ContainsFunc(matches, func(m policy.Match) bool { return m.Limit.Queue != nil }) {
		b.decideQueued(admission)
		return
	}
	if len(b.pending) == maxGroupSize || slices.ContainsFunc(matches, func(m policy.Match) bool { return b.pendingKeys[m.Key] }) {
		b.Flush()
	}
	if b.pending = append(b.pending, admission); b.engine.limiter.Memory() != nil {
		b.Flush()
		return
	}
	for i := range matches {
		b.pendingKeys[matches[i].Key] = true
	}
}

// decideQueued decides a request that may wait. All waits of the batch count from the first.
func (b *Batch) decideQueued(admission *Admission) {
	b.Flush()
	if b.arrivedAt == 0 {
		b.arrivedAt = b.engine.scheduler.Now()
	}
	admission.arrivedAt = b.arrivedAt
	admission.decide(WithoutCancelIfActive(b.ctx), false)
	admission.WaitInQueue(b.ctx)
	b.respond(admission)
	admission.Finish()
}

// Flush decides all pending requests and calls respond for each.
func (b *Batch) Flush() {
	if len(b.pending) == 0 {
		return
	}
	ctx := WithoutCancelIfActive(b.ctx)
	b.queryStore(ctx)
	clear(b.pendingKeys)
	for _, admission := range b.pending {
		admission.applyResults(ctx)
		b.respond(admission)
		admission.Finish()
	}
	b.pending = b.pending[:0]
}

// queryStore runs the pending checks, on worker goroutines unless workerSemaphore is full.
func (b *Batch) queryStore(ctx context.Context) {
	last := len(b.pending) - 1
	for _, admission := range b.pending[:last] {
		select {
		case b.engine.workerSemaphore <- struct{}{}:
			b.workers.Go(func() {
				admission.queryStore(ctx)
				<-b.engine.workerSemaphore
			})
		default:
			admission.queryStore(ctx)
		}
	}
	b.pending[last].queryStore(ctx)
	b.workers.Wait()
}
