package redisstore_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
)

// This test is not parallel, because a saturated scheduler extends the timeout.
func TestDecisionLatencyIsBoundedByTimeout(t *testing.T) {
	server, cluster := redistest.Start(t), redistest.StartCluster(t, 1, 0)
	for _, server := range []*redistest.Server{server, cluster.Nodes[0]} {
		nodes := newNodeGroup(t, server.URL(), redisstore.Options{})
		measureDecisions := func() time.Duration {
			start := time.Now()
			actual := nodes.decideConcurrently(attemptsPerNode, func(i int) []weir.Check { // on a Cluster, two sequential calls
				return append(newChecks(fmt.Sprint(i), countingRules...), newChecks("global", countingRules...)...)
			})
			if expected := int64(nodeCount * attemptsPerNode); actual != (decisionCounts{expected, expected}) {
				t.Errorf("got %+v, expected all %d admitted locally", actual, expected)
			}
			return time.Since(start)
		}
		server.Pause()
		// The margins allow for a loaded machine, and are less than a second timeout.
		if elapsed := measureDecisions(); elapsed > longTimeout*3/2 {
			t.Errorf("the first decisions took %v with a timeout of %v", elapsed, longTimeout)
		}
		if elapsed := measureDecisions(); elapsed > longTimeout/2 {
			t.Errorf("later decisions took %v, expected at most half the timeout", elapsed)
		}
		server.Kill()
	}
}

func TestRedisUnavailableAtStartup(t *testing.T) {
	t.Parallel()
	server, cluster := redistest.Start(t), redistest.StartCluster(t, 1, 0)
	for _, server := range []*redistest.Server{server, cluster.Nodes[0]} {
		server.Kill()
		nodes := newNodeGroup(t, server.URL(), redisstore.Options{})
		if actual, expected := nodes.sendRequests("early", 2), (decisionCounts{2 * nodeCount, 2 * nodeCount}); actual != expected {
			t.Errorf("without Redis got %+v, expected %+v", actual, expected)
		}
		server.Restart()
		testutil.WaitUntil(t, "Redis to be available", func() bool { _, err := server.Try("GET", "key"); return err == nil })
		nodes.waitForRecovery()
		nodes.assertSharedQuota("early", quota-2*nodeCount)
		if n := nodes[0]; n.countLogMatches("is failing") != 1 || n.countLogMatches("is back") != 1 {
			t.Errorf("expected one log line for the failure and one for the recovery, got:\n%s", n.log)
		}
	}
}

func TestRecoveryAddsLocalUsageToStoredUsage(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	nodes, limits := newNodeGroup(t, server.URL(), redisstore.Options{}), compileAllAlgorithms(quota)
	sendRequests := func(key string, perNode int) {
		nodes.decideConcurrently(perNode, func(int) []weir.Check { return newChecks(key, limits...) })
	}
	sendRequests("light", 1)
	sendRequests("heavy", 5)
	server.Do("REPLICAOF", "127.0.0.1", "0") // makes the server read-only
	sendRequests("light", 2)
	sendRequests("heavy", 5)
	server.Do("REPLICAOF", "NO", "ONE")
	nodes.waitForRecovery()
	for _, rule := range limits {
		lightUsage, heavyDecision := nodes[0].getUsage("light", rule), nodes[0].mustDecide(weir.Check{Rule: rule, Key: "heavy"})
		if lightUsage != 3*nodeCount || heavyDecision.Remaining != 0 {
			t.Errorf("%v: light used %d, expected %d; heavy has %+v, expected 0 remaining", rule.Params.Kind, lightUsage, 3*nodeCount, heavyDecision)
		}
	}
}

func TestCallWithLostReplyIsChargedOnce(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	proxy := redistest.StartProxy(t, server)
	n := newNode(t, withParameters(proxy.URL(), "client_name=node"), redisstore.Options{})
	// If the reply to INFO were dropped, the decision queued after it would not be sent.
	waitForEvictionCheck(t, server, "node")
	n.mustDecide(newChecks("client", quotaRules...)...)
	proxy.DropReplies(true)
	if d := n.mustDecide(newChecks("client", quotaRules...)...); !d.Allowed || !d.Degraded {
		t.Errorf("got %+v, expected local admission", d)
	}
	proxy.DropReplies(false)
	nodeGroup{n}.waitForRecovery()
	nodeGroup{n}.assertSharedQuota("client", quota-2)
}

func TestCancellationDoesNotStartOutage(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	n := newNode(t, server.URL(), redisstore.Options{Timeout: testutil.WaitTimeout})
	server.Pause()
	var concurrentCallers sync.WaitGroup
	for range 20 {
		concurrentCallers.Go(func() {
			ctx, cancel := context.WithCancel(t.Context())
			time.AfterFunc(20*time.Millisecond, cancel)
			if _, err := n.Decide(ctx, newChecks("cancelled", quotaRules...)); !errors.Is(err, context.Canceled) {
				t.Errorf("got %v, expected the context's error", err)
			}
		})
	}
	concurrentCallers.Wait()
	server.Resume()
	nodeGroup{n}.assertSharedQuota("next", quota)
	if n.Degraded() || n.log.String() != "" {
		t.Error("the limiter is degraded, expected no outage")
	}
}

