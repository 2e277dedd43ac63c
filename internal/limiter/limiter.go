// Package limiter decides checks against a store. It is the implementation of
// weir.Limiter, and the engine's only access to usage.
//
// The checks of one decision are charged all or nothing. A decision in memory does
// not allocate.
package limiter

import (
	"context"
	"errors"
	"slices"

	"github.com/weir/weir/internal/limiter/algorithm"
	"github.com/weir/weir/internal/limiter/distributed"
	"github.com/weir/weir/internal/limiter/memstore"
	"github.com/weir/weir/store"
)

// A Limiter is safe for concurrent use.
type Limiter struct {
	// Exactly one of memory and distributed is set. Calling the memory store through its concrete
	// type keeps the checks on the stack.
	memory      *memstore.Store
	distributed *distributed.Limiter
}

// New returns a limiter on backend or, if that is nil, on a new memory store of
// opts.MaxKeys counters.
func New(backend store.Store, opts distributed.Options) *Limiter {
	switch backend := backend.(type) {
	case nil:
		return &Limiter{memory: memstore.New(memstore.Options{MaxKeys: opts.MaxKeys})}
	case *memstore.Store:
		return &Limiter{memory: backend}
	}
	return &Limiter{distributed: distributed.New(backend, opts)}
}

// A Handle is embedded in the public limiter. It has no exported methods, so only
// Weir's own packages, through [Unwrap], can reach the Limiter in it.
type Handle struct{ limiter *Limiter }

// NewHandle returns a handle to l.
func NewHandle(l *Limiter) Handle { return Handle{l} }

func (h Handle) unwrap() *Limiter { return h.limiter }

// Unwrap returns the Limiter of a value that embeds a [Handle].
func Unwrap(public interface{ unwrap() *Limiter }) *Limiter { return public.unwrap() }

// Memory returns the limiter's store if that is a memory store, and otherwise nil.
// On any other store, decisions block, and concurrent decisions share round trips.
func (l *Limiter) Memory() *memstore.Store { return l.memory }

// Now returns the store's time in Unix microseconds.
func (l *Limiter) Now() int64 {
	if l.memory != nil {
		return l.memory.Now().UnixMicro()
	}
	return l.distributed.Now()
}

// ListMeters is [store.MeterLister.ListMeters]. It omits usage that is still buffered.
func (l *Limiter) ListMeters(ctx context.Context, query store.MeterQuery) (store.MeterPage, error) {
	if l.memory != nil {
		return l.memory.ListMeters(ctx, query)
	}
	if lister, ok := l.distributed.Backend().(store.MeterLister); ok {
		return lister.ListMeters(ctx, query)
	}
	return store.MeterPage{}, errors.New("the store does not implement store.MeterLister")
}

// Degraded reports whether the store is failing, or usage that was admitted during
// an outage has yet to be written to it.
func (l *Limiter) Degraded() bool { return l.distributed != nil && l.distributed.Degraded() }

// FailedClosed reports whether the store failed to decide c, and c's failure policy is
// store.FailClosed.
func (l *Limiter) FailedClosed(c *store.Check) bool {
	return c.Degraded && l.distributed.FailurePolicy(c.Rule) == store.FailClosed
}

// Distributed returns the part of a limiter on a remote store that handles its
// failures, or nil for a limiter in memory.
func (l *Limiter) Distributed() *distributed.Limiter { return l.distributed }

// Adjust applies unconditional checks: charges by store.Force, refunds and Clears. It
// cannot fail, since the checks that the store does not apply are buffered. Those checks
// have Degraded results.
func (l *Limiter) Adjust(checks []store.Check) {
	_, _ = l.Decide(context.Background(), checks)
}

// Try applies checks of one key, and returns an error instead of using the fallback
// or the write-back buffer. If the store applies them after Try has returned an error,
// onLateResult is called with their results.
func (l *Limiter) Try(ctx context.Context, checks []store.Check, onLateResult func([]store.Check)) error {
	if l.memory != nil {
		_, err := l.Decide(ctx, checks)
		return err
	}
	return l.distributed.Try(ctx, checks, onLateResult)
}

// Reset deletes key's counter of each rule, in the store and in every node's fallback.
func (l *Limiter) Reset(ctx context.Context, rules []*store.Rule, key string) error {
	for chunk := range slices.Chunk(rules, store.MaxChecks) {
		checks := make([]store.Check, len(chunk))
		for i, rule := range chunk {
			checks[i] = store.Check{Rule: rule, Key: key, Mode: store.Clear}
		}
		var err error
		if l.memory != nil {
			_, err = l.Decide(ctx, checks)
		} else {
			err = l.distributed.Reset(ctx, checks)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Decide applies the checks, all or nothing, and sets their results.
func (l *Limiter) Decide(ctx context.Context, checks []store.Check) (d store.Decision, err error) {
	err = l.DecideInto(ctx, checks, &d)
	return d, err
}

// DecideInto is like Decide, but writes the decision to d, which must be zero.
func (l *Limiter) DecideInto(ctx context.Context, checks []store.Check, d *store.Decision) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := store.ValidateChecks(checks); err != nil {
		return err
	}
	if l.memory != nil {
		l.memory.DecideValidated(checks)
	} else if err := l.distributed.Decide(ctx, checks); err != nil {
		return err
	}
	algorithm.CombineResults(d, checks)
	return nil
}

// DryRun returns the decision that Decide would return, without changing any usage. The results
// describe the usage before any charge.
func (l *Limiter) DryRun(ctx context.Context, checks []store.Check) (d store.Decision, err error) {
	peeks := make([]store.Check, len(checks))
	for i, c := range checks {
		peeks[i] = store.Check{Rule: c.Rule, Key: c.Key, Cost: c.Cost, Mode: store.Peek}
	}
	if _, err := l.Decide(ctx, peeks); err != nil {
		return d, err
	}
	for i := range checks {
		c := &checks[i]
		if c.CheckResult = peeks[i].CheckResult; c.Mode.CanRefuse() && l.FailedClosed(c) {
			return d, store.ErrUnavailable
		}
	}
	algorithm.CombineResults(&d, checks)
	return d, nil
}
