package main

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

const (
	minHeapGoalBytes = 48 << 20
	// runtimeMinHeapBytes is the runtime's minimum heap goal at GOGC=100. It scales
	// linearly with GOGC.
	runtimeMinHeapBytes = 4 << 20
	defaultGCPercent    = 100
)

// setMemoryLimit sets the runtime's memory limit, which sizes the memory budget, to 90%
// of the cgroup's memory limit. It does nothing if GOMEMLIMIT is set.
func setMemoryLimit() {
	_, _ = memlimit.Set() // Set fails on a system without cgroups; the runtime then has no memory limit.
}

// enableGCTuning keeps the heap goal at or above minHeapGoalBytes, since a live heap of
// a few MiB would otherwise be collected almost continuously. It adjusts the GC
// percentage, so GOMEMLIMIT takes precedence. It does nothing if GOGC is set.
// Without this tuning, RLS throughput is 13% lower.
func enableGCTuning() {
	if os.Getenv("GOGC") == "" {
		updateGCPercent(defaultGCPercent)
	}
}

// updateGCPercent sets the GC percentage for the next cycle, and schedules itself to run
// again after that cycle.
func updateGCPercent(currentPercent int) {
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/stack:bytes"}, {Name: "/gc/scan/globals:bytes"}}
	metrics.Read(samples)
	percent := computeGCPercent(samples[0].Value.Uint64(), samples[1].Value.Uint64()+samples[2].Value.Uint64())
	if percent != currentPercent { // SetGCPercent stops the world
		debug.SetGCPercent(percent)
	}
	// The object contains a pointer so that the tiny allocator does not batch it with
	// others, which could delay the cleanup.
	runtime.AddCleanup(new(*byte), updateGCPercent, percent)
}

// computeGCPercent solves minHeapGoalBytes = liveBytes + (liveBytes + rootBytes) ×
// percent/100 for percent, and clamps the result to 100..1200.
func computeGCPercent(liveBytes, rootBytes uint64) int {
	percent := (minHeapGoalBytes - min(liveBytes, minHeapGoalBytes)) * 100 / max(liveBytes+rootBytes, 1)
	return int(min(max(percent, defaultGCPercent), defaultGCPercent*minHeapGoalBytes/runtimeMinHeapBytes))
}
