package engine

import (
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/store"
)

// A UsageObserver receives the meters of the limits that have "notify". Its methods run on a
// request's goroutine, so they must not block, and must not retain the check or its Key.
type UsageObserver interface {
	// ObserveCharge receives a meter's check after a final cost was added to it.
	ObserveCharge(notify *policy.Notify, meter *store.Check)
	// ObserveRefusal receives a meter's check, which may have no result, after its quota refused a request.
	ObserveRefusal(notify *policy.Notify, meter *store.Check)
}

// SetUsageObserver sets the engine's only observer. It must be called before the first decision.
func (e *Engine) SetUsageObserver(observer UsageObserver) { e.usageObserver = observer }

func (e *Engine) reportMeterCharge(limit *policy.Limit, meter *store.Check) {
	switch {
	case limit.Notify == nil:
	case e.usageObserver != nil:
		e.usageObserver.ObserveCharge(limit.Notify, meter)
	case !e.warnedUnobservedUsage.Load() && !e.warnedUnobservedUsage.Swap(true):
		e.log.Warn("notify is ignored in this process; only weir serve sends webhooks", "limit", limit.Name)
	}
}

// reportMeterRefusals passes the meters whose quotas refused the request to the observer.
func (a *Admission) reportMeterRefusals() {
	for i := range a.meters {
		meter := &a.meters[i]
		if meter.Match.Limit.Notify == nil || a.engine.usageObserver == nil {
			continue
		}
		for j := range a.Results {
			if r := &a.Results[j]; r.Match == meter.Match && !r.Allowed && r.Capacity == meter.charge.Rule.Meter.Quota {
				a.engine.usageObserver.ObserveRefusal(meter.Match.Limit.Notify, &meter.charge)
			}
		}
	}
}
