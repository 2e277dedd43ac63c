package main

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

// A metric is a measured quantity. Its value is its column header in the report.
type metric string

const (
	metricThroughput     metric = "Requests/s"
	metricRatio          metric = "Ratio"
	metricOfferedRate    metric = "Offered/s"
	metricP50            metric = "p50 ms"
	metricP99            metric = "p99 ms"
	metricCPU            metric = "CPU µs"
	metricRedisCPU       metric = "Redis CPU µs"
	metricRoundTrips     metric = "Round trips"
	metricRedisPercent   metric = "% to Redis"
	metricRefusedPercent metric = "% refused"
	metricAllocations    metric = "Allocations"
	metricBytesPerKey    metric = "Bytes per key"
	metricRSS            metric = "RSS MiB"
	metricRedisMemory    metric = "Redis MiB"
	metricExcess         metric = "Excess admissions"
	metricCore0          metric = "Core 0 %"
	metricCore1          metric = "Core 1 %"

	metricGoodput         metric = "Goodput %"
	metricLatencyRatio    metric = "Backend p99 ratio"
	metricFailedPercent   metric = "% failed"
	metricProtectedServed metric = "% of protected served"
	metricWeightError     metric = "Weight error %"
	metricFixedLimit      metric = "Limit"
	metricMaxLag          metric = "Max lag ms"
)

var columns = []metric{
	metricThroughput, metricRatio, metricOfferedRate, metricP50, metricP99, metricCPU, metricRedisCPU, metricRoundTrips, metricRedisPercent,
	metricGoodput, metricLatencyRatio, metricRefusedPercent, metricFailedPercent, metricProtectedServed, metricWeightError, metricFixedLimit, metricMaxLag,
	metricAllocations, metricBytesPerKey, metricRSS, metricRedisMemory, metricExcess, metricCore0, metricCore1,
}

// A sample holds the metrics of one implementation in one round.
type sample map[metric]float64

// A scenarioResult holds a scenario's samples and errors, by implementation name.
type scenarioResult struct {
	scenario
	samples   map[string][]sample
	runErrors map[string]error
}

// aggregateMetric returns the median of m over an implementation's samples (the maximum
// for metricExcess), or NaN if no sample has m.
func (r scenarioResult) aggregateMetric(implementationName string, m metric) float64 {
	if m == metricRatio && implementationName != r.implementations[0].name {
		return r.computeRatio(r.implementations[0].name, implementationName, metricThroughput)
	}
	values := r.collectValues(implementationName, m)
	if m == metricExcess && values != nil {
		return slices.Max(values) // An excess in any one sample is a failure.
	}
	return computeMedian(values)
}

// collectValues returns an implementation's values of m in round order.
func (r scenarioResult) collectValues(implementationName string, m metric) (values []float64) {
	for _, s := range r.samples[implementationName] {
		if v, ok := s[m]; ok {
			values = append(values, v)
		}
	}
	return values
}

// computeRatio returns the median of the per-round ratios of m.
func (r scenarioResult) computeRatio(numeratorName, denominatorName string, m metric) float64 {
	ratios, denominators := r.collectValues(numeratorName, m), r.collectValues(denominatorName, m)
	ratios = ratios[:min(len(ratios), len(denominators))]
	for i := range ratios {
		ratios[i] /= denominators[i]
	}
	return computeMedian(ratios)
}

func computeMedian(values []float64) float64 {
	n := len(values)
	if n == 0 {
		return math.NaN()
	}
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(n-1)/2] + sorted[n/2]) / 2
}

// A target bounds an implementation's metric or, if peerNames is set, the ratio of that
// metric to the best peer's.
type target struct {
	implementationName string
	metric             metric
	bound              float64
	isLowerBound       bool
	peerNames          []string
}

func newMinThroughputTarget(bound float64, impl implementation, peers ...implementation) target {
	return newMinTarget(bound, impl, metricThroughput, peers...)
}

func newMinTarget(bound float64, impl implementation, m metric, peers ...implementation) target {
	t := newMaxTarget(bound, impl, m, peers...)
	t.isLowerBound = true
	return t
}

func newMaxTarget(bound float64, impl implementation, m metric, peers ...implementation) target {
	t := target{implementationName: impl.name, metric: m, bound: bound}
	for _, peer := range peers {
		t.peerNames = append(t.peerNames, peer.name)
	}
	return t
}

func (t target) String() string {
	operator := "≤"
	if t.isLowerBound {
		operator = "≥"
	}
	text := fmt.Sprintf("%s: %s %s %s", t.implementationName, t.metric, operator, formatNumber(t.bound))
	if len(t.peerNames) == 1 {
		text += "× " + t.peerNames[0]
	} else if t.peerNames != nil {
		text += "× the best of " + strings.Join(t.peerNames, "; ")
	}
	return text
}

type targetStatus string

const (
	statusMet     targetStatus = "met"
	statusMissed  targetStatus = "**missed**"
	statusInvalid targetStatus = "**invalid**"
	statusNotRun  targetStatus = "not run"
)

// evaluateTarget returns the measured value and the status of t. The status is
// statusInvalid if any run that t refers to failed, because the samples taken before the
// failure may be biased.
func (r scenarioResult) evaluateTarget(t target) (float64, targetStatus) {
	measuredValue := r.aggregateMetric(t.implementationName, t.metric)
	var ratios []float64
	for _, peer := range t.peerNames {
		ratios = append(ratios, r.computeRatio(t.implementationName, peer, t.metric))
	}
	if ratios != nil && t.isLowerBound {
		measuredValue = slices.Min(ratios)
	} else if ratios != nil {
		measuredValue = slices.Max(ratios)
	}
	switch {
	case slices.ContainsFunc(append([]string{t.implementationName}, t.peerNames...), func(name string) bool { return r.runErrors[name] != nil }):
		return measuredValue, statusInvalid
	case math.IsNaN(measuredValue):
		return measuredValue, statusNotRun
	case t.isLowerBound && measuredValue >= t.bound, !t.isLowerBound && measuredValue <= t.bound:
		return measuredValue, statusMet
	}
	return measuredValue, statusMissed
}
