package redisstore

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/weir/weir/store"
)

// This file determines the outcome of calls whose callers have returned without a reply.

const (
	// lateReplyTimeout is how long a connection to a stalled Redis is kept open, beyond
	// Options.Timeout, for the replies of the calls that have timed out.
	lateReplyTimeout = time.Minute
	// An unresolved call becomes OutcomeUnknown once its batcher has been healthy for
	// lateReplyGracePeriod if it has no receipt, or for receiptGracePeriod if its receipt
	// cannot be read.
	lateReplyGracePeriod = time.Second
	receiptGracePeriod   = 10 * time.Second

	// recoveryGracePeriod is how long recovery waits for late replies. A server that has
	// resumed sends them before it replies on a new connection.
	recoveryGracePeriod = 100 * time.Millisecond

	resolveInterval = 20 * time.Millisecond
)

func (c *call) getOutcome() store.Outcome { return store.Outcome(c.outcome.Load()) }

// newIncompleteError returns the error of the decision at index, whose caller returns
// because of cause.
func (c *call) newIncompleteError(index resultIndex, cause error) error {
	err := &store.IncompleteError{Err: cause, Resolve: func(checks []store.Check) store.Outcome {
		outcome := c.getOutcome()
		if outcome == store.OutcomeApplied && c.readResults(index, checks) != nil {
			return store.OutcomeNotApplied // the call was applied, except for this decision
		}
		return outcome
	}}
	if c.receipt != nil {
		err.EncodeReceipt = c.receipt.encode
	}
	return err
}

var errResumedCall = errors.New("an earlier process had no reply to the call")

// ResumeCall implements [store.CallResumer]. The outcome of a malformed receipt is unknown.
func (s *Store) ResumeCall(receipt string) *store.IncompleteError {
	c := &call{batch: &batch{receipt: s.decodeReceipt(receipt)}}
	if c.receipt == nil {
		c.outcome.Store(uint32(store.OutcomeUnknown))
	} else {
		b := &s.batchers[c.receipt.tag]
		b.mu.Lock()
		defer b.mu.Unlock()
		if s.closing.Err() != nil {
			b.setOutcome(c, store.OutcomeUnknown)
		} else {
			b.addUnresolved(c)
		}
	}
	return &store.IncompleteError{
		Err: errResumedCall, Resolve: func([]store.Check) store.Outcome { return c.getOutcome() }, EncodeReceipt: func() string { return receipt },
	}
}

// wrapIncomplete returns err, the result of the decision at index in the completed call c,
// as an IncompleteError if c failed and may have been applied.
func (c *call) wrapIncomplete(index resultIndex, err error) error {
	if c.err == nil || errors.Is(c.err, store.ErrNotApplied) {
		return err
	}
	return c.newIncompleteError(index, err)
}

// setOutcome sets the outcome of c, which must be pending. It requires the batcher's mutex.
func (b *batcher) setOutcome(c *call, outcome store.Outcome) {
	c.outcome.Store(uint32(outcome))
	if c.receipt != nil && !c.receipt.isResumed {
		b.releaseReceipt(c.receipt)
	}
	if len(b.unresolved) > 0 {
		b.unresolved = slices.DeleteFunc(b.unresolved, func(other *call) bool { return other == c })
	}
}

// recordReply sets the outcome of c from the result of its script call, unless only its
// receipt can determine it, and returns the error for its callers. It requires the
// batcher's mutex.
func (b *batcher) recordReply(c *call, reply []byte, err error) error {
	if c.getOutcome() != store.OutcomePending {
		return err
	}
	if err == nil {
		err = c.parseReply(reply)
	}
	switch err = classifyError(err); {
	case err == nil:
		b.setOutcome(c, store.OutcomeApplied)
	case errors.Is(err, store.ErrNotApplied):
		b.setOutcome(c, store.OutcomeNotApplied)
	case c.receipt == nil, isScriptError(err), errors.Is(err, errMalformedReply):
		// A script that fails keeps the writes that it has made, and writes no receipt.
		b.setOutcome(c, store.OutcomeUnknown)
	}
	return err
}

// addUnresolved adds c to b.unresolved, and starts runResolveLoop if it is not running. It
// requires the batcher's mutex.
func (b *batcher) addUnresolved(c *call) {
	b.unresolved = append(b.unresolved, c)
	if !b.resolving {
		b.resolving = true
		go b.runResolveLoop()
	}
}

// runResolveLoop runs until no call is unresolved, as after the store is closed.
func (b *batcher) runResolveLoop() {
	for {
		calls, more := b.selectResolvableCalls()
		if !more {
			return
		}
		for _, c := range calls {
			if err := b.resolveCall(c); err != nil {
				b.startProbe()
				break
			}
		}
		time.Sleep(resolveInterval)
	}
}

// selectResolvableCalls ends the unresolved calls whose grace period has passed, and
// returns those whose receipts can be read now. It reports false if none is unresolved.
func (b *batcher) selectResolvableCalls() (calls []*call, more bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	// After a change from a Cluster to one server, batcher 0 has the health of every tag.
	batchers := b.store.getActiveBatchers()
	isHealthy := batchers[int(b.tag)%len(batchers)].failure.Load() == nil
	for _, c := range slices.Clone(b.unresolved) {
		if !isHealthy {
			c.healthyRounds = 0
			continue
		}
		c.healthyRounds++
		switch elapsed := time.Duration(c.healthyRounds) * resolveInterval; {
		case c.receipt != nil && elapsed <= receiptGracePeriod:
			calls = append(calls, c)
		case elapsed > lateReplyGracePeriod:
			b.setOutcome(c, store.OutcomeUnknown)
		}
	}
	b.resolving = len(b.unresolved) > 0
	return calls, b.resolving
}

// resolveBeforeRecovery resolves the calls of a failed batcher that has a working client
// again. The limiter holds a counter's buffered usage while its outcome is pending, so
// decisions that resumed first would be made without that usage.
func (b *batcher) resolveBeforeRecovery() {
	b.mu.Lock()
	calls := slices.Clone(b.unresolved)
	b.mu.Unlock()
	deadline := time.Now().Add(recoveryGracePeriod)
	for _, c := range calls {
		if c.receipt != nil {
			if b.resolveCall(c) != nil {
				return // runResolveLoop resolves the remaining calls
			}
			continue
		}
		for c.getOutcome() == store.OutcomePending && time.Now().Before(deadline) {
			time.Sleep(time.Millisecond)
		}
		b.mu.Lock()
		if c.getOutcome() == store.OutcomePending {
			b.setOutcome(c, store.OutcomeUnknown)
		}
		b.mu.Unlock()
	}
}

// resolveCall sets the outcome of c from its receipt, unless a late reply does so first.
func (b *batcher) resolveCall(c *call) error {
	// The timeout is a cancellation, because on a context deadline rueidis may close the
	// connection, which decisions share.
	s := b.store
	ctx, cancel := context.WithCancel(s.closing)
	defer cancel()
	defer time.AfterFunc(s.clientOption.Dialer.Timeout+s.opts.Timeout, cancel).Stop()
	outcome, reply, err := c.receipt.queryOutcome(ctx, s.client.Load())
	if err != nil {
		return err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if c.getOutcome() == store.OutcomePending {
		if outcome == store.OutcomeApplied && !c.receipt.isResumed && c.parseReply(reply) != nil {
			outcome = store.OutcomeUnknown
		}
		b.setOutcome(c, outcome)
	}
	return nil
}
