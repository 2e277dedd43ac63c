package integration

import (
	"bytes"
	"context"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	ratelimitv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rlsv3 "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/server"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
)

const format1Directory = "testdata/format-1/"

// A failure means that an upgrade from release 0.1.0 would lose or misread stored
// data. Fix the code or add a migration; do not edit the fixture.
func TestFormat1DataIsReadCorrectly(t *testing.T) {
	fixture := parseFormat1Fixture(t)
	for _, mismatch := range verifyFormat1Fixture(t, redistest.Start(t), fixture) {
		t.Error(mismatch)
	}
}

// Omitting any one key or table record from the fixture must fail an assertion.
func TestFormat1AssertionsCoverEveryKey(t *testing.T) {
	fixture, redis := parseFormat1Fixture(t), redistest.Start(t)
	for i, entry := range fixture.entries {
		if entry.redisType == "hash" && entry.field == "" {
			continue // a table's version is random, and only compared with later reads
		}
		t.Run(strings.TrimSpace(entry.key+" "+entry.field), func(t *testing.T) {
			incomplete := fixture
			incomplete.entries = slices.Delete(slices.Clone(fixture.entries), i, i+1)
			if len(verifyFormat1Fixture(t, redis, incomplete)) == 0 {
				t.Error("all assertions pass without this entry, expected a mismatch")
			}
		})
	}
}

// verifyFormat1Fixture loads fixture into redis, reads it through a new node, and returns
// the assertions that failed.
func verifyFormat1Fixture(t *testing.T, redis *redistest.Server, fixture format1Fixture) []string {
	t.Helper()
	r := &format1Reader{t: t, redis: redis, fixture: fixture}
	r.loadFixture()
	r.startNode()
	r.verifyLibraryCounters()
	r.verifyPolicyCounters()
	r.verifyEnvoyCounters()
	r.verifyReservations()
	r.verifyOverrides()
	r.verifyNodeRecord()
	r.verifyBans() // must run last, because it advances the fake clock
	return r.mismatches
}

func (r *format1Reader) verifyLibraryCounters() {
	for _, c := range []struct {
		limit             weir.Limit
		expectedRemaining int64
	}{
		{weir.TokenBucket(100, 24*time.Hour), 79},
		{weir.FixedWindow(100, time.Hour), 78},
		{weir.SlidingWindowCounter(100, time.Hour), 77},
		{weir.SlidingWindowLog(100, time.Hour).Named("api"), 76},
	} {
		limiter := testutil.Must(weir.New(c.limit, weir.WithStore(r.counters)))
		decision := testutil.Must(limiter.Allow(r.t.Context(), "alice", weir.DryRun()))
		r.assertEqual(fmt.Sprint("remaining of the library's ", c.limit.Algorithm), decision.Remaining, c.expectedRemaining)
	}
}

// The fixture's time is Saturday 2027-01-09 11:55:55 UTC.
func (r *format1Reader) verifyPolicyCounters() {
	const day = 24 * time.Hour
	untilMidnight := 12*time.Hour + 4*time.Minute + 5*time.Second
	for _, c := range []struct {
		check             format1Check
		expectedRemaining int64
		expectedReset     time.Duration // 0 skips the comparison
	}{
		// 5 tokens drain in 30 s, from 11:55:47. Without the stored half token, the reset would be in 19 s.
		{format1Check{path: "/token-bucket"}, 6, 22 * time.Second},
		{format1Check{path: "/fixed-window"}, 6, 4*time.Minute + 5*time.Second},
		// Halfway through the window, the usage is 10 + 40/2.
		{format1Check{path: "/sliding-counter"}, 70, 15 * time.Second},
		{format1Check{path: "/sliding-log"}, 4, 55 * time.Second},

		{format1Check{path: "/day"}, 89, untilMidnight},
		{format1Check{path: "/week"}, 88, untilMidnight + day},
		{format1Check{path: "/month"}, 87, untilMidnight + 22*day},
		{format1Check{path: "/zoned-day"}, 86, untilMidnight + 8*time.Hour},
		{format1Check{path: "/zoned-month"}, 85, untilMidnight + 22*day - 330*time.Minute},

		{format1Check{path: "/address", ip: "203.0.113.7"}, 69, 0},
		{format1Check{path: "/address", ip: "2001:db8:1:2::ffff"}, 68, 0},
		{format1Check{path: "/header", apiKey: "key-1"}, 67, 0},
		{format1Check{path: "/header", ip: "203.0.113.7"}, 66, 0},
		{format1Check{path: "/compound", channel: "42"}, 65, 0},
		{format1Check{path: "/global"}, 64, 0},
	} {
		c.check.user, c.check.dryRun = "alice", true
		limit := r.postCheck(c.check).Limits[0]
		r.assertEqual(fmt.Sprintf("remaining of %+v", c.check), limit.Remaining, c.expectedRemaining)
		if c.expectedReset != 0 {
			r.assertEqual("time to reset of "+c.check.path, roundToSeconds(limit.ResetAfter), c.expectedReset)
		}
	}

	// The log has entries of 1, 2 and 3 units, from 8, 6 and 5 s ago.
	for cost, expected := range map[int]time.Duration{5: 52 * time.Second, 7: 54 * time.Second, 10: 55 * time.Second} {
		result := r.postCheck(format1Check{path: "/sliding-log", user: "alice", cost: cost, dryRun: true})
		r.assertEqual(fmt.Sprint("retry time of the log for cost ", cost), roundToSeconds(result.RetryAfter), expected)
	}
}

