// Package overload makes requests wait for capacity: for a slot of an adaptive limit, for
// permission to check a limit in the store, or for a delay to elapse.
//
// A request waits in the goroutine that serves it. Waiters are served by priority and then
// by fair shares, and their number is bounded across all gates and delays. The package calls
// no store; a gate of a stored limit estimates its state from each [AttemptResult].
package overload

import (
	"context"
	"errors"
	"maps"
	"strings"
	"sync"
	"time"

	"github.com/weir/weir/internal/limiter/clock"
	"github.com/weir/weir/internal/overload/adaptive"
	"github.com/weir/weir/internal/overload/fairqueue"
)

const (
	// maxAdaptiveGates bounds the controllers. Further keys of a limit share one.
	maxAdaptiveGates = 4096
	// An unused controller is kept for adaptiveGateTTL, with its baseline and limit.
	adaptiveGateTTL = 10 * time.Minute
	minSweepSize    = 1024
)

// The reasons for which a request is shed.
var (
	ErrTimeout = errors.New("the request could not be served in time")
	ErrFull    = errors.New("the node has max_waiters waiting requests")
)

// A Flow identifies the requests that have one fair share.
type Flow struct {
	// Key must be unique across gates and delays, and must not alias a reused buffer.
	Key string
	// Priority is below [fairqueue.PriorityCount]. 0 is served first.
	Priority int
	Weight   float64
}

// A Scheduler holds the gates and waiters of one node. It is safe for concurrent use.
type Scheduler struct {
	clock clock.Clock

	mu                sync.Mutex
	maxWaiters        int
	occupancy         fairqueue.Occupancy[*waiter]
	gates             map[GateID]*Gate
	adaptiveGateCount int
	sweepSize         int // the number of gates at which the unused ones are next deleted
	pollingGateCount  int // gates of concurrency limits whose timer is running
}

// NewScheduler returns a scheduler on which SetMaxWaiters must be called.
func NewScheduler() *Scheduler {
	return &Scheduler{clock: clock.NewSlewing(nil), gates: make(map[GateID]*Gate)}
}

// SetMaxWaiters sets the bound on waiting requests, which applies to later arrivals.
func (s *Scheduler) SetMaxWaiters(maxWaiters int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.maxWaiters = maxWaiters
}

// Now returns the scheduler's time since the Unix epoch.
func (s *Scheduler) Now() time.Duration { return time.Duration(s.clock.Now()) * time.Microsecond }

// getGate returns the gate for claim, and creates it if necessary.
func (s *Scheduler) getGate(claim *Claim) *Gate {
	id := claim.GateID
	g := s.gates[id]
	if g == nil {
		s.deleteUnusedGates()
		if id.IsAdaptive && s.adaptiveGateCount >= maxAdaptiveGates {
			id.Key = ""
			g = s.gates[id]
		}
	}
	if g == nil {
		id.Key, g = strings.Clone(id.Key), &Gate{scheduler: s}
		if s.gates[id] = g; id.IsAdaptive {
			g.controller = adaptive.New(claim.Options)
			s.adaptiveGateCount++
		}
	}
	if g.controller != nil {
		g.controller.SetOptions(claim.Options, claim.IsShadow)
	}
	return g
}

// deleteUnusedGates takes constant time for each gate that is requested, on average.
func (s *Scheduler) deleteUnusedGates() {
	if s.sweepSize--; s.sweepSize > 0 {
		return
	}
	now := s.Now()
	maps.DeleteFunc(s.gates, func(id GateID, g *Gate) bool {
		isUnused := g.holderCount == 0 && g.queue.Len() == 0 && now >= g.retainUntil
		if isUnused && id.IsAdaptive {
			s.adaptiveGateCount--
		}
		return isUnused
	})
	s.sweepSize = max(len(s.gates), minSweepSize)
}

// A waiter is a blocked request. Its entries are linked until its result has been sent.
type waiter struct {
	queued, counted fairqueue.Entry[*waiter]
	gate            *Gate // nil for a delay
	result          chan error
}

func newWaiter(flow Flow, cost int64) *waiter {
	w := &waiter{result: make(chan error, 1)}
	w.queued = fairqueue.Entry[*waiter]{Value: w, Key: flow.Key, Priority: flow.Priority, Weight: flow.Weight, Cost: float64(max(cost, 1))}
	w.counted = w.queued
	return w
}

// enforceMaxWaiters sheds a waiter of the largest flow if added exceeds maxWaiters.
func (s *Scheduler) enforceMaxWaiters(added *waiter) {
	if s.occupancy.Len() <= s.maxWaiters || !added.counted.IsLinked() {
		return
	}
	// The oldest request in a queue is the closest to its timeout, and the newest delay is the longest.
	oldest, newest := s.occupancy.FindLargestFlow(&added.counted)
	if oldest.Value.gate != nil {
		s.dropWaiter(oldest.Value, ErrFull)
	} else {
		s.dropWaiter(newest.Value, ErrFull)
	}
}

func (s *Scheduler) dropWaiter(w *waiter, result error) {
	s.occupancy.Remove(&w.counted)
	w.result <- result
	if g := w.gate; g != nil {
		g.queue.Drop(&w.queued)
		if g.controller != nil {
			g.controller.RecordShed(s.Now())
		}
		g.serveWaiters()
	}
}

// blockWaiter returns the result of w, which is timeoutResult after timeout.
func (s *Scheduler) blockWaiter(ctx context.Context, w *waiter, timeout time.Duration, timeoutResult error) error {
	timer := time.NewTimer(timeout)
	defer timer.Stop()
	select {
	case result := <-w.result:
		return result
	case <-timer.C:
	case <-ctx.Done():
		timeoutResult = ctx.Err()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if w.counted.IsLinked() {
		s.dropWaiter(w, timeoutResult)
	}
	return <-w.result
}

// Sleep waits for duration. It returns [ErrFull] or the error of ctx if it ends early.
func (s *Scheduler) Sleep(ctx context.Context, flow Flow, duration time.Duration) error {
	w := newWaiter(flow, 1)
	s.mu.Lock()
	s.occupancy.Add(&w.counted)
	s.enforceMaxWaiters(w)
	s.mu.Unlock()
	return s.blockWaiter(ctx, w, duration, nil)
}

// LimitState is the sum of the gates of one limit.
type LimitState struct {
	WaiterCount int
	// These fields are 0 unless the limit is adaptive. Latency is the highest of its gates.
	ControllerCount, Limit, InFlightCount int
	Latency                               time.Duration
	// ReducedCount counts the controllers whose limit is below its maximum, and ReducedLimit
	// sums their limits.
	ReducedCount, ReducedLimit int
}

// GetStates returns the state of each limit that has a gate, and the number of waiters.
func (s *Scheduler) GetStates() (states map[string]LimitState, waiterCount int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	states, now := make(map[string]LimitState), s.Now()
	for id, g := range s.gates {
		state := states[id.Limit]
		if state.WaiterCount += g.queue.Len(); id.IsAdaptive && (g.holderCount > 0 || now < g.retainUntil) {
			state.Limit, state.InFlightCount = state.Limit+g.controller.Limit(), state.InFlightCount+g.holderCount
			state.ControllerCount, state.Latency = state.ControllerCount+1, max(state.Latency, g.controller.MeanLatency())
			if g.controller.IsReduced() {
				state.ReducedCount, state.ReducedLimit = state.ReducedCount+1, state.ReducedLimit+g.controller.Limit()
			}
		}
		states[id.Limit] = state
	}
	return states, s.occupancy.Len()
}
