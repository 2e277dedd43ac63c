package engine

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/internal/overload"
	"github.com/weir/weir/internal/overload/adaptive"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/store"
)

// This file decides the requests that match a limit with a queue. Such a request is charged
// only once it holds the gate of each of those limits, so one that is shed is charged to none.

// shedRetryAfter is the RetryAfter of a request that a queue has shed.
const shedRetryAfter = time.Second

// A gateClaim is a request's use of the gate of one match.
type gateClaim struct {
	overload.Claim
	overload.Permit
	match *policy.Match
	flow  overload.Flow // set if the request must wait
	// fairByDigest is the part of flow.Key that identifies the fair_by key.
	fairByDigest string
	// isRetry is set if the limit refused the request's last attempt.
	isRetry bool
	timing
}

// queueState is the part of an admission that a policy without queues or delays never uses.
type queueState struct {
	// isQueued is set while the request is uncharged and must wait. Its Status is then a
	// refusal, which stands if the front end does not call Wait.
	isQueued bool
	// hasUnrecordedStats is set while a wait may still change the outcome.
	hasUnrecordedStats bool
	// hasQueued is set once the request has waited for a gate.
	hasQueued bool
	// hasUnrecordedMeters is set while a shed may still refund the meters that the decision charged.
	hasUnrecordedMeters bool
	arrivedAt           time.Duration
	requestClass        uint32

	// timingMu guards the timing of the claims, which the goroutine of an upload also uses.
	timingMu       sync.Mutex
	hasTimingEnded bool
}

// collectClaims fills in a.claims, and reports whether there is one. Stored gates come first,
// since a request holds them only briefly.
func (a *Admission) collectClaims(isOffline bool) bool {
	for _, isAdaptive := range [...]bool{false, true} {
		for i := range a.evaluation.Matches {
			m := &a.evaluation.Matches[i]
			queue := m.Limit.Queue
			if queue == nil || m.IsAdaptive() != isAdaptive {
				continue
			}
			claim := overload.Claim{Limit: m.Limit.Name, Key: m.Key, IsAdaptive: isAdaptive, Cost: 1, Timeout: queue.Timeout}
			switch {
			case m.Concurrent == nil && (len(m.Rates) == 0 || m.Limit.LimitsConcurrency()): // the queued quota is unlimited
				continue
			case isAdaptive:
				a.hasTimingEnded = isOffline // an offline request has no backend latency
				a.requestClass = a.evaluation.ClassifyRequest()
				claim.Options, claim.IsShadow, claim.Upstream = *queue.Adaptive, m.Mode == policy.Shadow, a.Route.GetUpstreamID()
			case m.Mode == policy.Shadow, isOffline, a.dryRun:
				continue
			case m.Concurrent == nil:
				claim.Cost = m.Cost
			case claim.Timeout == 0: // an override has fixed an adaptive limit
				claim.Timeout = policy.DefaultQueueTimeout
			}
			a.claims = append(a.claims, gateClaim{Claim: claim, match: m})
		}
	}
	return len(a.claims) > 0
}

// decideWithQueues decides the request if it need not wait, and otherwise marks it as queued.
func (a *Admission) decideWithQueues(ctx context.Context) {
	scheduler := a.engine.scheduler
	if a.dryRun {
		for i := range a.claims {
			a.claims[i].Permit = scheduler.Peek(&a.claims[i].Claim)
		}
		a.queryStore(ctx)
		a.finishDecision(ctx)
		return
	}
	blocked := -1
	for i := range a.claims {
		if c := &a.claims[i]; blocked >= 0 {
			c.Permit = scheduler.Peek(&c.Claim)
		} else if c.Permit = scheduler.TryAcquire(&c.Claim); c.Gate == nil {
			blocked = i
		}
	}
	if blocked < 0 {
		blocked = a.attemptCharge(ctx)
	} else {
		// A request that another limit refuses must neither wait nor use its flow's share.
		a.releaseGates()
		if a.runChecks(ctx, a.engine.limiter.DryRun); a.hasFinalRefusal() {
			a.finishDecision(ctx)
			return
		}
	}
	if blocked >= 0 {
		a.resolveFlows()
		a.isQueued, a.hasUnrecordedStats = true, true
		a.setShed(&a.claims[blocked])
	}
}

// resolveFlows reads the attributes that a wait needs. A front end may be reading the
// request's connection during Wait.
func (a *Admission) resolveFlows() {
	if a.arrivedAt == 0 {
		a.arrivedAt = a.engine.scheduler.Now()
	}
	for i := range a.claims {
		if c := &a.claims[i]; c.flow.Key == "" && !c.IsShadow {
			flow := a.evaluation.ResolveFlow(c.match)
			c.fairByDigest = flow.Key
			c.flow = overload.Flow{Key: c.Limit + "\x00" + c.Key + flow.Key + c.Upstream, Priority: int(flow.Priority), Weight: flow.Weight}
		}
	}
}

// attemptCharge charges a request that holds all of its gates. It returns -1 if that has
// decided the request, and otherwise the index of the claim whose slots it must wait for.
func (a *Admission) attemptCharge(ctx context.Context) (blocked int) {
	a.queryStore(ctx)
	blocked = -1
	for i := range a.claims {
		c := &a.claims[i]
		if c.IsAdaptive {
			continue
		}
		result, isRefused := a.summarizeAttempt(c)
		if len(a.Results) > 0 {
			c.Gate.FinishAttempt(c.Cost, result)
		} else { // the call failed, so the gate's estimate is unchanged
			c.Gate.Release(c.Cost)
		}
		if c.Gate, c.isRetry = nil, isRefused; isRefused && blocked < 0 {
			blocked = i
		}
	}
	if blocked >= 0 && !a.hasFinalRefusal() {
		a.releaseGates()
		return blocked
	}
	a.finishDecision(ctx)
	return -1
}

