package simulation

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/weir/weir/store"
)

// A counterModel is the model of one counter. It lists the charges that were reported to
// clients, and shares no code with the limiter.
type counterModel struct {
	rule *store.Rule
	key  string
	// checkpointUsage is the stored usage at the last checkpoint.
	checkpointUsage int64
	charges         []*charge
	// resetOutcomeUnknown is set if a reset's outcome is unknown, so the usage may have been cleared.
	resetOutcomeUnknown bool
}

// A charge is the usage of one request.
type charge struct {
	model *counterModel
	// cost is the amount reserved at admittedAt, and finalCost the amount settled at settledAt.
	cost, finalCost       int64
	admittedAt, settledAt int64
	// delayed is set if a fault may have delayed a write of the charge until the checkpoint.
	delayed bool
	// uncertain is set if a write of the charge has an unknown outcome or was lost in a
	// crash. The stored usage may then differ by the larger of cost and finalCost.
	uncertain bool
}

func (m *counterModel) addCharge(cost int64) *charge {
	now := time.Now().UnixMicro()
	c := &charge{model: m, cost: cost, finalCost: cost, admittedAt: now, settledAt: now}
	m.charges = append(m.charges, c)
	return c
}

func (c *charge) setFinalCost(cost int64) { c.finalCost, c.settledAt = cost, time.Now().UnixMicro() }

// isLongLived reports whether no usage expires during a run.
func (m *counterModel) isLongLived() bool {
	return m.rule.Params.Period > (24 * time.Hour).Microseconds()
}

type event struct{ at, amount int64 }

// getBounds returns the range in which the stored usage must be at now, once every
// request has ended and every node has recovered. It is a single value, unless a charge is
// uncertain, or usage expires and a charge was delayed or a bucket refunded.
func (m *counterModel) getBounds(now int64) (low, high int64) {
	var (
		earliest, latest           []event
		uncertainty, roundingError int64
	)
	for _, c := range m.charges {
		if c.uncertain {
			uncertainty += max(c.cost, c.finalCost)
		}
		events := []event{{c.admittedAt, min(c.cost, c.finalCost)}, {c.settledAt, max(c.finalCost-c.cost, 0)}}
		drains := m.rule.Params.Kind == store.TokenBucket && !m.isLongLived()
		if !drains || !c.delayed { // a buffered charge drains at the same time as the stored ones
			earliest = append(earliest, events...)
		}
		if drains {
			events[0].amount = c.cost // a refund to a bucket may be too small
		}
		if c.delayed && m.rule.Params.Kind == store.SlidingCounter && !m.isLongLived() {
			roundingError++ // the weights of a write-back and of its refund are rounded
		}
		if c.delayed {
			events[0].at, events[1].at = now, now
		}
		latest = append(latest, events...)
	}
	low, high = m.checkpointUsage+m.computeUsage(earliest, now), m.checkpointUsage+m.computeUsage(latest, now)
	if m.resetOutcomeUnknown {
		low = 0
	}
	return max(low-uncertainty-roundingError, 0), high + uncertainty
}

// computeUsage returns the units of events that are in use at now.
func (m *counterModel) computeUsage(events []event, now int64) int64 {
	p := m.rule.Params
	slices.SortFunc(events, func(a, b event) int { return cmp.Compare(a.at, b.at) })
	var usage float64
	windowStart, previousAt := now-now%p.Period, int64(0)
	for _, e := range append(events, event{at: now}) {
		amount := float64(e.amount)
		switch {
		case m.isLongLived():
		case p.Kind == store.TokenBucket:
			usage, previousAt = max(usage-float64(e.at-previousAt)*float64(p.Rate)/float64(p.Period), 0), e.at
		case p.Kind == store.SlidingLog:
			if now >= e.at-e.at%p.Resolution+p.Period {
				amount = 0
			}
		case p.Kind == store.SlidingCounter && e.at < windowStart && e.at >= windowStart-p.Period:
			amount *= float64(windowStart+p.Period-now) / float64(p.Period)
		case e.at < windowStart:
			amount = 0
		}
		usage += amount
	}
	return int64(math.Ceil(usage - 1e-9))
}
