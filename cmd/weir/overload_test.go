package main_test

import (
	"testing"

	"github.com/weir/weir/internal/testutil"
)

func TestAdaptiveFlag(t *testing.T) {
	t.Parallel()
	b := startBackend(t, "app")
	for _, test := range []struct {
		args     []string
		expected statusCounts
	}{
		{nil, statusCounts{200: 5}},
		{[]string{"--rate", "3/day"}, statusCounts{200: 3, 429: 2}},
		{[]string{"--config", writePolicyFile(t, "limits: {daily: {rate: 2/day}}")}, statusCounts{200: 2, 429: 3}},
	} {
		n := startNodeWithEnv(t, adminTokenEnv, append(test.args, "--upstream", b.url, "--adaptive")...)
		sendConcurrently(5, func(int) httpResult { return n.getProxy("/") }).assertEqual(t, test.expected)
		assertContains(t, n.mustRunCommand("explain", "GET", "/"), "queue     normal priority, weight 1, shared by ip\n  adaptive ")
	}
}

func TestAdaptiveLimitShedsUntilOverridden(t *testing.T) {
	t.Parallel()
	b := startBackend(t, "app")
	n := startNodeWithEnv(t, adminTokenEnv, "--upstream", b.url, "--config", writePolicyFile(t, `
limits:
  backend:
    concurrent: {adaptive: {max: 1}}
    queue: {timeout: 10ms, priority: {by: route, /checkout: high, default: low}, weight: {by: method, GET: 2.5, default: 1}}`))
	releaseRequests := b.blockRequests(t, 1, func(int) httpResult { return n.getProxy("/", "X-Block", "1") })
	testutil.AssertEqual(t, "status", n.getProxy("/").status, 503)
	explanation := n.mustRunCommand("explain", "GET", "/checkout")
	assertContains(t, explanation, "high priority, weight 2.5")
	assertContains(t, explanation, "0 of 1 left, the request would wait in the queue")

	output, _ := n.runCommand(adminTokenEnv, "override", "set", "backend", "global", "--for=1h", "--rate", "5/s")
	assertContains(t, output, "backend has no rate per s to replace")
	n.mustRunCommand("override", "set", "backend", "global", "--for=1h", "--concurrent", "5")
	testutil.AssertEqual(t, "status under the override", n.getProxy("/").status, 200)
	releaseRequests().assertEqual(t, statusCounts{200: 1})
}
