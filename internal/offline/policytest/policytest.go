// Package policytest runs the tests of a policy file through the engine. Each test
// starts from empty counters, uses a fake clock, and sends no HTTP request.
package policytest

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/engine/render"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/transport/httpheader"
)

// StartTime is the initial time of every test. It is a Monday and, in UTC, the start
// of a month and of every window that divides a day.
var StartTime = time.Date(2024, time.January, 1, 0, 0, 0, 0, time.UTC)

// A Report is the outcome of one test.
type Report struct {
	Name     string    `json:"name"`
	Failures []Failure `json:"failures,omitempty"`
}

// A Failure is an expectation that was not met.
type Failure struct {
	Line    int    `json:"line"`
	Message string `json:"message"`
}

// Run runs each of p.Tests on a new memory store.
func Run(p *compiler.File) []Report {
	reports := make([]Report, len(p.Tests))
	for i, test := range p.Tests {
		reports[i] = RunTest(p.Policy, test, func(clock func() time.Time) weir.Store {
			return weir.NewMemoryStore(weir.MemoryOptions{Clock: clock})
		})
	}
	return reports
}

// RunTest runs test on the store that newStore returns, which must be empty and must
// use clock as its time source.
func RunTest(p *policy.Policy, test compiler.Test, newStore func(clock func() time.Time) weir.Store) Report {
	r := &runner{report: Report{Name: test.Name}}
	limiter, _ := weir.New(weir.WithStore(newStore(r.getTime))) // New cannot fail without limits
	r.engine = engine.New(p, limiter, slog.New(slog.DiscardHandler))
	for i := range test.Steps {
		step := &test.Steps[i]
		if r.report.Name == "" && step.Repeat > 0 {
			r.report.Name = step.Request.HTTPMethod + " " + step.Request.RawPath
		}
		r.advanceClock(step.After)
		r.checkExpectations(step, r.sendRequests(step))
	}
	for _, admission := range r.inFlight {
		admission.Finish()
	}
	return r.report
}

type runner struct {
	engine   *engine.Engine
	elapsed  atomic.Int64
	inFlight []*engine.Admission
	report   Report
}

func (r *runner) getTime() time.Time { return StartTime.Add(time.Duration(r.elapsed.Load())) }

// advanceClock advances the fake clock by d and renews the leases of in-flight requests.
func (r *runner) advanceClock(d time.Duration) {
	r.elapsed.Add(int64(d))
	for _, admission := range r.inFlight {
		if d > 0 {
			admission.RenewLeases()
		}
	}
}

// A stepResult aggregates the requests of a step. status, retryAfter and the headers
// are those of the last request.
type stepResult struct {
	allowedCount, refusedCount int
	refusedBy                  map[string]bool
	status                     int
	retryAfter                 time.Duration
	header, requestHeader      http.Header
}

func (r *runner) sendRequests(step *compiler.Step) stepResult {
	result := stepResult{refusedBy: make(map[string]bool)}
	for range step.Repeat {
		admission := r.engine.DecideInput(context.Background(), policy.Input{
			Request: &step.Request, Attributes: step.Attributes, Claims: step.Claims, Verifier: nopVerifier{}, Offline: true,
		})
		result.status, result.retryAfter, result.header = admission.Status, admission.RetryAfter, make(http.Header)
		if admission.Status == 0 {
			result.allowedCount++
			result.status = http.StatusOK
			if response := step.Response; response != nil {
				result.status, result.header = response.Status, response.Header.Clone()
				if tap := admission.ObserveResponse(response.Status, result.header); tap != nil {
					_, _ = tap.Write(response.Body)
				}
			}
		} else {
			result.refusedCount++
			result.refusedBy[cmp.Or(admission.RefusedBy, admission.Reason)] = true
		}
		admission.WriteHeaders(result.header)
		if result.requestHeader = nil; admission.Status == 0 && len(step.Expect.RequestHeader) > 0 {
			result.requestHeader = step.Request.Header.Clone()
			httpheader.ReplaceInMap(result.requestHeader, admission.RequestHeaders(), http.CanonicalHeaderKey)
		}
		if step.InFlight && admission.Status == 0 {
			r.inFlight = append(r.inFlight, admission)
		} else {
			admission.Settle()
			admission.Finish()
		}
	}
	return result
}

// nopVerifier replaces the JWT verifier, which would fetch a key set. Tests supply
// claims directly.
type nopVerifier struct{}

func (nopVerifier) Claims(string) string { return "" }

func (r *runner) checkExpectations(step *compiler.Step, actual stepResult) {
	if step.Repeat == 0 {
		return
	}
	expected, refusedBy := step.Expect, slices.Sorted(maps.Keys(actual.refusedBy))
	addFailure := func(format string, args ...any) {
		r.report.Failures = append(r.report.Failures, Failure{step.Line, fmt.Sprintf(format, args...)})
	}
	refusedBySuffix := ""
	if refusedBy != nil {
		refusedBySuffix = fmt.Sprintf(" (refused by %q)", refusedBy)
	}
	if expected.AllowedCount >= 0 && actual.allowedCount != expected.AllowedCount {
		addFailure("%d of %d were allowed, not %d%s", actual.allowedCount, step.Repeat, expected.AllowedCount, refusedBySuffix)
	}
	if expected.RefusedCount >= 0 && actual.refusedCount != expected.RefusedCount {
		addFailure("%d of %d were refused, not %d%s", actual.refusedCount, step.Repeat, expected.RefusedCount, refusedBySuffix)
	}
	if expected.RefusedBy != "" && !slices.Equal(refusedBy, []string{expected.RefusedBy}) {
		addFailure("expected refusals by %q alone, got %q", expected.RefusedBy, refusedBy)
	}
	if expected.Status >= 0 && actual.status != expected.Status {
		addFailure("the last status was %d, not %d%s", actual.status, expected.Status, refusedBySuffix)
	}
	if expected.RetryAfter >= 0 && render.CeilSeconds(actual.retryAfter) != render.CeilSeconds(expected.RetryAfter) {
		addFailure("the last Retry-After was %d s, not %d", render.CeilSeconds(actual.retryAfter), render.CeilSeconds(expected.RetryAfter))
	}
	for _, name := range slices.Sorted(maps.Keys(expected.Header)) {
		if value := actual.header.Get(name); value != expected.Header.Get(name) {
			addFailure("the last %s was %q, not %q", name, value, expected.Header.Get(name))
		}
	}
	for _, name := range slices.Sorted(maps.Keys(expected.RequestHeader)) {
		switch value := actual.requestHeader.Get(name); {
		case actual.requestHeader == nil:
			addFailure("the last request was refused, so the upstream received no %s%s", name, refusedBySuffix)
		case value == expected.RequestHeader.Get(name):
		case r.engine.Policy().IsSecretRequestHeader(name):
			addFailure("the upstream's last %s, which may be a secret, was not the expected value", name)
		default:
			addFailure("the upstream's last %s was %q, not %q", name, value, expected.RequestHeader.Get(name))
		}
	}
}
