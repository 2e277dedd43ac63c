package adaptive

import (
	"math"
	"time"
)

const (
	// A class is compared with its baseline once that has minClassWeight samples.
	minClassWeight = 12
	// maxClassWeight bounds the number of samples that a class's baseline averages over.
	maxClassWeight = 400
	// mixWindow is the number of requests over which the mix of classes is averaged.
	mixWindow = 512
	// baselineDrift is the standard deviation of the baseline's change between two updates.
	baselineDrift = 0.02
	// A class is adjusted relative to the others only while the excess is below
	// maxCalibrationExcess, since a queue delays a fast class by a larger ratio.
	maxCalibrationExcess = 0.5
)

// A baseline describes the backend when no request queues in it.
type baseline struct {
	classes [ClassCount]classBaseline
	// meanLatency is a moving average over all requests of their class's baseline, in seconds.
	// meanSquare is that of its square.
	meanLatency, meanSquare, meanLatencyCount float64
	// lastExcess and lastLatency, in seconds, are those of the last measurement.
	lastExcess, lastLatency float64
	// errorVariance is the variance of the error that is common to all classes.
	errorVariance float64
	// failureRate is the rate of failures that a lower limit does not prevent.
	failureRate float64
	// isVerified is set once a lower limit has been shown not to reduce latency.
	isVerified bool
}

// A classBaseline is the typical latency of a class on an unloaded backend.
type classBaseline struct {
	logLatency float64
	latency    time.Duration // the same as a duration, or 0 for an unknown class
	// sampleCount is the weight of logLatency in an update. It is 0 for an unknown class.
	sampleCount float64
}

func (b *classBaseline) shiftBy(logRatio float64) {
	b.logLatency += logRatio
	b.latency = toDuration(math.Exp(b.logLatency))
}

func (b *classBaseline) isKnown() bool { return b.sampleCount >= minClassWeight }

// isLate reports whether age is well above the baseline, or that is unknown.
func (b *classBaseline) isLate(age time.Duration) bool { return !b.isKnown() || age > 2*b.latency }

func (b *classBaseline) isOverdue(age time.Duration) bool {
	return b.isKnown() && age > overdueFactor*b.latency
}

// addRequest updates meanLatency.
func (b *baseline) addRequest(class int) {
	if latency := b.classes[class].latency; latency > 0 {
		b.meanLatencyCount = min(b.meanLatencyCount+1, mixWindow)
		b.meanLatency += (latency.Seconds() - b.meanLatency) / b.meanLatencyCount
		b.meanSquare += (latency.Seconds()*latency.Seconds() - b.meanSquare) / b.meanLatencyCount
	}
}

// initialize sets the baselines from the first measurement, which has none to compare with.
func (b *baseline) initialize(m *measurement, logVariance float64) {
	var totalCount, totalLatency float64
	for i, count := range m.classCounts {
		if class := &b.classes[i]; count > 0 {
			*class = classBaseline{sampleCount: max(float64(count), minClassWeight)}
			class.shiftBy(m.classMeans[i])
			totalCount, totalLatency = totalCount+float64(count), totalLatency+float64(count)*class.latency.Seconds()
		}
	}
	if totalCount > 0 {
		b.errorVariance, b.isVerified, m.baselineLatency = logVariance/totalCount, false, totalLatency/totalCount
	}
}

// updateClasses adjusts each class relative to the others, which leaves m.excess unchanged.
func (b *baseline) updateClasses(m *measurement) {
	b.lastExcess, b.lastLatency = m.excess, m.baselineLatency*math.Exp(m.excess)
	for i, count := range m.classCounts {
		if count > 0 && b.classes[i].isKnown() && math.Abs(m.excess) < maxCalibrationExcess {
			b.addSamples(i, m.classMeans[i], float64(count))
		}
	}
}

// addSamples averages count log latencies into the baseline of class, after it has removed
// the last measured excess from them. A queue delays a slow class by a smaller ratio.
func (b *baseline) addSamples(class int, meanLogLatency, count float64) {
	c := &b.classes[class]
	unloaded := meanLogLatency - b.lastExcess*min(b.lastLatency*math.Exp(-meanLogLatency), 1)
	c.shiftBy(count / (c.sampleCount + count) * (unloaded - c.logLatency))
	c.sampleCount = min(c.sampleCount+count, maxClassWeight)
}

// merge moves the baseline towards m, which was measured without a queue, as a Kalman filter
// does, and reduces m.excess accordingly. It reports whether noise cannot explain the difference.
func (b *baseline) merge(m *measurement) (isReplaced bool) {
	// A difference beyond the noise shows that the baseline is less accurate than was assumed.
	isReplaced = math.Abs(m.excess) > 3*b.getStandardError(m)
	b.errorVariance = max(b.errorVariance+baselineDrift*baselineDrift, m.excess*m.excess-5*m.errorVariance)
	gain := b.errorVariance / (b.errorVariance + m.errorVariance)
	b.errorVariance = gain * m.errorVariance
	for i := range b.classes {
		if class := &b.classes[i]; class.sampleCount > 0 {
			class.shiftBy(gain * m.excess * min(2*m.baselineLatency/class.latency.Seconds(), 1))
		}
	}
	b.meanLatency = max(b.meanLatency+m.baselineLatency*math.Expm1(gain*m.excess), b.meanLatency*math.Exp(min(gain*m.excess, 0)))
	m.baselineLatency *= math.Exp(gain * m.excess)
	m.excess -= gain * m.excess
	return isReplaced
}

// getStandardError returns the standard error of m.excess.
func (b *baseline) getStandardError(m *measurement) float64 {
	return math.Sqrt(b.errorVariance + m.errorVariance)
}
