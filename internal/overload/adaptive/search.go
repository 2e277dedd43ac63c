package adaptive

import (
	"math"
	"math/bits"
	"time"
)

const (
	// Each step of a search removes between these fractions of the requests that await a
	// first byte.
	minSearchStep = 0.25
	maxSearchStep = 0.95
	// blindSearchStep is the step while the baseline may be far too high.
	blindSearchStep = 0.4
	// Latency must fall short of a queue's prediction by conclusiveShortfall, as a log ratio.
	// Other nodes can keep up a queue while this one takes a small step.
	conclusiveShortfall = 0.25
	// maxSearchTolerance replaces the larger tolerance of a backend that was not overloaded.
	maxSearchTolerance = 0.3
	// A saturated backend is probed at intervals of at least probeLatencies times its mean
	// latency, probeCohorts cohorts and minProbeInterval.
	probeLatencies   = 64
	probeCohorts     = 8
	minProbeInterval = 4 * time.Second
)

// A search lowers the limit in steps, and compares latency with what a queue predicts: a
// fall in proportion to the requests. Once latency falls by less, it is the baseline.
type search struct {
	isActive bool
	// isProbe is set in the first step of a search that the probe interval started.
	isProbe bool
	// origin is the first measurement that later ones can be compared with.
	origin   reference
	previous reference // the measurement before the last step
	// tolerance is the allowed excess latency at origin, as a log ratio. It is not recomputed,
	// because the requests that the search sheds would raise it.
	tolerance float64

	// nextProbeAt is 0 unless the limit is being reached.
	nextProbeAt time.Duration
	// recent is the smoothed measurement from which a probe starts.
	recent reference
}

// A reference is the part of a measurement that a later one is compared with.
type reference struct {
	excess, errorVariance, failureRate float64
	inFlight, awaiting                 float64
	isLowerBound                       bool
}

func newReference(m *measurement) reference {
	return reference{m.excess, m.errorVariance, m.failureRate, m.inFlight, m.awaiting, m.isLowerBound}
}

// compareWith returns how much the excess has fallen from r to m, and how much it would
// have if both had a queue.
func (r *reference) compareWith(m *measurement) (improvement, predicted float64) {
	return r.excess - m.excess, math.Log(max(r.awaiting/m.awaiting, r.inFlight/m.inFlight))
}

// scheduleProbe aligns the next probe to a power of two of the time. Nodes that share the
// backend thus probe together; one alone would only hand its share to the others.
func (c *Controller) scheduleProbe(now time.Duration, m *measurement) {
	s := &c.search
	isWithinTarget := m.excess < c.computeTargetExcess(m)+searchExcess
	if s.isActive || c.isAdvisory || isWithinTarget || m.saturation < 0.25 || m.sampleCount == 0 || c.Limit() == c.opts.Min || c.Limit() == c.opts.Max {
		s.nextProbeAt = 0
		return
	}
	latest := newReference(m)
	if s.nextProbeAt != 0 {
		latest.excess, latest.errorVariance = (latest.excess+s.recent.excess)/2, latest.errorVariance/3
		latest.inFlight, latest.awaiting = (latest.inFlight+s.recent.inFlight)/2, (latest.awaiting+s.recent.awaiting)/2
	}
	interval := time.Duration(1) << bits.Len64(uint64(max(toDuration(probeLatencies*m.meanLatency), probeCohorts*(now-c.cohort.startedAt), minProbeInterval)))
	s.recent, s.tolerance, s.nextProbeAt = latest, c.computeTolerance(m), now-now%interval+interval
}

func (c *Controller) isProbeDue(now time.Duration) bool {
	return c.search.nextProbeAt != 0 && now >= c.search.nextProbeAt
}

// startProbe starts a search without a sign of overload, in case the baseline is too high.
func (c *Controller) startProbe() {
	origin := c.search.recent
	c.search = search{isActive: true, isProbe: true, origin: origin, previous: origin, tolerance: c.search.tolerance}
	c.setLimit(min(c.limit, origin.inFlight) - max(minSearchStep*origin.awaiting, 1))
}

