package main_test

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
)

// longStoreTimeout prevents CPU contention on the test host from causing a store outage.
const longStoreTimeout = "store: {timeout: 20s}\n"

func TestTwoNodesAdmitExactlyTheLimit(t *testing.T) {
	t.Parallel()
	algorithms := []string{"token_bucket", "fixed_window", "sliding_window_counter", "sliding_window_log"}
	text := longStoreTimeout + "limits:\n"
	for _, name := range algorithms {
		text += fmt.Sprintf("  %s: {when: {path: /%[1]s}, algorithm: %[1]s, rate: 200/365d}\n", name)
	}
	b := startBackend(t, "")
	nodes := startCluster(t, 2, nil, "--config", writePolicyFile(t, text), "--upstream", b.url, "--redis", redistest.Start(t).URL())
	for _, name := range algorithms {
		t.Run(name, func(t *testing.T) {
			sendConcurrently(600, func(i int) httpResult { return nodes.selectNode(i).getProxy("/" + name) }).assertEqual(t, statusCounts{200: 200, 429: 400})
			testutil.AssertEqual(t, "requests at the backend", b.requestCount.Swap(0), 200)
			testutil.AssertEqual(t, "allowed in the metrics", nodes.sumOutcomes(name, "allowed"), 200)
		})
	}
	for _, series := range []string{"weir_store_batch_size_sum", "weir_store_call_duration_seconds_sum"} {
		if nodes[0].readMetric(series) == 0 {
			t.Errorf("%s is 0, expected a positive value", series)
		}
	}
}

func TestThreeNodesOnRedisCluster(t *testing.T) {
	t.Parallel()
	b := startBackend(t, "")
	nodes := startCluster(t, 3, nil, "--upstream", b.url, "--redis", redistest.StartCluster(t, 3, 0).URL(), "--config", writePolicyFile(t, longStoreTimeout+`
limits:
  per-user: {key: headers.X-User, rate: 10/365d}
  all-users: {key: global, rate: 250/365d}`))
	var allowedCounts [40]atomic.Int64
	sendForTwentyUsers := func(firstUser int) statusCounts {
		return sendConcurrently(20*30, func(i int) httpResult {
			user := firstUser + i/30
			result := nodes.selectNode(i).getProxy("/", "X-User", strconv.Itoa(user))
			if result.status == http.StatusOK {
				allowedCounts[user].Add(1)
			}
			return result
		})
	}
	sendForTwentyUsers(0).assertEqual(t, statusCounts{200: 200, 429: 400}) // the limit "per-user" refuses
	sendForTwentyUsers(20).assertEqual(t, statusCounts{200: 50, 429: 550}) // the limit "all-users" refuses
	for user := range allowedCounts {
		if n := allowedCounts[user].Load(); n > 10 {
			t.Errorf("user %d was allowed %d times, expected at most 10", user, n)
		}
	}
	testutil.AssertEqual(t, "requests at the backend", b.requestCount.Load(), 250)
}

func TestConcurrentFailedLoginsAreLimited(t *testing.T) {
	t.Parallel()
	b := startBackend(t, "")
	nodes := startCluster(t, 2, nil, "--upstream", b.url, "--redis", redistest.Start(t).URL(), "--config", writePolicyFile(t, longStoreTimeout+`
limits:
  failed-logins: {when: {path: /login}, rate: 5/h, algorithm: sliding_window_log, count: {status: [401]}}`))
	sendConcurrently(50, func(i int) httpResult {
		return sendRequest(t, http1Client, http.MethodPost, nodes.selectNode(i).url+"/login", "password=wrong")
	}).assertEqual(t, statusCounts{401: 5, 429: 45})
	testutil.AssertEqual(t, "requests at the backend", b.requestCount.Load(), 5)
}

const (
	outageStartMessage = "store is failing"
	outageEndMessage   = "store is back"
)

func TestFailurePolicyDuringRedisOutage(t *testing.T) {
	t.Parallel()
	for onFailure, expected := range map[string]statusCounts{
		"local":  {200: 10, 429: 30}, // each of the 2 nodes admits the limit of 5
		"open":   {200: 40},
		"closed": {503: 40},
	} {
		t.Run(onFailure, func(t *testing.T) {
			t.Parallel()
			redis := redistest.Start(t)
			nodes := startCluster(t, 2, nil, "--upstream", startBackend(t, "").url, "--redis", redis.URL(), "--config", writePolicyFile(t,
				"store: {timeout: 2s, on_failure: "+onFailure+"}\nlimits: {per-user: {key: query.user, rate: 5/day}}"))
			sendFortyRequests := func(user string) statusCounts {
				return sendConcurrently(40, func(i int) httpResult { return nodes.selectNode(i).getProxy("/?user=" + user) })
			}
			sendFortyRequests("before").assertEqual(t, statusCounts{200: 5, 429: 35})

			redis.Kill()
			sendFortyRequests("during").assertEqual(t, expected)
			for _, n := range nodes {
				assertContains(t, n.waitForLog(outageStartMessage), `"on_failure":"`+onFailure+`"`)
				testutil.AssertEqual(t, "degraded", n.readMetric("weir_store_degraded"), 1)
				testutil.AssertEqual(t, "/readyz", n.getAdmin("/readyz").status, 200)
			}

			redis.Restart()
			for _, n := range nodes {
				testutil.WaitUntil(t, "the outage to end", func() bool { return n.readMetric("weir_store_degraded") == 0 })
				testutil.AssertEqual(t, "outage start log lines", len(n.findLogLines(outageStartMessage)), 1)
				testutil.AssertEqual(t, "outage end log lines", len(n.findLogLines(outageEndMessage)), 1)
			}
			sendFortyRequests("after").assertEqual(t, statusCounts{200: 5, 429: 35})
		})
	}
}

