package engine

import (
	"github.com/weir/weir/internal/limiter/metering"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/store"
)

// This file charges meters. A meter holds only final costs: one that is final at admission
// is a check of the decision, and any other is a check of the batch that settles it.

// A meterResult is the Result of a match's meter. It has no Quota and no Decision, and is
// settled even if the match has no other charge, as under "unlimited".
type meterResult struct {
	Result
	// charge is the target of Result.check.
	charge store.Check
}

func (r *Result) isMeter() bool { return r.check.Rule.Meter != nil }

// allResults yields a.Results, and then the results of the meters.
func (a *Admission) allResults(yield func(*Result) bool) {
	for i := range a.Results {
		if !yield(&a.Results[i]) {
			return
		}
	}
	for i := range a.meters {
		if !yield(&a.meters[i].Result) {
			return
		}
	}
}

// isInDecision reports whether meter's check is sent with the decision's.
func (a *Admission) isInDecision(meter *meterResult) bool {
	return a.dryRun || a.isIncurred || !meter.settlesCost && meter.Match.Limit.Count == nil
}

// addMeters fills in a.meters, and appends to a.checks those that are in the decision. They
// follow the quotas, so that a store that takes checks one at a time meters no refusal.
func (a *Admission) addMeters() {
	now := a.engine.limiter.Now()
	for i := range a.evaluation.Matches {
		m := &a.evaluation.Matches[i]
		if charge, ok := a.evaluation.NewMeterCheck(m, now); ok {
			a.meters = append(a.meters, meterResult{Result{Match: m, settlesCost: m.Settle != nil}, charge})
		}
	}
	for i := range a.meters {
		meter := &a.meters[i]
		if meter.check = &meter.charge; a.isInDecision(meter) {
			a.checks = append(a.checks, meter.charge)
		}
	}
}

// readMeterResults copies the results of the checks that addMeters appended.
func (a *Admission) readMeterResults(checks []store.Check) {
	for i := range a.meters {
		if meter := &a.meters[i]; a.isInDecision(meter) {
			meter.charge, checks = checks[0], checks[1:]
		}
	}
}

// openMeterSettlement marks the meters of an admitted request that the decision has not
// charged as unsettled. They include those of a request that was admitted despite a store
// error, because no limit was enforced.
func (a *Admission) openMeterSettlement() {
	for i := range a.meters {
		if meter := &a.meters[i]; meter.charge.Charged {
			a.hasUnrecordedMeters = true
		} else if meter.charge.Cost > 0 || meter.settlesCost {
			meter.unsettled, a.hasUnsettled = true, true
		}
	}
}

// recordChargedMeters calls recordMeterTotal for each meter that the decision has charged.
func (a *Admission) recordChargedMeters() {
	for i := range a.meters {
		if meter := &a.meters[i]; meter.charge.Charged {
			a.engine.recordMeterTotal(meter.Match.Limit, &meter.charge)
		}
	}
}

// settleMeter adds the final cost to the period of the admission.
func (r *Result) settleMeter(cost int64, batch *adjustmentBatch) {
	if cost > 0 {
		batch.addCheck(r, store.Check{Rule: r.check.Rule, Key: r.check.Key, Cost: cost, Mode: store.Force})
	}
}

// recordMeterTotal is called once for each final cost that is added to a meter of limit, on
// the request's goroutine. c.Cost is the amount, c.Usage.Used the new total, c.Rule.Meter
// the period and quota, and c.MeterName() the key's name, which must not be retained.
// If c.Degraded is set, the charge is buffered and the total is this node's estimate.
func (e *Engine) recordMeterTotal(limit *policy.Limit, c *store.Check) {
	if memory := e.limiter.Memory(); memory != nil {
		if count, droppedCount := memory.MeterStats(); droppedCount > 0 && !e.warnedDroppedMeter.Load() && !e.warnedDroppedMeter.Swap(true) {
			e.log.Error("the node holds store.max_keys meters, so new keys and periods are not metered; raise it, or use Redis", "meters", count)
		}
	}
	current := e.current.Load()
	if limit.Index >= len(current.Limits) || current.Limits[limit.Index] != limit { // the policy was reloaded
		if limit = current.Limit(limit.Name); limit == nil {
			return
		}
	}
	current.counters[limit.Index].meteredUnits.Add(uint64(c.Cost))
	e.reportMeterCharge(limit, c)
}

// A pendingMeter is the meter of a pendingCharge. It has the period of the admission, which
// may have ended by the settlement.
type pendingMeter struct {
	store.Meter
	Name []byte `json:"name"`
}

// appendPendingMeters appends a charge for each unsettled meter to charges.
func (a *Admission) appendPendingMeters(charges []pendingCharge) []pendingCharge {
	for i := range a.meters {
		if meter, c := &a.meters[i], &a.meters[i].charge; meter.unsettled {
			charges = append(charges, pendingCharge{
				Limit: meter.Match.Limit.Name, Key: c.CounterKey(), Cost: c.Cost, SettlesCost: meter.settlesCost,
				Meter: &pendingMeter{*c.Rule.Meter, []byte(c.MeterName())},
			})
		}
	}
	return charges
}

func (c *pendingCharge) restoreMeter(limit *policy.Limit) *Result {
	check := &store.Check{Rule: metering.NewRule(c.Meter.Meter), Key: c.Key + string(c.Meter.Name), Cost: c.Cost}
	return &Result{Match: &policy.Match{Limit: limit, Key: c.Key, Cost: c.Cost}, check: check, settlesCost: c.SettlesCost}
}
