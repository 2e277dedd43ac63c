package main

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestMain(m *testing.M) {
	serveIfHelper()
	os.Exit(m.Run())
}

func newTestConfig() runConfig {
	return runConfig{sampleDuration: 10 * time.Millisecond, roundCount: 1, progressOutput: io.Discard, storeTimeout: waitTimeout}
}

func newTestConfigWithBinary(t *testing.T) runConfig {
	config := newTestConfig()
	config.weirBinary = filepath.Join(t.TempDir(), "weir")
	buildCmd := exec.Command("go", "build", "-o", config.weirBinary, "./cmd/weir")
	buildCmd.Dir = ".."
	if out, err := buildCmd.CombinedOutput(); err != nil {
		t.Fatalf("building weir: %v\n%s", err, out)
	}
	return config
}

// TestSmoke runs the target scenarios and a subset of the sweep with minimal workloads. It
// makes no assertion about throughput.
func TestSmoke(t *testing.T) {
	config := newTestConfigWithBinary(t)
	sweepSubset := regexp.MustCompile(`^(feature/[^p]|(middleware|http2|tls|forward-auth)/memory/token_bucket|size/upload/64KiB|keys/memory/100k-zipf)`)
	scenarios := slices.Concat(listTargetScenarios(), slices.DeleteFunc(listSweepScenarios(), func(sc scenario) bool { return !sweepSubset.MatchString(sc.name) }))
	if _, err := exec.LookPath("h2load"); err == nil {
		scenarios = append(scenarios, listH2loadScenarios()...)
	} else {
		t.Logf("skipping the http2 suite: %v", err)
	}
	for i := range scenarios {
		sc, w := &scenarios[i], &scenarios[i].workload
		w.keyCount, w.callerCount, w.limit, w.offeredRate = min(w.keyCount, 2), min(w.callerCount, 4), min(w.limit, 20), min(w.offeredRate, 1000)
		w.logLineCount = min(w.logLineCount, 10_000)
		sc.implementations = slices.DeleteFunc(slices.Clone(sc.implementations), func(impl implementation) bool { return impl.needsExternalProgram })
	}
	for _, r := range runScenarios(t.Context(), config, scenarios) {
		for _, impl := range r.implementations {
			switch {
			case r.runErrors[impl.name] != nil:
				t.Errorf("%s, %s: invalid run: %v", r.name, impl.name, r.runErrors[impl.name])
			case !(r.aggregateMetric(impl.name, metricThroughput) > 0 || r.aggregateMetric(impl.name, metricBytesPerKey) > 0):
				t.Errorf("%s, %s: samples are %v, expected a throughput or bytes per key", r.name, impl.name, r.samples[impl.name])
			case strings.HasPrefix(impl.name, "Weir") && r.aggregateMetric(impl.name, metricExcess) > 0:
				t.Errorf("%s, %s: admitted %v over the limit, expected 0", r.name, impl.name, r.aggregateMetric(impl.name, metricExcess))
			}
		}
	}

	t.Run("overload", func(t *testing.T) { testOverloadImplementations(t, config) })

	var out strings.Builder
	if err := runSoakTest(t.Context(), config, 100*time.Millisecond, &out); err != nil || !strings.Contains(out.String(), "inconclusive") {
		t.Errorf("soak: %v\n%s", err, &out)
	}

	// The gateway still responds with 200 during a Redis outage, so only
	// requireNoFailures detects the outage.
	err := runWithHarness(t.Context(), config, "outage", func(h *harness) {
		b := h.startBackend(storeRedis)
		g := h.startGateway("--listen", workload{limit: 100}.formatPolicy(), upstreamHTTP, b)
		b.nodes[0].Kill()
		if allowed, err := (endpoint{addr: g.addr, protocol: proxyProtocol}).dialHTTP1(h)(formatKey(0)); !allowed {
			t.Errorf("request refused during the outage (error %v), expected an admission", err)
		}
		g.requireNoFailures()
	})
	if err == nil || !strings.Contains(err.Error(), "store") {
		t.Errorf("error after a Redis outage = %v, expected a store failure", err)
	}
}

func TestLocalFallbackInvalidatesRun(t *testing.T) {
	withoutRedis := newLibraryImplementation("Weir", func(h *harness, w workload, b redisBackend) requestFunc {
		send := startWeir(h, w, b)
		b.nodes[0].Kill()
		return send
	})
	results := runScenarios(t.Context(), newTestConfig(), []scenario{{
		"outage", workload{store: storeRedis, keyCount: 1, callerCount: 1}, []implementation{withoutRedis}, []target{newMinThroughputTarget(1, withoutRedis)},
	}})
	var out strings.Builder
	failureCount := printReport(&out, results)
	if failureCount != 1 || !strings.Contains(out.String(), errDegraded.Error()) || !strings.Contains(out.String(), string(statusInvalid)) {
		t.Errorf("failure count = %d, expected 1 invalid run caused by the fallback; report:\n%s", failureCount, &out)
	}
}

