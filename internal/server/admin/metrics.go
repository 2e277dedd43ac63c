package admin

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/limiter/distributed"
	"github.com/weir/weir/internal/memorybudget"
)

// Metrics holds a node's Prometheus metrics. Request metrics are read from the engine's
// and the front ends' counters at scrape time, so they add no work to a request. No
// label value comes from client input.
type Metrics struct {
	registry                *prometheus.Registry
	storeLatency, batchSize prometheus.Histogram
	reloads                 *prometheus.CounterVec
	lastReloadSucceeded     prometheus.Gauge
}

// NewMetrics returns a registry with the process, build, store and reload metrics.
func NewMetrics(version string) *Metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	factory := promauto.With(registry)
	m := &Metrics{
		registry: registry,
		storeLatency: factory.NewHistogram(prometheus.HistogramOpts{
			Name: "weir_store_call_duration_seconds", Help: "Duration of each call to Redis.",
			Buckets: []float64{.0001, .00025, .0005, .001, .0025, .005, .01, .025, .05, .1, .25, 1},
		}),
		batchSize: factory.NewHistogram(prometheus.HistogramOpts{
			Name: "weir_store_batch_size", Help: "Decisions carried by each call to Redis.",
			Buckets: prometheus.ExponentialBuckets(1, 2, 11),
		}),
		reloads: factory.NewCounterVec(prometheus.CounterOpts{
			Name: "weir_policy_reloads_total", Help: "Reloads of the policy, by result.",
		}, []string{"result"}),
		lastReloadSucceeded: factory.NewGauge(prometheus.GaugeOpts{
			Name: "weir_policy_last_reload_successful", Help: "0 if the last reload failed and the previous policy is still active.",
		}),
	}
	factory.NewGauge(prometheus.GaugeOpts{
		Name: "weir_build_info", Help: "The version of Weir.", ConstLabels: prometheus.Labels{"version": version},
	}).Set(1)
	m.reloads.WithLabelValues("success")
	m.reloads.WithLabelValues("failure")
	m.lastReloadSucceeded.Set(1)
	return m
}

// ObserveStore records a Redis call that carried decisionCount decisions.
func (m *Metrics) ObserveStore(decisionCount int, elapsed time.Duration) {
	m.batchSize.Observe(float64(decisionCount))
	m.storeLatency.Observe(elapsed.Seconds())
}

// ObserveReload records the result of a policy reload.
func (m *Metrics) ObserveReload(succeeded bool) {
	result := "failure"
	if succeeded {
		result = "success"
	}
	m.reloads.WithLabelValues(result).Inc()
	m.lastReloadSucceeded.Set(boolToFloat(succeeded))
}

var (
	requestsDesc        = newDesc("weir_requests_total", "Requests decided, by outcome.", "outcome")
	limitRequestsDesc   = newDesc("weir_limit_requests_total", "Requests that a limit matched, by limit and outcome.", "limit", "outcome")
	waitingRequestsDesc = newDesc("weir_requests_waiting", "Requests that are delayed or in a queue.")
	storeDegradedDesc   = newDesc("weir_store_degraded", "1 while the store fails, and limits follow their failure policy.")
	policyInfoDesc      = newDesc("weir_policy_info", "The hash of the active policy.", "hash")
	missingCostDesc     = newDesc("weir_limit_missing_cost_total", "Complete responses that reported no cost, and were charged the reserved cost.", "limit")

	meteredUnitsDesc  = newDesc("weir_limit_metered_units_total", "Settled cost that was added to a limit's meters.", "limit")
	metersDesc        = newDesc("weir_meters", "Meters held in memory, without Redis.")
	droppedMetersDesc = newDesc("weir_meters_dropped_total", "Charges that were not metered because the node holds store.max_keys meters.")

	writeBackPendingDesc = newDesc("weir_write_back_pending", "Counters and calls whose writes the store has yet to confirm.")
	writeBackDroppedDesc = newDesc("weir_write_back_dropped_total", "Writes lost because the write-back buffer was full.")
	unknownOutcomesDesc  = newDesc("weir_store_unknown_outcomes_total", "Checks that the store may or may not have applied.")

	lookupCallsDesc   = newDesc("weir_lookup_calls_total", "Calls to a lookup_url that were needed, by result.", "attribute", "result")
	lookupRecordsDesc = newDesc("weir_lookup_cache_records", "Cached records of a lookup_url.", "attribute")
	lookupBytesDesc   = newDesc("weir_lookup_cache_bytes", "Estimated memory of the cached records, which cache_size bounds.", "attribute")

	openConnectionsDesc    = newDesc("weir_proxy_open_connections", "Client connections being served.")
	refusedConnectionsDesc = newDesc("weir_proxy_refused_connections_total", "Client connections rejected at max_connections.")
	memoryBudgetDesc       = newDesc("weir_memory_budget_bytes", "The memory that connections, streams and bodies may hold.")
	memoryReservedDesc     = newDesc("weir_memory_reserved_bytes", "The part of the memory budget that is in use.")
	evictedConnectionsDesc = newDesc("weir_proxy_evicted_connections_total", "Connections closed to free memory or a connection slot.")
	envoyDescriptorsDesc   = newDesc("weir_envoy_descriptors_total", "Descriptors that a rule of the Envoy configuration matched.", "rule", "outcome")
	upstreamErrorsDesc     = newDesc("weir_proxy_upstream_errors_total", "Failures of upstreams, by cause.", "cause")
)

