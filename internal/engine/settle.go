package engine

import (
	"time"

	"github.com/weir/weir/store"
)

// This file is the only settlement path. Every front end describes a request's outcome as a
// responseOutcome, and settleResult converts it to adjustments.

// responseStage is the progress of a request's response.
type responseStage uint8

const (
	// responseStarted means that the body, and for gRPC the status, has not been received
	// yet.
	responseStarted responseStage = iota
	responseComplete
	// responseTruncated means that the request was sent, and its response is absent or
	// partial.
	responseTruncated
	// requestNotSent means that the request never reached the upstream or the handler.
	requestNotSent
)

// A responseOutcome is the observed state of a request's response.
type responseOutcome struct {
	stage responseStage
	// status is 0 if it is not known.
	status int
	// getCost returns the cost that the response has reported for a result so far.
	getCost func(*Result) (cost int64, found bool)
}

// An adjustmentBatch is a list of checks to apply in one store call.
type adjustmentBatch struct {
	checks  []store.Check
	results []*Result // results[i] is updated from checks[i], unless it is nil
}

func (b *adjustmentBatch) addCheck(r *Result, c store.Check) {
	b.checks, b.results = append(b.checks, c), append(b.results, r)
}

// settleResult adds the adjustments for an unsettled result to batch, unless the
// outcome does not determine them yet.
func (e *Engine) settleResult(r *Result, outcome responseOutcome, batch *adjustmentBatch) {
	count, cost := r.Match.Limit.Count, r.check.Cost
	countsByStatus := count != nil && outcome.status != 0
	switch {
	case countsByStatus && count.ResetsOnStatus(outcome.status) && !r.isMeter():
		r.resetUsage(batch)
		return
	case countsByStatus && !count.CountsStatus(outcome.status):
		cost = 0
	case outcome.stage == requestNotSent:
		if r.settlesCost || count != nil && !countsByStatus {
			cost = 0
		}
	case outcome.stage == responseStarted && (count != nil && !countsByStatus || r.settlesCost && r.Match.Settle.InBody):
		return
	case r.settlesCost:
		switch reported, found := outcome.getCost(r); {
		case outcome.stage == responseTruncated: // the missing part of the response may report a higher cost
			cost = max(cost, reported)
		case found:
			cost = reported
		default:
			e.recordMissingCost(r)
		}
	}
	r.settleAtCost(cost, batch)
}

func (r *Result) settleAtCost(cost int64, batch *adjustmentBatch) {
	if r.unsettled = false; r.isMeter() {
		r.settleMeter(cost, batch)
		return
	}
	if delta := cost - r.check.Cost; delta != 0 {
		batch.addCheck(r, r.check.Adjustment(delta))
	}
	if r.Quota.Settled != nil && cost > 0 {
		batch.addCheck(nil, store.Check{Rule: r.Quota.Settled, Key: r.Match.Key, Cost: cost, Mode: store.Force})
	}
}

func (r *Result) resetUsage(batch *adjustmentBatch) {
	r.unsettled = false
	batch.addCheck(r, store.Check{Rule: r.Quota.Rule, Key: r.Match.Key, Mode: store.Clear})
	if r.Quota.Settled != nil {
		batch.addCheck(nil, store.Check{Rule: r.Quota.Settled, Key: r.Match.Key, Mode: store.Clear})
	}
}

// recordMissingCost counts a complete response that reported no cost, once per limit and
// request, and logs a warning at most once a minute per limit.
func (e *Engine) recordMissingCost(r *Result) {
	current := e.current.Load()
	limit := current.Limit(r.Match.Limit.Name)
	isFirstCharge := len(r.Match.Rates) == 0 || r.Quota == r.Match.Rates[0]
	if limit == nil || !isFirstCharge || r.isMeter() && r.check.Rule.Meter.Quota != store.NoQuota {
		return
	}
	counters := current.counters[limit.Index]
	counters.missingCost.Add(1)
	now, last := time.Now().Unix(), counters.lastMissingCostWarning.Load()
	if now-last >= int64(time.Minute.Seconds()) && counters.lastMissingCostWarning.CompareAndSwap(last, now) {
		e.log.Warn("a response reported no cost, so the reserved cost is charged; check cost.settle", "limit", limit.Name)
	}
}

// applyAdjustments applies the batch, and updates its results for the response headers.
func (e *Engine) applyAdjustments(batch *adjustmentBatch) {
	if len(batch.checks) == 0 {
		return
	}
	e.limiter.Adjust(batch.checks)
	for i, r := range batch.results {
		switch c := &batch.checks[i]; {
		case r == nil || e.limiter.FailedClosed(c):
		case r.isMeter() && c.Charged:
			e.recordMeterTotal(r.Match.Limit, c)
		default:
			r.check.Now, r.check.Usage = c.Now, c.Usage
			adjusted := c.Decision()
			r.Remaining, r.ResetAfter = adjusted.Remaining, adjusted.ResetAfter
		}
	}
}