func (r *format1Reader) verifyEnvoyCounters() {
	conn := testutil.Must(grpc.NewClient(r.node.Addr(server.RLS), grpc.WithTransportCredentials(insecure.NewCredentials())))
	defer conn.Close()
	// Each call adds one hit.
	for _, c := range []struct {
		key, value        string
		override          *ratelimitv3.RateLimitDescriptor_RateLimitOverride
		expectedRemaining uint32
	}{
		{"plan", "free", nil, 58},
		{"client", "alice", nil, 57},
		{"path", "/files/a", nil, 56},
		{"path", "/shared/b", nil, 55}, // shares its counter with /shared/a
		{"client", "bob", &ratelimitv3.RateLimitDescriptor_RateLimitOverride{RequestsPerUnit: 500, Unit: typev3.RateLimitUnit_DAY}, 454},
	} {
		response, err := rlsv3.NewRateLimitServiceClient(conn).ShouldRateLimit(r.t.Context(), &rlsv3.RateLimitRequest{
			Domain: "edge",
			Descriptors: []*ratelimitv3.RateLimitDescriptor{{
				Entries: []*ratelimitv3.RateLimitDescriptor_Entry{{Key: c.key, Value: c.value}}, Limit: c.override,
			}},
		})
		if err != nil {
			r.t.Fatal(err)
		}
		r.assertEqual("remaining of the descriptor "+c.key+"="+c.value, response.GetStatuses()[0].GetLimitRemaining(), c.expectedRemaining)
	}
}

func (r *format1Reader) verifyReservations() {
	for _, c := range []struct {
		name, path                    string
		expectedBefore, expectedAfter int64
	}{
		{"cost", "/tokens", 600, 850}, // the reserved cost is 400, and the settled cost 150
		{"lease", "/concurrency", 2, 3},
	} {
		peek := format1Check{path: c.path, user: "alice", dryRun: true}
		settlement := map[string]any{"reservation": r.fixture.reservations[c.name], "cost": 150}
		r.assertEqual("remaining before settling the "+c.name, r.postCheck(peek).Limits[0].Remaining, c.expectedBefore)
		r.assertEqual("first settlement of the "+c.name, r.postSettlement(settlement), true)
		r.assertEqual("second settlement of the "+c.name, r.postSettlement(settlement), false)
		r.assertEqual("remaining after settling the "+c.name, r.postCheck(peek).Limits[0].Remaining, c.expectedAfter)
	}
}

