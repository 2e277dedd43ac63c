package engine

import (
	"io"
	"slices"
	"strings"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/body"
	"github.com/weir/weir/internal/transport/httpheader"
	"github.com/weir/weir/store"
)

// This file settles an admission whose front end sees the response.

// A settlement is the state of an allowed request that depends on its response.
type settlement struct {
	hasUnsettled    bool
	renewer         *leaseRenewer
	responseStatus  int
	responseHeaders map[string]string // the response headers that a cost expression reads
	tap             *body.Tap
	responseFields  []string // the tap's result
}

// refundCharges refunds the charged results for which filter returns true.
func (a *Admission) refundCharges(filter func(*Result) bool) {
	var batch adjustmentBatch
	for i := range a.Results {
		if r := &a.Results[i]; r.check.Charged && filter(r) {
			batch.addCheck(r, r.check.Adjustment(-r.check.Cost))
			r.check.Charged = false
		}
	}
	a.engine.applyAdjustments(&batch)
}

// isOverLimit reports whether any quota of m was exceeded.
func (a *Admission) isOverLimit(m *policy.Match) bool {
	return slices.ContainsFunc(a.Results, func(r Result) bool { return r.Match == m && !r.Allowed })
}

func (a *Admission) openSettlement() {
	// A shadow limit is charged as it would be if enforced: in full or not at all.
	a.refundCharges(func(r *Result) bool { return !r.isEnforced() && a.isOverLimit(r.Match) })

	var leases []store.Check
	for i := range a.Results {
		switch r := &a.Results[i]; {
		case !r.check.Charged && r.check.Cost > 0:
		case r.isLease():
			leases = append(leases, *r.check)
		case r.Match.Limit.Count != nil || r.settlesCost || r.Quota.Settled != nil:
			r.unsettled, a.hasUnsettled = true, true
		}
	}
	if leases != nil {
		a.renewer = startLeaseRenewer(a.engine.limiter, leases)
	}
}

// ObserveResponse settles every charge that depends only on status and h, before it
// returns, so that the client's next request sees the result. status is 0 if it comes
// after the body, as in gRPC; see SetStatus. If a cost depends on the body,
// ObserveResponse returns a writer that must receive the raw body, and otherwise nil.
func (a *Admission) ObserveResponse(status int, h httpheader.Header) io.Writer {
	if !a.hasUnsettled {
		return nil
	}
	a.responseStatus = status
	for i := range a.Results {
		if r := &a.Results[i]; r.unsettled && r.settlesCost {
			r.Match.Settle.VisitHeaders(func(name string) { a.saveHeader(name, h) })
		}
	}
	a.settleResults(responseStarted, nil)
	needsBody := slices.ContainsFunc(a.Results, func(r Result) bool { return r.unsettled && r.settlesCost && r.Match.Settle.InBody })
	if !needsBody || a.tap != nil {
		return nil
	}
	a.tap = body.NewTap(a.policy.ResponseFields(), h.Get("Content-Type"), h.Get("Content-Encoding"), a.evaluation.MemoryAccount())
	return a.tap
}

func (a *Admission) saveHeader(name string, h httpheader.Header) {
	if a.responseHeaders == nil {
		a.responseHeaders = make(map[string]string)
	}
	a.responseHeaders[name] = strings.Clone(strings.TrimSpace(h.Get(name)))
}

// SetStatus sets the status for Settle, if ObserveResponse was given none.
func (a *Admission) SetStatus(status int) { a.responseStatus = status }

// ObserveFailure settles a request that got no response from the upstream. status is
// the front end's own, or 0 if the client caused the failure. If the request was sent,
// a charge that status does not settle remains. If it was not, every reservation that
// status does not count is refunded.
func (a *Admission) ObserveFailure(status int, sent bool) {
	if a.responseStatus = status; sent {
		a.endSettlement(responseTruncated)
	} else {
		a.endSettlement(requestNotSent)
	}
}

// Settle settles the remaining charges and releases the slots of a request whose response
// is complete. Call it before the last bytes are sent, so that the client's next request
// sees the result. Afterwards the writer from ObserveResponse must not be used.
func (a *Admission) Settle() { a.endSettlement(responseComplete) }

func (a *Admission) endSettlement(stage responseStage) {
	if !a.hasUnsettled && a.renewer == nil {
		return
	}
	if a.tap != nil {
		if a.responseFields = a.tap.End(); stage == responseComplete && a.tap.IsOutOfMemory() {
			stage = responseTruncated // the unread part may have had a higher cost
		}
	}
	var leases []store.Check
	if a.renewer != nil {
		leases = a.renewer.stopRenewals()
	}
	a.settleResults(stage, leases)
	a.settlement = settlement{}
}

// settleResults settles what the response determines at stage, and releases leases.
func (a *Admission) settleResults(stage responseStage, leases []store.Check) {
	var batch adjustmentBatch
	outcome := responseOutcome{stage: stage, status: a.responseStatus, getCost: func(r *Result) (int64, bool) {
		return r.Match.Settle.EvaluateCost(a.responseHeaders, a.responseFields)
	}}
	for i := range a.Results {
		if r := &a.Results[i]; r.unsettled {
			a.engine.settleResult(r, outcome, &batch)
		}
	}
	for i := range leases {
		batch.addCheck(nil, leases[i].Adjustment(-1))
	}
	a.engine.applyAdjustments(&batch)
}
