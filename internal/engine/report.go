package engine

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/store"
)

// This file reads meters, for operators and for a client at usage_path.

// Usage is one key's settled usage of a metered limit in one period.
type Usage struct {
	Limit string `json:"limit"`
	// Key is the result of [policy.DecodeMeterName].
	Key  []string `json:"key"`
	Used int64    `json:"used"`
	// Quota is nil for an unlimited key.
	Quota       *int64    `json:"quota"`
	PeriodStart time.Time `json:"period_start"`
	PeriodEnd   time.Time `json:"period_end"`
}

// A UsageReport is the JSON response that has usage.
type UsageReport struct {
	Usage []Usage `json:"usage"`
	// NextCursor is empty unless another page follows.
	NextCursor string `json:"next_cursor,omitempty"`
}

// NewUsage returns the usage of the meter with the given name.
func NewUsage(meter *store.Meter, name string, used int64) Usage {
	usage := Usage{
		Limit: meter.Limit, Key: policy.DecodeMeterName(name), Used: used,
		PeriodStart: time.UnixMicro(meter.Start).UTC(), PeriodEnd: time.UnixMicro(meter.End).UTC(),
	}
	if meter.Quota != store.NoQuota {
		usage.Quota = new(meter.Quota)
	}
	return usage
}

// ListUsage returns a page of the meters that query selects, sorted by key. An error other
// than store.ErrInvalidCursor wraps store.ErrUnavailable.
func (e *Engine) ListUsage(ctx context.Context, query store.MeterQuery) (UsageReport, error) {
	page, err := e.limiter.ListMeters(ctx, query)
	if err != nil && !errors.Is(err, store.ErrInvalidCursor) {
		err = fmt.Errorf("%w: %w", store.ErrUnavailable, err)
	}
	report := UsageReport{Usage: make([]Usage, len(page.Readings)), NextCursor: page.NextCursor}
	for i := range page.Readings {
		reading := &page.Readings[i]
		report.Usage[i] = NewUsage(&reading.Meter, reading.Name, reading.Used)
	}
	slices.SortFunc(report.Usage, func(a, b Usage) int {
		return cmp.Or(slices.Compare(a.Key, b.Key), a.PeriodStart.Compare(b.PeriodStart))
	})
	return report, err
}

// IsUsageRequest returns [policy.Evaluation.IsUsageRequest] for the request.
func (a *Admission) IsUsageRequest() bool { return a.evaluation.IsUsageRequest }

// ReportUsage sets Status and Body to the response to an allowed usage request, and settles
// the request as one that reached no upstream.
func (a *Admission) ReportUsage(ctx context.Context) {
	a.setUsageResponse(WithoutCancelIfActive(ctx))
	a.ObserveFailure(a.Status, false)
}

func (a *Admission) setUsageResponse(ctx context.Context) {
	matches, requestErr := a.evaluation.MatchMeteredLimits()
	if requestErr != nil {
		a.failEvaluation(requestErr)
		return
	}
	var checks []store.Check
	for i, now := 0, a.engine.limiter.Now(); i < len(matches); i++ {
		if c, ok := a.evaluation.NewMeterCheck(&matches[i], now); ok {
			checks = append(checks, c)
		}
	}
	decision, err := a.engine.limiter.DryRun(ctx, checks)
	if decision.Degraded { // the fallback lacks the other nodes' usage
		err = store.ErrUnavailable
	}
	if err != nil {
		a.failWithError(err)
		return
	}
	report := UsageReport{Usage: make([]Usage, len(checks))}
	for i := range checks {
		c := &checks[i]
		report.Usage[i] = NewUsage(c.Rule.Meter, c.MeterName(), c.Usage.Used)
	}
	a.Status = http.StatusOK
	a.Body, _ = json.Marshal(report) // fails only for a year above 9999
}

// findUsage returns the usage that a dry run read for m, or nil.
func (a *Admission) findUsage(m *policy.Match) *Usage {
	for i := range a.meters {
		if c := &a.meters[i].charge; a.meters[i].Match == m && c.Now != 0 && !c.Degraded {
			return new(NewUsage(c.Rule.Meter, c.MeterName(), c.Usage.Used))
		}
	}
	return nil
}
