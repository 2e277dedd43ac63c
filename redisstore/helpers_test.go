package redisstore_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
	"github.com/weir/weir/store"
)

const (
	nodeCount = 3
	// quota is the number of requests that quotaRules admit per key.
	quota       = 20
	quotaMargin = 5

	day  = 24 * time.Hour
	year = 365 * day

	// longTimeout exceeds the latency of a healthy Redis, even on a loaded machine.
	longTimeout = time.Second
	// maxRecoveryTime bounds the time from the end of an outage to shared counting.
	maxRecoveryTime = 2 * time.Second
)

// quotaRules store one list and one string in Redis. The higher limit is first, so that
// a refusal requires a refund when the rules are charged sequentially.
var quotaRules = compileRules(weir.SlidingWindowLog(quota+quotaMargin, day), weir.TokenBucket(quota, day))

// compileAllAlgorithms returns a rule of n per year for each algorithm.
func compileAllAlgorithms(n int64) []*weir.Rule {
	return compileRules(weir.TokenBucket(n, year), weir.FixedWindow(n, year), weir.SlidingWindowCounter(n, year), weir.SlidingWindowLog(n, year))
}

func compileRules(limits ...weir.Limit) []*weir.Rule {
	compiled := make([]*weir.Rule, len(limits))
	for i, limit := range limits {
		var err error
		if compiled[i], err = limit.Compile(); err != nil {
			panic(err)
		}
	}
	return compiled
}

// newChecks returns a check of cost 1 for each rule.
func newChecks(key string, rules ...*weir.Rule) []weir.Check {
	checks := make([]weir.Check, len(rules))
	for i, rule := range rules {
		checks[i] = weir.Check{Rule: rule, Key: key, Cost: 1}
	}
	return checks
}

// A node simulates one process: a limiter with its own store.
type node struct {
	*weir.Limiter
	t     *testing.T
	store *recordingStore
	log   *testutil.SyncBuffer
}

// A recordingStore sums the cost of the calls whose outcome is unknown.
type recordingStore struct {
	*redisstore.Store
	unknownCost atomic.Int64
}

func (s *recordingStore) Decide(ctx context.Context, checks []weir.Check) error {
	err := s.Store.Decide(ctx, checks)
	if err != nil && !errors.Is(err, store.ErrNotApplied) && !errors.Is(err, store.ErrCrossSlot) {
		s.unknownCost.Add(checks[0].Cost)
	}
	return err
}

func newNode(t *testing.T, url string, opts redisstore.Options) *node {
	t.Helper()
	log := new(testutil.SyncBuffer)
	opts.Timeout, opts.Logger = cmp.Or(opts.Timeout, longTimeout), slog.New(slog.NewTextHandler(log, nil))
	store, err := redisstore.New(url, opts)
	if err != nil {
		t.Fatal(err)
	}
	n := &node{t: t, store: &recordingStore{Store: store}, log: log}
	t.Cleanup(func() {
		store.Close()
		if t.Failed() && log.String() != "" {
			t.Logf("a node logged:\n%s", log)
		}
	})
	if n.Limiter, err = weir.New(weir.WithStore(n.store), weir.WithLogger(opts.Logger)); err != nil {
		t.Fatal(err)
	}
	return n
}

// newStore returns a store without a limiter, so that nothing is retried or written back.
func newStore(t *testing.T, url string, opts redisstore.Options) *redisstore.Store {
	t.Helper()
	opts.Timeout = cmp.Or(opts.Timeout, longTimeout)
	s, err := redisstore.New(url, opts)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(s.Close)
	return s
}

// mustDecide fails the test on an error. It is safe for concurrent use.
func (n *node) mustDecide(checks ...weir.Check) weir.Decision {
	n.t.Helper()
	d, err := n.Decide(context.Background(), checks)
	if err != nil {
		n.t.Errorf("Decide failed: %v", err)
	}
	return d
}

// getUsage returns the usage of key under rule that is stored in Redis.
func (n *node) getUsage(key string, rule *weir.Rule) int64 {
	n.t.Helper()
	peek := []weir.Check{{Rule: rule, Key: key, Mode: store.Peek}}
	if n.mustDecide(peek...).Degraded {
		n.t.Errorf("the peek of %q is degraded", key)
	}
	return rule.Capacity() - peek[0].Decision().Remaining
}

// findKeyInPartition returns name with a suffix that puts it in partition. Without a
// Cluster, the only partition is 0.
func (n *node) findKeyInPartition(partition int, name string) string {
	for i := 0; ; i++ {
		if key := fmt.Sprint(name, "-", i); n.store.Partition(key) == partition {
			return key
		}
	}
}

