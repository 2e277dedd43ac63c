// Package algorithm implements the state transitions of the four algorithms, and
// computes decisions from their states.
//
// All arithmetic is on integers, with times in microseconds since the Unix epoch.
// Every stored number is below 2⁵³, so Lua's doubles represent it exactly. The
// transitions are also implemented in redisstore/lua/check.lua, in sections of the same
// names; wait times and decisions are computed only here.
package algorithm

import (
	"math"
	"math/bits"

	"github.com/weir/weir/store"
)

const (
	// MaxOperand bounds Period×Resolution.
	MaxOperand = 1 << 52
	// MaxRate bounds Rate. Rounding up adds twice the rate to a Period.
	MaxRate = 1 << 50
	// MaxUsed bounds State.Used. The part of a charge that exceeds MaxUsed is discarded.
	MaxUsed = 1 << 47
	// MaxLifetime bounds how long usage is kept: 100 years.
	MaxLifetime = 100 * 365 * 24 * 3600 * 1e6
)

// Params adds the algorithms' methods to [store.Params].
type Params store.Params

// ParamsAt returns the parameters of rule that apply at now.
func ParamsAt(rule *store.Rule, now int64) *Params { return (*Params)(rule.ParamsAt(now)) }

// Advance returns s as of now. If now is before s.At, it uses s.At instead.
func (p *Params) Advance(s store.State, now int64) store.State {
	now = max(now, s.At)
	if now >= s.Expires {
		return store.State{At: now, Expires: now}
	}
	switch p.Kind {
	case store.TokenBucket:
		s.Used, s.Extra = p.drainUsage(s, now-s.At)
		if s.Used < 0 {
			return store.State{At: now, Expires: now}
		}
	case store.FixedWindow:
		if p.isAnchored() {
			if s.Extra < p.getWindowStart(now) {
				return store.State{At: now, Expires: now}
			}
			s.Expires = p.GetWindowEnd(now)
		}
	case store.SlidingCounter:
		if s.At < p.GetWindowEnd(now)-p.Period {
			s.Used, s.Extra = 0, s.Used
		}
	}
	s.At = now
	return s
}

// InUse returns the units that count against the capacity, rounded up.
func (p *Params) InUse(s store.State) int64 {
	if p.Kind == store.TokenBucket { // a separate branch, so that this method is inlined
		return s.Used + min(s.Extra, 1)
	}
	return p.getWindowUsage(s)
}

func (p *Params) getWindowUsage(s store.State) int64 {
	if p.Kind == store.SlidingCounter {
		weightedUnits, remainder := mulDiv(s.Extra, p.GetWindowEnd(s.At)-s.At, p.Period)
		return s.Used + weightedUnits + min(remainder, 1)
	}
	return s.Used
}

// Available returns the units that may be charged. It is negative if usage exceeds
// the capacity.
func (p *Params) Available(s store.State) int64 {
	if p.MaxDelay > 0 {
		s.Used, s.Extra = p.drainUsage(s, p.MaxDelay)
	}
	return p.Capacity - p.InUse(s)
}

// WithinLimit reports whether a charge of cost is within the limit.
func (p *Params) WithinLimit(s store.State, cost int64) bool {
	return cost <= p.Capacity && cost <= p.Available(s)
}

// Charge adds a positive cost to s, even if the usage then exceeds the limit.
func (p *Params) Charge(s store.State, cost int64) store.State {
	if s.Used == 0 {
		switch p.Kind {
		case store.FixedWindow:
			s.Extra = s.At
		case store.SlidingLog:
			s.Extra = p.getLogTime(s.At)
		}
	}
	s.Used += min(cost, MaxUsed-s.Used)
	s.Expires = p.getExpiry(s)
	return s
}

// Refund subtracts amount from a charge made at chargedAt. A window is refunded only
// for charges made in it. A log is refunded through its History. A bucket is refunded the
// whole amount; [History.RefundBucket] excludes the part that has already drained.
func (p *Params) Refund(s store.State, amount, chargedAt int64) store.State {
	switch p.Kind {
	case store.TokenBucket:
		if s.Used -= amount; s.Used < 0 {
			s.Used, s.Extra = 0, 0
		}
	case store.FixedWindow:
		if chargedAt >= s.Extra {
			s.Used = max(s.Used-amount, 0)
		}
	case store.SlidingCounter:
		switch start := p.GetWindowEnd(s.At) - p.Period; {
		case chargedAt >= start:
			s.Used = max(s.Used-amount, 0)
		case chargedAt >= start-p.Period:
			s.Extra = max(s.Extra-amount, 0)
		}
	}
	s.Expires = p.getExpiry(s)
	return s
}

// getExpiry returns the time from which s is equivalent to the zero State.
func (p *Params) getExpiry(s store.State) int64 {
	switch {
	case p.Kind == store.TokenBucket:
		return s.At + p.getDrainTime(s.Used, s.Extra)
	case p.Kind == store.SlidingCounter && s.Used > 0:
		return p.GetWindowEnd(s.At) + p.Period
	case p.Kind == store.SlidingCounter && s.Extra > 0, p.Kind == store.FixedWindow && s.Used > 0:
		return p.GetWindowEnd(s.At)
	case p.Kind == store.SlidingLog:
		return p.getLogTime(s.At) + p.Period
	}
	return s.At
}

// drainUsage returns a bucket's usage after elapsed microseconds. It may be negative.
func (p *Params) drainUsage(s store.State, elapsed int64) (usedUnits, fraction int64) {
	wholeTokens, remainder := mulDiv(elapsed, p.Rate, p.Period)
	usedUnits, fraction = s.Used-wholeTokens, s.Extra-remainder*p.Resolution
	if fraction < 0 {
		usedUnits, fraction = usedUnits-1, fraction+p.Period*p.Resolution
	}
	return usedUnits, fraction
}

// getDrainTime returns the time in which a bucket drains usedUnits and fraction,
// rounded up.
func (p *Params) getDrainTime(usedUnits, fraction int64) int64 {
	perMicrosecond := uint64(p.Rate * p.Resolution) // in fraction units, so that one division suffices
	hi, lo := bits.Mul64(uint64(usedUnits), uint64(p.Period*p.Resolution))
	lo, carry := bits.Add64(lo, uint64(fraction)+perMicrosecond-1, 0)
	if hi += carry; hi >= perMicrosecond {
		return MaxLifetime
	}
	duration, _ := bits.Div64(hi, lo, perMicrosecond)
	return int64(min(duration, MaxLifetime))
}

// GetWindowEnd returns the end of the window that contains t.
func (p *Params) GetWindowEnd(t int64) int64 {
	offset := (t - p.WindowOffset) % p.Period
	if offset < 0 {
		offset += p.Period
	}
	return t - offset + p.Period
}

func (p *Params) getLogTime(t int64) int64 { return t - t%p.Resolution }

// mulDiv returns a×b/c and its remainder, for a, b ≥ 0 and c > 0. The quotient is
// capped at 2⁶², far above any usage or lifetime, so that sums cannot overflow.
func mulDiv(a, b, c int64) (quotient, remainder int64) {
	const maxQuotient = math.MaxInt64 / 2
	hi, lo := bits.Mul64(uint64(a), uint64(b))
	switch {
	case hi >= uint64(c):
		return maxQuotient, 0
	case hi == 0 && lo < uint64(c): // a division is the slowest step of a decision
		return 0, int64(lo)
	case c == 1:
		return int64(min(lo, maxQuotient)), 0
	}
	q, p := bits.Div64(hi, lo, uint64(c))
	return int64(min(q, maxQuotient)), int64(p)
}
