package algorithm

import "github.com/weir/weir/store"

// RetryAt returns the earliest time at which cost is within the limit, assuming no
// other charges. cost must exceed the units available and not exceed the capacity.
//
// For a log, s must have been read for the same cost.
func (p *Params) RetryAt(s store.State, cost int64) int64 {
	return min(p.getTimeAtUsage(s, p.Capacity-cost)-p.MaxDelay, s.Expires)
}

// NextRefillAt returns the earliest time at which more units are available than in
// s, or s.At if none are in use. For a log, s must have been read for a cost that
// was within the limit.
func (p *Params) NextRefillAt(s store.State) int64 {
	level := min(p.InUse(s), p.Capacity) - 1
	if level < 0 {
		return s.At
	}
	return min(p.getTimeAtUsage(s, level), s.Expires)
}

// ReadyAt returns the time at which the last request charged to s may proceed. It is after
// s.At only if p.MaxDelay > 0.
func (p *Params) ReadyAt(s store.State) int64 {
	if p.MaxDelay == 0 || p.InUse(s) <= p.Capacity {
		return s.At
	}
	return p.getTimeAtUsage(s, p.Capacity)
}

// getTimeAtUsage returns the time at which InUse, now above level, falls to level.
func (p *Params) getTimeAtUsage(s store.State, level int64) int64 {
	switch p.Kind {
	case store.TokenBucket:
		return s.At + p.getDrainTime(s.Used-level, s.Extra)
	case store.SlidingCounter:
		end, previous, budget := p.GetWindowEnd(s.At), s.Extra, level-s.Used
		if budget < 0 { // s.Used exceeds level, so the result is in the next window
			end, previous, budget = end+p.Period, s.Used, level
		}
		overlap, _ := mulDiv(budget, p.Period, previous)
		return end - overlap
	case store.SlidingLog:
		return s.Extra + p.Period
	}
	return s.Expires
}
