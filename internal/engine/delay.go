package engine

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/weir/weir/internal/overload"
	"github.com/weir/weir/internal/policy"
)

// This file makes a request wait for tokens that it has been charged in advance.

// getQueueDelay returns the delay of the token bucket that c queues for, or 0.
func (a *Admission) getQueueDelay(c *gateClaim) time.Duration {
	if c.match.Concurrent != nil {
		return 0
	}
	summary, _ := a.summarizeAttempt(c)
	return summary.Delay
}

// sleepForDelay waits for the buckets that have queues and, if includesDelay is set, for the
// rest of a.delay. The request holds no adaptive slot meanwhile.
func (a *Admission) sleepForDelay(ctx context.Context, includesDelay bool) {
	var (
		scheduler  = a.engine.scheduler
		slowest    *gateClaim
		queueDelay time.Duration
	)
	deadline, hasDeadline := ctx.Deadline()
	for i := range a.claims {
		switch c, delay := &a.claims[i], a.getQueueDelay(&a.claims[i]); {
		case delay == 0:
		case scheduler.Now()+delay > a.arrivedAt+c.Timeout, hasDeadline && delay > time.Until(deadline):
			a.shedRequest(c, overload.ErrTimeout)
			return
		case delay > queueDelay:
			slowest, queueDelay = c, delay
		}
	}
	if slowest == nil && !includesDelay {
		return
	}
	a.releaseGates()
	if slowest != nil {
		if err := scheduler.Sleep(ctx, slowest.flow, queueDelay); err != nil {
			a.shedRequest(slowest, err)
			return
		}
		a.hasQueued, a.delay = true, a.delay-queueDelay
	}
	if includesDelay && a.delay > 0 && !a.sleepForRemainingDelay(ctx) {
		return
	}
	queuedAt := a.arrivedAt
	a.arrivedAt = scheduler.Now()
	if a.acquireGates(ctx, func(c *gateClaim) bool { return c.IsAdaptive }) && a.delay == 0 {
		a.StartTiming()
	}
	a.arrivedAt = queuedAt
}

// sleepForRemainingDelay waits for a.delay. If it cannot, it sets the response and returns false.
func (a *Admission) sleepForRemainingDelay(ctx context.Context) bool {
	var slowest *Result
	for i := range a.Results {
		if r := &a.Results[i]; r.isEnforced() && (slowest == nil || r.Delay > slowest.Delay) {
			slowest = r
		}
	}
	flow := overload.Flow{Key: slowest.Match.Limit.Name + "\x00" + slowest.Match.Key, Priority: int(policy.NormalPriority), Weight: 1}
	switch err := a.engine.scheduler.Sleep(ctx, flow, a.delay); {
	case errors.Is(err, overload.ErrFull):
		a.refuseDelay()
	case err != nil:
		a.ObserveFailure(0, false)
		a.failWithError(err)
	}
	a.delay = 0
	return a.Status == 0
}

// refuseDelay refuses a delayed request that max_waiters has evicted.
func (a *Admission) refuseDelay() {
	a.revokeCharges()
	for i := range a.Results {
		if r := &a.Results[i]; r.isEnforced() && r.Delay > 0 {
			r.Allowed, r.RetryAfter, r.Delay = false, r.Delay, 0
		}
	}
	a.setStatus()
}

// revokeCharges refunds all charges of a request that is refused during its wait.
func (a *Admission) revokeCharges() {
	wasCharged := slices.ContainsFunc(a.Results, func(r Result) bool { return r.check.Charged })
	a.cancelSettlement()
	a.refundCharges(func(*Result) bool { return true })
	for i := 0; i < len(a.claims) && wasCharged; i++ {
		if c := &a.claims[i]; !c.IsAdaptive {
			a.engine.scheduler.NotifyRefund(&c.Claim, c.flow)
		}
	}
}