// summarizeAttempt returns what the results show of the quotas that c waits for.
func (a *Admission) summarizeAttempt(c *gateClaim) (summary overload.AttemptResult, isRefused bool) {
	summary = overload.AttemptResult{Remaining: store.MaxUnits, IsSlot: c.match.Concurrent != nil}
	for i := range a.Results {
		if r := &a.Results[i]; r.Match == c.match && r.isLease() == summary.IsSlot {
			summary.Remaining, isRefused = min(summary.Remaining, r.Remaining), isRefused || !r.Allowed
			if r.check.Charged {
				summary.Delay = max(summary.Delay, r.Delay)
			}
		}
	}
	return summary, isRefused
}

// hasFinalRefusal reports whether the request has failed, or has a refusal that waiting
// cannot reverse. A bucket with a queue refuses only what it cannot admit within the timeout.
func (a *Admission) hasFinalRefusal() bool {
	return a.Status != 0 || slices.ContainsFunc(a.Results, func(r Result) bool {
		return r.isEnforced() && !r.Allowed && (r.Never || r.Banned || !r.isLease() || r.Match.Limit.Queue == nil)
	})
}

// finishDecision is applyResults for a request with claims.
func (a *Admission) finishDecision(ctx context.Context) {
	a.addAdaptiveResults()
	a.applyResults(ctx)
	switch {
	case a.Status != 0:
		a.releaseGates()
	case a.delay > 0 && !a.dryRun:
		a.resolveFlows()
	default:
		a.StartTiming()
	}
}

func (a *Admission) releaseGates() { releaseSlots(a.claims, adaptive.Ignored, 0) }

// setShed sets the refusal of an uncharged request by the limit of c.
func (a *Admission) setShed(c *gateClaim) {
	a.addAdaptiveResults()
	for i := range a.Results {
		r := &a.Results[i]
		if r.Delay = 0; r.Match == c.match && (c.IsAdaptive || r.isLease() == (c.match.Concurrent != nil)) {
			r.Allowed, r.Remaining, r.RetryAfter = false, 0, shedRetryAfter
		} else if r.isEnforced() {
			r.Allowed, r.RetryAfter = true, 0
		}
	}
	a.setStatus()
}

// MustWait reports whether Wait would block.
func (a *Admission) MustWait() bool { return a.isQueued || a.delay > 0 && a.Status == 0 && !a.dryRun }

// Wait blocks while the request is in a queue or is delayed. A front end must call it before
// it reads Status, which is 0 only if the request may now be sent. If ctx ends first, the
// outcome is [Abandoned].
func (a *Admission) Wait(ctx context.Context) {
	if a.MustWait() {
		a.waitForCapacity(ctx, true)
	}
}

// WaitInQueue is Wait for a front end that leaves Delay to its caller.
func (a *Admission) WaitInQueue(ctx context.Context) {
	if a.MustWait() {
		a.waitForCapacity(ctx, false)
	}
}

func (a *Admission) waitForCapacity(ctx context.Context, includesDelay bool) {
	for a.isQueued {
		a.hasQueued = true
		if !a.acquireGates(ctx, func(*gateClaim) bool { return true }) {
			a.isQueued = false
			break
		}
		a.clearDecision()
		if blocked := a.attemptCharge(WithoutCancelIfActive(ctx)); blocked >= 0 {
			a.isQueued = true
			a.setShed(&a.claims[blocked])
		}
	}
	if a.Status == 0 && a.delay > 0 {
		a.sleepForDelay(ctx, includesDelay)
	}
	a.recordDeferredStats()
}

// acquireGates waits for each gate that filter selects, in order. If it cannot acquire one,
// it releases all, sets the response and returns false.
func (a *Admission) acquireGates(ctx context.Context, filter func(*gateClaim) bool) bool {
	for i := range a.claims {
		c := &a.claims[i]
		var err error
		switch {
		case !filter(c):
		case c.IsShadow:
			c.Permit = a.engine.scheduler.TryAcquire(&c.Claim)
		default:
			c.Permit, err = a.engine.scheduler.Acquire(ctx, &c.Claim, c.flow, a.arrivedAt, c.isRetry)
		}
		if err != nil {
			a.shedRequest(c, err)
			return false
		}
	}
	return true
}

// shedRequest ends a request whose wait for c failed with cause, and refunds any charge.
func (a *Admission) shedRequest(c *gateClaim, cause error) {
	a.recordShed(c, cause)
	a.releaseGates()
	a.revokeCharges()
	if errors.Is(cause, overload.ErrTimeout) || errors.Is(cause, overload.ErrFull) {
		a.setShed(c)
	} else {
		a.clearDecision()
		a.failWithError(cause)
	}
}

// clearDecision prepares a for another decision.
func (a *Admission) clearDecision() {
	a.Status, a.Body, a.RefusedBy, a.Reason, a.RetryAfter = 0, a.Body[:0], "", "", 0
	a.outcome, a.refusingLimit, a.delay, a.isQueued = Allowed, nil, 0, false
	a.Results, a.checks, a.meters = a.Results[:0], a.checks[:0], a.meters[:0]
}

// notifyRelease wakes a request that waits for the slot of m, which has been released.
func (e *Engine) notifyRelease(m *policy.Match) {
	if m.Limit.Queue != nil {
		e.scheduler.NotifyRelease(overload.GateID{Limit: m.Limit.Name, Key: m.Key}, e.limiter.Memory() == nil)
	}
}
