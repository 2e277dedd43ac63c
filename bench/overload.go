package main

import (
	"context"
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/weir/weir/internal/testutil/overloadsim"
)

// This file defines and runs the overload suite: package overloadsim's scenarios, on sockets.

const (
	// maxClientTimeout bounds the connections that accumulate without a limit.
	maxClientTimeout = 8 * time.Second
	// minSlowFraction bounds the request rate of a mix of routes.
	minSlowFraction = 0.1
)

// An overloadBackend selects the scenarios to run on one backend. Each backend's size keeps
// the load of an implementation to a few hundred requests per second.
type overloadBackend struct {
	overloadsim.Backend
	scenarioPrefix   string
	maxPhaseDuration time.Duration
}

// A scenario runs on the first of overloadBackends whose scenarioPrefix its name has.
var overloadBackends = []overloadBackend{
	{overloadsim.Backend{WorkerCount: 64, Latency: 600 * time.Millisecond, Distribution: overloadsim.Moderate}, "tenants", 16 * time.Second},
	{overloadsim.Backend{WorkerCount: 4, Latency: 5 * time.Millisecond, Distribution: overloadsim.Moderate}, "route-mix", 8 * time.Second},
	{overloadsim.Backend{WorkerCount: 1000, Latency: 2 * time.Second, Distribution: overloadsim.Moderate}, "healthy-cold-start", 16 * time.Second},
	{overloadsim.Backend{WorkerCount: 12, Latency: 100 * time.Millisecond, Distribution: overloadsim.HeavyTailed}, "healthy-bursts", 16 * time.Second},
	{overloadsim.Backend{WorkerCount: 12, Latency: 100 * time.Millisecond, Distribution: overloadsim.Moderate}, "", 16 * time.Second},
}

// An overloadWorkload is the workload of a scenario of the overload suite.
type overloadWorkload struct {
	*overloadsim.Scenario
	seed uint64
	// getFixedLimit returns the best fixed limit of each node.
	getFixedLimit func() int
}

func listOverloadScenarios() (scenarios []scenario) {
	for backendIndex, backend := range overloadBackends {
		simulations := slices.DeleteFunc(overloadsim.ListScenarios(backend.Backend, 0), func(s *overloadsim.Scenario) bool {
			return slices.IndexFunc(overloadBackends, func(b overloadBackend) bool { return strings.HasPrefix(s.Name, b.scenarioPrefix) }) != backendIndex
		})
		getFixedLimit := sync.OnceValue(func() int { return findBestFixedLimit(simulations) })
		for _, s := range simulations {
			s.ClientTimeout = min(s.ClientTimeout, maxClientTimeout)
			for i := range s.Phases {
				phase := &s.Phases[i]
				if phase.Duration = min(phase.Duration, backend.maxPhaseDuration); phase.SlowFraction > 0 {
					phase.SlowFraction = max(phase.SlowFraction, minSlowFraction)
				}
			}
			scenarios = append(scenarios, newOverloadScenario(overloadWorkload{Scenario: s, getFixedLimit: getFixedLimit}))
		}
	}
	slices.SortFunc(scenarios, func(a, b scenario) int { return strings.Compare(a.name, b.name) })
	return scenarios
}

func newOverloadScenario(w overloadWorkload) scenario {
	targets := []target{newMinTarget(90, weirAdaptive, metricGoodput), newMaxTarget(3, weirAdaptive, metricLatencyRatio)}
	if w.IsHealthy {
		targets = []target{newMaxTarget(0.1, weirAdaptive, metricRefusedPercent)}
	} else if len(w.Tenants) > 1 {
		targets = append(targets, newMinTarget(99, weirAdaptive, metricProtectedServed), newMaxTarget(10, weirAdaptive, metricWeightError))
	}
	return scenario{"overload/" + w.Name, workload{overload: w}, slices.Concat([]implementation{weirAdaptive}, overloadPeers), targets}
}

