package main

import (
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"runtime/pprof"
	"slices"
	"sync/atomic"
	"time"
)

// An instance is a running limiter that accepts requests.
type instance struct {
	// newCallers returns n callers, whose connections close when h is cleaned up.
	newCallers func(h *harness, n int) []requestFunc
	// server is nil for a library, which runs in this process.
	server *serverProcess
	// wrkEndpoint is set if the instance serves HTTP/1.1.
	wrkEndpoint *endpoint
	// h2loadEndpoint is set if h2load generates the load.
	h2loadEndpoint *endpoint
	// requireNoFailures, if set, fails the run if the instance has logged or counted an error.
	requireNoFailures func()
	// countRedisDecisions, if set, returns the total number of decisions sent to Redis. It is
	// needed if one round trip can carry several decisions.
	countRedisDecisions func() float64
	// skipExactness is set if the instance does not enforce the workload's limit.
	skipExactness bool
}

// A startFunc starts an instance with the workload's limit.
type startFunc func(*harness, workload, redisBackend) instance

// newLibraryImplementation returns an implementation that runs in this process, on both
// cores.
func newLibraryImplementation(name string, start func(*harness, workload, redisBackend) requestFunc) implementation {
	return newImplementation(bothCores, name, func(h *harness, w workload, b redisBackend) instance { return newLibraryInstance(start(h, w, b)) })
}

func newLibraryInstance(send requestFunc) instance {
	return instance{newCallers: func(_ *harness, n int) []requestFunc { return slices.Repeat([]requestFunc{send}, n) }}
}

// newServerImplementation returns an implementation that runs as a child process, on a
// dedicated core.
func newServerImplementation(name string, start startFunc) implementation {
	return newImplementation(loadCore, name, start)
}

func newImplementation(cpus cpuList, name string, start startFunc) implementation {
	return implementation{name: name, runBenchmark: func(h *harness, w workload) {
		h.pinProcess(cpus)
		b := h.startBackend(w.store)
		var skipExactness bool
		h.runScoped(func(h *harness) { skipExactness = h.measurePerformance(start, w, b) })
		if skipExactness || w.feature.skipExactness {
			return
		}
		const maxExactnessRuns = 5
		for range min(h.roundCount, maxExactnessRuns) {
			for _, node := range b.nodes {
				node.Do("FLUSHALL")
			}
			h.runScoped(func(h *harness) { h.recordSample(sample{metricExcess: h.measureExcess(start, w, b)}) })
		}
	}}
}