func (r *format1Reader) verifyOverrides() {
	type record struct {
		Limit, Mode, Reason string
		Key                 struct{ Digest string }
		Rates               []string
		Capacity            int64
		At, Until           time.Time
	}
	var listed struct{ Overrides, Modes []record }
	r.callAPI(server.Admin, "/v1/overrides", nil, &listed)
	var actual []string
	for _, o := range slices.Concat(listed.Overrides, listed.Modes) {
		until := "none"
		if !o.Until.IsZero() {
			until = o.Until.Add(-r.expiryShift).UTC().Format(time.DateTime)
		}
		actual = append(actual, fmt.Sprintf("%s key=%s rates=%v capacity=%d mode=%s reason=%q at=%s until=%s",
			o.Limit, o.Key.Digest, o.Rates, o.Capacity, o.Mode, o.Reason, o.At.UTC().Format(time.DateTime), until))
	}
	r.assertEqual("overrides and modes", strings.Join(actual, "\n"),
		`overridden key=vWh6UTrIGx3wBsB6BFfQZw rates=[200/min] capacity=50 mode= reason="load test" at=2027-01-09 11:55:44 until=2027-01-10 11:55:44`+"\n"+
			`shadowed key= rates=[] capacity=0 mode=shadow reason="rollout" at=2027-01-09 11:55:44 until=none`)

	overridden := r.postCheck(format1Check{path: "/overridden", user: "alice", cost: 10}).Limits[0]
	r.assertEqual("capacity under the override", overridden.Limit, int64(50))
	r.assertEqual("refill time of 10 tokens under the override", roundToSeconds(overridden.ResetAfter), 3*time.Second)
	r.assertEqual("capacity under the cleared override", r.postCheck(format1Check{path: "/overridden", user: "bob"}).Limits[0].Limit, int64(10))
	r.assertEqual("allowed at rate 0 in shadow mode", r.postCheck(format1Check{path: "/shadowed", user: "alice"}).Allowed, true)

	// The only visible effect of a tombstone is that the record which replaces it
	// inherits its expiry, here the end of the 7-day override that was cleared.
	const tombstoneExpiry = 1800100544260
	r.callAPI(server.Admin, "/v1/overrides", map[string]any{"limit": "overridden", "key": []string{"bob"}, "rates": []string{"0"}, "for": "1min"}, new(record))
	replacement := testutil.Must(r.redis.Do("HGET", "weir:1:{mm}controls", "override 5PJwwL6npj2OrXXGdnE4zg overridden").ToString())
	r.assertEqual("expiry inherited from the tombstone", replacement[16:32], fmt.Sprintf("%016d", tombstoneExpiry+r.expiryShift.Milliseconds()))
}

func (r *format1Reader) verifyNodeRecord() {
	var status struct {
		Nodes []struct {
			ID, Host, Version, Policy string
			Started, At               time.Time
			Store                     struct {
				Kind            string
				Healthy, Shared bool
				Lookups         int
			}
			Requests map[string]int
			Limits   []struct {
				Name            string
				Allowed, Banned int
			}
		}
	}
	r.callAPI(server.Admin, "/v1/status", nil, &status)
	var actual string
	for _, n := range status.Nodes {
		if n.ID == "4agb2b53" && len(n.Limits) > 0 {
			actual = fmt.Sprintf("%s %s %s started=%s at=%s store=%v allowed=%d refused=%d limits=%d last=%v",
				n.Host, n.Version, n.Policy, n.Started.UTC().Format(time.TimeOnly), n.At.UTC().Format(time.TimeOnly),
				n.Store, n.Requests["allowed"], n.Requests["refused"], len(n.Limits), n.Limits[len(n.Limits)-1])
		}
	}
	r.assertEqual("node record", actual,
		"vm (devel) b5196b01944a started=11:55:43 at=11:55:52 store={redis true true 51} allowed=27 refused=1 limits=16 last={login 5 1}")

	// The new node has had no login request yet, so /v1/top returns the counts from the fixture.
	var top struct {
		Keys []struct {
			Key               struct{ Digest string }
			Requests, Refused int
		}
	}
	r.callAPI(server.Admin, "/v1/top?limit=login", nil, &top)
	r.assertEqual("top keys", fmt.Sprint(top.Keys), "[{{H06eAT_fJB8U_zWxm0XuLQ} 4 1} {{5PJwwL6npj2OrXXGdnE4zg} 2 0}]")
}

