package engine

import (
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/overload"
	"github.com/weir/weir/internal/overload/fairqueue"
	"github.com/weir/weir/internal/policy"
)

// QueueStats describes a limit's queues on one node.
type QueueStats struct {
	WaiterCount int `json:"waiting"`
	// WaitCount counts the requests that were admitted after a wait, and WaitSeconds sums their waits.
	WaitCount   uint64  `json:"waits"`
	WaitSeconds float64 `json:"wait_sec"`
	// WaitHistogram maps a number of seconds to the count of waits of at most that duration.
	WaitHistogram map[float64]uint64 `json:"-"`
	// ShedCounts is keyed by the name of a priority, and then by the name of a cause.
	ShedCounts map[string]map[string]uint64 `json:"shed"`
	// Adaptive is nil unless the limit is adaptive.
	Adaptive *AdaptiveStats `json:"adaptive,omitzero"`
}

// AdaptiveStats sums the controllers of an adaptive limit, which has one for each key and upstream.
type AdaptiveStats struct {
	ControllerCount int `json:"controllers"`
	Limit           int `json:"limit"`
	// ReducedCount counts the controllers whose limit is below its maximum because they have
	// found overload, and ReducedLimit sums their limits.
	ReducedCount  int `json:"reduced_controllers"`
	ReducedLimit  int `json:"reduced_limit"`
	InFlightCount int `json:"in_flight"`
	// LatencySeconds is the highest of the controllers' mean times to a first byte, or 0
	// before the first measurement.
	LatencySeconds float64 `json:"latency_sec"`
}

// The causes for which a request leaves a queue unserved. They index shedCauseNames.
const (
	shedByTimeout = iota
	shedByMaxWaiters
	shedByAbandonment
)

var shedCauseNames = [...]string{"timeout", "max_waiters", "abandoned"}

// waitBucketBounds are the inclusive upper bounds of the wait histogram, in seconds.
var waitBucketBounds = [...]float64{.001, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60}

type queueCounters struct {
	// The last element of waitCounts counts the waits above every bound.
	waitCounts       [len(waitBucketBounds) + 1]atomic.Uint64
	waitMicroseconds atomic.Uint64
	shedCounts       [fairqueue.PriorityCount][len(shedCauseNames)]atomic.Uint64
}

func (c *queueCounters) getStats(l *policy.Limit, state overload.LimitState) *QueueStats {
	if l.Queue == nil {
		return nil
	}
	stats := &QueueStats{
		WaiterCount: state.WaiterCount, WaitSeconds: float64(c.waitMicroseconds.Load()) / float64(time.Second/time.Microsecond),
		WaitHistogram: make(map[float64]uint64), ShedCounts: make(map[string]map[string]uint64),
	}
	for i := range c.waitCounts {
		if stats.WaitCount += c.waitCounts[i].Load(); i < len(waitBucketBounds) {
			stats.WaitHistogram[waitBucketBounds[i]] = stats.WaitCount
		}
	}
	for priority := range c.shedCounts {
		countByCause := make(map[string]uint64)
		for cause, name := range shedCauseNames {
			countByCause[name] = c.shedCounts[priority][cause].Load()
		}
		stats.ShedCounts[policy.Priority(priority).String()] = countByCause
	}
	if l.IsAdaptive() {
		stats.Adaptive = &AdaptiveStats{
			ControllerCount: state.ControllerCount, Limit: state.Limit, ReducedCount: state.ReducedCount, ReducedLimit: state.ReducedLimit,
			InFlightCount: state.InFlightCount, LatencySeconds: state.Latency.Seconds(),
		}
	}
	return stats
}

// SumShedCounts returns the number of shed requests of all priorities and causes.
func (s *QueueStats) SumShedCounts() (sum uint64) {
	for _, countByCause := range s.ShedCounts {
		for _, count := range countByCause {
			sum += count
		}
	}
	return sum
}

// recordShed counts a request whose wait for c has ended with err.
func (a *Admission) recordShed(c *gateClaim, err error) {
	cause := shedByAbandonment
	if errors.Is(err, overload.ErrTimeout) {
		cause = shedByTimeout
	} else if errors.Is(err, overload.ErrFull) {
		cause = shedByMaxWaiters
	}
	counters := a.policy.counters[c.match.Limit.Index]
	counters.queue.shedCounts[c.flow.Priority][cause].Add(1)
	if a.engine.tracksKeys.Load() {
		a.trackShedKey(counters, c)
	}
}

// recordQueueWait adds the wait of an admitted request to each of its enforced queues.
func (a *Admission) recordQueueWait() {
	if !a.hasQueued || a.Status != 0 {
		return
	}
	wait := a.engine.scheduler.Now() - a.arrivedAt
	bucketIndex, _ := slices.BinarySearch(waitBucketBounds[:], wait.Seconds())
	for i := range a.claims {
		if c := &a.claims[i]; !c.IsShadow {
			counters := &a.policy.counters[c.match.Limit.Index].queue
			counters.waitCounts[bucketIndex].Add(1)
			counters.waitMicroseconds.Add(uint64(wait.Microseconds()))
		}
	}
}
