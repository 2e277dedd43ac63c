package engine

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/weir/weir/internal/engine/render"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/transport/httpheader"
	"github.com/weir/weir/store"
)

// setError sets the response of a request that no limit has decided.
func (a *Admission) setError(outcome Outcome, status int, reason string) {
	a.outcome, a.Status, a.Reason = outcome, status, reason
	a.Body = render.AppendBody(a.Body[:0], status, "", reason, 0)
}

// failRetryable sets a 503 with a Retry-After of one second.
func (a *Admission) failRetryable(outcome Outcome, reason string) {
	a.setError(outcome, http.StatusServiceUnavailable, reason)
	a.RetryAfter = time.Second
}

// failEvaluation sets the response for an error from the policy.
func (a *Admission) failEvaluation(err *policy.RequestError) {
	switch {
	case err == policy.ErrLookupUnavailable:
		a.failRetryable(Unavailable, err.Message)
	case err.Status == http.StatusServiceUnavailable:
		a.failRetryable(Overloaded, err.Message)
	default:
		a.setError(Invalid, err.Status, err.Message)
	}
}

// failWithError sets the response for an error from the limiter.
func (a *Admission) failWithError(err error) {
	switch {
	case errors.Is(err, store.ErrOverloaded):
		a.failRetryable(Overloaded, "the rate limiter is overloaded")
	case errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded):
		a.failRetryable(Abandoned, "the request ended before it was decided")
	case errors.Is(err, store.ErrUnavailable), errors.Is(err, store.ErrClosed):
		a.failRetryable(Unavailable, "the rate limit store is unavailable")
	default:
		a.setError(Invalid, http.StatusInternalServerError, err.Error())
	}
}

// setRefusal sets the response of a request that r refused.
func (a *Admission) setRefusal(r *Result) {
	limit := r.Match.Limit
	a.outcome, a.refusingLimit, a.delay = Refused, limit, 0
	a.Status, a.RefusedBy = limit.Refusal.Status, limit.Name
	switch {
	case !r.Never:
		a.RetryAfter = max(r.RetryAfter, time.Microsecond)
	case r.Capacity == 0:
		a.Reason = "the limit admits no requests"
	default:
		a.Reason = fmt.Sprintf("a cost of %d can never fit the capacity of %d", r.check.Cost, r.Capacity)
	}
	a.Body = render.AppendRefusalBody(a.Body[:0], limit, a.Reason, a.RetryAfter)
}

// Policy returns the policy that decided the request.
func (a *Admission) Policy() *policy.Policy { return a.policy.Policy }

// Request returns the request that was decided.
func (a *Admission) Request() policy.Request { return a.evaluation.Request() }

// RefusingLimit returns the limit that RefusedBy names, or nil.
func (a *Admission) RefusingLimit() *policy.Limit { return a.refusingLimit }

// WriteHeaders adds the admission's headers to h, which already has the upstream's
// headers if the response is forwarded.
func (a *Admission) WriteHeaders(h httpheader.Header) { a.writeHeaders(h, false) }

// WriteHeadersNoCopy is WriteHeaders with values that are valid only until Finish.
// It does not allocate, except to expand a template in "on_exceeded.headers".
func (a *Admission) WriteHeadersNoCopy(h httpheader.Header) { a.writeHeaders(h, true) }

// Headers returns the admission's headers as a list, which is valid until Finish.
func (a *Admission) Headers() httpheader.List {
	a.headers = a.headers[:0]
	a.WriteHeadersNoCopy(&a.headers)
	return a.headers
}

func (a *Admission) writeHeaders(h httpheader.Header, noCopy bool) {
	quotas := a.quotaHeaders.Quotas[:0]
	for i := range a.Results {
		if r := &a.Results[i]; r.isEnforced() && r.Match.Limit.Headers {
			quotas = append(quotas, render.Quota{Quota: r.Quota, Decision: &r.Decision, Check: r.check})
		}
	}
	a.quotaHeaders.Quotas = quotas
	a.quotaHeaders.Write(h, a.policy.Policy, noCopy)
	if a.Status != 0 {
		a.quotaHeaders.WriteRefusal(h, a.refusingLimit, a.RetryAfter, noCopy)
	}
}
