package main

import (
	"context"
	"fmt"
	"iter"
	"math/rand/v2"
	"slices"
)

// The speed of a shared machine varies from second to second. All implementations of a
// scenario therefore stay running and take short, interleaved samples. The variation
// affects the samples of one round equally, and ratios are computed per round.

// runScenarios runs scenarios in order, and returns the results of those that completed
// before ctx was canceled.
func runScenarios(ctx context.Context, config runConfig, scenarios []scenario) (results []scenarioResult) {
	for _, sc := range scenarios {
		fmt.Fprintln(config.progressOutput, sc.name)
		result := runScenario(ctx, config, sc)
		if ctx.Err() != nil {
			break
		}
		results = append(results, result)
	}
	return results
}

func runScenario(ctx context.Context, config runConfig, sc scenario) scenarioResult {
	result := scenarioResult{scenario: sc, samples: map[string][]sample{}, runErrors: map[string]error{}}
	var coroutines []func() (struct{}, bool)
	for _, impl := range sc.implementations {
		w := sc.workload
		if impl.modifyWorkload != nil {
			impl.modifyWorkload(&w)
		}
		resume, stop := iter.Pull(func(yield func(struct{}) bool) {
			implConfig := config
			implConfig.waitForRound = func() bool { return yield(struct{}{}) }
			implConfig.recordSample = func(s sample) { result.samples[impl.name] = append(result.samples[impl.name], s) }
			result.runErrors[impl.name] = runWithHarness(ctx, implConfig, sc.name+"-"+impl.name, func(h *harness) { impl.runBenchmark(h, w) })
		})
		defer stop()
		coroutines = append(coroutines, resume)
	}
	for random := rand.New(rand.NewPCG(1, 2)); len(coroutines) > 0 && ctx.Err() == nil; {
		// Shuffle, so that no implementation always runs after the same predecessor and
		// incurs the cost of collecting that predecessor's garbage.
		random.Shuffle(len(coroutines), func(i, j int) { coroutines[i], coroutines[j] = coroutines[j], coroutines[i] })
		coroutines = slices.DeleteFunc(coroutines, func(resume func() (struct{}, bool)) bool {
			_, unfinished := resume()
			return !unfinished
		})
	}
	return result
}

// sampleEachRound calls takeSample once per round, with a child harness. It waits for one
// more round before it returns, so that the caller's next phase does not delay another
// implementation's last sample.
func (h *harness) sampleEachRound(takeSample func(*harness, sample)) {
	for round := 0; ; round++ {
		if !h.waitForRound() {
			h.Fatalf("interrupted")
		}
		if round == h.roundCount {
			return
		}
		s := sample{}
		h.runScoped(func(h *harness) { takeSample(h, s) })
		h.recordSample(s)
	}
}