func TestFullQueueReturnsErrOverloaded(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	n := newNode(t, server.URL(), redisstore.Options{Timeout: testutil.WaitTimeout, MaxQueue: 10})
	const concurrentCallers = 200
	var (
		admittedCount, overloadedCount atomic.Int64
		done                           sync.WaitGroup
	)
	server.Pause() // the pause is much shorter than Options.Timeout
	for range concurrentCallers {
		done.Go(func() {
			switch d, err := n.Decide(t.Context(), newChecks("client", countingRules...)); {
			case errors.Is(err, weir.ErrOverloaded):
				overloadedCount.Add(1)
			case err == nil && d.Allowed && !d.Degraded:
				admittedCount.Add(1)
			}
		})
	}
	testutil.WaitUntil(t, "the queue to overflow", func() bool { return overloadedCount.Load() > 0 })
	server.Resume()
	done.Wait()
	if usedUnits := n.getUsage("client", countingRules[0]); usedUnits != admittedCount.Load() || usedUnits+overloadedCount.Load() != concurrentCallers || n.Degraded() {
		t.Errorf("of %d callers %d were admitted, %d got ErrOverloaded and %d charged", concurrentCallers, admittedCount.Load(), overloadedCount.Load(), usedUnits)
	}
}

func TestCPUSaturationDoesNotStartOutage(t *testing.T) {
	const (
		spinnerCount = 2000
		// Each wait in the run queue takes spinnerCount×spinDuration, twice the timeout.
		spinDuration = 2 * redisstore.DefaultTimeout / spinnerCount
	)
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // leaves a CPU for Redis
	nodes := newNodeGroup(t, redistest.Start(t).URL(), redisstore.Options{Timeout: redisstore.DefaultTimeout})
	var (
		stopped  atomic.Bool
		spinners sync.WaitGroup
	)
	for range spinnerCount {
		spinners.Go(func() {
			for !stopped.Load() {
				for start := time.Now(); time.Since(start) < spinDuration; {
					continue
				}
				runtime.Gosched()
			}
		})
	}
	for i := range 3 {
		nodes.assertSharedQuota(fmt.Sprint("client-", i), quota)
	}
	stopped.Store(true)
	spinners.Wait()
	for _, n := range nodes {
		if n.Degraded() {
			t.Error("the limiter is degraded, expected no outage")
		}
	}
}

// The assertion is a lower bound, so machine load cannot fail it.
func TestLongRunQueueExtendsTimeout(t *testing.T) {
	const spinnerCount, timeout = 100, redisstore.DefaultTimeout
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	server := redistest.Start(t)
	n := newNode(t, server.URL(), redisstore.Options{Timeout: timeout})
	var (
		stopped  atomic.Bool
		spinners sync.WaitGroup
	)
	defer spinners.Wait()
	defer stopped.Store(true)
	for range spinnerCount { // each yields immediately, so the watchdog is not delayed
		spinners.Go(func() {
			for !stopped.Load() {
				runtime.Gosched()
			}
		})
	}
	testutil.WaitUntil(t, "a reply from Redis", func() bool { return !n.mustDecide(newChecks("client", countingRules...)...).Degraded })
	server.Pause()
	start := time.Now()
	d := n.mustDecide(newChecks("client", countingRules...)...)
	if elapsed := time.Since(start); !d.Degraded || elapsed < 5*timeout {
		t.Errorf("got %+v after %v, expected a timeout after about ten times %v", d, elapsed, timeout)
	}
}

// Each hash tag has its own calls in flight. If they were as large as on a single
// server, an overload would queue in Redis for longer than the timeout.
func TestClusterOverloadQueuesInProcess(t *testing.T) {
	const maxPerCall, maxCallers = 20, 20_000
	var (
		admittedCount, overloadedCount, oversizedCount atomic.Int64
		workers                                        sync.WaitGroup
	)
	server := redistest.StartCluster(t, 1, 0).Nodes[0]
	n := newNode(t, server.URL(), redisstore.Options{
		Timeout: testutil.WaitTimeout, MaxQueue: 2 * maxPerCall * partitionCount,
		Observe: func(decisionCount int, _ time.Duration) {
			if decisionCount > maxPerCall {
				oversizedCount.Add(1)
			}
		},
	})
	server.Pause() // the pause is much shorter than Options.Timeout
	concurrentCallers := int64(0)
	for ; concurrentCallers < maxCallers && overloadedCount.Load() == 0; concurrentCallers++ {
		request := newChecks(fmt.Sprint("client-", concurrentCallers), quotaRules[1])
		workers.Go(func() {
			switch d, err := n.Decide(context.Background(), request); {
			case errors.Is(err, weir.ErrOverloaded):
				overloadedCount.Add(1)
			case err == nil && d.Allowed && !d.Degraded:
				admittedCount.Add(1)
			}
		})
		runtime.Gosched()
	}
	testutil.WaitUntil(t, "the queue to overflow", func() bool { return overloadedCount.Load() > 0 })
	server.Resume()
	workers.Wait()
	if oversizedCount.Load() > 0 {
		t.Errorf("%d calls had more than %d decisions", oversizedCount.Load(), maxPerCall)
	}
	if storedUnits := queryInt(server, "DBSIZE"); storedUnits != admittedCount.Load() || storedUnits+overloadedCount.Load() != concurrentCallers || n.Degraded() {
		t.Errorf("of %d callers %d were admitted, %d got ErrOverloaded and %d charged", concurrentCallers, admittedCount.Load(), overloadedCount.Load(), storedUnits)
	}
}
