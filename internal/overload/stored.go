package overload

import "time"

// This file has the gates of limits in the store. Other nodes use the same counters, so a gate
// only estimates what is available, and lets waiters of that total cost attempt a charge.

const (
	// A gate that waits for a slot tries the store at an interval of pollIntervalPerGate for
	// each such gate, and at least minPollInterval. That bounds a node's polls.
	minPollInterval     = 5 * time.Millisecond
	pollIntervalPerGate = time.Millisecond
	// Once in each yieldInterval, a node leaves a released slot free for a poll interval, up to
	// maxYieldDuration. Otherwise a node with a backlog would starve the other nodes.
	yieldInterval    = 100 * time.Millisecond
	maxYieldDuration = yieldInterval / 4
)

type storedState struct {
	// available estimates the units that are free, without heldCost, which holders will take.
	available, heldCost int64
	// nextAttemptAt is when one request may try even if too little is available.
	nextAttemptAt time.Duration
	lastYieldAt   time.Duration
	timer         *time.Timer
	// timerDueAt is 0 unless timer is running.
	timerDueAt time.Duration
	// isSlot is that of the last AttemptResult. isPolling is set while the gate is in pollingGateCount.
	isSlot, isPolling bool
}

// An AttemptResult is what a holder of a stored gate has read from the store.
type AttemptResult struct {
	Remaining int64
	// Delay is that of a token bucket. The gate's next attempt is made when it has elapsed, so
	// each node has one request at a time in the bucket's debt, and the nodes alternate.
	Delay time.Duration
	// IsSlot is set for a concurrency limit, whose next free slot has no known time.
	IsSlot bool
}

// FinishAttempt releases a stored gate that was acquired for cost.
func (g *Gate) FinishAttempt(cost int64, result AttemptResult) {
	s, state := g.scheduler, &g.stored
	s.mu.Lock()
	defer s.mu.Unlock()
	g.holderCount--
	state.heldCost -= max(cost, 1)
	state.available, state.isSlot = result.Remaining-state.heldCost, result.IsSlot
	switch {
	case result.Delay > 0:
		state.nextAttemptAt = max(state.nextAttemptAt, s.Now()+result.Delay)
	case result.IsSlot && result.Remaining == 0:
		state.nextAttemptAt = s.Now() + s.getPollInterval()
	}
	g.retainUntil = state.nextAttemptAt
	g.serveWaiters()
}

func (s *Scheduler) getPollInterval() time.Duration {
	return max(time.Duration(s.pollingGateCount)*pollIntervalPerGate, minPollInterval)
}

// NotifyRelease reports that this node has released a slot of the limit and key in id.
// isShared is set if other nodes may be waiting for it.
func (s *Scheduler) NotifyRelease(id GateID, isShared bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	g := s.gates[id]
	if g == nil {
		return
	}
	if state, now := &g.stored, s.Now(); isShared && g.queue.Len() > 0 && now-state.lastYieldAt >= yieldInterval {
		state.lastYieldAt, state.nextAttemptAt = now, now+min(s.getPollInterval(), maxYieldDuration)
	} else {
		state.available++
	}
	g.serveWaiters()
}

// NotifyRefund reports that a request of flow has been refunded its charge for claim. The
// next waiter then need not wait for that request's delay.
func (s *Scheduler) NotifyRefund(claim *Claim, flow Flow) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if g := s.gates[claim.GateID]; g != nil {
		g.stored.nextAttemptAt = 0
		g.queue.Refund(&newWaiter(flow, claim.Cost).queued)
		g.serveWaiters()
	}
}

// scheduleAttempt sets the timer of a stored gate that has waiters and no holder to wake them.
func (g *Gate) scheduleAttempt() {
	s, state := g.scheduler, &g.stored
	if g.controller != nil || g.holderCount > 0 || state.timerDueAt == state.nextAttemptAt {
		return
	}
	if state.timerDueAt = state.nextAttemptAt; state.isSlot && !state.isPolling {
		state.isPolling = true
		s.pollingGateCount++
	}
	delay := state.nextAttemptAt - s.Now()
	if state.timer != nil {
		state.timer.Reset(delay)
		return
	}
	state.timer = time.AfterFunc(delay, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if state.timerDueAt = 0; state.isPolling {
			state.isPolling = false
			s.pollingGateCount--
		}
		g.serveWaiters()
	})
}
