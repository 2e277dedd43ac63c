package weir_test

import (
	"math/big"
	"strconv"

	"github.com/weir/weir"
)

// A model is a reference implementation of one counter, in exact arithmetic. Times are
// in microseconds.
type model struct {
	charges []charge // used by the window and log algorithms

	level       big.Rat // a token bucket's usage at time at
	at, expires int64
}

type charge struct{ at, cost int64 }

func newRat(n int64) *big.Rat { return big.NewRat(n, 1) }

func floor(r *big.Rat) int64 { return new(big.Int).Div(r.Num(), r.Denom()).Int64() }

func ceil(r *big.Rat) int64 { return -floor(new(big.Rat).Neg(r)) }

func getExactRate(l weir.Limit) *big.Rat {
	rate, _ := new(big.Rat).SetString(strconv.FormatFloat(l.Rate, 'f', -1, 64))
	return rate
}

func getDrainRate(l weir.Limit) *big.Rat {
	return new(big.Rat).Quo(getExactRate(l), newRat(l.Period.Microseconds()))
}

func getCapacity(l weir.Limit) int64 {
	if l.Capacity > 0 {
		return l.Capacity
	}
	return ceil(getExactRate(l))
}

func (m *model) getUsage(l weir.Limit, now int64) *big.Rat {
	usage, period := new(big.Rat), l.Period.Microseconds()
	if l.Algorithm == weir.AlgorithmTokenBucket {
		usage.Sub(&m.level, usage.Mul(getDrainRate(l), newRat(now-m.at)))
		if now >= m.expires || usage.Sign() < 0 {
			return new(big.Rat)
		}
		return usage
	}
	for _, c := range m.charges {
		switch windowsAgo := now/period - c.at/period; {
		case l.Algorithm == weir.AlgorithmSlidingWindowLog:
			if now-c.at < period {
				usage.Add(usage, newRat(c.cost))
			}
		case windowsAgo == 0:
			usage.Add(usage, newRat(c.cost))
		case windowsAgo == 1 && l.Algorithm == weir.AlgorithmSlidingWindowCounter:
			usage.Add(usage, new(big.Rat).Mul(newRat(c.cost), big.NewRat(period-now%period, period)))
		}
	}
	return usage
}

// getAvailableUnits returns the capacity minus the usage, rounded down.
func (m *model) getAvailableUnits(l weir.Limit, now int64) int64 {
	return getCapacity(l) - ceil(m.getUsage(l, now))
}

func (m *model) addCharge(l weir.Limit, now, cost int64) {
	if cost == 0 {
		return
	}
	m.charges = append(m.charges, charge{now, cost})
	m.level.Add(m.getUsage(l, now), newRat(cost))
	m.at, m.expires = now, now+ceil(new(big.Rat).Quo(&m.level, getDrainRate(l)))
}

// A refundModel is a token bucket in which a refund reduces its charge retroactively. The
// bucket drains drainRate units per microsecond.
type refundModel struct {
	drainRate int64
	charges   []charge
}

func (m *refundModel) getUsage(now int64) (usage int64) {
	var previous int64
	for _, c := range m.charges {
		if usage > 0 {
			usage = max(usage-(c.at-previous)*m.drainRate, 0)
		}
		usage, previous = usage+c.cost, c.at
	}
	return max(usage-(now-previous)*m.drainRate, 0)
}

// refundCharge lowers the charge at index by amount, and returns the resulting decrease
// in usage at now.
func (m *refundModel) refundCharge(index int, amount, now int64) int64 {
	before := m.getUsage(now)
	m.charges[index].cost -= amount
	return before - m.getUsage(now)
}