// A refusal starts a ban only if the "\x00settled" counter is at the limit too.
func (r *format1Reader) verifyBans() {
	thirdLogin := r.postCheck(format1Check{path: "/login", user: "bob"})
	r.assertEqual("remaining after bob's third login", thirdLogin.Limits[0].Remaining, int64(0))
	r.assertEqual("settlement of bob's third login", r.postSettlement(map[string]any{"reservation": thirdLogin.Reservation, "status": 401}), true)
	r.assertEqual("ban after bob's fourth login", r.postCheck(format1Check{path: "/login", user: "bob"}).Limits[0].Banned, true)

	// A dry run reports a ban and never starts one. Carol's ban ends 59 min 49 s
	// after the fixture's time.
	peek := format1Check{path: "/login", user: "carol", dryRun: true}
	r.elapsed.Store(int64(59*time.Minute + 48*time.Second))
	r.assertEqual("carol's ban before its end", r.postCheck(peek).Limits[0].Banned, true)
	r.elapsed.Store(int64(59*time.Minute + 50*time.Second))
	afterBan := r.postCheck(peek).Limits[0]
	r.assertEqual("carol's ban after its end", afterBan.Banned, false)
	r.assertEqual("carol's remaining logins", afterBan.Remaining, int64(0))
	r.assertEqual("ban after carol's next login", r.postCheck(format1Check{path: "/login", user: "carol"}).Limits[0].Banned, true)
}

// A format1Fixture is the content of redis.txt.
type format1Fixture struct {
	readTime     time.Time
	reservations map[string]string
	entries      []format1Entry
}

// A format1Entry is a string key, a list key or one field of a hash.
type format1Entry struct {
	redisType, key, field string
	values                []string
}

func parseFormat1Fixture(t *testing.T) format1Fixture {
	t.Helper()
	fixture := format1Fixture{reservations: map[string]string{}}
	for line := range strings.Lines(string(testutil.Must(os.ReadFile(format1Directory + "redis.txt")))) {
		fields := strings.Fields(line)
		if len(fields) == 0 || fields[0] == "#" {
			continue
		}
		switch fields[0] {
		case "time":
			fixture.readTime = testutil.Must(time.Parse(time.RFC3339, fields[1]))
		case "reservation":
			fixture.reservations[fields[1]] = fields[2]
		case "string", "list":
			entry := format1Entry{redisType: fields[0], key: fields[1]}
			for _, encoded := range fields[2:] {
				entry.values = append(entry.values, string(testutil.Must(hex.DecodeString(encoded))))
			}
			fixture.entries = append(fixture.entries, entry)
		case "hash":
			parts := strings.SplitN(line, `"`, 3)
			fixture.entries = append(fixture.entries, format1Entry{"hash", fields[1], parts[1], []string{strings.TrimSpace(parts[2])}})
		default:
			t.Fatalf("invalid fixture line %q", line)
		}
	}
	return fixture
}

// A format1Reader is a node whose Redis holds the fixture.
//
// No result depends on the current date. Counters are loaded unchanged and without
// TTLs, and are read on a fake clock that starts at the fixture's time. Table records
// expire by the system clock, so their expiries are moved by expiryShift.
type format1Reader struct {
	t       *testing.T
	redis   *redistest.Server
	fixture format1Fixture
	// expiryShift maps the fixture's time to an hour after the start of the test.
	expiryShift time.Duration
	elapsed     atomic.Int64 // nanoseconds on the fake clock since the fixture's time

	counters   *redisstore.Store
	node       *server.Server
	client     *http.Client
	mismatches []string
}

func (r *format1Reader) loadFixture() {
	r.expiryShift = time.Since(r.fixture.readTime).Truncate(time.Second) + time.Hour
	r.redis.Do("FLUSHALL")
	for _, entry := range r.fixture.entries {
		switch entry.redisType {
		case "string":
			r.redis.Do("SET", entry.key, entry.values[0])
		case "list":
			r.redis.Do(append([]string{"RPUSH", entry.key}, entry.values...)...)
		case "hash":
			value := entry.values[0]
			if entry.field != "" {
				value = shiftRecordExpiry(value, r.expiryShift)
			}
			r.redis.Do("HSET", entry.key, entry.field, value)
		}
	}
}

var format1UntilPattern = regexp.MustCompile(`"until":"([^"]+)"`)

// shiftRecordExpiry adds shift to the 16-digit expiry of record and to its "until"
// field, if any. All other bytes are unchanged.
func shiftRecordExpiry(record string, shift time.Duration) string {
	revision, expiry, value := record[:16], testutil.Must(strconv.ParseInt(record[16:32], 10, 64)), record[32:]
	if match := format1UntilPattern.FindStringSubmatch(value); match != nil {
		until := testutil.Must(time.Parse(time.RFC3339Nano, match[1])).Add(shift)
		value = strings.Replace(value, match[0], `"until":"`+until.Format(time.RFC3339Nano)+`"`, 1)
	}
	return fmt.Sprintf("%s%016d%s", revision, expiry+shift.Milliseconds(), value)
}

