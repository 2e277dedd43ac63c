package overloadsim

import (
	"fmt"
	"slices"
	"time"
)

// slowRouteFactor is the ratio of the slow route's service time to Backend.Latency.
const slowRouteFactor = 100

// A Backend is the size of a simulated backend.
type Backend struct {
	WorkerCount int
	// Latency is the mean service time.
	Latency      time.Duration
	Distribution Distribution
}

func (b Backend) String() string {
	return fmt.Sprintf("%dx%v-%v", b.WorkerCount, b.Latency, b.Distribution)
}

// A Tenant is a source of requests.
type Tenant struct {
	Name string
	// Share is the tenant's fraction of all arrivals.
	Share    float64
	Priority int
	Weight   float64
}

// A Phase is an interval with constant load.
type Phase struct {
	Duration time.Duration
	// Load is the work that arrives, over the capacity of Scenario.Backend.
	Load    float64
	Backend BackendState
	// InitialBurst requests arrive at once at the start.
	InitialBurst int
	// SlowFraction is the fraction of requests to the slow route.
	SlowFraction float64
	HasStreams   bool
	IsMeasured   bool
}

// A Scenario is a backend and its load over time.
type Scenario struct {
	Name string
	Backend
	Phases []Phase
	// IsHealthy is set if the backend can serve all requests of the measured phases.
	IsHealthy bool
	// NodeShares holds each node's fraction of the arrivals.
	NodeShares    []float64
	Tenants       []Tenant
	ClientTimeout time.Duration
	ClientsRetry  bool
}

// Scale returns duration, or longer if b needs that for latencyCount service times, or to serve
// requestCount requests. No controller can react before it has seen some responses.
func (b Backend) Scale(duration time.Duration, latencyCount, requestCount int) time.Duration {
	return max(duration, time.Duration(max(latencyCount, requestCount/b.WorkerCount))*b.Latency)
}

