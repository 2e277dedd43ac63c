// Package adaptive finds how many concurrent requests a backend can serve, from their
// latency and failures. The [Controller] is a state machine: it reads no clock, starts no
// goroutine, and is not safe for concurrent use.
//
// The limit starts at its maximum, so that a healthy backend is never limited. Latency above
// the backend's unloaded latency, the baseline, means that requests queue in it, and
// Little's law gives their number. Latency alone cannot distinguish a queue from a backend
// that has become slower, so the baseline rises only when a lower limit has been shown not to
// reduce latency. docs/overload.md describes the behaviour.
//
// Requests are measured in cohorts (cohort.go) against a baseline (baseline.go). onset.go
// detects when overload starts and ends, tracking.go makes small adjustments during it, and
// search.go finds the capacity after a large change.
package adaptive

import (
	"math"
	"time"
)

// The defaults of Options.Min and Options.Max.
const (
	DefaultMin = 1
	DefaultMax = 100_000
)

// Options configure a [Controller].
type Options struct {
	// Min and Max bound the limit. 1 ≤ Min ≤ Max.
	Min, Max int
	// TargetLatency, if positive, is a mean latency that never counts as overload.
	TargetLatency time.Duration
}

// An Outcome is what the end of a request, or its first byte, shows about the backend.
type Outcome uint8

// The outcomes.
const (
	// Ignored shows nothing, as for a request that was invalid or never sent.
	Ignored Outcome = iota
	Succeeded
	// Failed is a timeout, or an error that overload can cause.
	Failed
	// Abandoned is a request whose client left. It counts as Failed if it was late.
	Abandoned
)

// A Sample identifies a request between Start and Finish.
type Sample struct {
	startedAt time.Duration
	cohortID  uint64 // 0 if the request is not measured
	class     int
	epochID   uint32
}

const (
	// A cohort closes once the standard error of its excess is targetError, or it has lasted
	// maxCohortLatencies times the mean latency.
	targetError        = 0.025
	maxCohortLatencies = 4
	// These bound the cohorts of a fast backend.
	minCohortDuration = 20 * time.Millisecond
	maxCohortDuration = 200 * time.Millisecond
	// The minimum size of a cohort is between these, and grows with the variance of latency.
	smallestCohortSize, largestMinCohortSize = 3, 24

	// starvationTimeout is the minimum time for which streams may block all requests.
	starvationTimeout = 500 * time.Millisecond
	maxOverloadFactor = 20
)

// A Controller computes the concurrency limit for one backend. Times are since the Unix
// epoch, which synchronizes the probes of several nodes.
type Controller struct {
	opts       Options
	limit      float64
	isAdvisory bool

	cohort        cohort
	nextMeasureAt time.Duration
	lastStartAt   time.Duration
	inFlight      int // at the last Start
	awaitingCount int // requests between Start and Finish
	// These count the requests since the last measurement.
	startCount, shedCount int

	baseline baseline
	// meanLatency is in seconds, and is 0 until the first measurement.
	meanLatency float64
	// logVariance is the variance of the log of a class's typical latency, times its sample count.
	logVariance float64
	// overloadFactor is the ratio of offered to admitted requests.
	overloadFactor float64

	onset    onset
	tracking tracking
	search   search
}

// New returns a controller whose limit is opts.Max.
func New(opts Options) *Controller {
	return &Controller{opts: opts, limit: float64(opts.Max), cohort: cohort{id: 1}, logVariance: 1, overloadFactor: 1}
}

// SetOptions changes the options, and keeps what has been learned. isAdvisory must be set
// while the limit is not enforced.
func (c *Controller) SetOptions(opts Options, isAdvisory bool) {
	c.isAdvisory = isAdvisory
	if opts != c.opts && c.Limit() == c.opts.Max {
		c.limit = float64(opts.Max)
	}
	c.opts = opts
	c.setLimit(c.limit)
}

// Limit returns the number of requests that may be in flight.
func (c *Controller) Limit() int { return int(c.limit + 0.5) }

// IsReduced reports whether the limit is below Options.Max.
func (c *Controller) IsReduced() bool { return c.Limit() < c.opts.Max }

// MeanLatency returns the mean time to the first byte in the last measurement, or 0.
func (c *Controller) MeanLatency() time.Duration {
	return max(toDuration(c.meanLatency)-latencyOffset, 0)
}

// GetQueueTimeout returns the default time for which a request waits for a slot. A slot of
// a slow backend becomes free less often.
func (c *Controller) GetQueueTimeout() time.Duration {
	return min(max(2*c.MeanLatency()+16*c.MeanLatency()/time.Duration(c.Limit()), 200*time.Millisecond), 30*time.Second)
}

func (c *Controller) setLimit(limit float64) {
	c.limit = min(max(limit, float64(c.opts.Min)), float64(c.opts.Max))
}

// Start records that a request is sent. class is below ClassCount, and is the same for
// requests of similar latency. inFlight includes this request, and streams that have had
// their first byte.
func (c *Controller) Start(now time.Duration, class, inFlight int) Sample {
	previousLimit := c.Limit()
	c.advance(now)
	// A request admitted just before a reduction would inflate the next cohort's mean in flight.
	isAboveNewLimit := c.Limit() < min(previousLimit, inFlight)
	c.awaitingCount++
	c.inFlight, c.lastStartAt = inFlight, now
	c.startCount++
	c.baseline.addRequest(class)
	sample := Sample{startedAt: now, class: class, epochID: c.onset.addRequest(now, &c.baseline.classes[class])}
	isSaturated := inFlight >= c.Limit()
	c.detectIdleness(now, isSaturated)
	if c.cohort.closedAt == 0 && !isAboveNewLimit {
		sample.cohortID = c.cohort.id
		c.cohort.addRequest(sample, inFlight, c.awaitingCount, isSaturated)
	}
	return sample
}

