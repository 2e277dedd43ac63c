package main

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/testutil/overloadsim"
)

// newBurstWorkload returns requestCount simultaneous requests to a backend in state. The
// client timeout is long enough that a loaded machine does not change the result.
func newBurstWorkload(requestCount int, state overloadsim.BackendState) overloadWorkload {
	return overloadWorkload{
		Scenario: &overloadsim.Scenario{
			Name: "burst", WorkerCount: 4, Latency: 2 * time.Millisecond, IsHealthy: true,
			Phases:     []overloadsim.Phase{{Duration: time.Millisecond, Load: 1e-6, InitialBurst: requestCount, Backend: state, IsMeasured: true}},
			NodeShares: []float64{1}, Tenants: []overloadsim.Tenant{{Name: "all", Share: 1, Weight: 1}}, ClientTimeout: 4 * waitTimeout,
		},
		getFixedLimit: func() int { return requestCount },
	}
}

// testOverloadImplementations sends a burst that is within every initial limit through each
// implementation, with one tenant and with streams of several.
func testOverloadImplementations(t *testing.T, config runConfig) {
	state := overloadsim.BackendState{WorkerCount: 4}
	oneTenant, manyTenants := newBurstWorkload(10, state), newBurstWorkload(10, state)
	for _, sc := range listOverloadScenarios() {
		if tenants := sc.workload.overload.Tenants; len(tenants) > 1 {
			manyTenants.Tenants, manyTenants.Phases[0].HasStreams = tenants, true
		}
	}
	if len(manyTenants.Tenants) == 1 {
		t.Fatal("no scenario has several tenants, expected one")
	}
	for _, w := range []overloadWorkload{oneTenant, manyTenants} {
		r := runOverloadScenario(t.Context(), config, newOverloadScenario(w))
		for _, impl := range r.implementations {
			if goodput := r.aggregateMetric(impl.name, metricGoodput); goodput != 100 || r.runErrors[impl.name] != nil {
				t.Errorf("%s, %d tenants: goodput = %v%%, error = %v; expected 100%% and no error", impl.name, len(w.Tenants), goodput, r.runErrors[impl.name])
			}
		}
	}
}

func TestBridgeClassifiesResponses(t *testing.T) {
	healthy := overloadsim.BackendState{WorkerCount: 4}
	respondWith := func(status int) func(http.Handler, http.ResponseWriter, *http.Request) {
		return func(proxy http.Handler, w http.ResponseWriter, r *http.Request) {
			if r.Header.Get(requestIDHeader) == "1" {
				w.WriteHeader(status)
			} else {
				proxy.ServeHTTP(w, r)
			}
		}
	}
	replaceResponse := func(proxy http.Handler, w http.ResponseWriter, r *http.Request) {
		proxy.ServeHTTP(httptest.NewRecorder(), r)
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	for _, tc := range []struct {
		name          string
		state         overloadsim.BackendState
		serve         func(http.Handler, http.ResponseWriter, *http.Request)
		expected      [3]float64 // goodput, refused and failed
		expectedError string
	}{
		{"a refusal", healthy, respondWith(http.StatusServiceUnavailable), [3]float64{75, 25, 0}, ""},
		{"the backend's 503", overloadsim.BackendState{RejectsAll: true}, respondWith(http.StatusTooManyRequests), [3]float64{0, 25, 75}, ""},
		{"a success without the backend", healthy, respondWith(http.StatusOK), [3]float64{}, "not forwarded received status 200"},
		{"a lost success", healthy, replaceResponse, [3]float64{}, "a forwarded request received status 503"},
	} {
		impl := newOverloadImplementation("stub", func(h *harness, _ overloadWorkload, upstreamAddr string) string {
			proxy := newReverseProxy(upstreamAddr)
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { tc.serve(proxy, w, r) }))
			h.Cleanup(server.Close)
			return server.Listener.Addr().String()
		})
		r := runOverloadScenario(t.Context(), newTestConfig(), scenario{workload: workload{overload: newBurstWorkload(4, tc.state)}, implementations: []implementation{impl}})
		actual := [3]float64{r.aggregateMetric("stub", metricGoodput), r.aggregateMetric("stub", metricRefusedPercent), r.aggregateMetric("stub", metricFailedPercent)}
		if err := r.runErrors["stub"]; tc.expectedError != "" {
			if err == nil || !strings.Contains(err.Error(), tc.expectedError) {
				t.Errorf("%s: error = %v, expected %q", tc.name, err, tc.expectedError)
			}
		} else if err != nil || actual != tc.expected {
			t.Errorf("%s: goodput, refused and failed = %v, error = %v; expected %v and no error", tc.name, actual, err, tc.expected)
		}
	}
}

func TestOverloadSuiteHasEveryScenarioOnce(t *testing.T) {
	var actual, expected []string
	for _, sc := range listOverloadScenarios() {
		actual = append(actual, sc.workload.overload.Name)
	}
	for _, s := range overloadsim.ListScenarios(overloadsim.Backend{WorkerCount: 1000, Latency: time.Second}, 0) {
		expected = append(expected, s.Name)
	}
	if slices.Sort(expected); !slices.Equal(actual, expected) {
		t.Errorf("scenarios = %v, expected %v", actual, expected)
	}
}

func TestBestFixedLimitServesTheLargestBurst(t *testing.T) {
	state := overloadsim.BackendState{WorkerCount: 4}
	if actual := findBestFixedLimit([]*overloadsim.Scenario{newBurstWorkload(5, state).Scenario, newBurstWorkload(9, state).Scenario}); actual != 9 {
		t.Errorf("limit = %d, expected 9, the lowest that refuses nothing", actual)
	}
}

func TestWorstScenariosAreComparedPerPeer(t *testing.T) {
	implementations := []implementation{weirAdaptive, {name: "far"}, {name: "near"}, {name: "broken"}}
	newResult := func(name string, goodputs ...float64) scenarioResult {
		r := scenarioResult{
			name: name, workload: workload{overload: overloadWorkload{Scenario: new(overloadsim.Scenario)}}, implementations: implementations,
			samples: map[string][]sample{}, runErrors: map[string]error{"broken": errors.New("timeout")},
		}
		for i, goodput := range goodputs {
			r.samples[implementations[i].name] = []sample{{metricGoodput: goodput}}
		}
		return r
	}
	var out strings.Builder
	if missedCount := printWorstScenarios(&out, []scenarioResult{newResult("a", 90, 100, 85, 0), newResult("b", 99, 80, 101, 0)}); missedCount != 1 {
		t.Errorf("missed count = %d, expected 1", missedCount)
	}
	report := regexp.MustCompile(` +`).ReplaceAllString(out.String(), " ")
	for _, expected := range []string{"| Weir | a | 10 |", "| far | b | 20 | 0.5 | met |", "| near | a | 15 | 0.667 | **missed** |", "| broken | a | 100 | 0.1 | **invalid** |"} {
		if !strings.Contains(report, expected) {
			t.Errorf("the report lacks %q:\n%s", expected, report)
		}
	}
}
