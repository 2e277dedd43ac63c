package main

import (
	"cmp"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// A requestFunc sends one request for key. Any outcome other than an admission or a
// refusal by the shared limit is an error. A "caller" is one concurrent user of a
// requestFunc.
type requestFunc func(key string) (allowed bool, err error)

// loadStats counts the responses of one load run.
type loadStats struct {
	requestCount, refusedCount int
	elapsed                    time.Duration
	err                        error // the first error that a caller returned
}

// recordResult counts one response, and reports whether err is nil.
func (stats *loadStats) recordResult(allowed bool, err error) bool {
	stats.requestCount++
	if err != nil {
		stats.err = cmp.Or(stats.err, err)
	} else if !allowed {
		stats.refusedCount++
	}
	return err == nil
}

// runConcurrently calls runCaller in one goroutine per caller, and sums the results.
func runConcurrently(callers []requestFunc, runCaller func(i int, send requestFunc) loadStats) (total loadStats) {
	var wg sync.WaitGroup
	callerStats := make([]loadStats, len(callers))
	start := time.Now()
	for i, send := range callers {
		wg.Go(func() { callerStats[i] = runCaller(i, send) })
	}
	wg.Wait()
	total.elapsed = time.Since(start)
	for _, stats := range callerStats {
		total.requestCount, total.refusedCount, total.err = total.requestCount+stats.requestCount, total.refusedCount+stats.refusedCount, cmp.Or(total.err, stats.err)
	}
	return total
}

// runClosedLoop makes each caller send requests back to back for duration. The callers
// start at evenly spaced offsets in keys, each advanced by sentCount/len(callers).
func runClosedLoop(callers []requestFunc, keys keyList, sentCount int, duration time.Duration) loadStats {
	var stopped atomic.Bool
	time.AfterFunc(duration, func() { stopped.Store(true) })
	return runConcurrently(callers, func(i int, send requestFunc) (stats loadStats) {
		for keyIndex := (i*keys.len() + sentCount) / len(callers) % keys.len(); stats.recordResult(send(keys.at(keyIndex))) && !stopped.Load(); {
			if keyIndex++; keyIndex == keys.len() {
				keyIndex = 0
			}
		}
		return stats
	})
}

// sendRequests sends requestCount requests without pacing. Request i uses keyAt(i).
func sendRequests(callers []requestFunc, requestCount int, keyAt func(i int) string) loadStats {
	return runConcurrently(callers, func(i int, send requestFunc) (stats loadStats) {
		for i < requestCount && stats.recordResult(send(keyAt(i))) {
			i += len(callers)
		}
		return stats
	})
}

// runOpenLoop sends requestsPerSecond for duration, independently of the responses, and
// returns the latencies. A latency is measured from the request's scheduled time, which
// avoids coordinated omission.
func runOpenLoop(callers []requestFunc, keyAt func(i int) string, requestsPerSecond int, duration time.Duration) (loadStats, []time.Duration) {
	// sleepUntil blocks a thread, so GOMAXPROCS must be 2 for the callers to run.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2))
	return runSchedule(sleepUntil, callers, keyAt, requestsPerSecond, duration)
}

func runSchedule(
	waitUntil func(deadline time.Time), callers []requestFunc, keyAt func(i int) string, requestsPerSecond int, duration time.Duration,
) (loadStats, []time.Duration) {
	latencies := make([]time.Duration, max(1, int(duration.Seconds()*float64(requestsPerSecond))))
	queue := make(chan int, len(latencies))
	start := time.Now()
	scheduledTime := func(i int) time.Time {
		return start.Add(time.Duration(i) * time.Second / time.Duration(requestsPerSecond))
	}
	go func() {
		defer close(queue)
		for i := range latencies {
			waitUntil(scheduledTime(i))
			queue <- i
		}
	}()
	stats := runConcurrently(callers, func(_ int, send requestFunc) (stats loadStats) {
		for i := range queue {
			if !stats.recordResult(send(keyAt(i))) {
				break
			}
			latencies[i] = time.Since(scheduledTime(i))
		}
		return stats
	})
	return stats, latencies
}

// sleepUntil sleeps in select(2), because an idle Go runtime rounds a sleep up to 1 ms.
func sleepUntil(deadline time.Time) {
	if time.Until(deadline) > 0 {
		runtime.Gosched() // Run the callers that are ready before blocking this thread.
	}
	for remaining := time.Until(deadline); remaining > 0; remaining = time.Until(deadline) {
		timeout := unix.NsecToTimeval(int64(remaining))
		_, _ = unix.Select(0, nil, nil, nil, &timeout) // The loop retries after EINTR.
	}
}

func computePercentile(latencies []time.Duration, p int) time.Duration {
	return slices.Sorted(slices.Values(latencies))[len(latencies)*p/100]
}
