package weir

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/weir/weir/internal/limiter"
	"github.com/weir/weir/internal/limiter/algorithm"
	"github.com/weir/weir/internal/limiter/clock"
	"github.com/weir/weir/internal/limiter/distributed"
)

// A Limiter decides requests against a store. It is safe for concurrent use.
type Limiter struct {
	handle
	core  *limiter.Limiter
	rules []*Rule
}

// handle lets the middleware and the server access core, which no public method exposes.
type handle = limiter.Handle

// New returns a limiter for the limits among opts. A limiter that is only used
// through [Limiter.Decide] needs no limits.
func New(opts ...Option) (*Limiter, error) {
	var cfg config
	for _, opt := range opts {
		opt.apply(&cfg)
	}
	if cfg.onFailure > FailClosed {
		return nil, fmt.Errorf("weir: invalid FailurePolicy %d; must be 0 to %d", cfg.onFailure, FailClosed)
	}
	l := new(Limiter)
	seenIDs := make(map[[2]uint64]bool)
	for i, limit := range cfg.limits {
		rule, err := limit.Compile()
		if err != nil {
			return nil, fmt.Errorf("weir: limit %s: %w", cmp.Or(limit.Name, fmt.Sprint(i+1)), err)
		}
		if seenIDs[rule.ID] {
			return nil, fmt.Errorf("weir: two %s limits per %v are named %q; Limit.Name must be unique", limit.Algorithm, limit.Window(), limit.Name)
		}
		seenIDs[rule.ID] = true
		l.rules = append(l.rules, rule)
	}
	l.core = limiter.New(cfg.store, distributed.Options{
		OnFailure: cmp.Or(cfg.onFailure, FailLocal), MaxKeys: cfg.maxKeys, Log: cmp.Or(cfg.log, slog.Default()),
	})
	l.handle = limiter.NewHandle(l.core)
	return l, nil
}

// Allow charges key under all of the limiter's limits, or under none.
func (l *Limiter) Allow(ctx context.Context, key string, opts ...CallOption) (d Decision, err error) {
	// This wrapper is inlined, so that d is not copied to the caller.
	err = l.allow(ctx, key, opts, &d)
	return d, err
}

func (l *Limiter) allow(ctx context.Context, key string, opts []CallOption, d *Decision) (err error) {
	cost, dryRun := parseCallOptions(opts)
	if memory := l.core.Memory(); memory != nil && len(l.rules) == 1 && cost >= 0 && !dryRun && ctx.Err() == nil {
		// A single check needs no validation or combining, which take a sixth of the CPU time.
		var single [1]Check
		c := &single[0]
		c.Rule, c.Key, c.Cost = l.rules[0], key, cost
		memory.DecideSingle(&single)
		algorithm.FillDecision(d, c)
		return nil
	}
	var checks []Check
	switch len(l.rules) {
	case 1: // a constant size is allocated on the stack
		checks = make([]Check, 1)
	case 0, 2, 3, 4:
		checks = make([]Check, 4)[:len(l.rules)]
	default:
		checks = make([]Check, len(l.rules))
	}
	return l.decideKey(ctx, checks, key, cost, dryRun, d)
}

// decideKey fills checks, which must be zeroed, with one check per rule in l.rules, and
// writes their decision to d.
func (l *Limiter) decideKey(ctx context.Context, checks []Check, key string, cost int64, dryRun bool, d *Decision) (err error) {
	if len(l.rules) == 0 {
		return errors.New("weir: the limiter has no limits; pass them to New")
	}
	for i, rule := range l.rules {
		c := &checks[i]
		c.Rule, c.Key, c.Cost = rule, key, cost
	}
	if dryRun {
		*d, err = l.core.DryRun(ctx, checks)
		return err
	}
	return l.core.DecideInto(ctx, checks, d)
}

// Wait blocks until Allow succeeds and its Delay has passed. It returns
// [context.DeadlineExceeded] immediately if the wait would exceed ctx's deadline. If it
// returns an error, nothing is charged. Waiters are not served in order, unless the
// limit has a MaxDelay.
func (l *Limiter) Wait(ctx context.Context, key string, opts ...CallOption) (Decision, error) {
	cost, dryRun := parseCallOptions(opts)
	for {
		checks := make([]Check, len(l.rules))
		var d Decision
		switch err := l.decideKey(ctx, checks, key, cost, dryRun, &d); {
		case err != nil:
			return d, err
		case d.Never:
			return d, ErrNever
		case d.Allowed:
			if err = sleepWithinDeadline(ctx, d.Delay); err != nil {
				l.refundChecks(checks)
				d.Allowed, d.RetryAfter, d.Delay = false, d.Delay, 0
			}
			return d, err
		}
		if err := sleepWithinDeadline(ctx, d.RetryAfter); err != nil {
			return d, err
		}
	}
}

func (l *Limiter) refundChecks(checks []Check) {
	var refunds []Check
	for i := range checks {
		if c := &checks[i]; c.Charged {
			refunds = append(refunds, c.Adjustment(-c.Cost))
		}
	}
	l.core.Adjust(refunds)
}

func sleepWithinDeadline(ctx context.Context, d time.Duration) error {
	if deadline, ok := ctx.Deadline(); ok && d > 0 && time.Until(deadline) < d {
		return fmt.Errorf("weir: a wait of %v would exceed the deadline: %w", d, context.DeadlineExceeded)
	}
	return clock.SleepContext(ctx, d)
}

// Reset deletes key's usage under all of the limiter's limits. Other processes on the
// same store observe the reset within 100 ms. While the store is failing, Reset changes
// nothing and returns [ErrUnavailable].
func (l *Limiter) Reset(ctx context.Context, key string) error {
	return l.core.Reset(ctx, l.rules, key)
}

// Flush waits until the store has every refund and all usage that this limiter buffered
// while the store was failing or overloaded, or until ctx is done. Call it before closing
// the store.
func (l *Limiter) Flush(ctx context.Context) error {
	if remote := l.core.Distributed(); remote != nil {
		return remote.Flush(ctx)
	}
	return nil
}

// Decide charges all of the checks or none. Afterwards each check's Decision method
// returns its own result.
//
// Keys on different servers are charged in the order given, and refunded at the
// first refusal. Order checks so that the keys shared by the fewest clients are first.
func (l *Limiter) Decide(ctx context.Context, checks []Check) (d Decision, err error) {
	err = l.core.DecideInto(ctx, checks, &d)
	return d, err
}

// Degraded reports whether the store is failing, or usage that was admitted during
// an outage has yet to be written to it.
func (l *Limiter) Degraded() bool { return l.core.Degraded() }