// ListScenarios returns the scenarios for b. The measured phases of each last for at least
// 2 s, 100 service times and requestCount requests.
func ListScenarios(b Backend, requestCount int) (scenarios []*Scenario) {
	normal := BackendState{WorkerCount: b.WorkerCount}
	warmUp, measured := b.Scale(0, 30, 400), b.Scale(2*time.Second, 100, requestCount)
	settle := b.Scale(3*time.Second, 80, 1000)
	addScenario := func(name string, phases ...Phase) *Scenario {
		phases[len(phases)-1].IsMeasured = true
		for i := range phases {
			if p := &phases[i]; p.Backend == (BackendState{}) {
				p.Backend = normal
			}
		}
		s := &Scenario{
			Name: name, Backend: b, Phases: phases, NodeShares: []float64{1}, Tenants: []Tenant{{Name: "all", Share: 1, Priority: 1, Weight: 1}},
			ClientTimeout: max(time.Second, 40*b.Latency),
		}
		scenarios = append(scenarios, s)
		return s
	}
	healthy := Phase{Duration: warmUp, Load: 0.6}
	overloaded := Phase{Duration: settle, Load: 3}

	var bursts []Phase
	for range 10 {
		bursts = append(bursts, Phase{Duration: measured / 10, Load: 0.6, IsMeasured: true}, Phase{Duration: b.Latency, Load: 1.8, IsMeasured: true})
	}
	addScenario("healthy-bursts", bursts...).IsHealthy = true
	addScenario("healthy-cold-start", Phase{Duration: measured, Load: 0.6, InitialBurst: b.WorkerCount / 2}).IsHealthy = true
	idleLoad := min(b.Latency.Seconds(), 1) / float64(b.WorkerCount)
	addScenario("healthy-idle-then-burst", Phase{Duration: b.Scale(time.Minute, 60, 0), Load: idleLoad},
		Phase{Duration: measured, Load: 0.6, InitialBurst: b.WorkerCount}).IsHealthy = true

	for _, load := range []float64{1.2, 3} {
		settling, steady := Phase{Duration: settle, Load: load}, Phase{Duration: measured, Load: load}
		addScenario(fmt.Sprintf("overload-%gx", load), healthy, settling, steady)
		addScenario(fmt.Sprintf("overload-%gx-cold-start", load), settling, steady)
		thrashing := addScenario(fmt.Sprintf("overload-%gx-thrashing", load), healthy, settling, settling, steady)
		for i := range thrashing.Phases {
			thrashing.Phases[i].Backend.Thrashing = 0.5
		}
	}

	quarter := BackendState{WorkerCount: b.WorkerCount / 4}
	addScenario("capacity-falls", healthy, overloaded,
		Phase{Duration: b.Scale(3*time.Second, 30, 400), Load: 1.2, Backend: quarter}, Phase{Duration: measured, Load: 1.2, Backend: quarter})
	addScenario("capacity-returns", healthy, Phase{Duration: 2 * settle, Load: 1.2, Backend: quarter},
		Phase{Duration: b.Scale(5*time.Second, 50, 400), Load: 1.2}, Phase{Duration: measured, Load: 1.2})
	slowWorkers := BackendState{WorkerCount: b.WorkerCount, Slowdown: 4}
	addScenario("workers-slow-down", healthy,
		Phase{Duration: b.Scale(3*time.Second, 120, 800), Load: 0.6, Backend: slowWorkers}, Phase{Duration: 2 * measured, Load: 0.6, Backend: slowWorkers})
	slower := BackendState{WorkerCount: 3 * b.WorkerCount, Slowdown: 3}
	addScenario("latency-triples", healthy, overloaded,
		Phase{Duration: b.Scale(10*time.Second, 100, 600), Load: 3, Backend: slower}, Phase{Duration: measured, Load: 3, Backend: slower})

	for _, load := range []float64{0.6, 3} {
		var phases []Phase
		for i, slowFraction := range []float64{0.1, 0.1, 0.01, 0.5, 0.05, 0.9} {
			phases = append(phases, Phase{Duration: slowRouteFactor * b.Scale(0, 10, 400), Load: load, SlowFraction: slowFraction, IsMeasured: i > 1})
		}
		mix := addScenario(fmt.Sprintf("route-mix-%gx", load), phases...)
		mix.IsHealthy, mix.ClientTimeout = load < 1, max(time.Second, 40*slowRouteFactor*b.Latency)
		addScenario(fmt.Sprintf("streams-%gx", load), Phase{Duration: warmUp, Load: 0.6, HasStreams: true},
			Phase{Duration: settle, Load: load, HasStreams: true}, Phase{Duration: measured, Load: load, HasStreams: true}).IsHealthy = load < 1
	}

	rejecting := BackendState{WorkerCount: b.WorkerCount, RejectsExcess: true}
	addScenario("instant-503", Phase{Duration: settle, Load: 3, Backend: rejecting}, Phase{Duration: measured, Load: 3, Backend: rejecting})
	clientTimeout := scenarios[0].ClientTimeout
	addScenario("outage-with-retries", healthy,
		Phase{Duration: 2 * clientTimeout, Load: 0.8, Backend: BackendState{WorkerCount: b.WorkerCount, RejectsAll: true}},
		Phase{Duration: 3 * clientTimeout, Load: 0.8, Backend: BackendState{WorkerCount: b.WorkerCount, IsHung: true}},
		Phase{Duration: b.Scale(10*time.Second, 100, 600), Load: 0.8}, Phase{Duration: measured, Load: 0.8}).ClientsRetry = true
	flaky := BackendState{WorkerCount: b.WorkerCount, FailureRate: 0.02}
	addScenario("healthy-with-errors", Phase{Duration: measured, Load: 0.6, Backend: flaky}).IsHealthy = true

	if b.WorkerCount >= 64 { // each node needs a few slots
		fleet := addScenario("tenants-on-four-nodes", healthy, Phase{Duration: 2 * settle, Load: 4}, Phase{Duration: 2 * measured, Load: 4})
		fleet.NodeShares, fleet.Tenants = []float64{0.4, 0.3, 0.2, 0.1}, []Tenant{
			{Name: "flood", Share: 0.45, Priority: 1, Weight: 1}, {Name: "premium", Share: 0.45, Priority: 1, Weight: 2},
			{Name: "quiet", Share: 0.015, Priority: 1, Weight: 1}, {Name: "checkout", Share: 0.025, Priority: 0, Weight: 1},
			{Name: "reports", Share: 0.06, Priority: 2, Weight: 1},
		}
	}
	return slices.Clip(scenarios)
}