func (r *format1Reader) startNode() {
	r.counters = testutil.Must(redisstore.New(r.redis.URL(), redisstore.Options{
		Timeout: testutil.WaitTimeout,
		Clock:   func() time.Time { return r.fixture.readTime.Add(time.Duration(r.elapsed.Load())) },
	}))
	r.t.Cleanup(r.counters.Close)
	opts := []compiler.Option{compiler.Set("the test", "store.url", r.redis.URL()), compiler.Set("the test", "store.timeout", "1m")}
	for _, field := range []string{"admin_listen", "decision_listen", "rls_listen"} {
		opts = append(opts, compiler.Set("the test", field, "127.0.0.1:0"))
	}
	r.node = testutil.Must(server.New(server.Options{
		Load: func() (*compiler.File, error) { return compiler.Load(format1Directory+"weir.yaml", opts...) },
		Log:  testutil.DiscardLogger,
		WrapStore: func(store server.Store) server.Store {
			store.Counters = r.counters
			return store
		},
	}))
	r.client = &http.Client{Transport: new(http.Transport), Timeout: testutil.WaitTimeout}
	ctx, cancel := context.WithCancel(context.Background())
	runErr := make(chan error)
	go func() { runErr <- r.node.Run(ctx) }()
	r.t.Cleanup(func() {
		r.client.CloseIdleConnections()
		cancel()
		if err := <-runErr; err != nil {
			r.t.Error(err)
		}
	})
}

// assertEqual records a mismatch. It does not fail the test, because
// TestFormat1AssertionsCoverEveryKey expects mismatches.
func (r *format1Reader) assertEqual(description string, actual, expected any) {
	if actual != expected {
		r.mismatches = append(r.mismatches, fmt.Sprintf("%s is %v, expected %v", description, actual, expected))
	}
}

// callAPI sends a GET to the listener, or a POST if body is not nil, and decodes the
// JSON response into result.
func (r *format1Reader) callAPI(listener, path string, body, result any) {
	r.t.Helper()
	method, content := http.MethodGet, []byte(nil)
	if body != nil {
		method, content = http.MethodPost, testutil.Must(json.Marshal(body))
	}
	request := testutil.Must(http.NewRequestWithContext(r.t.Context(), method, "http://"+r.node.Addr(listener)+path, bytes.NewReader(content)))
	request.Header.Set("Content-Type", "application/json")
	response, err := r.client.Do(request)
	if err != nil {
		r.t.Fatal(err)
	}
	defer response.Body.Close()
	text := testutil.Must(io.ReadAll(response.Body))
	if err := json.Unmarshal(text, result); err != nil || response.StatusCode != http.StatusOK {
		r.t.Fatalf("%s %s %s returned %d %s, expected 200 and JSON: %v", method, path, content, response.StatusCode, text, err)
	}
}

// A format1Check is a request to /v1/check. Zero fields are omitted.
type format1Check struct {
	path, ip, apiKey, user, channel string
	cost                            int
	dryRun                          bool
}

type format1CheckResult struct {
	Allowed     bool
	RetryAfter  float64 `json:"retry_after_sec"`
	Reservation string
	Limits      []struct {
		Limit, Remaining int64
		ResetAfter       float64 `json:"reset_after_sec"`
		Banned           bool
	}
}

// postCheck returns a result that has at least one limit.
func (r *format1Reader) postCheck(check format1Check) (result format1CheckResult) {
	r.t.Helper()
	request := map[string]any{"path": check.path, "headers": map[string]string{"X-API-Key": check.apiKey}}
	body := map[string]any{"request": request, "attributes": map[string]string{"user": check.user, "channel": check.channel}, "dry_run": check.dryRun}
	if check.ip != "" {
		request["ip"] = check.ip
	}
	if check.cost != 0 {
		body["cost"] = check.cost
	}
	r.callAPI(server.Decision, "/v1/check", body, &result)
	if len(result.Limits) == 0 {
		r.t.Fatalf("%+v matched no limit, expected one", check)
	}
	return result
}

func (r *format1Reader) postSettlement(body map[string]any) (settled bool) {
	r.t.Helper()
	var result struct{ Settled bool }
	r.callAPI(server.Decision, "/v1/settle", body, &result)
	return result.Settled
}

func roundToSeconds(seconds float64) time.Duration {
	return time.Duration(seconds * float64(time.Second)).Round(time.Second)
}