// Finish records the outcome of a request at its first byte, or its failure.
func (c *Controller) Finish(now time.Duration, sample Sample, outcome Outcome) {
	c.awaitingCount--
	c.onset.removeRequest(sample.epochID)
	class, latency := &c.baseline.classes[sample.class], now-sample.startedAt
	if outcome == Abandoned && class.isLate(latency) {
		outcome = Failed
	}
	// A rare or slow class may never be complete in a cohort. logVariance/4 converts the mean
	// of logs to the log of a typical latency.
	if outcome == Succeeded && c.meanLatency > 0 && !class.isKnown() {
		c.baseline.addSamples(sample.class, math.Log(toSeconds(latency))+c.logVariance/4, 1)
	}
	if sample.cohortID == c.cohort.id {
		c.cohort.finishRequest(sample, latency, outcome)
	}
	c.advance(now)
}

// RecordShed records a request that was refused because the limit was reached.
func (c *Controller) RecordShed(now time.Duration) {
	c.shedCount++
	// Streams that hold every slot yield no measurement, and may be idle for hours.
	if c.awaitingCount == 0 && now-c.lastStartAt > max(maxCohortLatencies*toDuration(c.meanLatency), starvationTimeout) {
		c.lastStartAt = now
		c.setLimit(c.limit + max(c.limit/8, 1))
	}
	c.advance(now)
}

// advance closes the cohort if it is complete, and updates the limit once it can be measured.
func (c *Controller) advance(now time.Duration) {
	now = max(now, c.lastStartAt) // Finish may report a past time
	k := &c.cohort
	if c.detectOnset(now); c.isProbeDue(now) {
		c.startProbe()
		c.startCohort()
	}
	if k.closedAt == 0 && c.isCohortComplete(now) {
		k.closedAt = now
	}
	if k.closedAt == 0 || k.pendingCount > 0 && now < c.nextMeasureAt {
		return
	}
	if k.requestCount == 0 {
		c.startCohort()
		return
	}
	latency := toDuration(c.meanLatency)
	c.nextMeasureAt = now + max(latency/16, time.Millisecond)
	m, ok := k.measure(now, max(maxCohortLatencies*latency, maxCohortDuration), &c.baseline.classes, !c.search.isActive)
	if !ok {
		return
	}
	c.applyMeasurement(now, &m)
	c.startCohort()
}

func (c *Controller) startCohort() { c.cohort = cohort{id: c.cohort.id + 1} }

func (c *Controller) isCohortComplete(now time.Duration) bool {
	k := &c.cohort
	elapsed, latency := now-k.startedAt, toDuration(c.meanLatency)
	// A small limit admits requests slowly, and must not take long to grow.
	minSize := min(smallestCohortSize+int(c.logVariance*largestMinCohortSize), largestMinCohortSize/2+c.Limit(), largestMinCohortSize)
	switch {
	case c.meanLatency == 0: // the first requests are the most likely to find the backend unloaded
		return k.requestCount >= minClassWeight
	case k.requestCount < minSize:
		return false
	case elapsed >= max(maxCohortLatencies*latency, maxCohortDuration):
		return true
	}
	// A probe has the same duration on every node.
	return !c.search.isProbe && elapsed >= max(latency, minCohortDuration) && float64(k.requestCount)*targetError*targetError >= c.logVariance
}

// applyMeasurement completes m, and updates the estimates and the limit.
func (c *Controller) applyMeasurement(now time.Duration, m *measurement) {
	c.overloadFactor += (min(1+float64(c.shedCount)/float64(max(c.startCount, 1)), maxOverloadFactor) - c.overloadFactor) / 2
	c.startCount, c.shedCount = 0, 0
	// A backlog that grows or drains during a cohort inflates its variance.
	if m.variance >= 0 && (m.variance < c.logVariance || math.Abs(m.excess) < maxCalibrationExcess) {
		c.logVariance += (m.variance - c.logVariance) * min(max(float64(m.sampleCount)/100, 0.25), 1)
	}
	if m.meanLatency > 0 {
		c.meanLatency = max(m.meanLatency, c.baseline.meanLatency)
	}
	m.errorVariance *= c.logVariance
	if m.timeShare = 1; m.sampleCount > 0 {
		streamRatio := (m.inFlight/m.awaiting - 1) * math.Exp(m.excess)
		m.timeShare = max(1/(max(c.baseline.meanLatency/m.baselineLatency, 1)+streamRatio), minTimeShare)
		c.baseline.updateClasses(m)
	} else {
		c.baseline.initialize(m, c.logVariance)
	}
	if m.baselineLatency > 0 {
		c.updateAllowance(m)
	}
	if c.search.isActive {
		c.continueSearch(m)
	} else {
		c.trackLimit(m)
	}
	c.detectRecovery(m)
	c.scheduleProbe(now, m)
}

// reduceLimit lowers the limit by amount, but at least by 1, from the number of requests
// that were in flight if the limit was not reached.
func (c *Controller) reduceLimit(m *measurement, amount float64) {
	if !c.onset.isOverloaded {
		// Nothing is shed until the first waiters time out.
		c.onset.isOverloaded, c.onset.quietCohortCount, c.overloadFactor = true, 0, max(c.overloadFactor, 1.2)
	}
	if c.isAdvisory || m.saturation == 0 && m.inFlight < c.limit {
		c.limit = m.inFlight
	}
	c.setLimit(c.limit - max(amount, 1))
}