func TestMeasureExcessCountsAdmissionsOverLimit(t *testing.T) {
	var actual float64
	err := runWithHarness(t.Context(), newTestConfig(), "over-admitting", func(h *harness) {
		actual = h.measureExcess(func(_ *harness, w workload, _ redisBackend) instance {
			counts := make([]atomic.Int64, w.keyCount)
			return newLibraryInstance(func(key string) (bool, error) { return counts[parseKeyNumber(key)].Add(1) <= w.limit+1, nil })
		}, workload{keyCount: 3, callerCount: 4}, redisBackend{})
	})
	if actual != 3 || err != nil {
		t.Errorf("excess = %v, error = %v; expected 3 (1 for each key) and no error", actual, err)
	}
}

func TestEachImplementationIsSampledOncePerRound(t *testing.T) {
	var order string
	newStub := func(name string, roundsUntilFailure int) implementation {
		return implementation{name: name, runBenchmark: func(h *harness, _ workload) {
			h.sampleEachRound(func(h *harness, _ sample) {
				if roundsUntilFailure--; roundsUntilFailure < 0 {
					h.Fatalf("injected failure")
				}
				order += name
			})
		}}
	}
	config := newTestConfig()
	config.roundCount = 3
	result := runScenario(t.Context(), config, scenario{implementations: []implementation{
		newStub("a", 3), newStub("b", 2), newStub("c", 3),
	}})
	sortLetters := func(round string) string { return string(slices.Sorted(slices.Values([]byte(round)))) }
	if sortLetters(order[:3])+sortLetters(order[3:6])+sortLetters(order[6:]) != "abc"+"abc"+"ac" ||
		len(result.samples["a"]) != 3 || result.runErrors["a"] != nil || result.runErrors["b"] == nil {
		t.Errorf("order %s, samples %v, errors %v; expected the rounds abc, abc, ac and an error for b only", order, result.samples, result.runErrors)
	}
}

func TestOpenLoopLatencyIncludesQueueingDelay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stall := time.Second
		send := func(string) (bool, error) {
			time.Sleep(stall)
			stall = 0
			return true, nil
		}
		_, latencies := runSchedule(func(deadline time.Time) { time.Sleep(time.Until(deadline)) }, []requestFunc{send}, formatKey, 100, time.Second)
		if actual := computePercentile(latencies, 50); len(latencies) != 100 || actual != 510*time.Millisecond {
			t.Errorf("%d latencies with median %v, expected 100 with median 510ms", len(latencies), actual)
		}
	})
}

func TestEvaluateTarget(t *testing.T) {
	newStub := func(name string) implementation { return implementation{name: name} }
	candidate, slow, fast, invalid := newStub("candidate"), newStub("slow"), newStub("fast"), newStub("invalid")
	r := scenarioResult{
		samples: map[string][]sample{
			// Throughput halves in each round, and the second sample of "fast" is an outlier.
			"candidate": {
				{metricThroughput: 800, metricP99: 2},
				{metricThroughput: 400, metricP99: 2, metricExcess: 1},
				{metricThroughput: 200, metricP99: 2, metricExcess: 0},
			},
			"slow":    {{metricThroughput: 100, metricP99: 8}, {metricThroughput: 50, metricP99: 8}, {metricThroughput: 25, metricP99: 8}},
			"fast":    {{metricThroughput: 200, metricP99: 1}, {metricThroughput: 10, metricP99: 1}, {metricThroughput: 50, metricP99: 1}},
			"invalid": {{metricThroughput: 1}},
		},
		runErrors: map[string]error{"invalid": errors.New("timeout")},
	}
	for _, tc := range []struct {
		target
		expected targetStatus
	}{
		{newMinThroughputTarget(4, candidate, slow, fast), statusMet},
		{newMinThroughputTarget(5, candidate, slow, fast), statusMissed},
		{newMaxTarget(1, candidate, metricP99, slow), statusMet},
		{newMaxTarget(1, candidate, metricP99, slow, fast), statusMissed},
		{newMaxTarget(0.5, candidate, metricExcess), statusMissed},
		{newMinThroughputTarget(1, candidate, invalid), statusInvalid},
		{newMinThroughputTarget(1, candidate, slow, newStub("absent")), statusNotRun},
	} {
		if measured, actual := r.evaluateTarget(tc.target); actual != tc.expected {
			t.Errorf("%v: status %s at %v, expected %s", tc.target, actual, measured, tc.expected)
		}
	}
}

func TestComputeTrendDetectsGrowth(t *testing.T) {
	for expected, samples := range map[bool][]float64{
		true:  {10, 40, 50, 52, 49, 70, 51, 53},
		false: {40, 43, 46, 49, 52, 55, 58, 61},
	} {
		if _, _, actual := (gauge{samples: samples}).computeTrend(); actual != expected {
			t.Errorf("%v: stable = %v, expected %v", samples, actual, expected)
		}
	}
}
