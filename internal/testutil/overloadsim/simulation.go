// Package overloadsim simulates clients, concurrency limiters and a backend on a virtual
// clock. Arrivals are open-loop, and each client has a deadline. A run depends only on its
// scenario and seed.
package overloadsim

import (
	"math/rand/v2"
	"slices"
	"time"
)

const (
	// epoch is the time at which a run starts, since the Unix epoch, before a random offset.
	epoch = 1_800_000_000 * time.Second
	// A stream's first byte comes after 1/streamFirstByteDivisor of its service time.
	streamFirstByteDivisor = 20
	maxAttempts            = 3
)

// A Limiter is the admission control of one node. It must pass each request that arrives
// to [Node.Forward] or [Node.Shed] once, unless the client leaves first.
type Limiter interface {
	Arrive(*Request)
	// Leave reports that the client of a request that has not been forwarded has left.
	Leave(*Request)
	// Respond reports the first byte of a forwarded request, or its failure.
	Respond(*Request, Outcome)
	// Release follows Respond when the request has ended.
	Release(*Request)
}

// An Outcome is how a forwarded request ended, or began to respond.
type Outcome int

// The outcomes.
const (
	Succeeded Outcome = iota
	Failed
	Abandoned
)

// A Request is one attempt of a client.
type Request struct {
	*Tenant
	Route int
	// LimiterState is for the limiter's use.
	LimiterState any

	node                   *Node
	stage                  stage
	attempt                int
	isStream               bool
	serviceTime            time.Duration
	arrivedAt, forwardedAt time.Duration
}

type stage uint8

const (
	waiting stage = iota
	forwarded
	streaming
	ended
)

// A Node is what a [Limiter] can use of the simulation.
type Node struct {
	simulation *simulation
	limiter    Limiter
	clockSkew  time.Duration
}

// Now returns the node's time since the Unix epoch.
func (n *Node) Now() time.Duration { return n.simulation.now + n.simulation.startTime + n.clockSkew }

// Elapsed returns the time since the start of the run.
func (n *Node) Elapsed() time.Duration { return n.simulation.now }

// AfterFunc calls run after delay.
func (n *Node) AfterFunc(delay time.Duration, run func()) {
	n.simulation.schedule(n.simulation.now+delay, run)
}

// Forward sends r to the backend.
func (n *Node) Forward(r *Request) {
	r.stage, r.forwardedAt = forwarded, n.simulation.now
	n.simulation.backend.receiveRequest(r)
}

// Shed refuses r.
func (n *Node) Shed(r *Request) {
	n.simulation.getArrivalResult(r).ShedCount++
	n.simulation.endAttempt(r)
}

// A Result describes the measured interval of a run.
type Result struct {
	// Goodput is the work of the timely successes, over the lesser of the backend's capacity
	// and the work offered.
	Goodput float64
	// LatencyRatio is the p99 of the time in the backend, over that of the service time.
	LatencyRatio float64
	Total        TenantResult
	Tenants      map[string]*TenantResult
}

// A TenantResult counts the requests that arrived in the measured interval.
type TenantResult struct{ ArrivalCount, ShedCount, SuccessCount int }

type simulation struct {
	scenario       *Scenario
	random         *rand.Rand
	now, startTime time.Duration
	events         eventQueue
	backend        backend
	nodes          []*Node

	phase                      *Phase
	offeredWork, completedWork time.Duration
	latencies, serviceTimes    []time.Duration
	results                    map[string]*TenantResult
	unmeasured                 TenantResult
}

// Run simulates scenario, with a limiter from newLimiter on each node.
func Run(scenario *Scenario, seed uint64, newLimiter func(*Node) Limiter) Result {
	s := &simulation{scenario: scenario, random: rand.New(rand.NewPCG(seed, 0)), results: make(map[string]*TenantResult)}
	s.startTime, s.backend.simulation = epoch+time.Duration(s.random.Int64N(int64(time.Hour))), s
	for range scenario.NodeShares {
		node := &Node{simulation: s, clockSkew: time.Duration(s.random.Int64N(int64(10 * time.Millisecond)))}
		node.limiter, s.nodes = newLimiter(node), append(s.nodes, node)
	}
	for _, tenant := range scenario.Tenants {
		s.results[tenant.Name] = new(TenantResult)
	}

	var capacity time.Duration
	for i := range scenario.Phases {
		s.phase = &scenario.Phases[i]
		s.backend.setState(s.phase.Backend)
		if s.phase.IsMeasured {
			capacity += scaleDuration(s.phase.Duration, float64(s.phase.Backend.WorkerCount)/max(s.phase.Backend.Slowdown, 1))
		}
		s.runPhase(s.now + s.phase.Duration)
	}
	s.phase = new(Phase)
	s.runUntil(s.now + scenario.ClientTimeout)

	result := Result{Goodput: float64(s.completedWork) / float64(min(capacity, s.offeredWork)), Tenants: s.results}
	result.LatencyRatio = float64(findP99(s.latencies)) / float64(findP99(s.serviceTimes))
	for _, r := range s.results {
		result.Total = TenantResult{result.Total.ArrivalCount + r.ArrivalCount, result.Total.ShedCount + r.ShedCount, result.Total.SuccessCount + r.SuccessCount}
	}
	return result
}

