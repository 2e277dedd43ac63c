package main_test

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weir/weir/internal/testutil"
)

func TestServeWithoutPolicyFile(t *testing.T) {
	t.Parallel()
	a, b, c := startBackend(t, "a"), startBackend(t, "b"), startBackend(t, "c")
	n := startNode(t, "--upstream", a.url+","+b.url, "--upstream", c.url, "--rate", "6/day", "--rate", "100/min")
	sendConcurrently(10, func(int) httpResult { return n.getProxy("/") }).assertEqual(t, statusCounts{200: 6, 429: 4})
	testutil.AssertEqual(t, "requests at each upstream", fmt.Sprint(a.requestCount.Load(), b.requestCount.Load(), c.requestCount.Load()), "2 2 2")
	assertContains(t, n.getProxy("/").body, `"limit":"per-client"`)
	n.waitForLog("limits are per node")
	testutil.AssertEqual(t, "/healthz", n.getAdmin("/healthz").status, 200)
	testutil.AssertEqual(t, "/readyz", n.getAdmin("/readyz").status, 200)
	testutil.AssertEqual(t, "allowed", n.readMetric(`weir_requests_total{outcome="allowed"}`), 6)
	testutil.AssertEqual(t, "refused", cluster{n}.sumOutcomes("per-client", "refused"), 5)
	testutil.AssertEqual(t, "connect errors", n.readMetric(`weir_proxy_upstream_errors_total{cause="connect"}`), 0)
	testutil.AssertEqual(t, "standard output", n.readStdout(), "")
}

func TestFlagOverridesEnvOverridesFile(t *testing.T) {
	t.Parallel()
	configVariable := "WEIR_CONFIG=" + writePolicyFile(t, "upstream: "+startBackend(t, "file").url+"\nlimits: {per-client: {rate: 10/h}}")
	variables := []string{configVariable, "WEIR_RATE=20/h", "WEIR_UPSTREAM=" + startBackend(t, "variable").url}
	for expected, n := range map[string]*node{
		"file 10":     startNodeWithEnv(t, []string{configVariable}),
		"variable 20": startNodeWithEnv(t, variables),
		"flag 30":     startNodeWithEnv(t, variables, "--rate=30/h", "--upstream", startBackend(t, "flag").url),
	} {
		for range 2 { // if the upstream lists were merged, the second request would reach another upstream
			result := n.getProxy("/")
			testutil.AssertEqual(t, "upstream and limit", result.body+" "+result.header.Get("X-RateLimit-Limit"), expected)
		}
	}
}

func TestRouteExample(t *testing.T) {
	t.Parallel()
	n := startNode(t, "--config=testdata/policies/route.yaml", "--upstream", startBackend(t, "orders").url)
	requestOrders := func(int) httpResult { return n.getProxy("/api/v1/orders", "X-API-Key", "one") }
	refusal := drainBucket(t, 100, 10, requestOrders)
	testutil.AssertEqual(t, "body", refusal.body, `{"error": "Too Many Requests", "retry_after_sec": 1}`)
	testutil.AssertEqual(t, "Retry-After", refusal.header.Get("Retry-After"), "1")
	testutil.AssertEqual(t, "response body for another key", n.getProxy("/api/v1/orders", "X-API-Key", "two").body, "orders")
	testutil.AssertEqual(t, "limit on another path", n.getProxy("/", "X-API-Key", "one").header.Get("X-RateLimit-Limit"), "")
	n.waitForLog("the client can choose freely")
}

// drainBucket calls request until the first 429, which it returns. It checks that at
// least capacity requests are allowed, and no more than capacity plus the refill.
func drainBucket(t *testing.T, capacity int, refillPerSecond float64, request func(i int) httpResult) httpResult {
	t.Helper()
	startTime := time.Now()
	sendConcurrently(capacity, request).assertEqual(t, statusCounts{200: capacity})
	for i := capacity; ; i++ {
		result := request(i)
		if result.status != http.StatusOK {
			testutil.AssertEqual(t, "status", result.status, 429)
			return result
		}
		if elapsed := time.Since(startTime); float64(i+1-capacity) > elapsed.Seconds()*refillPerSecond || elapsed > testutil.WaitTimeout {
			t.Fatalf("%d requests were allowed in %v, expected at most the capacity plus the refill", i+1, elapsed)
		}
	}
}

func TestAddressInUseErrorNamesFlag(t *testing.T) {
	t.Parallel()
	occupiedListener, err := net.Listen("tcp", "127.0.0.1:0")
	testutil.AssertNoError(t, err)
	defer occupiedListener.Close()
	p := startProcess(t, nil, "serve", "--upstream", startBackend(t, "").url, "--listen=127.0.0.1:0", "--admin-listen", occupiedListener.Addr().String())
	testutil.AssertEqual(t, "exit code", p.waitForExit(), 1)
	assertContains(t, p.readStderr(), "address already in use; choose another address with --admin-listen")
}

