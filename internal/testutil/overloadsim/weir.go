package overloadsim

import (
	"github.com/weir/weir/internal/overload/adaptive"
	"github.com/weir/weir/internal/overload/fairqueue"
)

// An AdaptiveLimiter drives Weir's controller and queue with their default settings, as
// package overload does with goroutines and timers.
type AdaptiveLimiter struct {
	Controller *adaptive.Controller
	node       *Node
	queue      fairqueue.Queue[*Request]
	inFlight   int
}

type adaptiveState struct {
	entry  fairqueue.Entry[*Request]
	sample adaptive.Sample
}

// NewAdaptiveLimiter returns the limiter of node.
func NewAdaptiveLimiter(node *Node) Limiter {
	return &AdaptiveLimiter{node: node, Controller: adaptive.New(adaptive.Options{Min: adaptive.DefaultMin, Max: adaptive.DefaultMax})}
}

// Arrive implements [Limiter].
func (l *AdaptiveLimiter) Arrive(r *Request) {
	state := &adaptiveState{entry: fairqueue.Entry[*Request]{Value: r, Key: r.Name, Priority: r.Priority, Weight: r.Weight, Cost: 1}}
	r.LimiterState = state
	l.queue.Push(&state.entry)
	if l.forwardWaiting(); !state.entry.IsLinked() {
		return
	}
	l.node.AfterFunc(l.Controller.GetQueueTimeout(), func() {
		if state.entry.IsLinked() {
			l.Leave(r)
			l.node.Shed(r)
		}
	})
}

// Leave implements [Limiter].
func (l *AdaptiveLimiter) Leave(r *Request) {
	l.queue.Drop(&r.LimiterState.(*adaptiveState).entry)
	l.Controller.RecordShed(l.node.Now())
	l.forwardWaiting()
}

// Respond implements [Limiter].
func (l *AdaptiveLimiter) Respond(r *Request, outcome Outcome) {
	outcomes := [...]adaptive.Outcome{Succeeded: adaptive.Succeeded, Failed: adaptive.Failed, Abandoned: adaptive.Abandoned}
	l.Controller.Finish(l.node.Now(), r.LimiterState.(*adaptiveState).sample, outcomes[outcome])
	l.forwardWaiting()
}

// Release implements [Limiter].
func (l *AdaptiveLimiter) Release(*Request) {
	l.inFlight--
	l.forwardWaiting()
}

func (l *AdaptiveLimiter) forwardWaiting() {
	for l.queue.Len() > 0 && l.inFlight < l.Controller.Limit() {
		r := l.queue.Pop().Value
		l.inFlight++
		r.LimiterState.(*adaptiveState).sample = l.Controller.Start(l.node.Now(), r.Route, l.inFlight)
		l.node.Forward(r)
	}
}
