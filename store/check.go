package store

import (
	"fmt"
	"hash/maphash"
)

const (
	// MaxChecks is the maximum number of checks in one decision.
	MaxChecks = 1000
	// MaxUnits is the maximum rate, capacity or refund.
	MaxUnits = 1_000_000_000_000
)

// CurrentWindow is the ChargedAt of a refund whose charge time is unknown. It is
// applied to the current window or bucket. A log, which needs the exact entry, ignores it.
const CurrentWindow = 1 << 52

// Mode is the operation that a check performs. Its values are part of the script
// protocol of package redisstore.
type Mode uint8

const (
	// Enforce refuses the decision unless Cost is within the limit, and charges
	// Cost if the decision is allowed.
	Enforce Mode = iota
	// Reserve is Enforce for a charge that may be refunded. Usage can then decrease at
	// any time, so its refusals are never cached.
	Reserve
	// Shadow never refuses. It charges Cost if the decision is allowed and Cost is
	// within the limit.
	Shadow
	// Peek reports whether Cost is within the limit, and changes nothing.
	Peek
	// Force charges Cost unconditionally, even beyond the limit. A negative Cost
	// refunds part of the charge made at ChargedAt.
	Force
	// ChargeAvailable unconditionally charges min(Cost, the units available).
	ChargeAvailable
	// Renew moves a charge of Cost from ChargedAt to the current time.
	Renew
	// Clear deletes the counter.
	Clear
)

// CanRefuse reports whether a check that exceeds its limit refuses the decision.
func (m Mode) CanRefuse() bool { return m <= Reserve }

// IsConditional reports whether the charge is made only if the decision is allowed.
func (m Mode) IsConditional() bool { return m <= Shadow }

// A Check is one operation on a counter. With the zero Mode, it requests Cost
// units of Rule for Key.
type Check struct {
	Rule *Rule
	Key  string
	Cost int64
	Mode Mode
	// ChargedAt is the Usage.At of the charge to refund or renew.
	ChargedAt int64
	// LocalID is set by the limiter for a charge that it made in memory because the store
	// failed, and for that charge's refund or renewal. A store reads it only
	// through Amounts.
	LocalID uint64

	CheckResult

	counterID CounterID // zero until CounterID, SetCounterID or ValidateChecks sets it
}

// A CheckResult is a store's result for one check. [Check.Decision] interprets it.
type CheckResult struct {
	// WithinLimit reports whether the cost was within the limit.
	WithinLimit bool
	// Charged reports whether any units were charged.
	Charged bool
	// Degraded reports that the store failed and the failure policy set the result.
	Degraded bool
	// Superseded reports that a concurrent decision on the same counter gets a later Usage
	// from the same reply. A store may leave it unset.
	Superseded bool
	// Now is the store's time.
	Now int64
	// Usage is the counter's state after the decision.
	Usage State
}

// Decision returns the decision of this check alone. c.CheckResult must be set.
func (c *Check) Decision() Decision { return c.Rule.Interpret(c) }

// Adjustment returns the check that changes c's charge by delta. A negative delta
// is refunded, only to the window that was charged. A positive delta is charged at
// the current time, even beyond the limit.
func (c *Check) Adjustment(delta int64) Check {
	return Check{Rule: c.Rule, Key: c.Key, Cost: delta, Mode: Force, ChargedAt: c.Usage.At, LocalID: c.LocalID}
}

// Renewal returns the check that renews the lease that c acquired or last renewed.
func (c *Check) Renewal() Check {
	renewal := c.Adjustment(c.Cost)
	renewal.Mode = Renew
	return renewal
}

// Amounts splits the signed Cost into the refund, which a store applies first, and
// the cost to charge.
func (c *Check) Amounts() (refund, cost int64) {
	switch {
	case c.Mode == Renew && c.LocalID != 0 && !c.Degraded: // the lease was acquired locally, so the store has no charge to refund
		return 0, c.Cost
	case c.Mode == Renew:
		return c.Cost, c.Cost
	}
	return max(-c.Cost, 0), max(c.Cost, 0)
}

// A CounterID is a 128-bit hash of a rule ID and a key, valid within one process.
// Its seed is random, so a client cannot construct a collision.
type CounterID struct{ Hi, Lo uint64 }

var counterSeeds = [2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()}

// CounterID returns the ID of the check's counter. It is computed on first use,
// because a single check that Redis allows never needs it.
func (c *Check) CounterID() CounterID {
	if c.counterID == (CounterID{}) {
		c.computeCounterID()
	}
	return c.counterID
}

// SetCounterID replaces the check's counter ID until the next [ValidateChecks]. It is
// for a store whose IDs outlive the process, and therefore cannot use the per-process hash seeds.
func (c *Check) SetCounterID(id CounterID) { c.counterID = id }

func (c *Check) computeCounterID() {
	key := c.CounterKey()
	c.counterID = CounterID{
		maphash.String(counterSeeds[0], key) ^ c.Rule.ID[0],
		maphash.String(counterSeeds[1], key) ^ c.Rule.ID[1],
	}
}

// ValidateChecks returns an error unless the checks form a valid decision. It also
// discards their cached counter IDs, since the caller may have changed Rule or Key.
func ValidateChecks(checks []Check) error {
	if len(checks) > MaxChecks {
		return fmt.Errorf("weir: %d checks in one decision; the maximum is %d", len(checks), MaxChecks)
	}
	for i := range checks {
		c := &checks[i]
		switch {
		case c.Rule == nil:
			return fmt.Errorf("weir: Rule of check %d is nil", i)
		case c.Mode > Clear:
			return fmt.Errorf("weir: Mode of check %d is %d; must be 0 to %d", i, c.Mode, Clear)
		case c.Cost < 0 && (c.Mode != Force || c.Cost < -MaxUnits):
			return fmt.Errorf("weir: the cost %d is negative", c.Cost)
		case c.Rule.Meter != nil && (len(c.Key) < MeterKeyLength || len(c.MeterName()) > MaxMeterNameLength):
			return fmt.Errorf("weir: the Key of metered check %d has %d bytes; must have %d to %d", i, len(c.Key), MeterKeyLength, MeterKeyLength+MaxMeterNameLength)
		}
		if c.counterID = (CounterID{}); len(checks) > 1 {
			c.computeCounterID()
		}
		for j := range i {
			if checks[j].counterID == c.counterID {
				return fmt.Errorf("weir: limit %q is checked twice for one key", c.Rule.Name)
			}
		}
	}
	return nil
}

// AllAllowed reports whether no check refuses the decision. Each CheckResult must be set.
func AllAllowed(checks []Check) bool {
	for i := range checks {
		if c := &checks[i]; !c.WithinLimit && c.Mode.CanRefuse() {
			return false
		}
	}
	return true
}
