package distributed

import (
	"maps"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/limiter/algorithm"
	"github.com/weir/weir/internal/limiter/memstore"
	"github.com/weir/weir/internal/limiter/replication"
	"github.com/weir/weir/store"
)

// A fallback enforces limits in memory while the store cannot. It holds a copy of the usage
// in each store reply, and applies local charges to that copy.
type fallback struct {
	backend    store.Store
	replicator *replication.Replicator
	usage      *memstore.Store
	copies     memstore.CopyQueue // into usage
	// clockOffset is the store's time minus this process's, in microseconds. The copied
	// usage has the store's timestamps, so the fallback uses the store's clock.
	clockOffset atomic.Int64
	// calibratedAt is the store's time in the last reply that clockOffset was corrected for.
	calibratedAt atomic.Int64
	// costRemainders holds, by name, the fraction of a unit that scaleCost has yet to
	// charge to a global limit. It is guarded by the write-back buffer's lock.
	costRemainders map[string]float64
}

func newFallback(backend store.Store, replicator *replication.Replicator, maxKeys int) *fallback {
	f := &fallback{backend: backend, replicator: replicator, costRemainders: make(map[string]float64)}
	f.usage = memstore.New(memstore.Options{MaxKeys: maxKeys, IsCopy: true, Clock: func() time.Time { return time.UnixMicro(f.now()) }})
	f.copies.Store = f.usage
	return f
}

func (f *fallback) now() int64 { return f.backend.Now().UnixMicro() + f.clockOffset.Load() }

// calibrateClock corrects clockOffset by the least amount that makes it consistent
// with a call that started at callStartedAt, has just ended, and ran at storeTime.
func (f *fallback) calibrateClock(callStartedAt, storeTime int64) {
	if f.calibratedAt.Load() == storeTime { // another decision of the same reply
		return
	}
	f.calibratedAt.Store(storeTime)
	offset := f.clockOffset.Load()
	corrected := max(min(offset, storeTime-callStartedAt), storeTime-f.backend.Now().UnixMicro())
	if corrected != offset {
		f.clockOffset.Store(corrected)
	}
}

// applyChecks applies the checks to the local usage, and sets their results.
func (f *fallback) applyChecks(checks []store.Check) {
	f.copies.Flush()
	local, remainders := slices.Clone(checks), make([]float64, len(checks))
	var fullCosts map[int]int64 // the uncapped cost of each capped check, by index in checks
	for i := range local {
		c := &local[i]
		if usage, found := f.replicator.Lookup(c); found && usage.At > f.usage.GetLastWriteTime(c) {
			c.CheckResult = store.CheckResult{Now: usage.At, Usage: usage}
			f.usage.CopyUsage(c)
		}
		if c.Degraded = true; c.Rule.Global {
			remainders[i] = f.scaleCost(c)
			// A cost that the whole limit can admit stays admissible on each node.
			bound := max(c.Rule.Capacity(), checks[i].Cost)
			switch {
			case c.Rule.Leased || c.Mode == store.Peek:
				c.Cost = min(max(c.Cost, -bound), bound)
			case c.Mode.IsConditional() && c.Cost > bound:
				if fullCosts == nil {
					fullCosts = make(map[int]int64)
				}
				fullCosts[i], c.Cost = c.Cost, bound
			}
		}
	}
	if fullCosts == nil {
		f.usage.DecideValidated(local)
	} else {
		f.decideCapped(local, fullCosts)
	}
	for i := range checks {
		c, scaled := &checks[i], &local[i]
		c.CheckResult = scaled.CheckResult
		c.Degraded = true
		switch {
		case !c.Rule.Global || c.Rule.Leased:
		case c.Charged:
			f.costRemainders[c.Rule.Name] = remainders[i]
		case !c.WithinLimit && scaled.Cost > c.Cost: // so that RetryAfter is the wait for the scaled cost
			c.Usage = algorithm.ParamsAt(c.Rule, c.Now).Charge(c.Usage, scaled.Cost-c.Cost)
		}
	}
}

// decideCapped decides the checks at their costs, but charges fullCosts[i] for checks[i].
// Otherwise a node would exceed its share, and a scaled refund would exceed its charge.
func (f *fallback) decideCapped(checks []store.Check, fullCosts map[int]int64) {
	peeks := slices.Clone(checks)
	for i := range peeks {
		peeks[i].Mode, peeks[i].Cost = store.Peek, max(peeks[i].Cost, 0)
	}
	f.usage.DecideValidated(peeks)
	for i := range peeks {
		peeks[i].Mode = checks[i].Mode
	}
	if !store.AllAllowed(peeks) {
		fullCosts = nil
	}
	maps.DeleteFunc(fullCosts, func(i int, _ int64) bool { return !peeks[i].WithinLimit })
	for i, cost := range fullCosts {
		checks[i].Mode, checks[i].Cost = store.Force, cost
	}
	f.usage.DecideValidated(checks)
	for i := range fullCosts { // the result omits the excess, which must not delay this request
		c, p := &checks[i], algorithm.ParamsAt(checks[i].Rule, checks[i].Now)
		c.WithinLimit, c.Usage = true, p.Charge(p.Advance(peeks[i].Usage, c.Usage.At), peeks[i].Cost)
	}
}

// scaleCost divides c.Cost by this node's share of the traffic, which divides both the
// remaining units and the refill rate of a global limit among the nodes. It returns the
// fraction of a unit to carry over if c is charged.
func (f *fallback) scaleCost(c *store.Check) (remainder float64) {
	if c.Cost == 0 || c.Cost < 0 && c.LocalID == 0 { // the store's charges are not scaled
		return f.costRemainders[c.Rule.Name]
	}
	scaled := float64(c.Cost) / f.replicator.GetShare(c.Rule.Name)
	if c.Rule.Leased { // a lease must be released at the cost that it was acquired at
		scaled = math.Round(scaled)
	} else if c.Cost > 0 {
		scaled += f.costRemainders[c.Rule.Name]
	}
	whole, remainder := math.Modf(min(max(scaled, -algorithm.MaxUsed), algorithm.MaxUsed))
	c.Cost = int64(whole)
	return remainder
}
