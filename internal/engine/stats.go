package engine

import (
	"sync/atomic"

	"github.com/weir/weir/internal/control/topk"
)

// Outcome classifies the result of a request.
type Outcome uint8

// The outcomes of a request.
const (
	Allowed Outcome = iota
	Refused
	// Invalid is a request that could not be counted, for example because of conflicting key values.
	Invalid
	// Unavailable is a request that failed under "on_failure: closed".
	Unavailable
	Overloaded
	// Abandoned is a request that was cancelled before it was decided.
	Abandoned
	outcomeCount
)

func (o Outcome) String() string {
	return [...]string{"allowed", "refused", "invalid", "unavailable", "overloaded", "abandoned"}[o]
}

// Outcome returns the class of the request's result.
func (a *Admission) Outcome() Outcome { return a.outcome }

// Stats counts an engine's decisions since it was created.
type Stats struct {
	// Requests is indexed by Outcome.
	Requests [outcomeCount]uint64
	// WaiterCount is the number of requests that are delayed or in a queue.
	WaiterCount int64
	Limits      []LimitStats
}

// LimitStats counts the requests that a limit matched. A request that was within this
// limit and refused by another is not counted.
type LimitStats struct {
	Name string `json:"name"`
	// AllowedCount counts the requests admitted immediately, and DelayedCount those
	// admitted after a delay or a wait in a queue.
	AllowedCount uint64 `json:"allowed"`
	DelayedCount uint64 `json:"delayed"`
	// RefusedCount counts the requests that exceeded the limit, and BannedCount those
	// that were refused by a ban or started one.
	RefusedCount uint64 `json:"refused"`
	BannedCount  uint64 `json:"banned"`
	// ShadowRefusedCount counts the requests that exceeded the limit in shadow mode.
	ShadowRefusedCount uint64 `json:"would_refuse"`
	// MissingCost counts the requests whose complete response reported no cost. They are
	// charged the reserved cost.
	MissingCost uint64 `json:"missing_cost,omitzero"`
	// MeteredUnits is the sum of the costs that were added to the limit's meters.
	MeteredUnits uint64 `json:"metered_units,omitzero"`
	// Queue is nil unless the limit has a queue.
	Queue *QueueStats `json:"queue,omitzero"`
}

// IsEmpty reports whether the limit has no count and no waiter.
func (s LimitStats) IsEmpty() bool {
	return s == LimitStats{Name: s.Name, Queue: s.Queue} && (s.Queue == nil || s.Queue.WaiterCount == 0 && s.Queue.SumShedCounts() == 0)
}

type limitCounters struct {
	allowedCount, delayedCount, refusedCount, bannedCount, shadowRefusedCount, missingCost, meteredUnits atomic.Uint64
	// lastMissingCostWarning is in Unix seconds.
	lastMissingCostWarning atomic.Int64

	queue queueCounters

	topByRequests, topByRefusals topk.Sketch
	// topByShed counts the fair_by keys of the limit's queue.
	topByShed topk.Sketch
}

// Stats returns the counts, for the limits of the current policy.
func (e *Engine) Stats() Stats {
	gateStates, waiterCount := e.scheduler.GetStates()
	stats, current := Stats{WaiterCount: int64(waiterCount)}, e.current.Load()
	for i := range stats.Requests {
		stats.Requests[i] = e.requestCounts[i].Load()
	}
	for i, counters := range current.counters {
		stats.Limits = append(stats.Limits, LimitStats{
			Name:         current.Limits[i].Name,
			AllowedCount: counters.allowedCount.Load(), DelayedCount: counters.delayedCount.Load(),
			RefusedCount: counters.refusedCount.Load(), BannedCount: counters.bannedCount.Load(), ShadowRefusedCount: counters.shadowRefusedCount.Load(),
			MissingCost: counters.missingCost.Load(), MeteredUnits: counters.meteredUnits.Load(),
			Queue: counters.queue.getStats(current.Limits[i], gateStates[current.Limits[i].Name]),
		})
	}
	return stats
}

// recordDeferredStats calls recordStats unless it has been called for the decision.
func (a *Admission) recordDeferredStats() {
	if a.hasUnrecordedStats {
		a.hasUnrecordedStats = false
		a.recordStats()
		a.recordQueueWait()
		if a.hasUnrecordedMeters {
			a.recordChargedMeters()
		}
	}
}

func (a *Admission) recordStats() {
	a.engine.requestCounts[a.outcome].Add(1)
	for i := 0; i < len(a.Results); {
		first := &a.Results[i]
		withinLimit, delayed := true, a.hasQueued && first.Match.Limit.Queue != nil
		for ; i < len(a.Results) && a.Results[i].Match == first.Match; i++ {
			withinLimit, delayed = withinLimit && a.Results[i].Allowed, delayed || a.Results[i].Delay > 0
		}
		counters := a.policy.counters[first.Match.Limit.Index]
		if a.engine.tracksKeys.Load() {
			a.trackKey(counters, first.Match, !withinLimit)
		}
		switch {
		case first.Banned:
			counters.bannedCount.Add(1)
		case !withinLimit && first.isEnforced():
			counters.refusedCount.Add(1)
		case !withinLimit:
			counters.shadowRefusedCount.Add(1)
		case a.Status != 0:
		case delayed && first.isEnforced():
			counters.delayedCount.Add(1)
		default:
			counters.allowedCount.Add(1)
		}
	}
}
