package algorithm

import "github.com/weir/weir/store"

// maxEstimatedEntries bounds the size of an estimated history.
const maxEstimatedEntries = 16

// UsesHistory reports whether a counter of rule has a [History] in addition to its State.
func UsesHistory(rule *store.Rule) bool {
	return rule.Params.Kind == store.SlidingLog || rule.Refundable && rule.Params.Kind == store.TokenBucket
}

// EstimateHistory returns a history for a counter of which only the state s is known.
// A log's state has the times of its oldest and newest charges, and the history
// spreads the usage evenly between them. A bucket's history is empty.
func EstimateHistory(p *Params, s store.State) *History {
	if p.Kind != store.SlidingLog {
		return new(History)
	}
	h := &History{isEstimate: true}
	newest := s.Expires - p.Period
	oldest, count := min(s.Extra, newest), min(s.Used, maxEstimatedEntries)
	for i, total := int64(0), int64(0); i < count; i++ {
		at := newest - (newest-oldest)/max(count-1, 1)*(count-1-i)
		cost := (s.Used - total) / (count - i)
		h.Charge(p, store.State{At: at, Used: total}, cost)
		total += cost
	}
	return h
}

// RefundEstimate is Refund for a history that may be an estimate, whose entries do
// not have the charges' real times. For an estimate, the part of amount that is not in the
// entry at chargedAt is subtracted from the oldest entries that have not expired at now.
func (h *History) RefundEstimate(p *Params, amount, chargedAt, now int64) {
	usedBefore := h.Read(p, now, 0).Used
	h.Refund(p, amount, chargedAt)
	for h.isEstimate {
		s := h.Read(p, now, -MaxUsed) // within any limit, so that Extra is the oldest charge
		unrefunded := amount - (usedBefore - s.Used)
		if unrefunded <= 0 || s.Used == 0 {
			return
		}
		h.Refund(p, unrefunded, s.Extra)
	}
}