func (h *harness) measurePerformance(start startFunc, w workload, b redisBackend) (skipExactness bool) {
	if w.limit == 0 {
		w.limit = w.computeUnreachableLimit(time.Duration(h.roundCount) * h.sampleDuration)
	}
	keys, heapBefore := w.newKeyList(), measureLiveHeap()
	inst := start(h, w, b)

	// The warm-up creates the keys before timing starts; otherwise slower implementations
	// would spend a larger share of their run creating keys. Its order differs from the
	// measured order, because state that is allocated per key would otherwise be read
	// sequentially in memory, which does not happen in production.
	warmUpCount := max(w.keyCount, w.callerCount)
	if w.flood {
		warmUpCount = w.keyCount * int(w.limit) * 2
	} else if w.store != storeMemory {
		warmUpCount = min(warmUpCount, 100_000)
	}
	sequentialKey := func(i int) string { return formatKey(i % w.keyCount) }
	h.runScoped(func(h *harness) {
		h.requireNoError(sendRequests(inst.newCallers(h, w.callerCount), warmUpCount, sequentialKey).err)
	})
	if inst.server == nil && w.store == storeMemory && !w.zipf && w.keyCount >= 100_000 {
		h.recordSample(sample{metricBytesPerKey: (measureLiveHeap() - heapBefore) / float64(w.keyCount)})
	}

	sentCount := 0 // Each sample resumes at this offset in keys.
	h.sampleEachRound(func(h *harness, s sample) {
		var decisionsBefore float64
		if w.h2load != nil {
			decisionsBefore = h.countRedisDecisions(inst, b)
		}
		stats := h.measureThroughput(s, inst, w, b, keys, sentCount)
		h.requireExpectedOutcome(w, stats)
		// The exactness phase uses another client, so it does not show that h2load's requests
		// match the limit.
		if w.h2load != nil {
			if decisionCount := h.countRedisDecisions(inst, b) - decisionsBefore; decisionCount < float64(stats.requestCount) {
				h.Fatalf("Redis made %.0f decisions, expected at least one for each of %d requests", decisionCount, stats.requestCount)
			}
		}
		sentCount += stats.requestCount
	})
	if w.offeredRate > 0 {
		// Warm up the connections. Otherwise over 1% of the requests would be the first on their
		// connection, and would determine the p99.
		callers := inst.newCallers(h, w.callerCount)
		keyAt := func(i int) string { return keys.at((sentCount + i) % keys.len()) }
		h.requireNoError(sendRequests(callers, len(callers), keyAt).err)
		var allLatencies []time.Duration // Merged over all rounds, because one stall determines a single round's p99.
		h.sampleEachRound(func(h *harness, _ sample) {
			stats, latencies := runOpenLoop(callers, keyAt, w.offeredRate, h.sampleDuration)
			h.requireExpectedOutcome(w, stats)
			sentCount, allLatencies = sentCount+stats.requestCount, append(allLatencies, latencies...)
		})
		h.recordSample(sample{
			metricOfferedRate: float64(w.offeredRate),
			metricP50:         1e3 * computePercentile(allLatencies, 50).Seconds(),
			metricP99:         1e3 * computePercentile(allLatencies, 99).Seconds(),
		})
	}
	if inst.requireNoFailures != nil {
		inst.requireNoFailures()
	}
	return inst.skipExactness
}

// requireExpectedOutcome fails the run if stats contradicts w: a flood must be refused
// entirely, and uniform keys must be admitted entirely.
func (h *harness) requireExpectedOutcome(w workload, stats loadStats) {
	h.requireNoError(stats.err)
	switch {
	case stats.requestCount == 0:
		h.Fatalf("no request completed")
	case w.flood && stats.refusedCount < stats.requestCount:
		h.Fatalf("%d of %d requests of the flood were admitted, expected 0", stats.requestCount-stats.refusedCount, stats.requestCount)
	case !w.flood && !w.zipf && stats.refusedCount > 0:
		h.Fatalf("%d of %d requests failed or were refused, expected 0 because the limit is unreachable", stats.refusedCount, stats.requestCount)
	}
}

// measureThroughput runs a closed loop, and records the throughput and resource usage in
// s.
func (h *harness) measureThroughput(s sample, inst instance, w workload, b redisBackend, keys keyList, sentCount int) loadStats {
	var runLoad func() loadStats
	switch {
	case inst.h2loadEndpoint != nil:
		runLoad = h.prepareH2load(*inst.h2loadEndpoint, keys, sentCount)
	case inst.wrkEndpoint != nil && h.sampleDuration >= minWrkDuration:
		runLoad = h.startWrk(*inst.wrkEndpoint, w, keys, sentCount)
	default:
		callers := inst.newCallers(h, w.callerCount)
		runLoad = func() loadStats { return runClosedLoop(callers, keys, sentCount, h.sampleDuration) }
	}
	if inst.server == nil && h.profileDirectory != "" {
		h.startCPUProfile()
	}

	counterReaders := h.newCounterReaders(inst, w, b)
	initialValues := map[metric]float64{}
	for m, readCounter := range counterReaders {
		initialValues[m] = readCounter()
	}
	var stats loadStats
	maps.Copy(s, h.measureUtilization(func() { stats = runLoad() }))
	for m, readCounter := range counterReaders {
		s[m] = (readCounter() - initialValues[m]) / float64(stats.requestCount)
	}

	s[metricThroughput] = float64(stats.requestCount) / stats.elapsed.Seconds()
	if inst.server != nil {
		s[metricRSS] = readRSSMiB(inst.server.pid)
	}
	if b.nodes != nil {
		s[metricRedisMemory] = h.sumInfoFields(b, "used_memory") / mebibyte
	}
	if w.zipf {
		s[metricRefusedPercent] = 100 * float64(stats.refusedCount) / float64(stats.requestCount)
	}
	return stats
}

