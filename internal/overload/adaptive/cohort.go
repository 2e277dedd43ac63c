package adaptive

import (
	"math"
	"time"
)

// ClassCount is the number of request classes, each of which has its own typical latency.
const ClassCount = 64

const (
	// latencyOffset is added to each latency, so that jitter of that size is not a large ratio.
	latencyOffset = time.Millisecond
	// A request is overdue once its age is overdueFactor times its class's baseline.
	overdueFactor = 8
	// minTimeShare keeps idle streams from hiding the overload of other requests.
	minTimeShare = 1.0 / 32
)

func toSeconds(latency time.Duration) float64 { return (max(latency, 0) + latencyOffset).Seconds() }

func toDuration(seconds float64) time.Duration { return time.Duration(seconds * float64(time.Second)) }

// A cohort is the requests that started in one interval, and so under one limit. Grouping
// them by completion would see the fastest first, and mix the effects of several limits.
type cohort struct {
	id uint64
	// startedAt is 0 until the first request starts, and closedAt until the last one has.
	startedAt, closedAt time.Duration

	// requestCount is startCount without the requests whose outcome is ignored.
	startCount, requestCount, pendingCount, failureCount int
	// saturatedCount counts the requests that took the last free slot.
	saturatedCount int
	// These are sums over the requests, of the counts at the start of each.
	inFlightSum, awaitingSum float64

	successLatency, failureLatency time.Duration // sums
	classes                        [ClassCount]classSamples
}

// classSamples yield a typical latency: the square of the mean square root. The mean would
// follow a few outliers, and the geometric mean the fastest requests.
type classSamples struct {
	pendingCount, successCount int
	pendingStartSum            time.Duration // relative to cohort.startedAt
	// These are sums of latency in seconds, and of its square root.
	rootSum, latencySum float64
}

func (c *cohort) addRequest(sample Sample, inFlight, awaitingCount int, isSaturated bool) {
	if c.startedAt == 0 {
		c.startedAt = sample.startedAt
	}
	class := &c.classes[sample.class]
	class.pendingCount, class.pendingStartSum = class.pendingCount+1, class.pendingStartSum+sample.startedAt-c.startedAt
	c.startCount, c.requestCount, c.pendingCount = c.startCount+1, c.requestCount+1, c.pendingCount+1
	c.inFlightSum, c.awaitingSum = c.inFlightSum+float64(inFlight), c.awaitingSum+float64(awaitingCount)
	if isSaturated {
		c.saturatedCount++
	}
}

func (c *cohort) finishRequest(sample Sample, latency time.Duration, outcome Outcome) {
	class := &c.classes[sample.class]
	class.pendingCount, class.pendingStartSum = class.pendingCount-1, class.pendingStartSum-(sample.startedAt-c.startedAt)
	switch c.pendingCount--; outcome {
	case Succeeded:
		class.successCount, c.successLatency = class.successCount+1, c.successLatency+latency
		class.rootSum, class.latencySum = class.rootSum+math.Sqrt(toSeconds(latency)), class.latencySum+toSeconds(latency)
	case Failed:
		c.failureCount, c.failureLatency = c.failureCount+1, c.failureLatency+latency
	default:
		c.requestCount--
	}
}

// A measurement summarizes a cohort.
type measurement struct {
	// excess is the log of the ratio of typical latency to baseline, over sampleCount requests. It
	// weighs each class by its time in the backend. errorVariance is its variance.
	excess, errorVariance float64
	sampleCount           int
	// baselineLatency is the mean of their baselines, in seconds.
	baselineLatency float64
	// timeShare is baselineLatency over the time for which the average request holds a slot,
	// which includes slower classes and streams.
	timeShare float64
	// typicalShare is the ratio of their typical latency to their mean.
	typicalShare float64
	// isLowerBound is set if overdue requests were counted at their current age.
	isLowerBound bool
	// variance estimates Controller.logVariance, and is negative if there are too few samples.
	variance float64
	// meanLatency is in seconds.
	meanLatency float64

	// failureRate is the fraction of requests that failed, and wastedFraction that of the
	// time spent on them.
	failureRate, wastedFraction float64
	inFlight, awaiting          float64 // means
	saturation                  float64

	// classMeans holds the logs of typical latencies, and is valid where classCounts is not 0.
	classMeans  [ClassCount]float64
	classCounts [ClassCount]int
}

