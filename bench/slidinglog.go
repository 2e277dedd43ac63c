package main

import (
	"sync/atomic"
	"time"

	"github.com/weir/weir"
)

// newLogSizeImplementation returns an implementation that fills each sliding log to its
// limit and reports its MEMORY USAGE. Requests are sequential, so that each creates an
// entry.
func newLogSizeImplementation(name string, start func(*harness, workload, redisBackend) requestFunc) implementation {
	return implementation{name: name, runBenchmark: func(h *harness, w workload) {
		h.pinProcess(bothCores)
		b := h.startBackend(w.store)
		send := start(h, w, b)
		h.requireExpectedOutcome(w, sendRequests([]requestFunc{send}, w.keyCount*int(w.limit), func(i int) string { return formatKey(i % w.keyCount) }))
		overLimitStats := sendRequests([]requestFunc{send}, w.keyCount, formatKey)
		h.requireNoError(overLimitStats.err)

		redisKeys, err := b.nodes[0].Do("KEYS", "*").AsStrSlice()
		h.requireNoError(err)
		s := sample{metricExcess: float64(overLimitStats.requestCount - overLimitStats.refusedCount)}
		for _, name := range redisKeys {
			size, err := b.nodes[0].Do("MEMORY", "USAGE", name, "SAMPLES", "0").AsInt64()
			h.requireNoError(err)
			s[metricBytesPerKey] += float64(size) / float64(w.keyCount)
		}
		h.recordSample(s)
	}}
}

// weirFullLog measures one caller on a sliding log that stays full. Each request advances
// the store's clock by clockStep, which expires exactly one entry, so no request is merged
// into an existing entry or served from the denial cache.
var weirFullLog = implementation{runBenchmark: func(h *harness, w workload) {
	const clockStep = 10 * time.Millisecond
	h.pinProcess(bothCores)
	b, start := h.startBackend(w.store), time.Now()
	var stepCount atomic.Int64
	clock := func() time.Time { return start.Add(time.Duration(stepCount.Load()) * clockStep) }
	send := h.newWeirCaller(h.newStoreOption(w, b, clock), weir.SlidingWindowLog(w.limit, time.Duration(w.limit)*clockStep))
	advanceAndSend := func(key string) (bool, error) {
		stepCount.Add(1)
		return send(key)
	}

	keys := w.newKeyList()
	keyAt := func(int) string { return keys.at(0) }
	h.requireExpectedOutcome(w, sendRequests([]requestFunc{advanceAndSend}, int(w.limit), keyAt))
	h.sampleEachRound(func(h *harness, s sample) {
		h.requireExpectedOutcome(w, h.measureThroughput(s, newLibraryInstance(advanceAndSend), w, b, keys, 0))
	})
	overLimitStats := sendRequests([]requestFunc{send}, 10, keyAt)
	h.requireNoError(overLimitStats.err)
	h.recordSample(sample{metricExcess: float64(overLimitStats.requestCount - overLimitStats.refusedCount)})
}}
