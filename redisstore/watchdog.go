package redisstore

import (
	"runtime"
	"runtime/metrics"
	"time"
)

const (
	ticksPerTimeout = 10
	// probeAfterTicks is the age of a call at which every batcher is probed, so that every
	// failing batcher is detected before the call times out.
	probeAfterTicks = 3
	// With more than maxRunnablePerCPU runnable goroutines per CPU, only one tick in
	// saturatedTickDivisor is counted.
	maxRunnablePerCPU    = 32
	saturatedTickDivisor = 10
)

// runWatchdog times out calls until the store is closed.
//
// The timeout must measure Redis's latency and not scheduling delay, so it is counted
// in ticks. Before each tick the watchdog yields, and waits in the run queue like the
// goroutine that reads replies. If the process is starved of CPU or suspended, ticks
// slow down, and a reply that has arrived but is unread does not time out. A saturated
// scheduler can still run the watchdog many times before the reader, so most ticks are
// then skipped.
func (s *Store) runWatchdog() {
	ticker := time.NewTicker(s.opts.Timeout / ticksPerTimeout)
	defer ticker.Stop()
	runnable, skippedTicks := []metrics.Sample{{Name: "/sched/goroutines/runnable:goroutines"}}, 0
	for {
		select {
		case <-ticker.C:
		case <-s.closing.Done():
			return
		}
		runtime.Gosched()
		metrics.Read(runnable)
		if skippedTicks++; skippedTicks < saturatedTickDivisor && runnable[0].Value.Uint64() > uint64(maxRunnablePerCPU*runtime.GOMAXPROCS(0)) {
			continue
		}
		skippedTicks = 0
		now, maxAge, batchers := s.tickCount.Add(1), int64(0), s.getActiveBatchers()
		for i := range batchers {
			maxAge = max(maxAge, batchers[i].handleTick(now))
		}
		if maxAge >= ticksPerTimeout {
			// Time out younger calls too, so that a decision that continues in another
			// batcher of the same server does not wait for a second timeout.
			for i := range batchers {
				batchers[i].timeOutCalls(now - ticksPerTimeout/2)
			}
		}
		if maxAge >= probeAfterTicks {
			s.probeAllBatchers()
		}
	}
}

func (s *Store) probeAllBatchers() {
	batchers := s.getActiveBatchers()
	for i := range batchers {
		batchers[i].startProbe()
	}
}