func findP99(values []time.Duration) time.Duration {
	if len(values) == 0 {
		return 0
	}
	slices.Sort(values)
	return values[len(values)*99/100]
}

func (s *simulation) schedule(at time.Duration, run func()) { s.events.push(at, run) }

func (s *simulation) runUntil(end time.Duration) {
	for len(s.events) > 0 && s.events[0].at <= end {
		next := s.events.pop()
		s.now = next.at
		next.run()
	}
	s.now = end
}

func (s *simulation) runPhase(end time.Duration) {
	p := s.phase
	for range p.InitialBurst {
		s.createRequest()
	}
	meanServiceTime := float64(s.scenario.Latency) * (1 - p.SlowFraction + p.SlowFraction*slowRouteFactor)
	interval := meanServiceTime / (p.Load * float64(s.scenario.WorkerCount))
	for at := s.now; ; s.createRequest() {
		if at += time.Duration(interval * s.random.ExpFloat64()); at >= end {
			break
		}
		s.runUntil(at)
	}
	s.runUntil(end)
}

func (s *simulation) createRequest() {
	scenario := s.scenario
	r := &Request{
		Tenant:   &scenario.Tenants[s.drawIndex(len(scenario.Tenants), func(i int) float64 { return scenario.Tenants[i].Share })],
		node:     s.nodes[s.drawIndex(len(s.nodes), func(i int) float64 { return scenario.NodeShares[i] })],
		isStream: s.phase.HasStreams, serviceTime: scaleDuration(scenario.Latency, scenario.Distribution.drawSample(s.random)),
	}
	if s.random.Float64() < s.phase.SlowFraction {
		r.Route, r.serviceTime = 1, r.serviceTime*slowRouteFactor
	}
	if s.phase.IsMeasured {
		s.offeredWork += r.serviceTime
		s.serviceTimes = append(s.serviceTimes, scaleDuration(r.serviceTime, max(s.phase.Backend.Slowdown, 1)))
	}
	s.startAttempt(r)
}

// drawIndex returns an index below count, with the probability that getShare returns.
func (s *simulation) drawIndex(count int, getShare func(int) float64) (index int) {
	for remaining := s.random.Float64(); index < count-1; index++ {
		if remaining -= getShare(index); remaining < 0 {
			break
		}
	}
	return index
}

func (s *simulation) startAttempt(r *Request) {
	if r.arrivedAt = -1; s.phase.IsMeasured {
		r.arrivedAt = s.now
	}
	s.getArrivalResult(r).ArrivalCount++
	if r.node.limiter.Arrive(r); r.stage != ended {
		s.schedule(s.now+s.scenario.ClientTimeout, func() { s.abandonRequest(r) })
	}
}

// getArrivalResult returns the counters of r, which are discarded unless it arrived in a
// measured phase.
func (s *simulation) getArrivalResult(r *Request) *TenantResult {
	if r.arrivedAt < 0 {
		return &s.unmeasured
	}
	return s.results[r.Name]
}

// endAttempt ends an unsuccessful attempt, and schedules its retry.
func (s *simulation) endAttempt(r *Request) {
	if r.stage = ended; s.scenario.ClientsRetry && r.attempt+1 < maxAttempts {
		retry := &Request{Tenant: r.Tenant, Route: r.Route, node: r.node, attempt: r.attempt + 1, serviceTime: r.serviceTime}
		s.schedule(s.now+scaleDuration(s.scenario.Latency, 10*s.random.Float64()), func() { s.startAttempt(retry) })
	}
}

func (s *simulation) abandonRequest(r *Request) {
	switch r.stage {
	case waiting:
		r.node.limiter.Leave(r)
		s.endAttempt(r)
	case forwarded:
		s.failRequest(r, Abandoned)
	}
}

func (s *simulation) deliverFailure(r *Request) {
	if r.stage == forwarded {
		s.failRequest(r, Failed)
	}
}

func (s *simulation) failRequest(r *Request, outcome Outcome) {
	s.endAttempt(r)
	r.node.limiter.Respond(r, outcome)
	r.node.limiter.Release(r)
}

func (s *simulation) deliverFirstByte(r *Request) {
	if r.stage == forwarded {
		r.stage = streaming
		r.node.limiter.Respond(r, Succeeded)
	}
}

func (s *simulation) deliverResponse(r *Request) {
	if s.phase.IsMeasured {
		s.latencies = append(s.latencies, s.now-r.forwardedAt)
	}
	if s.deliverFirstByte(r); r.stage != streaming {
		return
	}
	r.stage = ended
	if s.getArrivalResult(r).SuccessCount++; s.phase.IsMeasured {
		s.completedWork += r.serviceTime
	}
	r.node.limiter.Release(r)
}
