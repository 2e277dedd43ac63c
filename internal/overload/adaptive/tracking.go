package adaptive

import (
	"math"
)

const (
	// baseTolerance is the excess at which a saturated backend is kept. A short queue in the
	// backend keeps its workers busy.
	baseTolerance = 0.02
	// overloadTolerance is added for each factor of e by which the node is overloaded, so
	// that nodes get shares in proportion to their traffic.
	overloadTolerance = 0.13
	// idleTolerance is added in proportion to the unused slots. Those of a small limit are
	// often unused even in overload, because arrivals are irregular.
	idleTolerance = 0.7
	// unshedTolerance is added while almost nothing is shed, so that a false alarm ends soon.
	unshedTolerance, negligibleOverloadFactor = 0.1, 1.005
	// noiseTolerance standard errors are added, since a limit that is too low costs more than one
	// that is too high.
	noiseTolerance = 0.7
	// maxHeadroom bounds the growth of the limit, as a multiple of the requests in flight.
	maxHeadroom = 3
	// failureTolerance is the rate of failures above the baseline that is not overload.
	failureTolerance = 0.05
	// searchExcess is the excess beyond the tolerance that starts a search.
	searchExcess = 0.3
)

// tracking is the state of the small adjustments that keep the excess at its tolerance.
type tracking struct {
	// momentum doubles with each step in one direction, and is negative for reductions.
	momentum float64
	// origin is the measurement before the current run of reductions.
	origin reference
}

// computeTolerance returns the highest excess that is not overload.
func (c *Controller) computeTolerance(m *measurement) float64 {
	tolerance := math.Log(float64(c.onset.allowance) / float64(c.onset.typicalLatency))
	if c.onset.isOverloaded {
		unusedFraction := min(max(1-m.inFlight/float64(c.Limit()), 0), 1/math.Sqrt(m.inFlight))
		allowance := baseTolerance + overloadTolerance*math.Log(c.overloadFactor) + idleTolerance*unusedFraction
		if c.overloadFactor < negligibleOverloadFactor {
			allowance += unshedTolerance
		}
		tolerance = math.Log1p(allowance / m.timeShare)
	}
	return max(tolerance+noiseTolerance*c.baseline.getStandardError(m), c.computeTargetExcess(m))
}

// computeTargetExcess returns the excess at Options.TargetLatency.
func (c *Controller) computeTargetExcess(m *measurement) float64 {
	if c.opts.TargetLatency <= 0 || m.meanLatency == 0 {
		return math.Inf(-1)
	}
	return m.excess + math.Log(toSeconds(c.opts.TargetLatency)/m.meanLatency)
}

// hasExcessFailures reports whether noise cannot explain the failure rate of m.
func (c *Controller) hasExcessFailures(m *measurement) bool {
	normalRate := c.baseline.failureRate + failureTolerance
	return m.failureRate > normalRate+2*math.Sqrt(normalRate*(1-normalRate)/float64(c.cohort.requestCount))
}

func (c *Controller) trackLimit(m *measurement) {
	if c.hasExcessFailures(m) {
		c.handleFailures(m)
		return
	}
	c.baseline.failureRate += min(m.failureRate-c.baseline.failureRate, 0) / 8
	if m.sampleCount == 0 {
		return
	}
	standardError := c.baseline.getStandardError(m)
	// To merge every low measurement would bias the baseline, and then the limit, downwards.
	if m.excess < -4*standardError || !c.onset.isOverloaded && m.excess < 2*standardError+0.02 {
		c.baseline.merge(m)
	}
	switch overshoot := m.excess - c.computeTolerance(m); {
	case overshoot <= 0, !c.onset.isOverloaded && m.awaiting < c.onset.burstSize && c.Limit() == c.opts.Max:
		c.growLimit(m, overshoot)
	case c.isAdvisory:
		c.reduceLimit(m, m.estimateQueueLength(overshoot))
	case overshoot > searchExcess+standardError, !c.baseline.isVerified, c.Limit() == c.opts.Min:
		c.startSearch(m, m.estimateQueueLength(overshoot))
	default:
		c.shrinkLimit(m, overshoot)
	}
}

// shrinkLimit makes a small reduction, or starts a search if a run of them has not sufficed.
func (c *Controller) shrinkLimit(m *measurement, overshoot float64) {
	const maxRunFactor = 0.6
	c.updateMomentum(m, -1)
	switch amount := -c.tracking.momentum * m.estimateQueueLength(overshoot); {
	case m.inFlight < maxRunFactor*c.tracking.origin.inFlight:
		c.startSearch(m, m.estimateQueueLength(overshoot))
	case amount < 1 && m.saturation > 0:
		c.setLimit(c.limit - amount)
	default:
		c.reduceLimit(m, min(amount, m.estimateQueueLength(searchExcess)))
	}
}

// updateMomentum records a step in direction, which is 1 or -1.
func (c *Controller) updateMomentum(m *measurement, direction float64) {
	const maxMomentum = 1 << 12
	if t := &c.tracking; t.momentum*direction > 0 {
		t.momentum = direction * min(2*t.momentum*direction, maxMomentum)
	} else {
		t.momentum, t.origin = direction, newReference(m)
	}
}

// growLimit at most doubles the limit. overshoot is negative.
func (c *Controller) growLimit(m *measurement, overshoot float64) {
	if c.limit >= maxHeadroom*m.inFlight || overshoot > 0 {
		return
	}
	// Momentum would overshoot if a queue has begun to form, or may have.
	if m.excess > -overshoot || -overshoot < c.baseline.getStandardError(m) {
		c.tracking.momentum = 0
	}
	c.updateMomentum(m, 1)
	// The minimum lets a limit grow that is small, or whose slots are mostly held by streams.
	amount := max(-m.estimateQueueLength(overshoot), c.limit/200, 0.5/math.Sqrt(c.limit))
	c.setLimit(min(c.limit+min(c.tracking.momentum*amount, c.limit), maxHeadroom*m.inFlight))
}

// handleFailures reduces the limit to the requests that succeed, unless reductions have
// not lowered the failure rate.
func (c *Controller) handleFailures(m *measurement) {
	t := &c.tracking
	c.updateMomentum(m, -1)
	if origin := t.origin; m.awaiting < origin.awaiting/2 && m.failureRate < 0.5 && origin.failureRate < 1.5*m.failureRate {
		c.baseline.failureRate, t.momentum = m.failureRate, 0
		c.setLimit(maxHeadroom * origin.inFlight)
		return
	}
	c.reduceLimit(m, m.awaiting*min(max(m.wastedFraction, -t.momentum/32), 0.75))
}