func TestStartsWithoutRedis(t *testing.T) {
	t.Parallel()
	redis := redistest.Start(t)
	redis.Kill()
	n := startNode(t, "--upstream", startBackend(t, "").url, "--rate=5/day", "--redis", redis.URL())
	testutil.AssertEqual(t, "/readyz", n.getAdmin("/readyz").status, 200)
	testutil.AssertEqual(t, "status", n.getProxy("/").status, 200)
	n.waitForLog(outageStartMessage)
	redis.Restart()
	n.waitForLog(outageEndMessage)
}

func TestWrongRedisPasswordIsAnError(t *testing.T) {
	t.Parallel()
	redis := redistest.Start(t, "--requirepass", "right")
	p := startProcess(t, nil, "serve", "--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0", "--config", writePolicyFile(t, longStoreTimeout),
		"--upstream", startBackend(t, "").url, "--redis", "redis://:s3cret@"+redis.Addr)
	testutil.AssertEqual(t, "exit code", p.waitForExit(), 1)
	assertContains(t, p.readStderr(), "password")
	testutil.AssertEqual(t, "stderr contains the password", strings.Contains(p.readStderr(), "s3cret"), false)
}

func TestStoreSettingsAreApplied(t *testing.T) {
	t.Parallel()
	redis := redistest.Start(t)
	n := startNode(t, "--upstream", startBackend(t, "").url, "--rate=5/day", "--redis", redis.URL(),
		"--config", writePolicyFile(t, "store: {timeout: 20s, prefix: staging, clock: caller}"))
	testutil.AssertEqual(t, "status", n.getProxy("/").status, 200)
	key, err := redis.Do("RANDOMKEY").ToString()
	testutil.AssertNoError(t, err)
	assertContains(t, key, "staging")
	stats, err := redis.Do("INFO", "commandstats").ToString()
	testutil.AssertNoError(t, err)
	testutil.AssertEqual(t, "Redis received TIME", strings.Contains(stats, "cmdstat_time"), false)
}

func TestSecretsDoNotLeakToLogsMetricsOrRedis(t *testing.T) {
	t.Parallel()
	const secret = "s3cret"
	redis := redistest.Start(t, "--requirepass", secret+"-redis", "--rdbcompression", "no")
	n := startNode(t, "--upstream", startBackend(t, "").url, "--redis", "redis://:"+secret+"-redis@"+redis.Addr, "--config", writePolicyFile(t, `
store: {timeout: 2s}
access_log: true
limits:
  by-token: {key: headers.Authorization, rate: 2/day, on_exceeded: {ban: 1h}}
  by-cookie: {key: cookies.session, concurrent: 5}
  by-query: {key: query.key, rate: 5/day, algorithm: sliding_window_log}
  by-body: {key: body.password, rate: 5/day}`))
	sendSecrets := func(query string) httpResult {
		return sendRequest(t, http1Client, http.MethodPost, n.url+"/?key="+secret+query, `{"password":"`+secret+`"}`,
			"Authorization", "Bearer "+secret, "Cookie", "session="+secret, "Content-Type", "application/json")
	}
	sendConcurrently(4, func(int) httpResult { return sendSecrets("") }).assertEqual(t, statusCounts{200: 2, 429: 2})
	ambiguous := sendSecrets("&key=other")
	testutil.AssertEqual(t, "status for two keys", ambiguous.status, 400)

	keys, err := redis.Do("KEYS", "*").AsStrSlice()
	testutil.AssertNoError(t, err)
	if len(keys) < 3 {
		t.Errorf("Redis has the keys %q, expected at least 3", keys)
	}
	storedText := strings.Join(keys, "\n")
	for _, key := range keys {
		value, _ := redis.Do("DUMP", key).ToString() // a lease key may have been deleted since KEYS
		storedText += value
	}
	redis.Kill()
	// Retry, because the denial cache briefly refuses this key without calling Redis.
	testutil.WaitUntil(t, "the outage to be logged", func() bool {
		sendSecrets("")
		return len(n.findLogLines(outageStartMessage)) > 0
	})
	metrics := n.getAdmin("/metrics").body
	n.sendSignal(syscall.SIGTERM)
	testutil.AssertEqual(t, "exit code", n.waitForExit(), 0)

	assertContains(t, n.readStdout(), `"refused_by":"by-token"`)
	for location, text := range map[string]string{"Redis": storedText, "the metrics": metrics, "the log": n.readStderr(), "the access log": n.readStdout(), "an error": ambiguous.body} {
		if strings.Contains(text, secret) {
			t.Errorf("a secret is in %s:\n%s", location, text)
		}
	}
}
