package engine

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/internal/engine/render"
	"github.com/weir/weir/internal/limiter/algorithm"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/transport/httpheader"
	"github.com/weir/weir/store"
)

// concurrencyRetryAfter is the RetryAfter of a concurrency limit, for which the actual
// wait time is unknown.
const concurrencyRetryAfter = time.Second

// An Admission is the engine's result for one request, and the handle through which
// the request is settled. It is pooled: its fields are invalid after Finish.
type Admission struct {
	// Status is 0 if the request is allowed. Otherwise Status and Body are the response.
	Status int
	Body   []byte
	// RefusedBy is the name of the limit that refused the request, or empty.
	RefusedBy string
	// Reason describes an error, or a refusal that is not retryable.
	Reason string
	// RetryAfter is the time until a refused request is within every limit. It is 0 if
	// retrying cannot succeed.
	RetryAfter time.Duration
	// Results has one entry for each rate or concurrency limit that applied.
	Results []Result

	// Route is nil if no route matches the request.
	Route *policy.Route
	// Client is the client's address, resolved through trusted proxies.
	Client netip.Addr
	// PeerTrusted reports whether the peer's X-Forwarded headers are trusted.
	PeerTrusted bool

	engine        *Engine
	policy        *activePolicy
	dryRun        bool
	isIncurred    bool // see Engine.RecordUsage
	outcome       Outcome
	refusingLimit *policy.Limit
	delay         time.Duration
	queueState
	settlement

	// These buffers are reused between requests.
	evaluation   *policy.Evaluation
	checks       []store.Check
	meters       []meterResult
	claims       []gateClaim
	headers      httpheader.List
	quotaHeaders render.QuotaHeaders
}

// A Result is the decision of one quota of a matching limit.
type Result struct {
	store.Decision
	Match  *policy.Match
	Quota  *policy.Quota
	Banned bool

	check *store.Check
	// unsettled is set while the charge depends on a response that has not arrived.
	unsettled bool
	// settlesCost is set if the charge is a reservation, to be corrected to the reported cost.
	settlesCost bool
}

func (r *Result) isEnforced() bool { return r.Match.Mode == policy.Enforce }
func (r *Result) isLease() bool    { return r.Quota == r.Match.Concurrent }

var admissionPool = sync.Pool{New: func() any { return &Admission{evaluation: new(policy.Evaluation)} }}

// Delay returns how long an allowed request must wait before it is forwarded.
func (a *Admission) Delay() time.Duration { return a.delay }

// Unsupported returns [policy.Evaluation.UnsupportedReason] for the request.
func (a *Admission) Unsupported() string { return a.evaluation.UnsupportedReason }

// Finish releases the admission. Unless Settle was called, it first settles the remaining
// charges at stage responseTruncated. It must be called exactly once. It calls the store
// only if a charge or lease is unsettled, and then blocks for at most the store's timeout.
func (a *Admission) Finish() {
	a.recordDeferredStats()
	if a.tap != nil && a.tap.HasFinalEvent() {
		a.Settle() // an SDK may disconnect on a stream's final event, before EOF
	}
	a.endSettlement(responseTruncated)
	a.evaluation.Reset()
	*a = Admission{evaluation: a.evaluation, checks: a.checks[:0], meters: a.meters[:0], claims: a.claims[:0], Results: a.Results[:0], Body: a.Body[:0], headers: a.headers, quotaHeaders: a.quotaHeaders}
	admissionPool.Put(a)
}

// queryStore runs the checks. It modifies only a, so a batch can call it concurrently.
func (a *Admission) queryStore(ctx context.Context) {
	switch {
	case a.Status != 0:
	case a.dryRun:
		a.runChecks(ctx, a.engine.limiter.DryRun)
	default:
		a.runChecks(ctx, a.engine.limiter.Decide)
	}
}

// applyResults starts bans or leases, sets the status and records the statistics.
func (a *Admission) applyResults(ctx context.Context) {
	switch {
	case a.dryRun, len(a.Results) == 0 && len(a.meters) == 0:
	case slices.ContainsFunc(a.Results, func(r Result) bool { return r.isEnforced() && !r.Allowed }):
		a.startBans(ctx)
		a.reportMeterRefusals()
	default:
		a.openSettlement()
	}
	a.setStatus()
	if a.hasUnrecordedStats = !a.dryRun; a.delay == 0 {
		a.recordDeferredStats()
	}
}

// runChecks calls decide and fills in a.Results. It reports whether any check was
// decided.
func (a *Admission) runChecks(ctx context.Context, decide func(context.Context, []store.Check) (store.Decision, error)) bool {
	enforced := a.buildChecks()
	firstMeterIndex := len(a.checks)
	if a.policy.HasMeters {
		a.addMeters()
	}
	if len(a.checks) == 0 {
		return false
	}
	decision, err := decide(ctx, a.checks)
	if err != nil {
		if a.Results = a.Results[:0]; enforced {
			a.meters = a.meters[:0]
			a.failWithError(err)
		}
		return false
	}
	a.delay = decision.Delay
	for i := range a.Results {
		r := &a.Results[i]
		r.check = &a.checks[firstMeterIndex-len(a.Results)+i]
		if algorithm.FillDecision(&r.Decision, r.check); r.isLease() && !r.Allowed && !r.Never {
			r.RetryAfter = concurrencyRetryAfter
		}
	}
	a.readMeterResults(a.checks[firstMeterIndex:])
	a.applyBanResults()
	return true
}

// buildChecks appends a check for each ban, and then a check for each quota, to
// a.checks. It reports whether any quota is enforced.
func (a *Admission) buildChecks() (enforced bool) {
	addCheck := func(m *policy.Match, q *policy.Quota, cost int64, refundable bool) {
		mode := store.Enforce
		if m.Mode == policy.Shadow {
			mode = store.Shadow
		} else if enforced = true; refundable {
			mode = store.Reserve
		}
		a.checks = append(a.checks, store.Check{Rule: q.Rule, Key: m.Key, Cost: cost, Mode: mode})
		a.Results = append(a.Results, Result{Match: m, Quota: q, settlesCost: m.Settle != nil})
	}
	for m := range a.bannableMatches {
		a.checks = append(a.checks, m.Limit.Ban.NewStatusCheck(m.Key))
	}
	matches := a.evaluation.Matches
	for i := range matches {
		m := &matches[i]
		for _, q := range m.Rates {
			addCheck(m, q, m.Cost, m.Limit.Count != nil || m.Limit.SettlesCost())
		}
		if m.Concurrent != nil && !m.IsAdaptive() {
			addCheck(m, m.Concurrent, 1, true)
		}
	}
	return enforced
}

// setStatus calls setRefusal with the most restrictive enforced refusal, if there is one.
func (a *Admission) setStatus() {
	var refusing *Result
	for i := range a.Results {
		if r := &a.Results[i]; r.isEnforced() && !r.Allowed && (refusing == nil || algorithm.MoreRestrictive(&r.Decision, &refusing.Decision)) {
			refusing = r
		}
	}
	if refusing != nil {
		a.setRefusal(refusing)
	}
}