// measure summarizes the closed cohort, or reports false if too many of its requests are
// pending. A class counts once nine tenths of it have finished or, if allowsLowerBound is
// set, once it is overdue. After maxWait, half of the requests suffice.
func (c *cohort) measure(now, maxWait time.Duration, baselines *[ClassCount]classBaseline, allowsLowerBound bool) (m measurement, ok bool) {
	var usableCount, overdueCount, degreesOfFreedom int
	var typicalTime, measuredTime, baselineTime, squaredDeviationSum float64
	usableLatency, otherLatency := c.successLatency, time.Duration(0)
	for i := range c.classes {
		class, baseline := &c.classes[i], &baselines[i]
		count, rootSum := class.successCount+class.pendingCount, class.rootSum
		if class.pendingCount > 0 {
			age := now - c.startedAt - class.pendingStartSum/time.Duration(class.pendingCount)
			if 10*class.pendingCount > count {
				if !allowsLowerBound || !baseline.isOverdue(age) {
					otherLatency += time.Duration(class.pendingCount) * max(age, baseline.latency)
					continue
				}
				overdueCount += class.pendingCount
			}
			rootSum += float64(class.pendingCount) * math.Sqrt(toSeconds(age))
			usableLatency += time.Duration(class.pendingCount) * age
		}
		if count == 0 {
			continue
		}
		usableCount += count
		m.classMeans[i], m.classCounts[i] = 2*math.Log(rootSum/float64(count)), count
		typicalTime += float64(count) * math.Exp(m.classMeans[i])
		if baseline.isKnown() {
			classTime := float64(count) * math.Exp(baseline.logLatency)
			baselineTime, measuredTime = baselineTime+classTime, measuredTime+float64(count)*math.Exp(m.classMeans[i])
			m.sampleCount, m.errorVariance = m.sampleCount+count, m.errorVariance+classTime*classTime/float64(count)
		}
		if class.successCount > 1 {
			degreesOfFreedom += class.successCount - 1
			n := float64(class.successCount)
			squaredDeviationSum += 4 * n * (n*class.latencySum/(class.rootSum*class.rootSum) - 1)
		}
	}
	if coverage := float64(usableCount+c.failureCount) / float64(c.requestCount); coverage < 0.5 || coverage < 0.9 && now-c.closedAt < maxWait {
		return m, false
	}

	if m.sampleCount > 0 {
		m.baselineLatency = baselineTime / float64(m.sampleCount)
		m.excess, m.errorVariance = math.Log(measuredTime/baselineTime), m.errorVariance/(baselineTime*baselineTime)
	}
	m.isLowerBound = 3*overdueCount > usableCount
	if m.variance = -1; degreesOfFreedom >= 2 {
		m.variance = max(squaredDeviationSum, 0) / float64(degreesOfFreedom)
	}
	if usableCount > 0 {
		m.meanLatency = (usableLatency+otherLatency).Seconds()/float64(c.requestCount-c.failureCount) + latencyOffset.Seconds()
	}
	starts := float64(c.startCount)
	m.inFlight, m.awaiting, m.saturation = c.inFlightSum/starts, c.awaitingSum/starts, float64(c.saturatedCount)/starts
	m.typicalShare = min(max(typicalTime/(usableLatency+1).Seconds(), 0.25), 1)
	m.failureRate = float64(c.failureCount) / float64(usableCount+c.failureCount)
	m.wastedFraction = float64(c.failureLatency) / float64(c.failureLatency+usableLatency+otherLatency+1)
	return m, true
}

// estimateQueueLength returns by Little's law how many requests fewer would lower the
// excess by reduction. It is negative if reduction is.
func (m *measurement) estimateQueueLength(reduction float64) float64 {
	share := m.timeShare * math.Exp(m.excess) // in the time that a slot is now held
	share /= 1 - m.timeShare + share
	return m.inFlight * share * m.typicalShare * (1 - math.Exp(-reduction))
}
