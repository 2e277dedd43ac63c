package demo

import (
	"io"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/weir/weir/internal/server/admin"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
)

func TestStatsTableIsRedrawn(t *testing.T) {
	t.Parallel()
	d := startDemo(t, "")
	d.waitForOutput(`\x1b\[6F\x1b\[Jcustomer.*\n(?:.*\n){3}hobbyist +[1-9]\d* +0 .*\ngreedy-bot +[1-9]\d* +[1-9]`)
}

func TestSimulatedOutageOnMemoryStore(t *testing.T) {
	t.Parallel()
	testDisconnectAndReconnect(startDemo(t, ""))
}

func TestSimulatedOutageOnRedisWritesOnlyPrefixedExpiringKeys(t *testing.T) {
	t.Parallel()
	redis := redistest.Start(t)
	d := startDemo(t, redis.URL())
	testDisconnectAndReconnect(d)

	if _, status := callAdminAPI[any](d, "mode", `{"limit": "api", "mode": "shadow"}`); status != http.StatusOK {
		t.Fatalf("setting a mode without an expiry returned %d, expected 200", status)
	}
	prefix := d.waitForOutput(`prefix (\S+)\.`)[1]
	const script = `local ttls = {}
		for _, key in ipairs(redis.call("KEYS", "*")) do ttls[#ttls + 1] = key:sub(1, #ARGV[1]) .. "=" .. redis.call("TTL", key) end
		return table.concat(ttls, " ")`
	keyTTLs, err := redis.Do("EVAL", script, "0", prefix).ToString()
	requireNoError(t, err)
	keys := strings.Fields(keyTTLs)
	for _, key := range keys {
		keyPrefix, ttl, _ := strings.Cut(key, "=")
		if seconds, _ := strconv.Atoi(ttl); keyPrefix != prefix || seconds == -1 || seconds > 3700 {
			t.Errorf("key has prefix %s and TTL %s, expected prefix %s and a TTL of at most 3700 s", keyPrefix, ttl, prefix)
		}
	}
	if len(keys) == 0 {
		t.Error("Redis is empty, expected at least one key")
	}
}

// testDisconnectAndReconnect checks that the gateways share one limit while the store is
// connected, and that each enforces it locally during a simulated outage.
func testDisconnectAndReconnect(d *runningDemo) {
	requestHello := func(gateways ...int) (statuses []int) {
		for _, g := range gateways {
			status, _ := d.sendRequest(g, "/hello", "")
			statuses = append(statuses, status)
		}
		return statuses
	}
	areNodesHealthy := func() bool {
		status, _ := callAdminAPI[admin.Status](d, "status", "")
		return len(status.Nodes) == 2 && status.Nodes[0].Store.Healthy && status.Nodes[1].Store.Healthy && status.Nodes[1].Store.DecisionCount > 0
	}
	testutil.WaitUntil(d.T, "two healthy nodes", areNodesHealthy)
	if actual := requestHello(0, 1, 0, 1); !slices.Equal(actual, []int{200, 200, 200, 429}) {
		d.Errorf("statuses with a shared store = %v, expected 3 allowed and 1 refused", actual)
	}
	const resetBody = `{"limit": "hello", "key": ["127.0.0.1"]}`
	callAdminAPI[any](d, "reset", resetBody)
	testutil.WaitUntil(d.T, "the second gateway to apply the reset", func() bool { return requestHello(1)[0] == http.StatusOK })

	callAdminAPI[stateResponse](d, "demo", `{"cut": true}`)
	if actual := requestHello(0, 1, 0, 1, 0, 1, 0, 1); !slices.Equal(actual, []int{200, 200, 200, 200, 200, 429, 429, 429}) {
		d.Errorf("statuses during the outage = %v, expected 3 allowed by the first gateway and 2 by the second", actual)
	}
	if _, status := callAdminAPI[any](d, "reset", resetBody); status != http.StatusServiceUnavailable {
		d.Errorf("a reset during the outage returned %d, expected 503", status)
	}
	callAdminAPI[stateResponse](d, "demo", `{"cut": false}`)
	testutil.WaitUntil(d.T, "the store to recover", areNodesHealthy)
	if state, _ := callAdminAPI[stateResponse](d, "demo", ""); state.FailedCount > 0 {
		d.Errorf("%d requests failed, expected 0", state.FailedCount)
	}
}

func TestInvalidSettingsLeaveStateUnchanged(t *testing.T) {
	t.Parallel()
	d := startDemo(t, "")
	for body, expected := range map[string]string{
		`{"load": 1001, "cut": true}`:         "from 0 to 1000",
		`{"load": -1}`:                        "from 0 to 1000",
		`{"load": 5, "algorithm": "unknown"}`: "one of token_bucket",
		`{"load": 5, "service_ms": 0}`:        "from 40 to 400",
		`{"lode": 5}`:                         "unknown field",
	} {
		if actual, status := callAdminAPI[admin.Error](d, "demo", body); status != http.StatusBadRequest || !strings.Contains(actual.Message, expected) {
			t.Errorf("%s: status %d and message %q, expected 400 and %q", body, status, actual.Message, expected)
		}
	}
	if actual, _ := callAdminAPI[stateResponse](d, "demo", ""); actual.Load != initialLoad || actual.StoreDisconnected {
		t.Errorf("state = %+v, expected the initial state", actual)
	}
}

func TestRunFailsOnInvalidOrUnreachableRedis(t *testing.T) {
	t.Parallel()
	unresponsiveListener, err := net.Listen("tcp", anyPort)
	requireNoError(t, err)
	defer unresponsiveListener.Close()
	for url, expected := range map[string]string{
		"localhost:6379": "not of the form redis://",
		"redis://" + unresponsiveListener.Addr().String(): "cannot reach Redis",
	} {
		err := Run(t.Context(), Options{Listen: anyPort, AdminListen: anyPort, Redis: url, Out: io.Discard})
		if err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("%s: error = %v, expected %q", url, err, expected)
		}
	}
}
