package overloadsim

import (
	"math"
	"math/rand/v2"
	"time"
)

// A Distribution is the shape of service times.
type Distribution int

// The distributions. Each has a mean of 1.
const (
	Narrow      Distribution = iota // uniform within 10%
	Moderate                        // log-normal with a p99 of 2.8
	Exponential                     // a p99 of 4.6
	HeavyTailed                     // log-normal with a p99 of 8
)

func (d Distribution) String() string {
	return [...]string{"narrow", "moderate", "exponential", "heavy"}[d]
}

func (d Distribution) drawSample(random *rand.Rand) float64 {
	drawLogNormal := func(sigma float64) float64 { return math.Exp(sigma*random.NormFloat64() - sigma*sigma/2) }
	switch d {
	case Exponential:
		return random.ExpFloat64()
	case HeavyTailed:
		return drawLogNormal(1.2)
	case Moderate:
		return drawLogNormal(0.5)
	}
	return 0.9 + 0.2*random.Float64()
}

// A BackendState is the behaviour of the backend at one time.
type BackendState struct {
	WorkerCount int
	// Slowdown multiplies service times. 0 means 1.
	Slowdown float64
	// Thrashing, if positive, makes the backend serve all requests at once. With n times as
	// many as workers, each is slower by n to the power of 1+Thrashing.
	Thrashing float64
	// RejectsExcess makes a request fail at once if no worker is free, and RejectsAll always.
	RejectsExcess, RejectsAll bool
	// IsHung makes no request start.
	IsHung bool
	// FailureRate is the fraction of requests that fail whatever the load.
	FailureRate float64
}

// A backend keeps working on a request whose client has left.
type backend struct {
	*simulation
	state        BackendState
	runningCount int
	waiting      []*Request

	// A thrashing backend keeps its requests in sharedWork, by the value of progress at which
	// each ends.
	sharedWork eventQueue
	progress   float64
	progressAt time.Duration
	generation int
}

func (b *backend) receiveRequest(r *Request) {
	switch s := &b.state; {
	case s.RejectsAll, s.RejectsExcess && b.runningCount >= s.WorkerCount, s.FailureRate > 0 && b.random.Float64() < s.FailureRate:
		b.schedule(b.now+b.scenario.Latency/100, func() { b.deliverFailure(r) })
	case s.Thrashing > 0:
		b.advanceProgress()
		b.sharedWork.push(time.Duration(b.progress)+r.serviceTime, func() { b.deliverResponse(r) })
		b.scheduleSharedCompletion()
	default:
		b.waiting = append(b.waiting, r)
		b.startWaiting()
	}
}

func (b *backend) setState(state BackendState) {
	b.state = state
	b.startWaiting()
}

func (b *backend) startWaiting() {
	for len(b.waiting) > 0 && b.runningCount < b.state.WorkerCount && !b.state.IsHung {
		r := b.waiting[0]
		b.waiting = b.waiting[1:]
		b.runningCount++
		serviceTime := scaleDuration(r.serviceTime, max(b.state.Slowdown, 1))
		if r.isStream {
			b.schedule(b.now+serviceTime/streamFirstByteDivisor, func() { b.deliverFirstByte(r) })
		}
		b.schedule(b.now+serviceTime, func() {
			b.runningCount--
			b.startWaiting()
			b.deliverResponse(r)
		})
	}
}

func (b *backend) getSpeed() float64 {
	return math.Pow(max(float64(len(b.sharedWork))/float64(b.state.WorkerCount), 1), -1-b.state.Thrashing)
}

func (b *backend) advanceProgress() {
	b.progress, b.progressAt = b.progress+float64(b.now-b.progressAt)*b.getSpeed(), b.now
}

func (b *backend) scheduleSharedCompletion() {
	if b.generation++; len(b.sharedWork) == 0 {
		return
	}
	generation := b.generation
	b.schedule(b.now+time.Duration(max(float64(b.sharedWork[0].at)-b.progress, 0)/b.getSpeed()), func() {
		if generation == b.generation {
			b.advanceProgress()
			deliver := b.sharedWork.pop().run
			b.scheduleSharedCompletion()
			deliver()
		}
	})
}

func scaleDuration(d time.Duration, factor float64) time.Duration {
	return time.Duration(float64(d) * factor)
}
