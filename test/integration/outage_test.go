package integration

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/weir/weir/internal/server"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
)

// A cluster is three nodes on one Redis, in front of a backend that blocks each request
// with a "hold" parameter until it is released.
type cluster struct {
	t        *testing.T
	redis    *redistest.Server
	nodes    []*server.Server
	arrivals chan struct{}
	releases chan struct{}
}

func startCluster(t *testing.T, limits string) *cluster {
	t.Parallel()
	c := &cluster{t: t, redis: redistest.Start(t), arrivals: make(chan struct{}), releases: make(chan struct{})}
	backend := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Query().Has("hold") {
			c.arrivals <- struct{}{}
			<-c.releases
		}
		w.Header().Set("X-Cost", "10")
	}))
	t.Cleanup(backend.Close)
	for range 3 {
		c.nodes = append(c.nodes, startNode(t, fmt.Sprintf("upstream: %s\nstore: {url: %q, timeout: 300ms}\nlimits: %s", backend.URL, c.redis.URL(), limits)))
	}
	return c
}

func (c *cluster) getProxy(node int, target string) response {
	return sendRequest(c.t, "GET", "http://"+c.nodes[node].Addr(server.Proxy)+target, "")
}

func (c *cluster) countAdmitted(node, requestCount int) (admittedCount int) {
	for range requestCount {
		if c.getProxy(node, "/").status == http.StatusOK {
			admittedCount++
		}
	}
	return admittedCount
}

func (c *cluster) postDecision(node int, path, body string) response {
	return sendRequest(c.t, "POST", "http://"+c.nodes[node].Addr(server.Decision)+path, body, "X-Weir-Token", token)
}

func (c *cluster) postReset(node int) response {
	return sendRequest(c.t, "POST", "http://"+c.nodes[node].Addr(server.Admin)+"/v1/reset", `{"limit": "quota", "key": ["127.0.0.1"]}`, "Content-Type", "application/json")
}

// holdRequests sends count blocking requests through node 0. Once the backend has received
// all of them, it returns a function that unblocks them and waits for their responses.
func (c *cluster) holdRequests(count int) (release func()) {
	var responses sync.WaitGroup
	for range count {
		responses.Go(func() { c.getProxy(0, "/?hold") })
		<-c.arrivals
	}
	return func() {
		for range count {
			c.releases <- struct{}{}
		}
		responses.Wait()
	}
}

func (c *cluster) resumeRedis() {
	c.redis.Resume()
	for _, node := range c.nodes {
		testutil.WaitUntil(c.t, "the write-back", func() bool {
			metrics := sendRequest(c.t, "GET", "http://"+node.Addr(server.Admin)+"/metrics", "").body
			return strings.Contains(metrics, "\nweir_store_degraded 0\n") && strings.Contains(metrics, "\nweir_write_back_pending 0\n")
		})
	}
}

const checkBody = `{"request": {"ip": "127.0.0.1"}`

// assertRemaining checks the first limit's remaining quota through node 2, which has no
// buffered writes.
func (c *cluster) assertRemaining(expected int64) {
	c.t.Helper()
	var result struct{ Limits []struct{ Remaining int64 } }
	body := c.postDecision(2, "/v1/check", checkBody+`, "dry_run": true}`).body
	if err := json.Unmarshal([]byte(body), &result); err != nil || len(result.Limits) == 0 || result.Limits[0].Remaining != expected {
		c.t.Errorf("a dry run returned %s, expected %d remaining", body, expected)
	}
}

func newReservationLimit(algorithm string) string {
	rate := "100000/30d"
	if algorithm == "token_bucket" {
		rate = "1/h, capacity: 100000" // so that no token drains during the test
	}
	return fmt.Sprintf("{quota: {rate: %s, algorithm: %s, cost: {reserve: 20000, settle: response.headers.X-Cost}}}", rate, algorithm)
}

var algorithms = []string{"token_bucket", "fixed_window", "sliding_window_counter", "sliding_window_log"}

func TestSettlementSurvivesStall(t *testing.T) {
	t.Parallel()
	type testCase struct {
		limits    string
		remaining int64
	}
	cases := map[string]testCase{
		"count": {"{quota: {rate: 5/month, count: {status: 401}}}", 5},
		"slots": {"{quota: {concurrent: 5}}", 5},
	}
	for _, algorithm := range algorithms {
		cases[algorithm] = testCase{newReservationLimit(algorithm), 100000 - 5*10}
	}
	for name, tc := range cases {
		t.Run(name+" settled in the stall", func(t *testing.T) {
			c := startCluster(t, tc.limits)
			release := c.holdRequests(5)
			c.redis.Pause()
			release()
			c.resumeRedis()
			c.assertRemaining(tc.remaining)
		})
		t.Run(name+" reserved in the stall", func(t *testing.T) {
			c := startCluster(t, tc.limits)
			c.redis.Pause()
			release := c.holdRequests(5)
			c.resumeRedis()
			release()
			c.resumeRedis()
			c.assertRemaining(tc.remaining)
		})
	}
}

func TestReservationFromStallIsSettledOnceByAnyNode(t *testing.T) {
	t.Parallel()
	for _, algorithm := range algorithms {
		t.Run(algorithm, func(t *testing.T) {
			c := startCluster(t, newReservationLimit(algorithm))
			c.redis.Pause()
			var check struct{ Reservation string }
			_ = json.Unmarshal([]byte(c.postDecision(0, "/v1/check", checkBody+"}").body), &check)
			settlement := fmt.Sprintf(`{"reservation": %q, "cost": 10}`, check.Reservation)
			if actual := c.postDecision(1, "/v1/settle", settlement); actual.status != http.StatusServiceUnavailable {
				t.Errorf("settling in the stall returned %+v, expected 503", actual)
			}
			c.resumeRedis()
			for range 2 { // the first attempt may have been applied after the stall
				if actual := c.postDecision(1, "/v1/settle", settlement); actual.status != http.StatusOK {
					t.Errorf("a retry returned %+v, expected 200", actual)
				}
			}
			c.assertRemaining(100000 - 10)
		})
	}
}

func TestStallDoesNotRestoreConsumedQuota(t *testing.T) {
	c := startCluster(t, "{quota: {rate: 100/month}}")
	for i := range 100 {
		c.countAdmitted(i%3, 1)
	}
	c.redis.Pause()
	// The last remaining quota that nodes 0, 1 and 2 read from Redis was 0, 2 and 1.
	if actual := c.countAdmitted(0, 50) + c.countAdmitted(1, 50) + c.countAdmitted(2, 50); actual != 3 {
		t.Errorf("%d requests were admitted during the stall, expected 3", actual)
	}
	c.resumeRedis()
	c.assertRemaining(0)
}

func TestFailedResetChangesNothing(t *testing.T) {
	c := startCluster(t, "{quota: {rate: 3/month}}")
	c.countAdmitted(0, 3)
	c.redis.Pause()
	if actual := c.postReset(0); actual.status != http.StatusServiceUnavailable {
		t.Errorf("the reset returned %+v, expected 503", actual)
	}
	if actual := c.countAdmitted(0, 1); actual != 0 {
		t.Error("the failed reset cleared the node's usage")
	}
	c.resumeRedis()
	c.assertRemaining(0)
}
