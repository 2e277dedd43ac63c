package distributed

import (
	"github.com/weir/weir/internal/limiter/algorithm"
	"github.com/weir/weir/store"
)

// An operation is one buffered write to a counter. It is sent as one check.
type operation struct {
	next *operation
	kind operationKind
	// sent is set while the operation is in flight, or its call is incomplete.
	sent bool
	// refundable is set for usage that includes a reservation.
	refundable bool
	// localID identifies a usage operation. For a refund, it is the ID of the refunded
	// usage operation, or 0 if the charge was made in the store.
	localID uint64

	// usage and history, for a usage operation, accumulate local charges. They expire as
	// the counter's usage does.
	usage   store.State
	history *algorithm.History
	// drainStart is when a bucket's usage starts to drain.
	drainStart int64

	// amount and chargedAt describe a refund.
	amount, chargedAt int64
}

type operationKind uint8

const (
	usageOperation operationKind = iota
	refundOperation
	clearOperation
)

func (op *operation) readUsage(p *algorithm.Params, now int64) store.State {
	if op.history != nil {
		return op.history.Read(p, now, 0)
	}
	return p.Advance(op.usage, now)
}

// getAmount returns the units of a usage operation that have not expired at now.
func (op *operation) getAmount(rule *store.Rule, now int64) int64 {
	p := algorithm.ParamsAt(rule, now)
	return p.InUse(op.readUsage(p, now))
}

// newUsageOperation returns an operation for the charge that c has just made locally.
func newUsageOperation(c *store.Check, localID uint64) *operation {
	op := &operation{kind: usageOperation, localID: localID}
	switch p := algorithm.ParamsAt(c.Rule, c.Now); p.Kind {
	case store.SlidingLog:
		op.history = new(algorithm.History)
	case store.TokenBucket:
		// The store's bucket is still draining the earlier usage, so this usage starts to
		// drain after it.
		op.drainStart = p.Refund(c.Usage, c.Cost, c.Now).Expires
		op.usage = store.State{At: op.drainStart, Expires: op.drainStart}
	}
	return op
}

func (op *operation) addCharge(c *store.Check) {
	p := algorithm.ParamsAt(c.Rule, c.Now)
	usage := op.readUsage(p, c.Now)
	if op.history != nil {
		op.history.Charge(p, usage, c.Cost)
	}
	op.usage = p.Charge(usage, c.Cost)
	op.refundable = op.refundable || c.Mode == store.Reserve || c.Rule.Refundable
}

// subtractRefund applies the refund c to an unsent usage operation.
func (op *operation) subtractRefund(c *store.Check) {
	p := algorithm.ParamsAt(c.Rule, c.Now)
	switch amount := -c.Cost; {
	case op.history != nil:
		op.history.Refund(p, amount, c.ChargedAt)
	case p.Kind == store.TokenBucket && c.ChargedAt != store.CurrentWindow:
		amount = getUnexpiredAmount(p, amount, max(c.ChargedAt, op.drainStart), c.Now)
		fallthrough
	default:
		op.usage = p.Refund(op.readUsage(p, c.Now), amount, c.ChargedAt)
	}
}

// toCheck returns the check that applies the operation at now. A Cost of 0 with store.Force
// is a no-op. written is the writeTime of the usage that a refund is for, or zero if that
// is not known.
func (op *operation) toCheck(rule *store.Rule, key string, now int64, written writeTime) store.Check {
	c := store.Check{Rule: rule, Key: key, Mode: store.Force}
	switch {
	case op.kind == clearOperation:
		c.Mode = store.Clear
	case op.kind == refundOperation && op.localID == 0:
		c.Cost, c.ChargedAt = -op.amount, op.chargedAt
	case op.kind == refundOperation:
		c.Cost, c.ChargedAt = op.translateRefund(rule, written)
	default:
		if c.Cost = op.getAmount(rule, now); rule.Replicated && c.Cost > 0 {
			c.Mode = store.ChargeAvailable // the bans of several nodes must not accumulate
		}
	}
	return c
}

// A writeTime holds when a usage operation was sent, when the store applied it, and its
// drainStart.
type writeTime struct{ sentAt, appliedAt, drainStart int64 }

// translateRefund returns the Cost and ChargedAt that refund a local charge as the store
// holds it: from the time of its write-back, and without the part that had expired by then.
func (op *operation) translateRefund(rule *store.Rule, written writeTime) (cost, chargedAt int64) {
	p := algorithm.ParamsAt(rule, op.chargedAt)
	switch {
	case written.sentAt != 0:
		return -getUnexpiredAmount(p, op.amount, max(op.chargedAt, written.drainStart), written.sentAt), max(op.chargedAt, written.appliedAt)
	case p.Kind == store.FixedWindow:
		// The window's first charge in the store may be later than op.chargedAt.
		return -op.amount, p.GetWindowEnd(op.chargedAt) - 1
	}
	return -op.amount, op.chargedAt
}

// getUnexpiredAmount returns the units of amount that are unexpired at now, rounded up,
// assuming that it is the counter's only charge.
func getUnexpiredAmount(p *algorithm.Params, amount, chargedAt, now int64) int64 {
	return p.InUse(p.Advance(p.Charge(store.State{At: chargedAt}, amount), now))
}
