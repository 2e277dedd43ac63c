package memstore

import (
	"github.com/weir/weir/internal/limiter/algorithm"
	"github.com/weir/weir/store"
)

// An entry is a counter that a decision has locked.
type entry struct {
	slot    *slot // nil if the counter is not in the table
	score   evictionScore
	history *algorithm.History
}

// readUsage applies c's refund or reset, and sets its result to the usage at now.
func (e *entry) readUsage(c *store.Check, now int64) {
	params := algorithm.ParamsAt(c.Rule, now)
	refund, cost := c.Amounts()
	var usage store.State
	switch {
	case e.slot == nil || c.Mode == store.Clear:
		usage = params.Advance(usage, now)
	case params.Kind == store.SlidingLog:
		if refund > 0 {
			e.history.RefundEstimate(params, refund, c.ChargedAt, now)
		}
		usage = e.history.Read(params, now, cost)
	default:
		usage = params.Advance(e.slot.usage, now)
		if refund > 0 && params.Kind == store.TokenBucket {
			usage = e.history.RefundBucket(params, e.slot.usage, usage, refund, c.ChargedAt)
			e.slot.usage = usage // must match the updated history, since a Renew charges next
		} else if refund > 0 {
			usage = params.Refund(usage, refund, c.ChargedAt)
		}
	}
	c.WithinLimit, c.Charged, c.Degraded, c.Now, c.Usage = params.WithinLimit(usage, cost), false, false, now, usage
}

// writeUsage charges c according to its mode, and unlocks the slot.
func (e *entry) writeUsage(c *store.Check, allowed bool) {
	params := algorithm.ParamsAt(c.Rule, c.Now)
	refund, cost := c.Amounts()
	switch {
	case c.Mode == store.ChargeAvailable:
		cost = min(cost, params.Capacity-params.InUse(c.Usage))
	case c.Mode == store.Peek, c.Mode == store.Clear, c.Mode.IsConditional() && (!allowed || !c.WithinLimit):
		cost = 0
	}

	if cost > 0 {
		charged := params.Charge(c.Usage, cost)
		if algorithm.UsesHistory(c.Rule) {
			e.recordCharge(params, c.Usage, charged, cost)
		}
		c.Usage, c.Charged = charged, true
	}
	changed := c.Charged || refund > 0 || c.Mode == store.Clear || e.slot != nil && c.Mode != store.Peek && params.IsRealigned(e.slot.usage, c.Usage)
	if changed {
		e.score = computeScore(params, c.Usage)
	}
	if e.slot == nil {
		return
	}
	if changed {
		e.slot.usage = c.Usage
	} else if !c.WithinLimit && c.Mode.IsConditional() {
		e.score = e.score.withRefusal(params, e.slot.usage, c.Usage, c.Cost)
	}
	e.slot.unlock(e.score)
}

// recordCharge adds to the history a charge of cost, which changed the usage from before to after.
func (e *entry) recordCharge(params *algorithm.Params, before, after store.State, cost int64) {
	if e.history == nil {
		e.history = new(algorithm.History)
	}
	switch {
	case params.Kind == store.SlidingLog:
		e.history.Charge(params, before, cost)
	case e.slot == nil:
		e.history.RecordBucketCharge(store.State{}, before, after)
	default:
		e.history.RecordBucketCharge(e.slot.usage, before, after)
	}
}

// applyChecks decides checks[i] on entries[i], and unlocks the entries.
func applyChecks(checks []store.Check, entries []entry, now int64) {
	for i := range checks {
		entries[i].readUsage(&checks[i], now)
	}
	allowed := store.AllAllowed(checks)
	for i := range checks {
		entries[i].writeUsage(&checks[i], allowed)
	}
}
