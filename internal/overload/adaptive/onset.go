package adaptive

import (
	"time"
)

const (
	// A burst is no overload. Until the backend is found overloaded, its latency may therefore
	// be burstRatio times the baseline plus burstDelay, and burstRequests may be in flight.
	burstRatio    = 3.5
	burstDelay    = 20 * time.Millisecond
	burstRequests = 32
	maxBurstSkew  = 16 // bounds the factor by which slow classes raise burstRequests
	// The requests of one allowance are checked in epochCount groups of at least minEpochSize.
	epochCount   = 4
	minEpochSize = 12
	// Overload ends after recoveryCohorts cohorts that shed almost nothing, and
	// seldom reach the limit.
	recoveryCohorts        = 8
	recoveryOverloadFactor = 1.03
	recoverySaturation     = 0.2
	// It also ends if the limit is not reached for idleLatencies times the mean latency, and at
	// least minIdlePeriod.
	idleLatencies = 64
	// Above idleExcess, other nodes are keeping the backend saturated.
	idleExcess    = 0.1
	minIdlePeriod = 30 * time.Second
)

// An onset detects the start and the end of overload. It does not wait for responses, since
// a backlog grows meanwhile, and a backend that thrashes may never send them.
type onset struct {
	isOverloaded bool
	// allowance is the latency that a burst may cause, and typicalLatency the baseline that it
	// is computed from. Both are 0 until there is a baseline.
	allowance, typicalLatency time.Duration
	// burstSize is the number of requests that a burst may leave awaiting a first byte.
	burstSize float64
	// epochs is a ring, in which lastEpochID receives new requests.
	epochs          [2 * epochCount]epoch
	lastEpochID     uint32
	lastSaturatedAt time.Duration
	// quietCohortCount counts towards recoveryCohorts.
	quietCohortCount int
}

// An epoch counts the requests that started between two times.
type epoch struct {
	id                         uint32
	startedAt, endedAt         time.Duration
	requestCount, pendingCount int
}

func (o *onset) getEpoch(id uint32) *epoch { return &o.epochs[id%uint32(len(o.epochs))] }

// addRequest returns the ID of the request's epoch, or 0 if its class may be late anyway.
func (o *onset) addRequest(now time.Duration, class *classBaseline) uint32 {
	if o.isOverloaded || !class.isKnown() || 2*class.latency > o.allowance {
		return 0
	}
	e := o.getEpoch(o.lastEpochID)
	if e.id == 0 || e.requestCount >= minEpochSize && now-e.startedAt >= o.allowance/epochCount {
		o.lastEpochID = max(o.lastEpochID+1, 1)
		e = o.getEpoch(o.lastEpochID)
		*e = epoch{id: o.lastEpochID, startedAt: now}
	}
	e.endedAt, e.requestCount, e.pendingCount = now, e.requestCount+1, e.pendingCount+1
	return e.id
}

func (o *onset) removeRequest(epochID uint32) {
	if e := o.getEpoch(epochID); epochID != 0 && e.id == epochID {
		e.pendingCount--
	}
}

func (c *Controller) updateAllowance(m *measurement) {
	typical := m.baselineLatency / m.typicalShare
	allowance := typical * (1 + (burstRatio-1)/m.timeShare)
	c.onset.burstSize = burstRequests
	if b := &c.baseline; b.meanLatency > 0 {
		// A few slow requests can occupy every worker of a small backend. Queueing theory puts
		// the wait in proportion to the mean square over the mean.
		skew := max(b.meanSquare/(b.meanLatency*b.meanLatency), 1)
		allowance += 2 * burstRatio * (skew - 1) * b.meanLatency / max(m.inFlight-m.estimateQueueLength(max(m.excess, 0)), 1)
		c.onset.burstSize *= min(skew, maxBurstSkew)
	}
	c.onset.typicalLatency, c.onset.allowance = toDuration(typical), max(burstDelay+toDuration(allowance), c.opts.TargetLatency)
}

// detectOnset starts a search if most requests of an epoch are pending beyond the allowance.
func (c *Controller) detectOnset(now time.Duration) {
	o := &c.onset
	if o.isOverloaded || float64(c.awaitingCount) < max(o.burstSize, burstRequests) || c.isAdvisory {
		return
	}
	for i := range o.epochs {
		if e := &o.epochs[i]; 3*e.pendingCount > 2*max(e.requestCount, minEpochSize) && now-e.endedAt > o.allowance {
			awaiting := float64(c.awaitingCount)
			m := measurement{inFlight: float64(c.inFlight), awaiting: awaiting, isLowerBound: true}
			// The backlog has grown for at least the allowance, which bounds the capacity.
			c.startSearch(&m, awaiting*(1-0.7*float64(o.typicalLatency)/float64(o.allowance)))
			c.startCohort()
			return
		}
	}
}

func (c *Controller) detectRecovery(m *measurement) {
	o := &c.onset
	if c.overloadFactor > recoveryOverloadFactor || m.saturation > recoverySaturation || c.search.isActive || m.estimateQueueLength(m.excess-c.baseline.getStandardError(m)) > m.inFlight/20 {
		o.quietCohortCount /= 2
	} else {
		o.quietCohortCount++
	}
	if o.isOverloaded && o.quietCohortCount >= recoveryCohorts {
		c.endOverload()
	}
}

// detectIdleness ends an overload after which there are too few requests to fill cohorts.
func (c *Controller) detectIdleness(now time.Duration, isSaturated bool) {
	if o := &c.onset; isSaturated || !o.isOverloaded || c.baseline.lastExcess > idleExcess && c.awaitingCount > 1 {
		o.lastSaturatedAt = now
	} else if now-o.lastSaturatedAt > max(minIdlePeriod, toDuration(idleLatencies*c.meanLatency)) {
		c.endOverload()
		c.startCohort()
	}
}

func (c *Controller) endOverload() {
	o := &c.onset
	o.isOverloaded, o.quietCohortCount, o.epochs, c.search, c.tracking = false, 0, [len(o.epochs)]epoch{}, search{}, tracking{}
	c.setLimit(float64(c.opts.Max))
}
