package overload

import (
	"context"
	"time"

	"github.com/weir/weir/internal/overload/adaptive"
	"github.com/weir/weir/internal/overload/fairqueue"
)

// A GateID identifies a gate.
type GateID struct {
	Limit, Key string
	// Upstream distinguishes the backends of an adaptive limit.
	Upstream   string
	IsAdaptive bool
}

// A Claim is a request's use of one gate.
type Claim struct {
	GateID
	// Cost is in the units of a stored limit. It is 1 for a slot.
	Cost int64
	// Timeout bounds the wait. It may be 0 for an adaptive gate, whose controller then sets it.
	Timeout time.Duration
	// Options and IsShadow are for an adaptive gate. In shadow mode it is always acquired.
	Options  adaptive.Options
	IsShadow bool
}

// A Gate is the queue of one key of a limit. A request holds an adaptive gate while it is in
// flight, and a stored gate while it tries the limit in the store.
type Gate struct {
	scheduler   *Scheduler
	queue       fairqueue.Queue[*waiter]
	holderCount int
	// retainUntil is the time before which the gate is not deleted.
	retainUntil time.Duration
	controller  *adaptive.Controller // nil for a stored gate
	stored      storedState
}

// A Permit is the result of an attempt to acquire a gate.
type Permit struct {
	// Gate is nil unless it was acquired.
	Gate *Gate
	// Capacity is the limit of an adaptive gate, and InFlightCount its other holders.
	Capacity, InFlightCount int
	// MeanLatency is that of an adaptive gate's backend, or 0 before its first measurement.
	MeanLatency time.Duration
}

func (g *Gate) describe() (permit Permit) {
	if g.controller != nil {
		permit.Capacity, permit.InFlightCount, permit.MeanLatency = g.controller.Limit(), g.holderCount, g.controller.MeanLatency()
	}
	return permit
}

func (g *Gate) hasCapacity(cost int64) bool {
	if g.controller != nil {
		return g.holderCount < g.controller.Limit()
	}
	return g.stored.available >= cost || g.holderCount == 0 && g.scheduler.Now() >= g.stored.nextAttemptAt
}

func (g *Gate) addHolder(cost int64) {
	g.holderCount++
	if g.controller == nil {
		g.stored.available, g.stored.heldCost = g.stored.available-cost, g.stored.heldCost+cost
	}
}

// serveWaiters passes the gate to as many waiters as it has capacity for.
func (g *Gate) serveWaiters() {
	for g.queue.Len() > 0 {
		cost := int64(g.queue.Peek().Cost)
		if !g.hasCapacity(cost) {
			g.scheduleAttempt()
			return
		}
		w := g.queue.Pop().Value
		g.scheduler.occupancy.Remove(&w.counted)
		g.addHolder(cost)
		w.result <- nil
	}
}

// Peek returns the state of the gate, and does not acquire it.
func (s *Scheduler) Peek(claim *Claim) Permit {
	s.mu.Lock()
	defer s.mu.Unlock()
	if g := s.gates[claim.GateID]; g != nil {
		return g.describe()
	}
	return Permit{Capacity: claim.Options.Max}
}

// TryAcquire acquires the gate if it has capacity and no waiter.
func (s *Scheduler) TryAcquire(claim *Claim) Permit {
	s.mu.Lock()
	defer s.mu.Unlock()
	g := s.getGate(claim)
	permit := g.describe()
	if claim.IsShadow || g.queue.Len() == 0 && g.hasCapacity(max(claim.Cost, 1)) {
		permit.Gate = g
		g.addHolder(max(claim.Cost, 1))
	}
	return permit
}

// Acquire waits for the gate until claim.Timeout after arrivedAt. It fails earlier if the time
// until the deadline of ctx is below the backend's mean latency. isRetry restores the queue
// position of a request whose last attempt the store refused. The error is [ErrTimeout],
// [ErrFull] or that of ctx.
func (s *Scheduler) Acquire(ctx context.Context, claim *Claim, flow Flow, arrivedAt time.Duration, isRetry bool) (Permit, error) {
	w := newWaiter(flow, claim.Cost)
	s.mu.Lock()
	g, timeout := s.getGate(claim), claim.Timeout
	if g.controller != nil && timeout == 0 {
		timeout = g.controller.GetQueueTimeout()
	}
	if w.gate = g; isRetry {
		g.queue.Return(&w.queued)
	} else {
		g.queue.Push(&w.queued)
	}
	s.occupancy.Add(&w.counted)
	g.serveWaiters()
	s.enforceMaxWaiters(w)
	permit := g.describe()
	s.mu.Unlock()

	timeout += arrivedAt - s.Now()
	if deadline, ok := ctx.Deadline(); ok {
		timeout = min(timeout, time.Until(deadline)-permit.MeanLatency)
	}
	err := s.blockWaiter(ctx, w, timeout, ErrTimeout)
	if err == nil {
		permit.Gate, permit.InFlightCount = g, min(permit.InFlightCount, permit.Capacity-1)
	}
	return permit, err
}

// Release releases a gate that was acquired for cost.
func (g *Gate) Release(cost int64) {
	g.scheduler.mu.Lock()
	defer g.scheduler.mu.Unlock()
	if g.holderCount--; g.controller == nil {
		cost = max(cost, 1)
		g.stored.available, g.stored.heldCost = g.stored.available+cost, g.stored.heldCost-cost
	}
	g.serveWaiters()
}

// StartRequest records that a holder of the adaptive gate sends its request. class is the
// same for requests of similar latency.
func (g *Gate) StartRequest(class uint32) adaptive.Sample {
	now := g.scheduler.Now()
	g.scheduler.mu.Lock()
	defer g.scheduler.mu.Unlock()
	g.retainUntil = now + adaptiveGateTTL
	sample := g.controller.Start(now, int(class%adaptive.ClassCount), g.holderCount)
	g.serveWaiters()
	return sample
}

// FinishRequest records the first byte or the failure of a request from StartRequest, which
// occurred age ago.
func (g *Gate) FinishRequest(sample adaptive.Sample, outcome adaptive.Outcome, age time.Duration) {
	now := g.scheduler.Now() - age
	g.scheduler.mu.Lock()
	defer g.scheduler.mu.Unlock()
	g.controller.Finish(now, sample, outcome)
	g.serveWaiters()
}
