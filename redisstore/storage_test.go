package redisstore_test

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
	"github.com/weir/weir/store"
)

// dumpKeys returns every key with its value in hexadecimal.
func dumpKeys(server *redistest.Server) string {
	var text strings.Builder
	for _, key := range slices.Sorted(slices.Values(listKeys(server))) {
		if testutil.Must(server.Do("TYPE", key).ToString()) == "list" {
			fmt.Fprintf(&text, "%s %x\n", key, testutil.Must(server.Do("LRANGE", key, "0", "-1").AsStrSlice()))
		} else {
			fmt.Fprintf(&text, "%s %x\n", key, testutil.Must(server.Do("GET", key).ToString()))
		}
	}
	return text.String()
}

// A failure means that an upgrade would lose or misread stored usage. A deliberate
// change requires a new formatVersion and a new file in testdata.
func TestStoredFormat(t *testing.T) {
	t.Parallel()
	server, clock := redistest.Start(t), new(fakeClock)
	n := newNode(t, server.URL(), redisstore.Options{Clock: clock.now})
	var actual strings.Builder
	for _, limit := range []weir.Limit{
		weir.TokenBucket(10, time.Minute),
		weir.FixedWindow(10, time.Minute),
		weir.SlidingWindowCounter(10, time.Minute),
		weir.SlidingWindowLog(10, time.Minute),
		{Algorithm: weir.AlgorithmConcurrency, Rate: 10, Period: time.Minute},
		{Algorithm: weir.AlgorithmFixedWindow, Rate: 10, Calendar: weir.Month},
	} {
		server.Do("FLUSHALL")
		clock.elapsed.Store(int64(59 * time.Second))
		rule := compileRules(limit.Named("api"))[0]
		n.mustDecide(weir.Check{Rule: rule, Key: "alice", Cost: 3})
		clock.advance(2500 * time.Millisecond)
		n.mustDecide(weir.Check{Rule: rule, Key: "alice", Cost: 2})
		fmt.Fprintf(&actual, "%v per %v\n%s", limit.Algorithm, limit.Window(), dumpKeys(server))
	}

	server.Do("FLUSHALL")
	for i := range 1000 {
		n.mustDecide(newChecks(fmt.Sprint(i), quotaRules[1])...)
	}
	var tags []string
	for _, key := range listKeys(server) {
		tags = append(tags, key[strings.Index(key, "{")+1:strings.Index(key, "}")])
	}
	fmt.Fprintln(&actual, "tags", slices.Compact(slices.Sorted(slices.Values(tags))))

	if expected := string(testutil.Must(os.ReadFile("testdata/format-1.txt"))); actual.String() != expected {
		t.Errorf("got:\n%s\nexpected:\n%s", &actual, expected)
	}
}

func TestPrefixesIsolateCounters(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	for _, prefix := range []string{"staging", "team:live"} {
		newNodeGroup(t, server.URL(), redisstore.Options{Prefix: prefix}).assertSharedQuota("client", quota)
		if keys := testutil.Must(server.Do("KEYS", prefix+":1:*").AsStrSlice()); len(keys) != len(quotaRules) {
			t.Errorf("under %s: %q", prefix, keys)
		}
	}
	if keys := listKeys(server); len(keys) != 2*len(quotaRules) {
		t.Errorf("unexpected keys in %q", keys)
	}
}

func TestClientKeyIsNotSentToRedis(t *testing.T) {
	t.Parallel()
	const secret = "sk-live-0123456789"
	server := redistest.Start(t, "--slowlog-log-slower-than", "0", "--slowlog-max-len", "10000")
	newNode(t, server.URL(), redisstore.Options{}).mustDecide(newChecks(secret, compileAllAlgorithms(quota)...)...)
	var commands []string
	for _, logged := range testutil.Must(server.Do("SLOWLOG", "GET", "10000").ToArray()) {
		commands = append(commands, testutil.Must(testutil.Must(logged.ToArray())[3].AsStrSlice())...)
	}
	if received := strings.Join(commands, " "); !strings.Contains(received, listKeys(server)[0]) || strings.Contains(received, secret[:8]) {
		t.Errorf("expected the counters' names and no secret in %q", received)
	}
}

