package main

import (
	"runtime"
	"runtime/metrics"
	"testing"
	"time"
)

func TestComputeGCPercent(t *testing.T) {
	const mib = 1 << 20
	for _, c := range []struct {
		liveBytes, rootBytes uint64
		expected             int
	}{
		{0, 0, 1200},
		{1 * mib, 0, 1200},
		{8 * mib, 0, 500},
		{8 * mib, 2 * mib, 400},
		{24 * mib, 0, 100},
		{1000 * mib, mib, 100},
	} {
		if actual := computeGCPercent(c.liveBytes, c.rootBytes); actual != c.expected {
			t.Errorf("computeGCPercent(%d, %d) = %d, expected %d", c.liveBytes, c.rootBytes, actual, c.expected)
		}
	}
}

func TestGCPercentTracksLiveHeap(t *testing.T) {
	waitForGCPercent := func(description string, condition func(percent uint64) bool) {
		sample := []metrics.Sample{{Name: "/gc/gogc:percent"}}
		for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); {
			runtime.GC()
			if metrics.Read(sample); condition(sample[0].Value.Uint64()) {
				return
			}
		}
		t.Fatalf("with %s, the GC percentage stays at %d", description, sample[0].Value.Uint64())
	}
	updateGCPercent(0)
	largeAllocation := make([]byte, minHeapGoalBytes)
	waitForGCPercent("a large heap", func(percent uint64) bool { return percent == defaultGCPercent })
	runtime.KeepAlive(largeAllocation)
	waitForGCPercent("a small heap", func(percent uint64) bool { return percent > defaultGCPercent })
}
