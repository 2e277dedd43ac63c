package distributed

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/weir/weir/store"
)

// This file handles a store call that returned an error.

// isAdjustment reports whether c must be applied regardless of the decision.
func isAdjustment(c *store.Check) bool {
	return c.Mode == store.Force || c.Mode == store.Clear || c.Mode == store.ChargeAvailable
}

func refundsLocalCharge(c *store.Check) bool { return c.LocalID != 0 && c.Cost < 0 }

// isNotApplied reports whether a call that returned err is known to have had no effect.
func isNotApplied(err error) bool {
	_, isIncomplete := errors.AsType[*store.IncompleteError](err)
	return !isIncomplete &&
		(errors.Is(err, store.ErrNotApplied) || errors.Is(err, store.ErrOverloaded) || requiresSingleChecks(err))
}

// isStoreFailure reports whether err makes limits follow their failure policy.
func isStoreFailure(ctx context.Context, err error) bool {
	return !errors.Is(err, store.ErrOverloaded) && !errors.Is(err, store.ErrClosed) && (ctx.Err() == nil || !errors.Is(err, ctx.Err()))
}

// handleStoreError sets the results of checks for which the store returned cause, and
// buffers the writes that the store must still apply. It returns nil if the failure policy decided.
func (l *Limiter) handleStoreError(ctx context.Context, checks []store.Check, cause error) error {
	defer l.reportStoreError(ctx, cause) // deferred, so that an outage cannot end before the usage is buffered
	var err error
	switch {
	case !isStoreFailure(ctx, cause):
		err = cause
	case slices.ContainsFunc(checks, func(c store.Check) bool { return c.Mode.CanRefuse() && l.FailurePolicy(c.Rule) == store.FailClosed }):
		err = fmt.Errorf("%w: %w", store.ErrUnavailable, cause)
	}
	sent := slices.Clone(checks)

	l.buffer.mu.Lock()
	defer l.buffer.mu.Unlock()
	l.decideLocally(checks, err == nil)
	notApplied := isNotApplied(cause)
	for i := range checks {
		switch c := &checks[i]; {
		case c.Mode == store.Clear:
			l.buffer.discardUsage(c)
		case c.Mode == store.Renew && notApplied && c.LocalID == 0:
			c.Charged = false // the lease in the store remains valid, and must still be released
		case c.Rule.Leased && c.Charged:
			c.LocalID = l.buffer.newLocalID() // the lease is written to the store at its next renewal
		case c.Mode.IsConditional() && c.Charged:
			c.LocalID = l.buffer.addUsage(c)
		}
		if notApplied && isAdjustment(&checks[i]) {
			l.buffer.addAdjustment(&checks[i])
		}
	}
	if !notApplied {
		local := cloneChecks(checks)
		l.buffer.addIncompleteCall(sent, local, cause, func(outcome store.Outcome, results []store.Check) {
			for i := range results {
				l.reconcileCheck(outcome, &results[i], &local[i])
			}
		})
	}
	return err
}

// decideLocally sets the checks' results by their failure policy. Unless admit is
// set, it makes no conditional charge.
func (l *Limiter) decideLocally(checks []store.Check, admit bool) {
	var (
		now          = l.fallback.now()
		local        []store.Check
		localIndexes []int // index in checks of each element of local
	)
	for i := range checks {
		c := &checks[i]
		if l.FailurePolicy(c.Rule) == store.FailLocal || c.Mode == store.Renew {
			local, localIndexes = append(local, *c), append(localIndexes, i)
			continue
		}
		c.CheckResult = store.CheckResult{WithinLimit: c.Cost <= c.Rule.Params.Capacity, Degraded: true, Now: now, Usage: store.State{At: now, Expires: now}}
		admit = admit && (c.WithinLimit || !c.Mode.CanRefuse())
	}
	for i := range local {
		if c := &local[i]; !admit && c.Mode.IsConditional() {
			c.Mode = store.Peek
		}
	}
	l.fallback.applyChecks(local)
	for j, i := range localIndexes {
		checks[i].CheckResult = local[j].CheckResult
	}
}

