package adaptive_test

import (
	"flag"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weir/weir/internal/testutil/overloadsim"
)

var (
	backendCount = flag.Int("backends", 0, "the number of random backends for TestRandomBackends, which is skipped if it is 0")
	firstSeed    = flag.Uint64("seed", 1, "the seed of the first random backend")
	distribution = flag.Int("distribution", -1, "the overloadsim.Distribution of every random backend, or -1 for Narrow and Moderate")
)

// minRequestCount is the least number of requests that a scenario measures.
const minRequestCount = 4000

// maxQuietTenantShed guards against regressions. The design goal is 0.01, which a fleet does
// not reliably reach: see docs/overload.md.
const maxQuietTenantShed = 0.03

// A metric is one result of a run, which must not exceed its target.
type metric struct {
	name          string
	value, target float64
}

func listMetrics(scenario *overloadsim.Scenario, result overloadsim.Result) []metric {
	getShedFraction := func(r overloadsim.TenantResult) float64 { return float64(r.ShedCount) / float64(r.ArrivalCount) }
	if scenario.IsHealthy {
		return []metric{{"shed", getShedFraction(result.Total), 0.001}}
	}
	metrics := []metric{{"lost goodput", 1 - result.Goodput, 0.1}, {"p99 ratio", result.LatencyRatio, 3}}
	if tenants := result.Tenants; len(tenants) > 1 {
		metrics = append(metrics,
			metric{"high priority shed", getShedFraction(*tenants["checkout"]), 0.01}, metric{"quiet tenant shed", getShedFraction(*tenants["quiet"]), maxQuietTenantShed},
			metric{"weight error", math.Abs(float64(tenants["premium"].SuccessCount)/float64(tenants["flood"].SuccessCount)/2 - 1), 0.1})
	}
	return metrics
}

func runScenario(scenario *overloadsim.Scenario, seed uint64) []metric {
	return listMetrics(scenario, overloadsim.Run(scenario, seed, overloadsim.NewAdaptiveLimiter))
}

func assertTargetsMet(t *testing.T, scenario *overloadsim.Scenario) {
	for _, m := range runScenario(scenario, 1) {
		if !(m.value <= m.target) {
			t.Errorf("%s is %.4f, above %g", m.name, m.value, m.target)
		}
	}
}

func TestScenariosMeetTheirTargets(t *testing.T) {
	for _, backend := range []overloadsim.Backend{
		{WorkerCount: 12, Latency: 10 * time.Second},
		{WorkerCount: 32, Latency: 50 * time.Millisecond, Distribution: overloadsim.Moderate},
	} {
		for _, scenario := range overloadsim.ListScenarios(backend, minRequestCount) {
			t.Run(backend.String()+"/"+scenario.Name, func(t *testing.T) {
				t.Parallel()
				assertTargetsMet(t, scenario)
			})
		}
	}
}

// Only the last of 30 minutes are measured, so that the limit has had time to drift.
func TestLimitDoesNotDrift(t *testing.T) {
	backend := overloadsim.Backend{WorkerCount: 64, Latency: time.Second, Distribution: overloadsim.Moderate}
	for _, scenario := range overloadsim.ListScenarios(backend, minRequestCount) {
		if scenario.Name == "overload-1.2x-thrashing" || scenario.Name == "overload-3x" || scenario.Name == "tenants-on-four-nodes" {
			t.Run(scenario.Name, func(t *testing.T) {
				t.Parallel()
				scenario.Phases[len(scenario.Phases)-2].Duration = 30 * time.Minute
				assertTargetsMet(t, scenario)
			})
		}
	}
}

// After a sudden overload, a node's limit must not fall far below its share of the capacity.
func TestFleetRecoversFromOnset(t *testing.T) {
	const maxLostGoodput = 0.35
	backend := overloadsim.Backend{WorkerCount: 64, Latency: 600 * time.Millisecond, Distribution: overloadsim.Moderate}
	scenarios := overloadsim.ListScenarios(backend, 0)
	scenario := scenarios[slices.IndexFunc(scenarios, func(s *overloadsim.Scenario) bool { return s.Name == "tenants-on-four-nodes" })]
	scenario.ClientTimeout = 8 * time.Second
	for i := range scenario.Phases {
		scenario.Phases[i].Duration = 16 * time.Second
	}
	for seed := range uint64(8) {
		if lost := 1 - overloadsim.Run(scenario, seed+1, overloadsim.NewAdaptiveLimiter).Goodput; lost > maxLostGoodput {
			t.Errorf("seed %d: lost goodput is %.3f, above %g", seed+1, lost, maxLostGoodput)
		}
	}
}

// drawBackend returns a backend of 4 to 2,000 workers and 1 ms to 10 s, log-uniformly.
func drawBackend(seed uint64) overloadsim.Backend {
	const maxCapacity = 10_000 // requests a second, which bounds the time of a run
	random := rand.New(rand.NewPCG(seed, 1))
	var backend overloadsim.Backend
	for backend.Latency == 0 || float64(backend.WorkerCount)/backend.Latency.Seconds() > maxCapacity {
		backend = overloadsim.Backend{
			WorkerCount: int(4 * math.Pow(500, random.Float64())), Latency: time.Duration(1e6 * math.Pow(1e4, random.Float64())).Round(100 * time.Microsecond),
			Distribution: overloadsim.Distribution(random.IntN(2)),
		}
	}
	if *distribution >= 0 {
		backend.Distribution = overloadsim.Distribution(*distribution)
	}
	return backend
}

// TestRandomBackends prints the figures of docs/overload.md, and fails for each missed target.
func TestRandomBackends(t *testing.T) {
	if *backendCount == 0 {
		t.Skip("set -backends")
	}
	var mu sync.Mutex
	results := make(map[string][]metric)
	t.Run("seed", func(t *testing.T) {
		for seed := *firstSeed; seed < *firstSeed+uint64(*backendCount); seed++ {
			backend := drawBackend(seed)
			for _, scenario := range overloadsim.ListScenarios(backend, minRequestCount) {
				t.Run(fmt.Sprint(seed, "/", backend, "/", scenario.Name), func(t *testing.T) {
					t.Parallel()
					for _, m := range runScenario(scenario, seed) {
						mu.Lock()
						results[scenario.Name+": "+m.name] = append(results[scenario.Name+": "+m.name], m)
						mu.Unlock()
						if !(m.value <= m.target) {
							t.Errorf("%s is %.4f, above %g", m.name, m.value, m.target)
						}
					}
				})
			}
		}
	})
	var report strings.Builder
	for _, name := range slices.Sorted(maps.Keys(results)) {
		metrics := slices.SortedFunc(slices.Values(results[name]), func(a, b metric) int { return int(math.Copysign(1, a.value-b.value)) })
		metCount := len(slices.DeleteFunc(slices.Clone(metrics), func(m metric) bool { return !(m.value <= m.target) }))
		fmt.Fprintf(&report, "\n%-45s met %d of %d, median %.3f, worst %.3f", name, metCount, len(metrics), metrics[len(metrics)/2].value, metrics[len(metrics)-1].value)
	}
	t.Log(report.String())
}
