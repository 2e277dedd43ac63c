package engine

import (
	"context"
	"slices"

	"github.com/weir/weir/store"
)

// A Charge is a cost on a counter that a front end has matched with its own rules,
// such as envoyproxy/ratelimit's.
type Charge struct {
	Rule *store.Rule
	Key  string
	// Cost is refunded if it is negative.
	Cost int64
	// Incurred is set if the cost has already been consumed. It is charged even if it
	// exceeds the limit.
	Incurred bool
	// Shadow is set if the charge never refuses the request.
	Shadow bool
	// Alternative charges refuse the request only if all of them are exceeded.
	Alternative bool

	// DecideCharges sets Decision, Exceeded and Now. Now is the store's time, in Unix
	// microseconds.
	Decision store.Decision
	Exceeded bool
	Now      int64
}

// DecideCharges is Decide for charges instead of a policy's matches. The same counter
// may occur more than once. Unless allOrNothing is set, a refused request is still
// charged. If the charges cannot be decided, failure has the response, and must be finished.
func (e *Engine) DecideCharges(ctx context.Context, charges []Charge, allOrNothing bool) (refused bool, failure *Admission) {
	checks := make([]store.Check, 0, 2) // a constant size stays on the stack
	for i := range charges {
		c := &charges[i]
		checks = append(checks, store.Check{Rule: c.Rule, Key: c.Key, Cost: c.Cost, Mode: c.getMode(allOrNothing), ChargedAt: store.CurrentWindow})
	}
	if err := e.decideRepeatedKeys(ctx, checks); err != nil {
		return false, e.newFailure(err)
	}
	for i := range charges {
		if !charges[i].Shadow && e.limiter.FailedClosed(&checks[i]) {
			return false, e.newFailure(store.ErrUnavailable)
		}
		charges[i].Exceeded = !checks[i].WithinLimit && charges[i].Cost >= 0
	}
	refused = isRefused(charges)
	for i := range charges {
		check := &checks[i]
		// The store cannot roll back a refusal by Alternative charges or by a repeated
		// counter, because no single store call detects it.
		if refused && allOrNothing && check.Charged && check.Mode != store.Force {
			refund := []store.Check{check.Adjustment(-check.Cost)}
			e.limiter.Adjust(refund)
			check.Now, check.Usage = refund[0].Now, refund[0].Usage
		}
		charges[i].Decision, charges[i].Now = check.Decision(), check.Now
	}
	return refused, nil
}

func (e *Engine) newFailure(err error) *Admission {
	a := e.newAdmission()
	a.failWithError(err)
	return a
}

func (c *Charge) getMode(allOrNothing bool) store.Mode {
	switch {
	case c.Cost == 0:
		return store.Peek
	case c.Incurred || c.Cost < 0:
		return store.Force
	case allOrNothing && !c.Shadow && !c.Alternative:
		return store.Enforce
	case allOrNothing || c.Rule.Params.Kind != store.FixedWindow:
		// A fixed window discards usage above the limit when it resets. The other algorithms
		// would accumulate that usage, and indefinitely refuse a client that keeps retrying.
		return store.Shadow
	}
	return store.Force
}

// decideRepeatedKeys passes checks to one Decide call, except that a repeated key
// starts a new call, because one call cannot contain a counter twice.
func (e *Engine) decideRepeatedKeys(ctx context.Context, checks []store.Check) error {
	for len(checks) > 0 {
		n := 1
		for n < len(checks) && !slices.ContainsFunc(checks[:n], func(c store.Check) bool { return c.Key == checks[n].Key }) {
			n++
		}
		if _, err := e.limiter.Decide(WithoutCancelIfActive(ctx), checks[:n]); err != nil {
			return err
		}
		checks = checks[n:]
	}
	return nil
}

// isRefused reports whether any non-Alternative charge, or every Alternative charge, is
// exceeded.
func isRefused(charges []Charge) bool {
	alternativeCount, exceededCount := 0, 0
	for i := range charges {
		c := &charges[i]
		switch exceeded := c.Exceeded && !c.Shadow; {
		case !c.Alternative && exceeded:
			return true
		case c.Alternative:
			if alternativeCount++; exceeded {
				exceededCount++
			}
		}
	}
	return alternativeCount > 0 && exceededCount == alternativeCount
}
