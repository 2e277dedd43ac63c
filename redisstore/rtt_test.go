package redisstore

import (
	"slices"
	"testing"
	"time"
)

func TestInFlightLimitGrowsWithLatencyButNotLoad(t *testing.T) {
	const us = time.Microsecond
	loadedSamples := slices.Repeat([]time.Duration{5000 * us}, 1000)
	for name, c := range map[string]struct {
		samples  []time.Duration
		expected int
	}{
		"no samples":               {nil, baseInFlight},
		"low RTT":                  {[]time.Duration{100 * us}, baseInFlight},
		"cross-zone RTT":           {[]time.Duration{800 * us, 700 * us, 900 * us}, 5},
		"intercontinental RTT":     {[]time.Duration{80_000 * us}, maxInFlightHighRTT},
		"low RTT under load":       {append([]time.Duration{100 * us}, loadedSamples...), baseInFlight},
		"high RTT with an outlier": {[]time.Duration{1000 * us, 5000 * us}, 8},
		"high RTT under load":      {append([]time.Duration{1000 * us}, loadedSamples...), baseInFlight},
		"load only at startup":     {append(slices.Clone(loadedSamples), 100*us), baseInFlight},
	} {
		var estimator rttEstimator
		for _, rtt := range c.samples {
			estimator.addSample(rtt)
		}
		if estimator.getInFlightLimit() != c.expected {
			t.Errorf("%s: in-flight limit %d, expected %d", name, estimator.getInFlightLimit(), c.expected)
		}
	}
}
