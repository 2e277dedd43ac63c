package algorithm

import (
	"math/bits"
	"time"

	"github.com/weir/weir/store"
)

// Interpret returns the decision of the check c, whose CheckResult must be set.
func Interpret(c *store.Check) (d store.Decision) {
	FillDecision(&d, c)
	return d
}

// FillDecision writes the result of Interpret(c) to d, which must be zero. Copying a Decision would
// be a tenth of the cost of a decision in memory.
func FillDecision(d *store.Decision, c *store.Check) {
	p := ParamsAt(c.Rule, c.Now)
	d.Allowed, d.Degraded = c.WithinLimit, c.Degraded
	d.Limit, d.Capacity = c.Rule.Name, c.Rule.Capacity()
	d.Remaining = max(p.Capacity-p.InUse(c.Usage), 0)
	d.ResetAfter = getTimeUntil(c, c.Usage.Expires)
	switch {
	case c.WithinLimit:
		if p.MaxDelay > 0 {
			d.Delay = getDelay(p, c)
		}
	case c.Cost > p.Capacity:
		d.Never = true
	case !p.WithinLimit(c.Usage, c.Cost):
		d.RetryAfter = getTimeUntil(c, p.RetryAt(c.Usage, c.Cost))
	}
}

// getDelay returns the Decision.Delay of c, which is within a limit with a MaxDelay. If c
// was not charged, as in a dry run, it returns the delay that the charge would cause.
func getDelay(p *Params, c *store.Check) time.Duration {
	usage := c.Usage
	if !c.Charged && c.Cost > 0 {
		usage = p.Charge(usage, c.Cost)
	}
	return getTimeUntil(c, p.ReadyAt(usage))
}

// RefillAfter returns the time until the remaining units of c's counter increase
// or, if c exceeded its limit, until c.Cost is within the limit.
func RefillAfter(c *store.Check) time.Duration {
	if !c.WithinLimit {
		return Interpret(c).RetryAfter
	}
	return getTimeUntil(c, ParamsAt(c.Rule, c.Now).NextRefillAt(c.Usage))
}

func getTimeUntil(c *store.Check, t int64) time.Duration {
	return time.Duration(max(t-c.Now, 0)) * time.Microsecond
}

// MoreRestrictive reports whether d restricts a client more than other does.
func MoreRestrictive(d, other *store.Decision) bool {
	switch {
	case d.Allowed != other.Allowed:
		return other.Allowed
	case d.Never != other.Never:
		return d.Never
	case !d.Allowed:
		return d.RetryAfter > other.RetryAfter
	}
	hi, lo := bits.Mul64(uint64(d.Remaining), uint64(other.Capacity))
	otherHi, otherLo := bits.Mul64(uint64(other.Remaining), uint64(d.Capacity))
	return hi < otherHi || hi == otherHi && lo < otherLo
}

// CombineResults sets d, which must be zero, to the decision of all the checks.
// Only the checks that can refuse contribute to its numeric fields.
func CombineResults(d *store.Decision, checks []store.Check) {
	d.Allowed = true
	var (
		filled, degraded bool
		delay            time.Duration
	)
	for i := range checks {
		c := &checks[i]
		degraded = degraded || c.Degraded
		switch {
		case !c.Mode.CanRefuse():
		case !filled:
			FillDecision(d, c)
			filled, delay = true, d.Delay
		default:
			other := Interpret(c)
			if delay = max(delay, other.Delay); MoreRestrictive(&other, d) {
				*d = other
			}
		}
	}
	if d.Degraded = degraded; d.Allowed {
		d.Delay = delay
	}
}
