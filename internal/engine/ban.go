package engine

import (
	"context"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/store"
)

// bannableMatches yields the enforced matches whose limits have a ban.
func (a *Admission) bannableMatches(yield func(*policy.Match) bool) {
	for i := range a.evaluation.Matches {
		if m := &a.evaluation.Matches[i]; m.Limit.Ban != nil && m.Rates != nil && m.Mode == policy.Enforce && !yield(m) {
			return
		}
	}
}

// applyBanResults sets Banned on the results of each limit whose ban check was refused.
func (a *Admission) applyBanResults() {
	checkIndex := 0
	for m := range a.bannableMatches {
		if check := &a.checks[checkIndex]; !check.WithinLimit {
			a.markBanned(m, check)
		}
		checkIndex++
	}
}

func (a *Admission) markBanned(m *policy.Match, ban *store.Check) {
	remaining := m.Limit.Ban.RemainingDuration(ban)
	for i := range a.Results {
		if r := &a.Results[i]; r.Match == m {
			r.Banned, r.Allowed, r.Remaining = true, false, 0
			r.RetryAfter, r.ResetAfter = max(r.RetryAfter, remaining), max(r.ResetAfter, remaining)
		}
	}
}

// startBans starts a ban for each limit that has just refused the request.
func (a *Admission) startBans(ctx context.Context) {
	for m := range a.bannableMatches {
		// A client must not avoid a ban by disconnecting. This allocates, so it is inside the loop.
		ctx := context.WithoutCancel(ctx)
		if !a.shouldBan(ctx, m) {
			continue
		}
		start := []store.Check{m.Limit.Ban.NewStartCheck(m.Key)}
		if _, err := a.engine.limiter.Decide(ctx, start); err == nil {
			a.markBanned(m, &start[0])
		}
	}
}

// shouldBan reports whether settled charges have exhausted one of m's rates.
// Unsettled reservations can also cause a refusal, but are ignored because they may be
// refunded.
func (a *Admission) shouldBan(ctx context.Context, m *policy.Match) bool {
	for i := range a.Results {
		r := &a.Results[i]
		if r.Match != m || r.Allowed || r.Banned || r.Never || r.isLease() {
			continue
		}
		if r.Quota.Settled == nil {
			return true
		}
		settledDecision, err := a.engine.limiter.DryRun(ctx, []store.Check{{Rule: r.Quota.Settled, Key: m.Key, Cost: m.Cost}})
		if err == nil && !settledDecision.Allowed {
			return true
		}
	}
	return false
}
