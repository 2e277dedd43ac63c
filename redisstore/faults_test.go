package redisstore_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
	"github.com/weir/weir/store"
)

// An outage is a fault that makes Redis, or a Cluster's first primary, unavailable.
type outage struct {
	url         string
	injectFault func()
	// removeFault returns as soon as Redis is available.
	removeFault func()
	// assertDuring makes additional assertions during the outage.
	assertDuring func(nodeGroup)
	loss         dataLoss
}

// dataLoss is the data that Redis loses in an outage.
type dataLoss int

const (
	lossNone dataLoss = iota
	// lossUnreplicated is the writes made after injectFault was called.
	lossUnreplicated
	lossAll
)

// runScenario injects the fault under load, and asserts the number of requests admitted
// before, during and after the outage.
func (o outage) runScenario(t *testing.T) {
	t.Helper()
	nodes := newNodeGroup(t, o.url, redisstore.Options{})
	keyBefore, keyDuring, keyAfter := nodes[0].findKeyInPartition(0, "before"), nodes[0].findKeyInPartition(0, "during"), nodes[0].findKeyInPartition(0, "after")
	load := startLoad(t, nodes)
	nodes.assertSharedQuota(keyBefore, quota)

	replicatedCount := load.admittedCount.Load()
	o.injectFault()
	nodes.waitForOutage()
	maxLost := load.admittedCount.Load() - load.degradedCount.Load() + callerCount
	if actual, expected := nodes.sendRequests(keyDuring, attemptsPerNode), (decisionCounts{nodeCount * quota, nodeCount * attemptsPerNode}); actual != expected {
		t.Errorf("during the outage got %+v, expected %+v: the quota on each node", actual, expected)
	}
	if actual := nodes.sendRequests(keyBefore, attemptsPerNode); actual.admittedCount != 0 {
		t.Errorf("a key over its quota was admitted %d times during the outage, expected 0", actual.admittedCount)
	}
	if o.assertDuring != nil {
		o.assertDuring(nodes)
	}
	load.waitForTraffic()

	o.removeFault()
	nodes.waitForRecovery()
	nodes.assertSharedQuota(keyAfter, quota)
	nodes.assertSharedQuota(keyDuring, 0)
	if usedUnits := nodes[0].getUsage(keyDuring, quotaRules[1]); usedUnits != quota {
		t.Errorf("the nodes wrote back %d, expected the limit of %d", usedUnits, quota)
	}
	if o.loss != lossAll {
		nodes.assertSharedQuota(keyBefore, 0)
	}
	load.stopAndVerify([]int64{lossNone: 0, lossUnreplicated: maxLost - replicatedCount, lossAll: maxLost}[o.loss])
}

func TestKillAndRestart(t *testing.T) {
	server := redistest.Start(t)
	outage{url: server.URL(), injectFault: server.Kill, removeFault: server.Restart, loss: lossAll}.runScenario(t)
}

func TestPause(t *testing.T) {
	server := redistest.Start(t)
	outage{url: server.URL(), injectFault: server.Pause, removeFault: server.Resume}.runScenario(t)
}

func TestLostReplies(t *testing.T) {
	proxy := redistest.StartProxy(t, redistest.Start(t))
	outage{
		url:         proxy.URL(),
		injectFault: func() { proxy.DropReplies(true) },
		removeFault: func() { proxy.DropReplies(false) },
	}.runScenario(t)
}

func TestFullRedisIsNotAnOutage(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t, "--maxmemory", "1")
	proxy := redistest.StartProxy(t, server)
	s := newStore(t, proxy.URL(), redisstore.Options{})
	assertFull := func() {
		t.Helper()
		if err := s.Decide(t.Context(), newChecks("client", quotaRules...)); !errors.Is(err, store.ErrFull) || s.Err() != nil {
			t.Fatalf("Decide returned %v and Err returned %v, expected ErrFull and nil", err, s.Err())
		}
	}
	assertFull()

	// A broken connection starts a probe, which must pass without a reconnection.
	scriptCalls := server.Info("cmdstat_evalsha")
	proxy.CloseConnections()
	_ = s.Decide(t.Context(), newChecks("client", quotaRules...)) // fails with a connection error or ErrFull
	testutil.WaitUntil(t, "a script call", func() bool { return server.Info("cmdstat_evalsha") != scriptCalls })
	assertFull()

	server.Do("CONFIG", "SET", "maxmemory", "0")
	if err := s.Decide(t.Context(), newChecks("client", quotaRules...)); err != nil {
		t.Errorf("with free memory Decide returned %v", err)
	}
}