// newCounterReaders returns readers of cumulative counters, whose increase is reported per
// request.
func (h *harness) newCounterReaders(inst instance, w workload, b redisBackend) map[metric]func() float64 {
	counterReaders, pid := map[metric]func() float64{}, os.Getpid()
	if inst.server != nil {
		pid = inst.server.pid
	} else {
		counterReaders[metricAllocations] = func() float64 { return float64(readMemStats().Mallocs) }
	}
	counterReaders[metricCPU] = func() float64 { return 1e6 * h.readCPUSeconds(pid) }
	if b.nodes == nil {
		return counterReaders
	}
	counterReaders[metricRoundTrips] = func() float64 { return h.countRoundTrips(b) }
	counterReaders[metricRedisCPU] = func() float64 { return 1e6 * h.sumInfoFields(b, "used_cpu_user", "used_cpu_sys") }
	if w.flood {
		counterReaders[metricRedisPercent] = func() float64 { return 100 * h.countRedisDecisions(inst, b) }
	}
	return counterReaders
}

func (h *harness) countRoundTrips(b redisBackend) float64 {
	return h.sumInfoFields(b, "total_reads_processed")
}

// countRedisDecisions returns the total number of decisions that inst has sent to Redis.
func (h *harness) countRedisDecisions(inst instance, b redisBackend) float64 {
	if inst.countRedisDecisions != nil {
		return inst.countRedisDecisions()
	}
	return h.countRoundTrips(b)
}

// startCPUProfile profiles this process until h is cleaned up. Each round overwrites the
// previous round's file.
func (h *harness) startCPUProfile() {
	h.requireNoError(os.MkdirAll(h.profileDirectory, 0o755))
	file, err := os.Create(filepath.Join(h.profileDirectory, regexp.MustCompile(`\W+`).ReplaceAllString(h.name, "-")+".prof"))
	h.requireNoError(err)
	h.Cleanup(func() { file.Close() })
	h.requireNoError(pprof.StartCPUProfile(file))
	h.Cleanup(pprof.StopCPUProfile)
}

// measureExcess starts a new instance with a low limit, makes all callers contend for each
// key in sequence, and returns the number of admissions over the limit.
func (h *harness) measureExcess(start startFunc, w workload, b redisBackend) (excessCount float64) {
	const overloadFactor = 3 // requests per key, as a multiple of the limit
	w.keyCount, w.limit, w.zipf, w.flood = min(w.keyCount, 20), 50, false, true
	if w.feature.largeRequests {
		w.limit = 2
	}
	windowStart := time.Now().Truncate(limitPeriod)
	inst, admittedCounts := start(h, w, b), make([]atomic.Int64, w.keyCount)
	callers := inst.newCallers(h, w.callerCount)
	for i, send := range callers {
		callers[i] = func(key string) (bool, error) {
			allowed, err := send(key)
			if allowed {
				admittedCounts[parseKeyNumber(key)].Add(1)
			}
			return allowed, err
		}
	}
	requestsPerKey := overloadFactor * int(w.limit)
	h.requireNoError(sendRequests(callers, w.keyCount*requestsPerKey, func(i int) string { return formatKey(i / requestsPerKey) }).err)
	if inst.requireNoFailures != nil {
		inst.requireNoFailures()
	}
	if !time.Now().Truncate(limitPeriod).Equal(windowStart) {
		h.Fatalf("a window ended while admissions were being counted")
	}
	for i := range admittedCounts {
		n := admittedCounts[i].Load()
		if n < w.limit {
			h.Fatalf("a key was admitted %d times, expected at least the limit of %d", n, w.limit)
		}
		excessCount += float64(n - w.limit)
	}
	return excessCount
}