func TestDecisionWithMaxChecksUsesOneCall(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	var observedCount atomic.Int64
	n := newNode(t, server.URL(), redisstore.Options{
		Timeout: testutil.WaitTimeout, // a slow call would trigger a probe, which is a second call
		Observe: func(decisionCount int, _ time.Duration) { observedCount.Add(int64(decisionCount)) },
	})
	var checks []weir.Check
	for i := range store.MaxChecks / 4 {
		checks = append(checks, newChecks(fmt.Sprint(i), compileAllAlgorithms(quota)...)...)
	}
	server.Do("CONFIG", "RESETSTAT")
	d := n.mustDecide(checks...)
	calls := server.Info("cmdstat_evalsha") + server.Info("cmdstat_eval")
	if !d.Allowed || !strings.HasPrefix(calls, "calls=1,") || strings.Count(calls, ",usec=") != 1 || observedCount.Load() != 1 {
		t.Errorf("got %+v from the calls %q, of which %d were observed", d, calls, observedCount.Load())
	}
	if keys := queryInt(server, "DBSIZE"); keys != store.MaxChecks {
		t.Errorf("%d counters were charged, expected %d", keys, store.MaxChecks)
	}
}

// assertMaxTTL asserts that every key expires within maxTTL.
func assertMaxTTL(t *testing.T, server *redistest.Server, maxTTL time.Duration) {
	t.Helper()
	const ttlScript = `local all = {} for _, key in ipairs(redis.call('KEYS', '*')) do if not key:find('}receipt:') then all[#all + 1] = redis.call('PTTL', key) end end return all`
	for _, ttl := range testutil.Must(server.Do("EVAL", ttlScript, "0").AsIntSlice()) {
		if ttl == -1 || ttl > maxTTL.Milliseconds()+1 {
			t.Errorf("a key has a TTL of %d ms, expected at most %v", ttl, maxTTL)
		}
	}
}

func TestEveryKeyExpires(t *testing.T) {
	t.Parallel()
	const period = 100 * time.Millisecond
	server := redistest.Start(t)
	nodes := newNodeGroup(t, server.URL(), redisstore.Options{})
	limits := compileRules(weir.TokenBucket(5, period), weir.FixedWindow(5, period), weir.SlidingWindowCounter(5, period),
		weir.SlidingWindowLog(5, period), weir.Limit{Algorithm: weir.AlgorithmConcurrency, Rate: 5, Period: period})
	var admittedCount int64
	for start := time.Now(); time.Since(start) < 4*period; time.Sleep(requestInterval) {
		admittedCount += nodes.decideConcurrently(8, func(i int) []weir.Check { return newChecks(fmt.Sprint(i), limits...) }).admittedCount
		refunded := newChecks("refunded", limits...)
		if nodes[0].mustDecide(refunded...).Allowed {
			for _, c := range refunded {
				nodes[0].mustDecide(c.Adjustment(-1))
			}
		}
		assertMaxTTL(t, server, 2*period)
	}
	if admittedCount == 0 {
		t.Error("no request was admitted, expected at least 1")
	}
	testutil.WaitUntil(t, "the last key to expire", func() bool { return len(listKeys(server)) == 0 })
}

// A charge written with SETRANGE keeps the TTL, which must still cover the usage.
func TestTTLCoversUsageWithFewUpdates(t *testing.T) {
	t.Parallel()
	const chargeCount, maxReadDelay = 100, 30 * time.Second
	server := redistest.Start(t)
	n := newNode(t, server.URL(), redisstore.Options{Timeout: testutil.WaitTimeout})
	for _, limit := range []weir.Limit{weir.TokenBucket(chargeCount, 300*day), weir.FixedWindow(chargeCount, 300*day), weir.SlidingWindowCounter(chargeCount, 300*day)} {
		server.Do("FLUSHALL")
		server.Do("CONFIG", "RESETSTAT")
		for i := range chargeCount {
			checks := newChecks("client", compileRules(limit)...)
			n.mustDecide(checks...)
			ttl := time.Duration(queryInt(server, "PTTL", listKeys(server)[0])) * time.Millisecond
			if lifetime := checks[0].Decision().ResetAfter; ttl < lifetime-maxReadDelay || ttl > min(8*lifetime, max(lifetime, limit.Period))+2*time.Millisecond { // both ends are rounded
				t.Fatalf("%v, charge %d: a TTL of %v for usage that lasts %v", limit.Algorithm, i+1, ttl, lifetime)
			}
		}
		if set := server.Info("cmdstat_set"); !regexp.MustCompile(`^calls=[1-3],`).MatchString(set) {
			t.Errorf("%v: SET has %s, expected at most 3", limit.Algorithm, set)
		}
	}
}

