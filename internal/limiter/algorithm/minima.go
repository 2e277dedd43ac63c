package algorithm

import (
	"cmp"
	"math"
	"slices"

	"github.com/weir/weir/store"
)

// This file bounds the refunds to a token bucket.
//
// An exact refund leaves the bucket as if the charge had been smaller from the start.
// That lowers the usage by the refund or by the lowest usage since the charge, whichever is
// less, because the excess has already drained. It also lowers every usage level since the
// charge, which makes overlapping refunds exact.
//
// Usage falls between charges, so its minima are the levels just before them. The
// History of a refundable bucket is a stack of the minima that are <= every later level.

// MaxMinima bounds the size of a bucket's stack of minima. With 31, its History holds 1 KiB.
const MaxMinima = 31

// A level is a bucket's usage: whole tokens and a fraction, as in a State.
type level struct{ used, fraction int64 }

func getLevel(s store.State) level { return level{s.Used, s.Extra} }

func (l level) compare(other level) int {
	return cmp.Or(cmp.Compare(l.used, other.used), cmp.Compare(l.fraction, other.fraction))
}

// subtractLevel returns l minus amount, or 0 if that is negative.
func (p *Params) subtractLevel(l, amount level) level {
	if l.compare(amount) <= 0 {
		return level{}
	}
	if l.fraction < amount.fraction {
		l = level{l.used - 1, l.fraction + p.Period*p.Resolution}
	}
	return level{l.used - amount.used, l.fraction - amount.fraction}
}

// A minimum is the lowest usage since any charge made before end, and not before the end
// of the previous minimum. For a charge after the last minimum, the lowest usage is the
// current usage.
type minimum struct {
	end int64
	level
	// isExact is false if level is only a lower bound.
	isExact bool
}

// RecordBucketCharge updates h for a charge that changed a bucket's state from before to after.
// stored is the state as last written.
func (h *History) RecordBucketCharge(stored, before, after store.State) {
	var buffer [MaxMinima + 1]minimum
	minima := h.loadMinima(buffer[:0], stored, before)
	if len(minima) == 0 || minima[len(minima)-1].end < before.At {
		minima = append(minima, minimum{before.At, getLevel(before), true})
	}
	if len(minima) > MaxMinima {
		minima = mergeClosestMinima(minima)
	}
	h.storeMinima(minima, after)
}

// RefundBucket returns s after a refund of up to amount from the charge made at
// chargedAt. stored is the state as last written. h is nil if the bucket has no history.
func (h *History) RefundBucket(p *Params, stored, s store.State, amount, chargedAt int64) store.State {
	var buffer [MaxMinima + 1]minimum
	minima, refund := h.loadMinima(buffer[:0], stored, s), level{used: amount}
	if first := slices.IndexFunc(minima, func(m minimum) bool { return m.end > chargedAt }); first >= 0 {
		bound := minima[first].level
		if !minima[first].isExact { // the charge's undrained part is a lower bound on the usage
			if used, fraction := p.drainUsage(store.State{Used: amount}, s.At-chargedAt); bound.compare(level{used, fraction}) < 0 {
				bound = level{used, fraction}
			}
		}
		if bound.compare(refund) < 0 {
			refund = bound
		}
		for i := first; i < len(minima); i++ {
			minima[i].level = p.subtractLevel(minima[i].level, refund)
		}
	}
	remaining := p.subtractLevel(getLevel(s), refund)
	s.Used, s.Extra = remaining.used, remaining.fraction
	s.Expires = p.getExpiry(s)
	if h != nil {
		h.storeMinima(removeSupersededMinima(minima, remaining), s)
	}
	return s
}

// removeSupersededMinima removes each minimum that is not below all later ones and current.
// An exact minimum is retained if the next one is an equal lower bound.
func removeSupersededMinima(minima []minimum, current level) []minimum {
	next, first := minimum{level: current, isExact: true}, len(minima)
	for _, m := range slices.Backward(minima) {
		if order := m.compare(next.level); order < 0 || order == 0 && m.isExact && !next.isExact {
			first--
			minima[first], next = m, m
		}
	}
	return minima[first:]
}

// mergeClosestMinima replaces the two adjacent minima that have the smallest ratio with
// the lower of them. It never merges minima[0], which prevents the refund of a charge made
// before a reset.
func mergeClosestMinima(minima []minimum) []minimum {
	closestIndex, minRatio := 1, math.Inf(1)
	for i := 1; i < len(minima)-1; i++ {
		if ratio := float64(minima[i+1].used+1) / float64(minima[i].used+1); ratio < minRatio {
			closestIndex, minRatio = i, ratio
		}
	}
	minima[closestIndex].end, minima[closestIndex].isExact = minima[closestIndex+1].end, false
	return slices.Delete(minima, closestIndex+1, closestIndex+2)
}

// loadMinima appends to dst the minima that are below the usage of current. If h does not
// describe stored, because another writer changed the counter, the usage before that write
// is unknown.
//
// In h.entries, the written state and then each minimum occupy two entries: {time, whole
// tokens} and {1 if exact or else 0, fraction}.
func (h *History) loadMinima(dst []minimum, stored, current store.State) []minimum {
	if h == nil || len(h.entries) < 2 || h.entries[0] != (entry{stored.At, stored.Used}) || h.entries[1].total != stored.Extra {
		dst = append(dst, minimum{end: stored.At})
	} else {
		for i := 2; i+1 < len(h.entries) && len(dst) < MaxMinima; i += 2 {
			wholeEntry, fractionEntry := h.entries[i], h.entries[i+1]
			dst = append(dst, minimum{wholeEntry.at, level{wholeEntry.total, fractionEntry.total}, fractionEntry.at == 1})
		}
	}
	for len(dst) > 0 && dst[len(dst)-1].compare(getLevel(current)) >= 0 {
		dst = dst[:len(dst)-1]
	}
	return dst
}

func (h *History) storeMinima(minima []minimum, written store.State) {
	h.entries = append(h.entries[:0], entry{written.At, written.Used}, entry{1, written.Extra})
	for _, m := range minima {
		fractionEntry := entry{total: m.fraction}
		if m.isExact {
			fractionEntry.at = 1
		}
		h.entries = append(h.entries, entry{m.end, m.used}, fractionEntry)
	}
}