func TestPrimaryDemotedWithSocketsOpen(t *testing.T) {
	oldPrimary, newPrimary := redistest.Start(t), redistest.Start(t)
	proxy := redistest.StartProxy(t, oldPrimary)
	outage{
		url:         proxy.URL(),
		injectFault: func() { oldPrimary.Do(append([]string{"REPLICAOF"}, strings.Split(newPrimary.Addr, ":")...)...) },
		removeFault: func() { proxy.SetTarget(newPrimary) },
		loss:        lossAll,
	}.runScenario(t)
}

// SIGKILL closes a primary's sockets, and SIGSTOP leaves them open.
var primaryFaults = map[string]func(*redistest.Server){
	"SIGKILL": (*redistest.Server).Kill,
	"SIGSTOP": (*redistest.Server).Pause,
}

func TestSentinelFailover(t *testing.T) {
	for name, injectFault := range primaryFaults {
		t.Run(name, func(t *testing.T) {
			group := redistest.StartSentinel(t)
			oldPrimary := group.Primary()
			setQuorum := func(sentinels []*redistest.Server, quorum string) {
				for _, sentinel := range sentinels {
					sentinel.Do("SENTINEL", "SET", redistest.MasterSet, "quorum", quorum)
				}
			}
			// An unreachable quorum delays the failover until removeFault, which lowers it on
			// one sentinel so that the vote cannot be split.
			setQuorum(group.Sentinels, "9")
			outage{
				url:         group.URL(),
				injectFault: func() { group.WaitForSync(); injectFault(oldPrimary) },
				removeFault: func() { setQuorum(group.Sentinels[:1], "2"); group.WaitForFailover(oldPrimary) },
				loss:        lossUnreplicated,
			}.runScenario(t)
		})
	}
}

func TestClusterFailover(t *testing.T) {
	for name, injectFault := range primaryFaults {
		t.Run(name, func(t *testing.T) {
			cluster := redistest.StartCluster(t, 3, 1)
			oldPrimary := cluster.Nodes[0]
			replica := cluster.Replicas(oldPrimary)[0]
			replica.Do("CONFIG", "SET", "cluster-replica-no-failover", "yes")
			outage{
				url:         oldPrimary.URL(), // the only node that the URL names is the one that fails
				injectFault: func() { cluster.WaitForSync(); injectFault(oldPrimary) },
				assertDuring: func(nodes nodeGroup) {
					nodes.assertSharedQuota(nodes[0].findKeyInPartition(partitionCount/2, "on the second primary"), quota)
					nodes.assertSharedQuota(nodes[0].findKeyInPartition(partitionCount-1, "on the third primary"), quota)
				},
				removeFault: func() {
					replica.Do("CONFIG", "SET", "cluster-replica-no-failover", "no")
					cluster.WaitForFailover(0, oldPrimary)
				},
				loss: lossUnreplicated,
			}.runScenario(t)
		})
	}
}

func TestScriptFlush(t *testing.T) {
	server := redistest.Start(t)
	nodes := newNodeGroup(t, server.URL(), redisstore.Options{})
	load := startLoad(t, nodes)
	for range 4 {
		if actual := nodes.sendRequests("client", 1); actual != (decisionCounts{admittedCount: nodeCount}) {
			t.Errorf("within the quota got %+v", actual)
		}
		server.Do("SCRIPT", "FLUSH")
		load.waitForTraffic()
	}
	nodes.assertSharedQuota("client", quota-4*nodeCount)
	load.stopAndVerifyExact()
}
