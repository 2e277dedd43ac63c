package redisstore_test

import (
	"fmt"
	"runtime"
	"runtime/metrics"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir"

	"github.com/weir/weir/internal/testutil"
)

const (
	callersPerNode  = 8
	callerCount     = nodeCount * callersPerNode
	requestInterval = 4 * time.Millisecond

	// The maximum resource growth during a fault, including the callers. A leak of one
	// goroutine per decision would exceed it within a second.
	maxExtraGoroutines = 1000
	maxExtraHeap       = 48 << 20
)

// countingRules never refuse, so their usage equals the number of requests charged.
var countingRules = compileRules(weir.SlidingWindowLog(1e9, year), weir.SlidingWindowCounter(1e9, year))

// A loadGenerator sends requests through a nodeGroup at a constant rate. It measures the
// resources of the whole process, so a test that uses it must not be parallel.
type loadGenerator struct {
	t     *testing.T
	nodes nodeGroup
	keys  []string

	admittedCount, degradedCount atomic.Int64
	stop                         func()
	baseline, peak               resourceUsage
}

type resourceUsage struct{ goroutineCount, heapBytes int }

func measureResources() resourceUsage {
	heap := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(heap)
	return resourceUsage{runtime.NumGoroutine(), int(heap[0].Value.Uint64())}
}

// startLoad distributes half of its keys over all partitions, and puts the other half in
// partition 0, where faults are injected. Each request also checks extraRules.
func startLoad(t *testing.T, nodes nodeGroup, extraRules ...*weir.Rule) *loadGenerator {
	t.Helper()
	runtime.GC()
	l := &loadGenerator{t: t, nodes: nodes, baseline: measureResources()}
	for i := range callersPerNode {
		l.keys = append(l.keys, fmt.Sprint("spread-", i), nodes[0].findKeyInPartition(0, fmt.Sprint("faulted-", i)))
	}
	var (
		stopped atomic.Bool
		workers sync.WaitGroup
	)
	startWorker := func(step func(i int)) {
		workers.Go(func() {
			for i := 0; !stopped.Load(); i++ {
				step(i)
				time.Sleep(requestInterval)
			}
		})
	}
	for caller := range callerCount {
		startWorker(func(i int) {
			key := l.keys[(caller+i)%len(l.keys)]
			d := nodes[caller%len(nodes)].mustDecide(append(newChecks(key, countingRules...), newChecks(key, extraRules...)...)...)
			if d.Allowed {
				l.admittedCount.Add(1)
			}
			if d.Degraded {
				l.degradedCount.Add(1)
			}
		})
	}
	startWorker(func(int) { l.updatePeak() })
	l.stop = func() { stopped.Store(true); workers.Wait() }
	t.Cleanup(l.stop)
	l.waitForTraffic()
	return l
}

func (l *loadGenerator) updatePeak() {
	current := measureResources()
	l.peak = resourceUsage{max(l.peak.goroutineCount, current.goroutineCount), max(l.peak.heapBytes, current.heapBytes)}
}

// waitForTraffic returns after 20 more requests per caller have been admitted.
func (l *loadGenerator) waitForTraffic() {
	l.t.Helper()
	target := l.admittedCount.Load() + 20*callerCount
	testutil.WaitUntil(l.t, "requests to be admitted", func() bool { return l.admittedCount.Load() >= target })
}

// stopAndVerify asserts that Redis counted each admitted request once, except for up to
// maxLost requests that Redis lost and those whose outcome is unknown to their node.
func (l *loadGenerator) stopAndVerify(maxLost int64) {
	l.t.Helper()
	l.waitForTraffic()
	l.stop()
	maxCount := l.admittedCount.Load()
	minCount := maxCount - maxLost
	for _, n := range l.nodes {
		minCount -= n.store.unknownCost.Load()
	}
	for _, rule := range countingRules {
		var countedTotal int64
		for _, key := range l.keys {
			countedTotal += l.nodes[0].getUsage(key, rule)
		}
		if countedTotal < minCount || countedTotal > maxCount {
			l.t.Errorf("%v: Redis counted %d requests, expected %d to %d", rule.Params.Kind, countedTotal, minCount, maxCount)
		}
	}

	runtime.GC()
	l.updatePeak()
	goroutineCount, heap := l.peak.goroutineCount-l.baseline.goroutineCount, l.peak.heapBytes-l.baseline.heapBytes
	l.t.Logf("%d admitted, %d without Redis; at the peak %d more goroutines and %d KiB more heap", maxCount, l.degradedCount.Load(), goroutineCount, heap>>10)
	if goroutineCount > maxExtraGoroutines || heap > maxExtraHeap {
		l.t.Errorf("expected at most %d more goroutines and %d KiB more heap", maxExtraGoroutines, maxExtraHeap>>10)
	}
}

// stopAndVerifyExact is stopAndVerify with no lost requests and no degraded decisions.
func (l *loadGenerator) stopAndVerifyExact() {
	l.t.Helper()
	l.stopAndVerify(0)
	if n := l.degradedCount.Load(); n > 0 {
		l.t.Errorf("%d decisions were made without Redis", n)
	}
}
