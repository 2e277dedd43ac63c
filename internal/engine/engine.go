// Package engine admits and settles requests. It evaluates a policy, charges the
// matching limits, and adjusts those charges once the response is known.
//
// Every front end calls the engine instead of the limiter. A request is charged
// atomically to all of its enforced limits, and is settled under the policy that
// admitted it, even across a reload.
package engine

import (
	"context"
	"log/slog"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/control/overrides"
	"github.com/weir/weir/internal/limiter"
	"github.com/weir/weir/internal/overload"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/jwtauth"
	"github.com/weir/weir/internal/policy/record"
)

// An Engine applies a policy with a limiter. It is safe for concurrent use.
type Engine struct {
	limiter         *limiter.Limiter
	log             *slog.Logger
	workerSemaphore chan struct{} // one element for each running batch worker
	usageObserver   UsageObserver // nil unless the process sends webhooks

	scheduler     *overload.Scheduler
	detachedSlots slotRegistry

	policyMu  sync.Mutex
	overrides []overrides.Override // guarded by policyMu
	current   atomic.Pointer[activePolicy]

	requestCounts            [outcomeCount]atomic.Uint64
	warnedUntrustedHeader    atomic.Bool
	warnedUnconfiguredHeader atomic.Bool
	warnedDroppedMeter       atomic.Bool
	warnedUnobservedUsage    atomic.Bool
	tracksKeys               atomic.Bool
}

// An activePolicy is a policy and the derived state that is swapped atomically with it.
type activePolicy struct {
	*policy.Policy
	overrides    *policy.OverrideSet
	verifier     *jwtauth.Verifier
	recordCaches *record.CacheSet
	counters     []*limitCounters // indexed by Limit.Index
}

// New returns an engine. lim does not need any configured limits.
func New(p *policy.Policy, lim *weir.Limiter, log *slog.Logger) *Engine {
	e := &Engine{limiter: limiter.Unwrap(lim), log: log, scheduler: overload.NewScheduler(), workerSemaphore: make(chan struct{}, maxWorkers)}
	e.detachedSlots.limiter = e.limiter
	e.current.Store(&activePolicy{Policy: new(policy.Policy)})
	e.SetPolicy(p)
	return e
}

// SetPolicy replaces the policy. Requests in flight finish under the previous policy.
// Usage is unaffected, and statistics are preserved by limit name.
func (e *Engine) SetPolicy(p *policy.Policy) {
	e.policyMu.Lock()
	defer e.policyMu.Unlock()
	previousPolicy, next := e.current.Load(), &activePolicy{Policy: p, overrides: overrides.Compile(p, e.overrides)}
	counters := make(map[string]*limitCounters)
	for _, l := range previousPolicy.Limits {
		counters[l.Name] = previousPolicy.counters[l.Index]
	}
	for _, l := range p.Limits {
		if counters[l.Name] == nil {
			counters[l.Name] = new(limitCounters)
		}
		if remote := e.limiter.Distributed(); remote != nil && l.IsGlobal() {
			remote.JoinTrafficSharing(l.Name)
		} else if remote != nil && l.Ban != nil {
			remote.StartReplication()
		}
		next.counters = append(next.counters, counters[l.Name])
	}
	switch {
	case reflect.DeepEqual(p.JWT, previousPolicy.JWT): // preserves the cached JWKS, in case the issuer is unavailable
		next.verifier = previousPolicy.verifier
	case p.JWT != nil:
		next.verifier = jwtauth.NewVerifier(*p.JWT, e.log)
	}
	next.recordCaches = record.NewCacheSet(p.Services, previousPolicy.recordCaches, e.log)
	e.scheduler.SetMaxWaiters(p.MaxWaiters)
	e.current.Store(next)
}

// Policy returns the current policy.
func (e *Engine) Policy() *policy.Policy { return e.current.Load().Policy }

// Limiter returns the engine's limiter.
func (e *Engine) Limiter() *limiter.Limiter { return e.limiter }

// Decide charges the request atomically to every limit that matches it. The caller
// must call Wait and then Finish on the result.
func (e *Engine) Decide(ctx context.Context, r policy.Request) *Admission {
	return e.DecideInput(ctx, policy.Input{Request: r})
}

// DecideInput is Decide with supplied attributes, a cost or other inputs.
func (e *Engine) DecideInput(ctx context.Context, in policy.Input) *Admission {
	in.DefersLargeBody = true
	admission := e.evaluateInput(&in)
	if admission.evaluation.IsBodyDeferred {
		if ctx := WithoutCancelIfActive(ctx); admission.isRefusedWithoutBody(ctx) {
			admission.applyResults(ctx)
			return admission
		}
		admission.Finish()
		in.DefersLargeBody = false
		admission = e.evaluateInput(&in)
	}
	admission.decide(WithoutCancelIfActive(ctx), in.Offline)
	return admission
}

func (a *Admission) decide(ctx context.Context, isOffline bool) {
	if a.policy.HasQueues && a.collectClaims(isOffline) {
		a.decideWithQueues(ctx)
		return
	}
	a.queryStore(ctx)
	a.applyResults(ctx)
}

// isRefusedWithoutBody dry-runs the limits that do not depend on the deferred body. A
// refusal charges nothing, so the results of a dry run that refuses are final.
func (a *Admission) isRefusedWithoutBody(ctx context.Context) bool {
	if slices.ContainsFunc(a.evaluation.Matches, func(m policy.Match) bool { return m.Mode == policy.Enforce }) {
		a.runChecks(ctx, a.engine.limiter.DryRun)
	}
	return a.hasFinalRefusal()
}

// WithoutCancelIfActive returns ctx if ctx is done, and otherwise a context that is
// never cancelled. A started decision is charged despite cancellation and is bounded
// by the store's timeout, and selecting on ctx takes a lock that requests may share.
func WithoutCancelIfActive(ctx context.Context) context.Context {
	if ctx.Err() != nil {
		return ctx
	}
	return context.Background()
}

// DryRun returns the same result as DecideInput, without charging or recording statistics.
func (e *Engine) DryRun(ctx context.Context, in policy.Input) *Admission {
	admission := e.evaluateInput(&in)
	admission.dryRun = true
	admission.decide(ctx, in.Offline)
	return admission
}

func (e *Engine) newAdmission() *Admission {
	admission := admissionPool.Get().(*Admission)
	admission.engine, admission.policy = e, e.current.Load()
	return admission
}

func (e *Engine) evaluateInput(in *policy.Input) *Admission {
	admission := e.newAdmission()
	in.Overrides, in.RecordCaches = admission.policy.overrides, admission.policy.recordCaches
	if in.Verifier == nil && admission.policy.verifier != nil {
		in.Verifier = admission.policy.verifier
	}
	err := admission.evaluation.Run(admission.policy.Policy, in)
	admission.Route, admission.Client, admission.PeerTrusted = admission.evaluation.Route, admission.evaluation.Client, admission.evaluation.PeerTrusted
	if err != nil {
		admission.failEvaluation(err)
	}
	e.warnOfIgnoredClientHeader(admission)
	return admission
}
