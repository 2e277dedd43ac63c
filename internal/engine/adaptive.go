package engine

import (
	"net/http"
	"slices"
	"time"

	"github.com/weir/weir/internal/overload/adaptive"
	"github.com/weir/weir/internal/transport/httpheader"
	"github.com/weir/weir/store"
)

// This file reports requests to the controllers of adaptive limits.

// statusOverloaded is the status with which Anthropic's API reports overload.
const statusOverloaded = 529

// timing is the state of an adaptive claim's request in its controller.
type timing struct {
	sample   adaptive.Sample
	isTiming bool
	// check is the target of the claim's Result. It is never sent to the store.
	check store.Check
}

// addAdaptiveResults adds a result for each adaptive claim that has none.
func (a *Admission) addAdaptiveResults() {
	for i := range a.claims {
		c := &a.claims[i]
		if !c.IsAdaptive || slices.ContainsFunc(a.Results, func(r Result) bool { return r.Match == c.match }) {
			continue
		}
		c.check = store.Check{Rule: c.match.Concurrent.Rule, Cost: 1}
		r := Result{Match: c.match, Quota: c.match.Concurrent, check: &c.check}
		r.Limit, r.Capacity, r.Remaining = c.Limit, int64(c.Capacity), int64(max(c.Capacity-c.InFlightCount, 0))
		// An enforced gate refuses only through setShed, since the request may wait.
		if r.Allowed = r.Remaining > 0 || !c.IsShadow && !a.dryRun; !r.Allowed {
			r.RetryAfter = shedRetryAfter
		} else if c.Gate != nil {
			r.Remaining = max(r.Remaining-1, 0)
		}
		a.Results = append(a.Results, r)
	}
}

// IsTimed reports whether the request may hold an adaptive slot.
func (a *Admission) IsTimed() bool { return len(a.claims) > 0 }

// StartTiming starts to measure the backend's latency. The engine calls it when it admits the
// request; a front end calls it again, from any goroutine, after StopTiming.
func (a *Admission) StartTiming() {
	if len(a.claims) == 0 {
		return
	}
	a.timingMu.Lock()
	defer a.timingMu.Unlock()
	if !a.hasTimingEnded {
		startTiming(a.claims, a.requestClass)
	}
}

func startTiming(claims []gateClaim, requestClass uint32) {
	for i := range claims {
		if c := &claims[i]; c.Gate != nil && !c.isTiming {
			c.sample, c.isTiming = c.Gate.StartRequest(requestClass), true
		}
	}
}

// StopTiming discards the measurement, for a request whose latency its client determines.
func (a *Admission) StopTiming() {
	if len(a.claims) > 0 {
		a.timingMu.Lock()
		defer a.timingMu.Unlock()
		finishTiming(a.claims, adaptive.Ignored, 0)
	}
}

// ObserveFirstByte ends the measurement of a stream whose status comes later.
func (a *Admission) ObserveFirstByte() { a.endTiming(adaptive.Succeeded) }

// ObserveAbandonment ends the measurement of a request whose client has disconnected.
func (a *Admission) ObserveAbandonment() { a.endTiming(adaptive.Abandoned) }

func (a *Admission) endTiming(outcome adaptive.Outcome) {
	if len(a.claims) > 0 {
		a.timingMu.Lock()
		defer a.timingMu.Unlock()
		a.hasTimingEnded = true
		finishTiming(a.claims, outcome, 0)
	}
}

// finishTiming reports an outcome that occurred age ago.
func finishTiming(claims []gateClaim, outcome adaptive.Outcome, age time.Duration) {
	for i := range claims {
		if c := &claims[i]; c.isTiming {
			c.isTiming = false
			c.Gate.FinishRequest(c.sample, outcome, age)
		}
	}
}

// classifyResponse returns what a response shows about the backend's load. status is 0 if it
// comes after the body, and h may be nil.
func classifyResponse(status int, h httpheader.Header) adaptive.Outcome {
	if h != nil && status <= http.StatusOK {
		switch h.Get("Grpc-Status") {
		case "", "0":
		case "4", "2", "13": // DEADLINE_EXCEEDED, UNKNOWN and INTERNAL, which a client may be able to cause
			return adaptive.Abandoned
		case "14": // UNAVAILABLE
			return adaptive.Failed
		default:
			return adaptive.Ignored
		}
	}
	switch {
	case status < http.StatusBadRequest:
		return adaptive.Succeeded
	case status >= http.StatusBadGateway && status <= http.StatusGatewayTimeout, status == statusOverloaded:
		return adaptive.Failed
	case status >= http.StatusInternalServerError: // a client may be able to cause these at will
		return adaptive.Abandoned
	}
	return adaptive.Ignored
}

// releaseSlots ends the requests that hold adaptive slots.
func releaseSlots(claims []gateClaim, outcome adaptive.Outcome, age time.Duration) {
	finishTiming(claims, outcome, age)
	for i := range claims {
		if c := &claims[i]; c.Gate != nil {
			c.Gate.Release(c.Cost)
			c.Gate = nil
		}
	}
}