func TestLogTTLIsUpdatedInSteps(t *testing.T) {
	t.Parallel()
	const chargeCount, period, step = 100, 160 * day, 10 * day
	server, clock := redistest.Start(t), new(fakeClock)
	n := newNode(t, server.URL(), redisstore.Options{Timeout: testutil.WaitTimeout, Clock: clock.now})
	server.Do("CONFIG", "RESETSTAT")
	rule, ttlExpiry, renewals := compileRules(weir.SlidingWindowLog(chargeCount, period))[0], clock.now(), ""
	for i := range chargeCount {
		clock.advance(day)
		n.mustDecide(newChecks("client", rule)...)
		// Only the fake clock advances, so a TTL is relative to the charge that set it.
		if calls, _, _ := strings.Cut(server.Info("cmdstat_pexpire"), ","); calls != renewals {
			renewals, ttlExpiry = calls, clock.now().Add(time.Duration(queryInt(server, "PTTL", listKeys(server)[0]))*time.Millisecond)
		}
		if margin := ttlExpiry.Sub(clock.now()) - period; margin < 0 || margin > step+2*time.Minute {
			t.Fatalf("after charge %d the TTL exceeds the lifetime of the usage by %v", i+1, margin)
		}
	}
	if renewals != "calls=10" && renewals != "calls=11" {
		t.Errorf("PEXPIRE has %s, expected one for every ten charges", renewals)
	}
}

func TestSubsecondUsageIsRetained(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	n := newNode(t, server.URL(), redisstore.Options{})
	rule := compileRules(weir.TokenBucket(3, time.Second).WithCapacity(1))[0]
	first, second := newChecks("client", rule), newChecks("client", rule)
	n.mustDecide(first...)
	// The expected result is computed from Redis's timestamps, so machine load cannot affect it.
	if d, interval := n.mustDecide(second...), second[0].Now-first[0].Now; d.Allowed != (interval > 333_333) {
		t.Errorf("%d µs after the first request, the second got %+v", interval, d)
	}
}

// TestMemoryUse logs the sizes in docs/guarantees.md.
func TestMemoryUse(t *testing.T) {
	t.Parallel()
	server, clock := redistest.Start(t), new(fakeClock)
	n := newNode(t, server.URL(), redisstore.Options{Clock: clock.now, Timeout: testutil.WaitTimeout})
	const keyCount, perDecision, entryCount = 20_000, 100, 1000
	for _, rule := range compileAllAlgorithms(100) {
		server.Do("FLUSHALL", "SYNC")
		before := server.InfoInt("used_memory")
		for batch := range keyCount / perDecision {
			var checks []weir.Check
			for i := range perDecision {
				checks = append(checks, newChecks(fmt.Sprint(batch, " ", i), rule)...)
			}
			n.mustDecide(checks...)
			n.mustDecide(checks...) // SETRANGE may reallocate the value
		}
		bytesPerKey := (server.InfoInt("used_memory") - before) / keyCount
		if t.Logf("%v: %d bytes per key", rule.Params.Kind, bytesPerKey); bytesPerKey > 400 {
			t.Error("expected at most 400 bytes per key")
		}
	}

	server.Do("FLUSHALL")
	sortedSet := []string{"ZADD", "sorted-set"}
	for range entryCount {
		clock.advance(time.Millisecond)
		n.mustDecide(newChecks("client", countingRules[0])...)
		at := fmt.Sprint(clock.now().UnixMicro())
		sortedSet = append(sortedSet, at, at)
	}
	key := listKeys(server)[0]
	server.Do(sortedSet...)
	log, set := queryInt(server, "MEMORY", "USAGE", key, "SAMPLES", "0"), queryInt(server, "MEMORY", "USAGE", "sorted-set", "SAMPLES", "0")
	t.Logf("%d entries: %d bytes as a log, %d as a sorted set", entryCount, log, set)
	if queryInt(server, "LLEN", key) != entryCount+1 || 5*log > set {
		t.Error("expected the log to hold every entry in at most 1/5 of the sorted set's memory")
	}
}
