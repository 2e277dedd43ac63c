package main_test

import (
	"strings"
	"testing"

	"github.com/weir/weir/internal/testutil"
)

func TestStatusTopAndMetricsShowShedRequests(t *testing.T) {
	t.Parallel()
	backend := startBackend(t, "app")
	n := startNodeWithEnv(t, adminTokenEnv, "--upstream", backend.url, "--config", writePolicyFile(t, `
attributes: {tenant: {from: headers.X-Tenant, show: true}}
limits: {backend: {key: global, concurrent: {adaptive: {max: 1}}, queue: {timeout: 1ms, fair_by: tenant}}}`))
	backend.blockRequests(t, 1, func(int) httpResult { return n.getProxy("/", "X-Block", "1") })
	for _, tenant := range []string{"acme", "globex", "acme"} {
		testutil.AssertEqual(t, "status", n.getProxy("/", "X-Tenant", tenant).status, 503)
	}
	getOutput := func(args ...string) string { return strings.Join(strings.Fields(n.mustRunCommand(args...)), " ") }
	testutil.AssertEqual(t, "top", getOutput("top", "--shed"), "SHED LIMIT FAIR-BY 2 backend acme 1 backend globex")
	assertContains(t, getOutput("status"), " max 1 - 0 - 3")
	testutil.AssertEqual(t, "shed", n.readMetric(`weir_queue_shed_total{cause="timeout",limit="backend",priority="normal"}`), 3)
	testutil.AssertEqual(t, "in flight", n.readMetric(`weir_adaptive_in_flight{limit="backend"}`), 1)
	testutil.AssertEqual(t, "limit", n.readMetric(`weir_adaptive_limit{limit="backend"}`), 1)
	testutil.AssertEqual(t, "controllers", n.readMetric(`weir_adaptive_controllers{limit="backend",state="at_max"}`), 1)
}
