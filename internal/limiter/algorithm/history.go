package algorithm

import (
	"slices"
	"sort"

	"github.com/weir/weir/store"
)

// History holds the charges of a sliding log. Each entry has a running total, so a
// charge of any cost is one entry and every query is a binary search. The zero
// History is empty.
//
// For a refundable token bucket it holds usage minima instead; see minima.go.
type History struct {
	// entries[base] has expired, and is kept for its total. The entries before it
	// are unused.
	entries []entry
	base    int
	// isEstimate is set by EstimateHistory.
	isEstimate bool
}

type entry struct{ at, total int64 }

// Read returns the log's state at now, for a check of cost.
func (h *History) Read(p *Params, now, cost int64) store.State {
	if len(h.entries) == 0 {
		return store.State{At: now, Expires: now}
	}
	newest := h.entries[len(h.entries)-1]
	now = max(now, newest.at)
	if now >= newest.at+p.Period {
		return store.State{At: now, Expires: now}
	}
	oldest := h.findFirstAfter(now - p.Period)
	expiredTotal := h.entries[oldest-1].total
	usedUnits := newest.total - expiredTotal

	liveEntries := h.entries[oldest:]
	blockingIndex := 0
	if excess := min(usedUnits+min(cost, MaxUsed)-p.Capacity, usedUnits); excess > 1 {
		blockingIndex = sort.Search(len(liveEntries), func(i int) bool { return liveEntries[i].total-expiredTotal >= excess })
	}
	return store.State{At: now, Expires: newest.at + p.Period, Used: usedUnits, Extra: liveEntries[blockingIndex].at}
}

// Charge records a positive cost, given the state that Read just returned.
func (h *History) Charge(p *Params, s store.State, cost int64) {
	if s.Used == 0 || len(h.entries) == 0 {
		h.entries, h.base = append(h.entries[:0], entry{}), 0
	} else {
		h.base = h.findFirstAfter(s.At-p.Period) - 1
	}
	at, newest := p.getLogTime(s.At), &h.entries[len(h.entries)-1]
	total := newest.total + min(cost, MaxUsed-s.Used)
	if len(h.entries) > 1 && newest.at == at {
		newest.total = total
		return
	}
	h.compact()
	h.entries = append(h.entries, entry{at, total})
}

// Refund subtracts up to amount from the entry for chargedAt, if h has one.
func (h *History) Refund(p *Params, amount, chargedAt int64) {
	if len(h.entries) == 0 {
		return
	}
	at := p.getLogTime(chargedAt)
	i := h.findFirstAfter(at - 1)
	if i == len(h.entries) || h.entries[i].at != at {
		return
	}
	chargedUnits := h.entries[i].total - h.entries[i-1].total
	amount = min(amount, chargedUnits)
	for j := i; j < len(h.entries); j++ {
		h.entries[j].total -= amount
	}
	if amount == chargedUnits {
		h.entries = slices.Delete(h.entries, i, i+1)
	}
	if len(h.entries) == h.base+1 {
		h.entries, h.base = h.entries[:0], 0
	}
}

// findFirstAfter returns the index of the first charge made after t.
func (h *History) findFirstAfter(t int64) int {
	first := h.base + 1
	charges := h.entries[first:]
	if len(charges) > 0 && charges[0].at > t {
		return first
	}
	return first + sort.Search(len(charges), func(i int) bool { return charges[i].at > t })
}

// compact reuses the memory of expired entries, and frees it after a burst.
func (h *History) compact() {
	retainedEntries := h.entries[h.base:]
	switch {
	case cap(h.entries) > 8*len(retainedEntries)+8:
		h.entries, h.base = slices.Clone(retainedEntries), 0
	case h.base >= len(retainedEntries):
		h.entries, h.base = append(h.entries[:0], retainedEntries...), 0
	}
}