// reconcileCheck buffers the adjustment that makes the store consistent with a check's
// local result, given the outcome of its incomplete call. The caller must hold l.buffer.mu.
func (l *Limiter) reconcileCheck(outcome store.Outcome, remote, local *store.Check) {
	switch {
	case isAdjustment(remote):
		if outcome == store.OutcomeNotApplied {
			l.buffer.addAdjustment(local)
		}
	case outcome == store.OutcomeApplied && remote.Charged:
		// The local decision is final, and its charge, if any, is buffered or a local lease.
		remote.LocalID = 0
		l.buffer.addAdjustment(new(remote.Adjustment(-remote.Cost)))
	case outcome == store.OutcomeNotApplied && remote.Mode == store.Renew && remote.LocalID == 0:
		l.buffer.addAdjustment(&store.Check{Rule: remote.Rule, Key: remote.Key, Cost: -remote.Cost, Mode: store.Force, ChargedAt: remote.ChargedAt})
	case outcome == store.OutcomeUnknown && local.Charged && !local.Rule.Leased:
		// Assume that the store has the charge, so that it is not applied twice.
		l.buffer.addAdjustment(new(local.Adjustment(-local.Cost)))
	}
}

// refundLocalCharges applies refunds of charges that the fallback made.
func (l *Limiter) refundLocalCharges(checks []store.Check) {
	l.buffer.mu.Lock()
	l.fallback.applyChecks(checks)
	for i := range checks {
		if !checks[i].Rule.Leased {
			l.buffer.addAdjustment(&checks[i])
		}
	}
	l.buffer.mu.Unlock()
	_ = l.flushCounters(checks) // so that the refunds apply to the client's next request on any node
	l.startFlushLoop()
}

// EstimateWriteTime records writtenAt as the write-back time of the local charge localID,
// unless one is already recorded. Another node, or an earlier process, may have made the
// charge.
func (l *Limiter) EstimateWriteTime(localID uint64, writtenAt int64) {
	l.buffer.mu.Lock()
	defer l.buffer.mu.Unlock()
	if localID != 0 && l.buffer.getWriteTime(localID) == (writeTime{}) {
		l.buffer.setWriteTime(localID, writeTime{sentAt: writtenAt, appliedAt: writtenAt})
	}
}

// Try sends checks of one partition to the store, without the fallback: if it returns
// an error, nothing is buffered. If the store applies them after that, onLateResult is
// called with their results, on another goroutine.
func (l *Limiter) Try(ctx context.Context, checks []store.Check, onLateResult func([]store.Check)) error {
	call := l.denials.beginCall(l.backend.Now().UnixMicro())
	err := l.callStore(ctx, checks)
	if err == nil {
		l.denials.storeResults(checks, call, l.backend)
		return nil
	}
	defer l.reportStoreError(ctx, err)
	l.buffer.mu.Lock()
	defer l.buffer.mu.Unlock()
	switch {
	case !isNotApplied(err):
		l.buffer.addIncompleteCall(checks, nil, err, func(outcome store.Outcome, results []store.Check) {
			if outcome == store.OutcomeApplied {
				l.buffer.runInBackground(func() { onLateResult(results) })
			}
		})
	case len(checks) == 1 && l.buffer.refundUnsentUsage(&checks[0], l.fallback.now()):
		return nil // this counter's usage was never sent to the store
	}
	if isStoreFailure(ctx, err) {
		return fmt.Errorf("%w: %w", store.ErrUnavailable, err)
	}
	return err
}

// Reset applies Clear checks of one key, and replicates the reset to every node's
// fallback. It first reads the counters, so that it sends no Clear to a store that is not
// responding and could apply it after Reset has failed.
func (l *Limiter) Reset(ctx context.Context, checks []store.Check) error {
	publish := func(cleared []store.Check) {
		for i := range cleared {
			l.fallback.copies.Add(&cleared[i])
			l.replicator.Publish(&cleared[i])
		}
	}
	probe := []store.Check{{Rule: checks[0].Rule, Key: checks[0].Key, Mode: store.Peek}}
	if err := l.Try(ctx, probe, func([]store.Check) {}); err != nil && !errors.Is(err, store.ErrFull) {
		return err
	}
	l.discardUsage(checks)
	err := l.Try(ctx, checks, publish)
	if errors.Is(err, store.ErrCrossSlot) {
		for i := range checks {
			if err = l.Try(ctx, checks[i:i+1], publish); err != nil {
				break
			}
		}
	}
	if err == nil {
		publish(checks)
	}
	return err
}
