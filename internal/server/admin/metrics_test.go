package admin

import (
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/transport/netaddr"
)

func TestMetricsAreExportedAndDocumented(t *testing.T) {
	file := testutil.Must(compiler.Parse("weir.yaml", []byte(`limits: {per-client: {rate: 2/h}, backend: {key: global, concurrent: adaptive}}`)))
	e := engine.New(file.Policy, testutil.Must(weir.New()), testutil.DiscardLogger)
	m := NewMetrics("v1.2.3")
	m.AddEngine(e)
	m.AddProxy(func() ProxyStats { return ProxyStats{UpstreamErrors: map[string]uint64{"connect": 0}} })
	m.AddEnvoy(func() map[string]EnvoyRuleStats {
		return map[string]EnvoyRuleStats{"edge": {WithinLimit: 3, OverLimit: 1}}
	})

	for range 3 {
		request := &policy.StaticRequest{HTTPMethod: http.MethodGet, RawPath: "/"}
		request.Address, _ = netaddr.Parse("192.0.2.1")
		e.Decide(t.Context(), request).Finish()
	}
	m.ObserveStore(7, 2*time.Millisecond)
	m.ObserveReload(false)

	response := httptest.NewRecorder()
	New(Options{Metrics: m}).ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	text := response.Body.String()
	for _, expected := range []string{
		`weir_requests_total{outcome="allowed"} 2`,
		`weir_limit_requests_total{limit="per-client",outcome="refused"} 1`,
		`weir_adaptive_limit{limit="backend"} 100000`,
		`weir_adaptive_controllers{limit="backend",state="reduced"} 0`,
		`weir_queue_wait_seconds_bucket{limit="backend",le="0.25"} 0`,
		`weir_store_batch_size_sum 7`,
		`weir_store_call_duration_seconds_bucket{le="0.001"} 0`,
		`weir_store_call_duration_seconds_bucket{le="0.0025"} 1`,
		`weir_store_degraded 0`,
		`weir_policy_reloads_total{result="success"} 0`,
		`weir_policy_last_reload_successful 0`,
		`weir_proxy_upstream_errors_total{cause="connect"} 0`,
		`weir_envoy_descriptors_total{outcome="within_limit",rule="edge"} 3`,
		`weir_envoy_descriptors_total{outcome="over_limit",rule="edge"} 1`,
		`weir_build_info{version="v1.2.3"} 1`,
	} {
		if !strings.Contains(text, "\n"+expected+"\n") {
			t.Errorf("expected /metrics to contain %s", expected)
		}
	}

	documentation := testutil.Must(os.ReadFile("../../../docs/operations.md"))
	for _, match := range regexp.MustCompile(`# TYPE (weir_\w+)`).FindAllStringSubmatch(text, -1) {
		if !strings.Contains(string(documentation), "`"+match[1]+"`") {
			t.Errorf("expected docs/operations.md to mention %s", match[1])
		}
	}
}
