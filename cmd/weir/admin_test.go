package main_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
)

var adminTokenEnv = []string{"WEIR_ADMIN_TOKEN=sesame"}

// runCommand runs weir with args against n, and returns its combined output and exit code.
func (n *node) runCommand(env []string, args ...string) (string, int) {
	p := startProcess(n.t, env, append(args, "--admin", n.adminURL)...)
	exitCode := p.waitForExit()
	return p.readStdout() + p.readStderr(), exitCode
}

func (n *node) mustRunCommand(args ...string) string {
	n.t.Helper()
	output, exitCode := n.runCommand(adminTokenEnv, args...)
	if exitCode != 0 {
		n.t.Fatalf("weir %s: %s", strings.Join(args, " "), output)
	}
	return output
}

func TestAdminCommandsAffectAllNodes(t *testing.T) {
	t.Parallel()
	redis := redistest.Start(t)
	args := []string{"--redis", redis.URL(), "--upstream", startBackend(t, "app").url, "--config", writePolicyFile(t, `
store: {timeout: 10s}
limits: {api: {key: headers.X-Key, rate: 2/h, on_exceeded: {ban: 1h}}}`)}
	nodes := startCluster(t, 2, adminTokenEnv, args...)
	localNode, remoteNode := nodes[0], nodes[1]
	// The tests of package overrides check the replication delay, on a fake clock.
	waitForStatus := func(n *node, expected int) {
		t.Helper()
		testutil.WaitUntil(t, "the change to reach the other node", func() bool {
			return strings.HasPrefix(n.mustRunCommand("explain", "GET", "/", "-H", "X-Key: hunter2"), "Allowed") == (expected == 200) &&
				n.getProxy("/", "X-Key", "hunter2").status == expected
		})
	}
	sendConcurrently(6, func(i int) httpResult { return nodes.selectNode(i).getProxy("/", "X-Key", "hunter2") }).assertEqual(t, statusCounts{200: 2, 429: 4})

	var digest string
	testutil.WaitUntil(t, "top to sum both nodes", func() bool {
		row := strings.Fields(localNode.mustRunCommand("top", "api", "--refused"))
		digest = row[len(row)-1]
		return strings.Join(row[4:len(row)-1], " ") == "6 4 api"
	})
	assertContains(t, localNode.mustRunCommand("explain", "GET", "/", "-H", "x-key: hunter2"), "banned for")
	testutil.AssertEqual(t, "healthy nodes", strings.Count(localNode.mustRunCommand("status"), "redis, healthy"), 2)

	localNode.mustRunCommand("reset", "api", digest, "--reason", "a mistake")
	waitForStatus(remoteNode, 200)
	assertContains(t, localNode.waitForLog("key reset"), "a mistake")

	assertContains(t, localNode.mustRunCommand("override", "set", "api", "hunter2", "--rate", "0", "--for", "1h", "--reason", "abuse"), digest)
	waitForStatus(remoteNode, 429)
	assertContains(t, remoteNode.waitForLog("override set"), "abuse")
	assertContains(t, remoteNode.mustRunCommand("override", "list", "--json"), `"reason": "abuse"`)

	redis.Kill()
	if output, exitCode := localNode.runCommand(adminTokenEnv, "mode", "api", "off"); exitCode == 0 || !strings.Contains(output, "could not be stored") {
		t.Errorf("with Redis down: exit code %d and output %s, expected a store error", exitCode, output)
	}
	testutil.AssertEqual(t, "status of the blocked key during the outage", remoteNode.getProxy("/", "X-Key", "hunter2").status, 429)
	redis.Restart()
	testutil.WaitUntil(t, "the override to be rewritten to an empty Redis", func() bool {
		keys, _ := redis.Do("KEYS", "*controls").AsStrSlice()
		return len(keys) == 1
	})
	newNode := startNodeWithEnv(t, adminTokenEnv, args...)
	testutil.AssertEqual(t, "a new node's first response", newNode.getProxy("/", "X-Key", "hunter2").status, 429)

	newNode.mustRunCommand("mode", "api", "shadow", "--for", "1h")
	newNode.mustRunCommand("override", "clear", "api", digest)
	testutil.WaitUntil(t, "status to report the mode", func() bool { return strings.Contains(remoteNode.mustRunCommand("status"), "shadow") })
	testutil.AssertEqual(t, "status in shadow mode", remoteNode.getProxy("/", "X-Key", "hunter2").status, 200)
	for _, n := range nodes {
		testutil.AssertEqual(t, "log lines with the plaintext key", len(n.findLogLines("hunter2")), 0)
	}
}

func TestAdminAPIAuthorizationAndValidation(t *testing.T) {
	t.Parallel()
	n := startNodeWithEnv(t, adminTokenEnv, "--upstream", startBackend(t, "app").url, "--rate", "5/min")
	for path, expected := range map[string]int{"/healthz": 200, "/readyz": 200, "/metrics": 200, "/": 401, "/app.js": 401, "/v1/status": 401, "/v1/top": 401} {
		testutil.AssertEqual(t, path, n.getAdmin(path).status, expected)
	}
	output, _ := n.runCommand(nil, "status")
	assertContains(t, output, "set WEIR_ADMIN_TOKEN")

	for body, expected := range map[string]string{
		`{`:                                    "invalid JSON body",
		`{"limt":"x"}`:                         `unknown field \"limt\"`,
		`{"limit":"per-clint"}`:                `did you mean \"per-client\"`,
		`{"limit":"per-client","key":["me"]}`:  "not one client's address",
		`{"limit":"per-client","key":["::1"]}`: "must expire",
		`{"limit":"` + strings.Repeat("x", 2<<20): "larger than 1 MiB",
	} {
		assertContains(t, sendRequest(t, http1Client, http.MethodPost, n.adminURL+"/v1/overrides", body, "Authorization", "Bearer sesame").body, expected)
	}
	concurrencyNode := startNodeWithEnv(t, adminTokenEnv, "--upstream", startBackend(t, "app").url, "--config", writePolicyFile(t, "limits: {slots: {concurrent: 1}}"))
	output, _ = concurrencyNode.runCommand(adminTokenEnv, "reset", "slots", "192.0.2.1")
	assertContains(t, output, "no rate to reset")
	output, exitCode := n.runCommand(adminTokenEnv, "override", "clear", "per-client", "192.0.2.1")
	testutil.AssertEqual(t, "exit code for clearing a missing override", exitCode, 1)
	assertContains(t, output, "nothing to clear")
}

func TestAdminFlagAcceptsListenAddress(t *testing.T) {
	t.Parallel()
	n := startNode(t, "--upstream", startBackend(t, "app").url, "--rate", "5/min")
	port := strings.TrimPrefix(n.adminURL, "http://127.0.0.1:")
	for _, address := range []string{port, ":" + port, "127.0.0.1:" + port, n.adminURL + "/"} {
		testutil.AssertEqual(t, "the exit code with --admin "+address, startProcess(t, nil, "status", "--admin", address).waitForExit(), 0)
	}
	p := startProcess(t, nil, "status", "--admin", "")
	testutil.AssertEqual(t, "the exit code with no address", p.waitForExit(), 1)
	assertContains(t, p.readStderr(), `--admin: "" is not a URL`)
}
