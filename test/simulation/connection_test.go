package simulation

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/weir/weir/internal/limiter/memstore"
	"github.com/weir/weir/store"
)

// A fault is the failure mode of a connection's calls to one partition.
type fault int

const (
	noFault fault = iota
	// stallFault defers calls, and applies them when the fault ends.
	stallFault
	lostRequestFault
	lostReplyFault
	overloadFault
	faultCount
)

const partitionCount = 2

var errTimeout = errors.New("timeout")

// A connection is one node's store.Store. It has the failure behaviour of package
// redisstore, whose own tests verify it against a real Redis.
type connection struct {
	server *memstore.Store
	// onIncomplete is called for each check of a call that returned an IncompleteError.
	// outcomeKnown is false if the node receives store.OutcomeUnknown.
	onIncomplete func(c *store.Check, outcomeKnown bool)

	mu         sync.Mutex
	partitions [partitionCount]partitionState
	closed     bool
	// cancelNextCall, if set, is called while the next call is in flight.
	cancelNextCall context.CancelFunc
}

type partitionState struct {
	fault fault
	// undetectedCalls is the number of calls still to be sent before the fault is detected.
	undetectedCalls int
	detected        bool
	calls           []*incompleteCall
}

type incompleteCall struct {
	checks []store.Check
	// outcome is the actual outcome, and reported is the outcome that Resolve returns to the node.
	outcome, reported store.Outcome
}

func getKeyDigest(key string) string {
	if len(key) == sha256.Size { // only a saved write has a key of this length
		return key
	}
	digest := sha256.Sum256([]byte(key))
	return string(digest[:])
}

// applyChecks decides the checks on the server, which indexes counters by key digest.
func applyChecks(server *memstore.Store, checks []store.Check) {
	sent := slices.Clone(checks)
	for i := range sent {
		sent[i].Key = getKeyDigest(sent[i].Key)
	}
	if err := server.Decide(context.Background(), sent); err != nil {
		panic(err)
	}
	for i := range checks {
		checks[i].CheckResult = sent[i].CheckResult
	}
}

func (c *connection) Now() time.Time           { return time.Now() }
func (c *connection) Partition(key string) int { return int(getKeyDigest(key)[0] % partitionCount) }

func (c *connection) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.closed:
		return store.ErrClosed
	case slices.ContainsFunc(c.partitions[:], func(p partitionState) bool { return p.detected }):
		return errTimeout
	}
	return nil
}

func (c *connection) Decide(ctx context.Context, checks []store.Check) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	p := &c.partitions[c.Partition(checks[0].Key)]
	switch {
	case c.closed:
		return fmt.Errorf("%w: %w", store.ErrClosed, store.ErrNotApplied)
	case p.fault == overloadFault:
		return store.ErrOverloaded
	case p.fault != noFault && p.undetectedCalls == 0:
		return fmt.Errorf("%w: %w", errTimeout, store.ErrNotApplied)
	case p.fault == noFault && (c.cancelNextCall == nil || ctx.Done() == nil):
		applyChecks(c.server, checks)
		return nil
	}

	call := &incompleteCall{checks: slices.Clone(checks)}
	for i := range checks {
		call.checks[i].Key = strings.Clone(checks[i].Key)
	}
	incomplete := &store.IncompleteError{Err: errTimeout, Resolve: func(checks []store.Check) store.Outcome {
		c.mu.Lock()
		defer c.mu.Unlock()
		for i := range checks {
			checks[i].CheckResult = call.checks[i].CheckResult
		}
		return call.reported
	}}
	switch p.fault {
	case noFault:
		c.cancelNextCall()
		incomplete.Err = ctx.Err()
		c.completeCall(call, true)
		return incomplete
	case lostRequestFault:
		call.outcome = store.OutcomeNotApplied
	case lostReplyFault:
		applyChecks(c.server, call.checks)
		call.outcome = store.OutcomeApplied
	}
	p.undetectedCalls, p.detected, p.calls = p.undetectedCalls-1, true, append(p.calls, call)
	return incomplete
}

// completeCall applies a stalled call, and reports the outcome to the node if it is known.
func (c *connection) completeCall(call *incompleteCall, outcomeKnown bool) {
	if call.outcome == store.OutcomePending {
		applyChecks(c.server, call.checks)
		call.outcome = store.OutcomeApplied
	}
	if call.reported = call.outcome; !outcomeKnown {
		call.reported = store.OutcomeUnknown
	}
	for i := range call.checks {
		c.onIncomplete(&call.checks[i], outcomeKnown)
	}
}

// hasReceipt reports whether the store can determine the outcome of a call after a lost reply.
func hasReceipt(checks []store.Check) bool {
	return slices.ContainsFunc(checks, func(c store.Check) bool {
		return c.Mode != store.Enforce && c.Mode != store.Shadow && c.Mode != store.Peek
	})
}

// setFault ends the partition's current fault, and starts f.
func (c *connection) setFault(partition int, f fault, undetectedCalls int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	p := &c.partitions[partition]
	for _, call := range p.calls {
		c.completeCall(call, !c.closed && (p.fault == stallFault || hasReceipt(call.checks)))
	}
	*p = partitionState{fault: f, undetectedCalls: undetectedCalls}
}

func (c *connection) clearFaults() {
	for partition := range partitionCount {
		c.setFault(partition, noFault, 0)
	}
}

func (c *connection) close() {
	c.mu.Lock()
	c.closed = true
	c.mu.Unlock()
	c.clearFaults()
}

func (c *connection) setCancelNextCall(cancel context.CancelFunc) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cancelNextCall = cancel
}
