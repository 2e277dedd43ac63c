package engine

import (
	"context"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/store"
)

// RecordUsage is DecideInput for a cost that has already been incurred, and is
// charged even beyond the limit. in.Cost must be set: 0 only reads, and a negative
// cost is refunded. The admission is a refusal if the cost exceeded a limit. After a
// store error, the cost is buffered and charged later.
func (e *Engine) RecordUsage(ctx context.Context, in policy.Input) *Admission {
	admission := e.evaluateInput(&in)
	admission.isIncurred = true
	decide := func(ctx context.Context, checks []store.Check) (weir.Decision, error) {
		charges := checks[len(checks)-len(admission.Results)-len(admission.meters):] // the charges follow the ban checks
		for i := range charges {
			c := &charges[i]
			c.Mode, c.ChargedAt = store.Force, store.CurrentWindow
			if *in.Cost <= 0 && c.Cost >= 0 { // the policy has a constant cost
				c.Mode = store.Peek
			}
		}
		decision, err := e.limiter.Decide(ctx, checks)
		for i := range admission.Results {
			if err == nil && admission.Results[i].isEnforced() && e.limiter.FailedClosed(&charges[i]) {
				err = store.ErrUnavailable
			}
		}
		return decision, err
	}
	if admission.Status == 0 && admission.runChecks(context.WithoutCancel(ctx), decide) && *in.Cost >= 0 {
		admission.setStatus()
		admission.recordChargedMeters()
	}
	admission.recordStats()
	return admission
}

// ValidateInput returns the error, if any, that DecideInput would report for the input in.
// It starts the calls for records that are not cached, so that those of several inputs run
// concurrently, and accepts an input that needs one.
func (e *Engine) ValidateInput(in policy.Input) *policy.RequestError {
	in.PrefetchesRecords = true
	admission := e.evaluateInput(&in)
	defer admission.Finish()
	if admission.Status == 0 || admission.IsLookupUnavailable() {
		return nil
	}
	return &policy.RequestError{Status: admission.Status, Message: admission.Reason}
}