// startSearch starts a search from m, whose first step removes amount requests.
func (c *Controller) startSearch(m *measurement, amount float64) {
	c.search = search{isActive: true}
	c.setSearchOrigin(m)
	c.takeSearchStep(m, amount)
}

func (c *Controller) setSearchOrigin(m *measurement) {
	s := &c.search
	if s.origin, s.isProbe = newReference(m), false; m.sampleCount > 0 {
		s.tolerance = max(min(c.computeTolerance(m), maxSearchTolerance/m.timeShare), c.computeTargetExcess(m))
	}
}

func (c *Controller) takeSearchStep(m *measurement, amount float64) {
	c.search.isProbe, c.search.previous, c.limit = false, newReference(m), min(c.limit, m.inFlight)
	c.reduceLimit(m, min(max(amount, minSearchStep*m.awaiting), maxSearchStep*m.awaiting))
}

// continueSearch takes another step, or ends the search.
func (c *Controller) continueSearch(m *measurement) {
	s, b := &c.search, &c.baseline
	c.tracking = tracking{}
	if c.hasExcessFailures(m) || m.sampleCount == 0 || m.saturation == 0 || c.isAdvisory {
		c.abandonSearch(m)
		return
	}
	noise := math.Sqrt(s.origin.errorVariance + m.errorVariance)
	if s.origin.isLowerBound || m.excess > s.origin.excess+0.1+2*noise { // latency was still rising
		s.previous.isLowerBound = true
		c.setSearchOrigin(m)
	}
	overshoot, standardError := m.excess-s.tolerance, b.getStandardError(m)
	improvement, predicted := s.origin.compareWith(m)
	stepImprovement, stepPredicted := s.previous.compareWith(m)
	isStepEffective := s.previous.isLowerBound || stepImprovement > 0.6*stepPredicted+noise/2
	isBelowBaseline := m.excess < -standardError
	hasShortfall, isAtMin := predicted-improvement > conclusiveShortfall+noise, c.Limit() == c.opts.Min
	switch {
	case hasShortfall && !isAtMin && m.excess > searchExcess && (s.previous == s.origin || isStepEffective):
		// The origin may have been measured while latency was rising, so another step must confirm.
		c.takeSearchStep(m, 0)
		return
	case hasShortfall, isAtMin: // m has no queue
		if m.excess > 2*standardError {
			b.errorVariance = max(b.errorVariance, m.excess*m.excess)
			// A slower backend may need more concurrency for the same throughput.
			if c.tracking.momentum = 2; improvement < conclusiveShortfall {
				c.limit = 2 * s.origin.inFlight
			}
		}
		isSlower := m.excess > 0
		b.isVerified = !b.merge(m) || !isSlower
	case s.isProbe && b.isVerified && !isBelowBaseline, !isStepEffective && (s.isProbe || overshoot <= 0): // m probably has none
		if stepImprovement < noise/2 { // nor had the previous measurement
			b.errorVariance = max(b.errorVariance, m.excess*m.excess)
		}
		b.merge(m)
		b.isVerified = true
	case overshoot > 0 || isBelowBaseline || !b.isVerified:
		amount := m.estimateQueueLength(max(overshoot, -m.excess))
		if !b.isVerified && overshoot <= 0 {
			amount = max(amount, blindSearchStep*m.awaiting)
		}
		c.takeSearchStep(m, amount)
		return
	default: // the excess is tolerable, but may include a queue
		c.abandonSearch(m)
		return
	}
	queueFraction := m.typicalShare * (1 - math.Exp(min(s.tolerance-improvement, 0)))
	c.setLimit(max(c.limit, s.origin.inFlight-s.origin.awaiting*queueFraction))
	*s = search{}
}

// abandonSearch ends the search without a new baseline.
func (c *Controller) abandonSearch(m *measurement) {
	c.search = search{}
	c.trackLimit(m)
}