// AddEngine registers the decision metrics of e.
func (m *Metrics) AddEngine(e *engine.Engine) {
	m.registerCollector(func(s metricSink) {
		stats := e.Stats()
		for outcome, n := range stats.Requests {
			s.emitCounter(requestsDesc, n, engine.Outcome(outcome).String())
		}
		for _, l := range stats.Limits {
			s.emitCounter(limitRequestsDesc, l.AllowedCount, l.Name, "allowed")
			s.emitCounter(limitRequestsDesc, l.DelayedCount, l.Name, "delayed")
			s.emitCounter(limitRequestsDesc, l.RefusedCount, l.Name, "refused")
			s.emitCounter(limitRequestsDesc, l.BannedCount, l.Name, "banned")
			s.emitCounter(limitRequestsDesc, l.ShadowRefusedCount, l.Name, "would_refuse")
			s.emitCounter(missingCostDesc, l.MissingCost, l.Name)
			if l.Queue != nil {
				s.emitQueueMetrics(l.Name, l.Queue)
			}
			if limit := e.Policy().Limit(l.Name); limit != nil && limit.IsMetered() {
				s.emitCounter(meteredUnitsDesc, l.MeteredUnits, l.Name)
			}
		}
		if memory := e.Limiter().Memory(); memory != nil {
			meterCount, droppedCount := memory.MeterStats()
			s.emitGauge(metersDesc, float64(meterCount))
			s.emitCounter(droppedMetersDesc, droppedCount)
		}
		for _, cache := range e.ListRecordCacheStats() {
			s.emitCounter(lookupCallsDesc, cache.FoundCount, cache.Name, "found")
			s.emitCounter(lookupCallsDesc, cache.MissCount, cache.Name, "missing")
			s.emitCounter(lookupCallsDesc, cache.FailureCount, cache.Name, "failed")
			s.emitCounter(lookupCallsDesc, cache.ThrottledCount, cache.Name, "throttled")
			s.emitGauge(lookupRecordsDesc, float64(cache.RecordCount), cache.Name)
			s.emitGauge(lookupBytesDesc, float64(cache.RecordBytes), cache.Name)
		}
		var writeBack distributed.WriteBackStats
		if remote := e.Limiter().Distributed(); remote != nil {
			writeBack = remote.Stats()
		}
		s.emitGauge(writeBackPendingDesc, float64(writeBack.Pending))
		s.emitCounter(writeBackDroppedDesc, writeBack.Dropped)
		s.emitCounter(unknownOutcomesDesc, writeBack.Unknown)
		s.emitGauge(waitingRequestsDesc, float64(stats.WaiterCount))
		s.emitGauge(storeDegradedDesc, boolToFloat(e.Limiter().Degraded()))
		s.emitGauge(policyInfoDesc, 1, e.Policy().Hash)
	})
}

// EnvoyRuleStats counts the descriptors that one envoyproxy/ratelimit rule matched.
type EnvoyRuleStats struct{ WithinLimit, OverLimit uint64 }

// AddEnvoy registers the metrics of envoyproxy/ratelimit rules. Each scrape calls
// readStats, which returns the counts by rule name.
func (m *Metrics) AddEnvoy(readStats func() map[string]EnvoyRuleStats) {
	m.registerCollector(func(s metricSink) {
		for rule, stats := range readStats() {
			s.emitCounter(envoyDescriptorsDesc, stats.WithinLimit, rule, "within_limit")
			s.emitCounter(envoyDescriptorsDesc, stats.OverLimit, rule, "over_limit")
		}
	})
}

// ProxyStats holds the connection and error counts of the reverse proxy.
type ProxyStats struct {
	OpenConnections    int
	RefusedConnections uint64
	// UpstreamErrors counts upstream failures by cause.
	UpstreamErrors map[string]uint64
	Memory         memorybudget.Stats
}

// AddProxy registers the metrics of the reverse proxy. Each scrape calls readStats.
func (m *Metrics) AddProxy(readStats func() ProxyStats) {
	m.registerCollector(func(s metricSink) {
		stats := readStats()
		s.emitGauge(openConnectionsDesc, float64(stats.OpenConnections))
		s.emitCounter(refusedConnectionsDesc, stats.RefusedConnections)
		s.emitCounter(evictedConnectionsDesc, stats.Memory.Evictions)
		s.emitGauge(memoryBudgetDesc, float64(stats.Memory.Limit))
		s.emitGauge(memoryReservedDesc, float64(stats.Memory.Reserved))
		for cause, n := range stats.UpstreamErrors {
			s.emitCounter(upstreamErrorsDesc, n, cause)
		}
	})
}

func (m *Metrics) registerCollector(emitMetrics func(metricSink)) {
	m.registry.MustRegister(prometheus.CollectorFunc(func(ch chan<- prometheus.Metric) { emitMetrics(ch) }))
}

// A metricSink receives the samples of one scrape of /metrics.
type metricSink chan<- prometheus.Metric

func (s metricSink) emitCounter(desc *prometheus.Desc, n uint64, labels ...string) {
	s <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, float64(n), labels...)
}

func (s metricSink) emitGauge(desc *prometheus.Desc, value float64, labels ...string) {
	s <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, labels...)
}

func newDesc(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc(name, help, labels, nil)
}

func boolToFloat(b bool) float64 {
	if b {
		return 1
	}
	return 0
}