// runOverloadSuite runs scenarios and prints the report. It returns the number of missed
// targets plus invalid runs.
func runOverloadSuite(ctx context.Context, config runConfig, scenarios []scenario, out io.Writer) (failureCount int) {
	// The proxies run on the other core. Unpinned, most of a request's CPU time would go to wake-ups.
	if err := runWithHarness(ctx, config, "overload", func(h *harness) { h.pinProcess(loadCore) }); err != nil {
		fmt.Fprintln(out, "Cannot set the CPU affinity:", err)
		return 1
	}
	for _, sc := range scenarios {
		sc.workload.overload.getFixedLimit() // The search must not compete with a run for CPU time.
	}

	// One scenario with a high load runs beside one with a low load. That halves the suite's
	// duration, and adds less than half to its peak request rate.
	results := make([]scenarioResult, len(scenarios))
	var wg sync.WaitGroup
	for _, isHighLoad := range []bool{false, true} {
		wg.Go(func() {
			for i, sc := range scenarios {
				if ctx.Err() == nil && isHighLoad == slices.ContainsFunc(sc.workload.overload.Phases, func(p overloadsim.Phase) bool { return p.Load > 2 }) {
					fmt.Fprintln(config.progressOutput, sc.name)
					results[i] = runOverloadScenario(ctx, config, sc)
				}
			}
		})
	}
	if wg.Wait(); ctx.Err() != nil {
		return 0
	}
	fmt.Fprintf(out, "Runs per scenario: %d. With several, each value is a median.\n", config.roundCount)
	return printReport(out, results) + printWorstScenarios(out, results)
}

// runOverloadScenario runs all implementations of sc concurrently, once per round. The load
// starts when all of their proxies have, and its seed is the round's number.
func runOverloadScenario(ctx context.Context, config runConfig, sc scenario) scenarioResult {
	result := scenarioResult{scenario: sc, samples: map[string][]sample{}, runErrors: map[string]error{}}
	for round := range config.roundCount {
		var started, finished sync.WaitGroup
		var resultMu sync.Mutex
		w := sc.workload
		w.overload.seed = uint64(round) + 1
		started.Add(len(sc.implementations))
		for _, impl := range sc.implementations {
			finished.Go(func() {
				markStarted := sync.OnceFunc(started.Done)
				defer markStarted()
				var samples []sample
				implConfig := config
				implConfig.recordSample = func(s sample) { samples = append(samples, s) }
				implConfig.waitForRound = func() bool {
					markStarted()
					started.Wait()
					return ctx.Err() == nil
				}
				err := runWithHarness(ctx, implConfig, sc.name+"-"+impl.name, func(h *harness) { impl.runBenchmark(h, w) })
				resultMu.Lock()
				defer resultMu.Unlock()
				if result.samples[impl.name] = append(result.samples[impl.name], samples...); err != nil {
					result.runErrors[impl.name] = err
				}
			})
		}
		finished.Wait()
	}
	return result
}

// computeGoodput returns the goodput of a run as a fraction. For a healthy backend it counts
// requests, because result.Goodput omits those in flight at the end, which are a large
// share of a short run.
func computeGoodput(s *overloadsim.Scenario, result overloadsim.Result) float64 {
	if s.IsHealthy {
		return float64(result.Total.SuccessCount) / float64(result.Total.ArrivalCount)
	}
	return result.Goodput
}

func newOverloadSample(s *overloadsim.Scenario, result overloadsim.Result) sample {
	computePercent := func(count, total int) float64 { return 100 * float64(count) / float64(total) }
	total := result.Total
	metrics := sample{
		metricGoodput:        100 * computeGoodput(s, result),
		metricRefusedPercent: computePercent(total.ShedCount, total.ArrivalCount),
		metricFailedPercent:  computePercent(total.ArrivalCount-total.ShedCount-total.SuccessCount, total.ArrivalCount),
	}
	if result.LatencyRatio > 0 { // It is 0 if the backend completed no request.
		metrics[metricLatencyRatio] = result.LatencyRatio
	}
	if len(s.Tenants) > 1 {
		checkout, quiet := result.Tenants["checkout"], result.Tenants["quiet"]
		metrics[metricProtectedServed] = min(computePercent(checkout.SuccessCount, checkout.ArrivalCount), computePercent(quiet.SuccessCount, quiet.ArrivalCount))
		getSuccessesPerWeight := func(name string) float64 {
			tenant := s.Tenants[slices.IndexFunc(s.Tenants, func(t overloadsim.Tenant) bool { return t.Name == name })]
			return float64(result.Tenants[name].SuccessCount) / tenant.Weight
		}
		metrics[metricWeightError] = 100 * math.Abs(getSuccessesPerWeight("premium")/getSuccessesPerWeight("flood")-1)
	}
	return metrics
}
