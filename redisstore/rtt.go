package redisstore

import "time"

const (
	// One call may be in flight per callSpacing of round-trip time, so that queueing
	// is a small part of a decision's latency. maxInFlightHighRTT bounds the
	// resulting load on a Redis with many clients.
	callSpacing        = 125 * time.Microsecond
	maxInFlightHighRTT = 8
)

// An rttEstimator distinguishes network latency, which more calls in flight hide,
// from server load, which they increase.
type rttEstimator struct {
	// minRTT never increases, or sustained server load would be measured as latency.
	minRTT      time.Duration
	smoothedRTT time.Duration // exponentially weighted moving average
}

func (e *rttEstimator) addSample(rtt time.Duration) {
	if e.minRTT == 0 {
		e.minRTT, e.smoothedRTT = rtt, rtt
	}
	e.minRTT = min(e.minRTT, rtt)
	e.smoothedRTT += (rtt - e.smoothedRTT) / 8
}

// getInFlightLimit returns minRTT/callSpacing, clamped to
// baseInFlight..maxInFlightHighRTT, or baseInFlight if smoothedRTT exceeds 2×minRTT,
// which indicates server load.
func (e *rttEstimator) getInFlightLimit() int {
	if e.smoothedRTT > 2*e.minRTT {
		return baseInFlight
	}
	return int(min(max(e.minRTT/callSpacing, baseInFlight), maxInFlightHighRTT))
}