// A nodeGroup is several nodes that share one Redis.
type nodeGroup []*node

func newNodeGroup(t *testing.T, url string, opts redisstore.Options) nodeGroup {
	t.Helper()
	nodes := make(nodeGroup, nodeCount)
	for i := range nodes {
		nodes[i] = newNode(t, url, opts)
	}
	return nodes
}

// decisionCounts counts the admitted decisions, and those made without Redis.
type decisionCounts struct{ admittedCount, degradedCount int64 }

// decideConcurrently makes perNode concurrent decisions on every node.
func (g nodeGroup) decideConcurrently(perNode int, buildChecks func(i int) []weir.Check) decisionCounts {
	var (
		admittedCount, degradedCount atomic.Int64
		callers                      sync.WaitGroup
	)
	for _, n := range g {
		for i := range perNode {
			callers.Go(func() {
				d := n.mustDecide(buildChecks(i)...)
				if d.Allowed {
					admittedCount.Add(1)
				}
				if d.Degraded {
					degradedCount.Add(1)
				}
			})
		}
	}
	callers.Wait()
	return decisionCounts{admittedCount.Load(), degradedCount.Load()}
}

// attemptsPerNode is enough for a single node to exhaust the quota.
const attemptsPerNode = 2 * quota

func (g nodeGroup) sendRequests(key string, perNode int) decisionCounts {
	return g.decideConcurrently(perNode, func(int) []weir.Check { return newChecks(key, quotaRules...) })
}

// assertSharedQuota sends more requests for key than its quota, and asserts that exactly
// expected are admitted and that no decision is degraded.
func (g nodeGroup) assertSharedQuota(key string, expected int64) {
	g[0].t.Helper()
	if actual := g.sendRequests(key, attemptsPerNode); actual != (decisionCounts{admittedCount: expected}) {
		g[0].t.Errorf("%s: got %+v, expected %d admitted, all by Redis", key, actual, expected)
	}
}

func (g nodeGroup) waitForOutage() {
	g[0].t.Helper()
	for _, n := range g {
		testutil.WaitUntil(n.t, "the store to be down", func() bool { return n.store.Err() != nil })
	}
}

// waitForRecovery must be called as soon as Redis is available.
func (g nodeGroup) waitForRecovery() {
	t, start := g[0].t, time.Now()
	t.Helper()
	for _, n := range g {
		testutil.WaitUntil(t, "the outage to end", func() bool { return !n.Degraded() })
	}
	if elapsed := time.Since(start); elapsed > maxRecoveryTime {
		t.Errorf("exact counting resumed after %v, expected within %v", elapsed, maxRecoveryTime)
	}
}

func (g nodeGroup) close() {
	for _, n := range g {
		n.store.Close()
	}
}

func (n *node) countLogMatches(text string) int { return strings.Count(n.log.String(), text) }

// listKeys returns the server's keys, except for receipts.
func listKeys(server *redistest.Server) []string {
	keys := testutil.Must(server.Do("KEYS", "*").AsStrSlice())
	return slices.DeleteFunc(keys, func(key string) bool { return strings.Contains(key, "}receipt:") })
}

// listClients returns the server's CLIENT LIST, without replication connections.
func listClients(server *redistest.Server) string {
	return testutil.Must(server.Do("CLIENT", "LIST", "TYPE", "normal").ToString())
}

// waitForEvictionCheck returns after the store whose client_name is name has read the
// server's eviction policy.
func waitForEvictionCheck(t *testing.T, server *redistest.Server, name string) {
	t.Helper()
	pattern := regexp.MustCompile(`name=` + name + ` .*cmd=(info|ping)`)
	testutil.WaitUntil(t, "the eviction policy check", func() bool { return pattern.MatchString(listClients(server)) })
}

func queryInt(server *redistest.Server, command ...string) int64 {
	return testutil.Must(server.Do(command...).AsInt64())
}

// withCredentials inserts credentials, of the form "user:password", into url.
func withCredentials(url, credentials string) string {
	return strings.Replace(url, "://", "://"+credentials+"@", 1)
}

func withParameters(url string, parameters ...string) string {
	if strings.Contains(url, "?") {
		return url + "&" + strings.Join(parameters, "&")
	}
	return url + "?" + strings.Join(parameters, "&")
}

// A fakeClock starts on 1 January 2024.
type fakeClock struct{ elapsed atomic.Int64 }

func (c *fakeClock) now() time.Time          { return time.Unix(1704067200, c.elapsed.Load()) }
func (c *fakeClock) advance(d time.Duration) { c.elapsed.Add(int64(d)) }
