// Package distributed wraps a remote store with a denial cache, multi-partition decisions,
// an in-memory fallback for store failures, and a write-back buffer for the writes that the
// store has not applied.
//
// While the store is healthy, none of these admits more than the store would. An
// unconditional check (a charge by Force, a refund or a Clear) is applied at most
// once, and is buffered until it is applied, even if Decide returns an error. A
// conditional charge that the store applies after Decide has returned is rolled back.
package distributed

import (
	"context"
	"errors"
	"log/slog"
	"sync"

	"github.com/weir/weir/internal/limiter/replication"
	"github.com/weir/weir/store"
)

// Options configure a [Limiter].
type Options struct {
	// OnFailure applies to the rules that have no failure policy. It is required.
	OnFailure store.FailurePolicy
	// MaxKeys caps the counters of the fallback, and those of the write-back buffer.
	// 0 selects the memory store's default.
	MaxKeys int
	// Log receives one record when an outage begins and one when it ends. It is required.
	Log *slog.Logger
}

// A Limiter decides checks on a remote store. It is safe for concurrent use.
type Limiter struct {
	backend    store.Store
	onFailure  store.FailurePolicy
	log        *slog.Logger
	denials    *denialCache
	replicator *replication.Replicator
	fallback   *fallback
	buffer     *writeBackBuffer
	recovery   recoveryState
}

// New returns a limiter on backend.
func New(backend store.Store, opts Options) *Limiter {
	l := &Limiter{
		backend: backend, onFailure: opts.OnFailure, log: opts.Log,
		denials: newDenialCache(), replicator: replication.New(backend, opts.Log), buffer: newWriteBackBuffer(opts.MaxKeys),
		recovery: recoveryState{roundLock: make(chan struct{}, 1)},
	}
	l.fallback = newFallback(backend, l.replicator, opts.MaxKeys)
	if err := backend.Err(); err != nil {
		l.beginOutage(err)
	}
	return l
}

// Degraded reports whether the store is failing, or the write-back after an outage
// is incomplete.
func (l *Limiter) Degraded() bool { return l.recovery.inOutage.Load() || l.backend.Err() != nil }

// Now returns the store's time in Unix microseconds, as estimated from its replies.
func (l *Limiter) Now() int64 { return l.fallback.now() }

// Backend returns the remote store.
func (l *Limiter) Backend() store.Store { return l.backend }

// FailurePolicy returns the failure policy that applies to rule.
func (l *Limiter) FailurePolicy(rule *store.Rule) store.FailurePolicy {
	if rule.OnFailure != 0 {
		return rule.OnFailure
	}
	return l.onFailure
}

// JoinTrafficSharing registers this node as one of those that divide the named global limit
// in an outage, even before its first request.
func (l *Limiter) JoinTrafficSharing(name string) { l.replicator.JoinTrafficSharing(name) }

// StartReplication starts polling the store for bans, even before this node's first decision.
func (l *Limiter) StartReplication() { l.replicator.Start() }

var checkPool = sync.Pool{New: func() any { return new([]store.Check) }}

// Decide applies validated checks, all or nothing, and sets their results.
func (l *Limiter) Decide(ctx context.Context, checks []store.Check) error {
	if len(checks) == 0 {
		return nil
	}
	for i := range checks {
		if c := &checks[i]; c.Mode.IsConditional() {
			if c.LocalID = 0; c.Rule.Global {
				l.replicator.CountRequest(c.Rule.Name)
			}
		}
	}
	call := l.denials.beginCall(l.backend.Now().UnixMicro())
	if l.denials.lookupDenial(checks, call.at) {
		return nil
	}

	// The store receives a pooled copy: a slice passed to an interface escapes to the heap.
	pooledChecks := checkPool.Get().(*[]store.Check)
	*pooledChecks = append((*pooledChecks)[:0], checks...)
	copies := *pooledChecks
	var err error
	if len(checks) == 1 { // finding the partition may require hashing the key
		err = l.decidePartition(ctx, copies)
	} else {
		err = l.decideMultiPartition(ctx, copies)
	}
	if err == nil {
		l.denials.storeResults(copies, call, l.backend)
		if !copies[0].Degraded {
			l.fallback.calibrateClock(call.at, copies[0].Now)
		}
	}
	for i := range copies {
		checks[i].CheckResult, checks[i].LocalID = copies[i].CheckResult, copies[i].LocalID
		copies[i].Rule, copies[i].Key = nil, ""
	}
	checkPool.Put(pooledChecks)
	return err
}

// decidePartition decides checks of one partition.
func (l *Limiter) decidePartition(ctx context.Context, checks []store.Check) error {
	if refundsLocalCharge(&checks[0]) {
		l.refundLocalCharges(checks)
		return nil
	}
	err := l.callStore(ctx, checks)
	switch {
	case err == nil:
		return nil
	case len(checks) > 1 && requiresSingleChecks(err):
		groups := make([][]int, len(checks))
		for i := range groups {
			groups[i] = []int{i}
		}
		return l.decideSequentially(ctx, checks, groups)
	}
	return l.handleStoreError(ctx, checks, err)
}

// requiresSingleChecks reports whether the store may accept some of the checks of a
// call that failed with err, if they are sent one at a time.
func requiresSingleChecks(err error) bool {
	return errors.Is(err, store.ErrCrossSlot) || errors.Is(err, store.ErrFull)
}

// callStore writes back the buffered operations of the checks' counters, and then sends
// the checks.
func (l *Limiter) callStore(ctx context.Context, checks []store.Check) error {
	l.replicator.Start() // the fallback is about to hold usage that another node may reset
	if err := l.flushCounters(checks); err != nil {
		return err
	}
	if err := l.backend.Decide(ctx, checks); err != nil {
		return err
	}
	for i := range checks {
		checks[i].LocalID = 0
		l.recordResult(&checks[i])
	}
	return nil
}

// recordResult copies the store's result for c to the fallback and, if c is a ban,
// publishes it to the other nodes.
func (l *Limiter) recordResult(c *store.Check) {
	if c.Rule.KeyIsDigest {
		return
	}
	// A meter refuses nothing, so the fallback does not need its total.
	if !c.Superseded && c.Rule.Meter == nil && l.FailurePolicy(c.Rule) == store.FailLocal {
		l.fallback.copies.Add(c)
	}
	if c.Rule.Replicated && c.Charged {
		l.replicator.Publish(c)
	}
}