func TestMinimumHeapGoal(t *testing.T) {
	t.Parallel()
	const mib = 1 << 20
	upstream := startBackend(t, "").url
	for variable, bounds := range map[string][2]float64{
		"GOGC=":            {40 * mib, 56 * mib},
		"GOGC=100":         {0, 16 * mib},
		"GOMEMLIMIT=30MiB": {0, 30 * mib},
	} {
		heapGoal := startNodeWithEnv(t, []string{variable}, "--upstream", upstream).readMetric("go_memstats_next_gc_bytes")
		if heapGoal < bounds[0] || heapGoal > bounds[1] {
			t.Errorf("with %s the heap goal is %.1f MiB, expected %.0f to %.0f", variable, heapGoal/mib, bounds[0]/mib, bounds[1]/mib)
		}
	}
}

func TestUpstreamErrorLogIsThrottled(t *testing.T) {
	t.Parallel()
	failingUpstream, err := net.Listen("tcp", "127.0.0.1:0")
	testutil.AssertNoError(t, err)
	defer failingUpstream.Close()
	go func() {
		for conn, err := failingUpstream.Accept(); err == nil; conn, err = failingUpstream.Accept() {
			_ = conn.Close()
		}
	}()
	n := startNode(t, "--upstream", "http://"+failingUpstream.Addr().String())
	sendConcurrently(200, func(int) httpResult { return n.getProxy("/") }).assertEqual(t, statusCounts{502: 200})
	testutil.AssertEqual(t, "upstream errors", n.readMetric(`weir_proxy_upstream_errors_total{cause="response"}`), 200)
	n.sendSignal(syscall.SIGTERM)
	testutil.AssertEqual(t, "exit code", n.waitForExit(), 0)

	loggedCount, droppedCount := len(n.findLogLines(`"msg":"upstream failed"`)), 0
	for _, line := range n.findLogLines(`"message":"upstream failed"`) {
		var report struct{ Dropped int }
		testutil.AssertNoError(t, json.Unmarshal([]byte(line), &report))
		droppedCount += report.Dropped
	}
	if loggedCount > 50 || loggedCount+droppedCount != 200 {
		t.Errorf("%d failures were logged and %d dropped, expected at most 50 logged and 200 in total", loggedCount, droppedCount)
	}
}

func TestShutdown(t *testing.T) {
	t.Parallel()
	// startShutdown returns a node that received SIGTERM with one request in flight.
	startShutdown := func(t *testing.T, timeouts string) (n *node, releaseRequests func() statusCounts) {
		t.Parallel()
		b := startBackend(t, "")
		n = startNode(t, "--upstream", b.url, "--config", writePolicyFile(t, "timeouts: "+timeouts))
		releaseRequests = b.blockRequests(t, 1, func(int) httpResult { return n.getProxy("/", "X-Block", "yes") })
		n.sendSignal(syscall.SIGTERM)
		testutil.WaitUntil(t, "/readyz to fail", func() bool { return n.getAdmin("/readyz").status != 200 })
		return n, releaseRequests
	}
	t.Run("drains", func(t *testing.T) {
		n, releaseRequests := startShutdown(t, "{drain: 1h}")
		testutil.WaitUntil(t, "new connections to be refused", func() bool { return n.getProxy("/").status == 0 })
		testutil.AssertEqual(t, "/readyz", n.getAdmin("/readyz").status, 503)
		testutil.AssertEqual(t, "/healthz", n.getAdmin("/healthz").status, 200)
		releaseRequests().assertEqual(t, statusCounts{200: 1})
		testutil.AssertEqual(t, "exit code", n.waitForExit(), 0)
	})
	t.Run("accepts during the delay, and exits on a second signal", func(t *testing.T) {
		n, releaseRequests := startShutdown(t, "{shutdown_delay: 1h}")
		sendConcurrently(20, func(int) httpResult { return n.getProxy("/", "Connection", "close") }).assertEqual(t, statusCounts{200: 20})
		n.sendSignal(syscall.SIGTERM)
		testutil.AssertEqual(t, "exit code", n.waitForExit(), 1)
		releaseRequests().assertEqual(t, statusCounts{0: 1})
	})
	t.Run("aborts requests at the drain timeout", func(t *testing.T) {
		n, _ := startShutdown(t, "{shutdown_delay: 10ms, drain: 50ms}")
		testutil.AssertEqual(t, "exit code", n.waitForExit(), 0)
		n.waitForLog("exceeded timeouts.drain")
	})
}

func TestDemo(t *testing.T) {
	t.Parallel()
	p := startProcess(t, nil, "demo")
	testutil.WaitUntil(t, "the per-client counts", func() bool { return strings.Contains(p.readStdout(), "greedy") })
	url := regexp.MustCompile(`curl -i (\S+)`).FindStringSubmatch(p.readStdout())[1]
	sendConcurrently(4, func(int) httpResult { return sendRequest(t, http1Client, http.MethodGet, url, "") }).assertEqual(t, statusCounts{200: 3, 429: 1})
	p.sendSignal(syscall.SIGINT)
	testutil.AssertEqual(t, "exit code", p.waitForExit(), 0)
	testutil.AssertEqual(t, "standard error", p.readStderr(), "")
}
