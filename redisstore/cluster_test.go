package redisstore_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
	"github.com/weir/weir/store"
)

const (
	partitionCount = 64
	slotCount      = 16384
)

// findSlot returns the slot of a partition, by storing a key in the partition.
func findSlot(t *testing.T, cluster *redistest.Cluster, partition int) int {
	t.Helper()
	prefix := fmt.Sprint("slot-of-", partition)
	n := newNode(t, cluster.URL(), redisstore.Options{Prefix: prefix})
	defer n.store.Close()
	n.mustDecide(newChecks(n.findKeyInPartition(partition, "any"), quotaRules[1])...)
	for _, server := range cluster.Nodes {
		for _, key := range testutil.Must(server.Do("KEYS", prefix+":*").AsStrSlice()) {
			return cluster.Slot(key)
		}
	}
	t.Fatal("no key was stored")
	return 0
}

func TestResharding(t *testing.T) {
	cluster := redistest.StartCluster(t, 3, 0)
	slot := findSlot(t, cluster, 0)
	nodes := newNodeGroup(t, cluster.URL(), redisstore.Options{})
	// The keys of the 5 ms limits expire during the migration.
	load := startLoad(t, nodes, compileRules(weir.FixedWindow(1e5, 5*time.Millisecond), weir.SlidingWindowLog(1e5, 5*time.Millisecond))...)

	for round, target := range []*redistest.Server{cluster.Nodes[1], cluster.Nodes[2]} {
		clients := make([]string, 6)
		for i := range clients {
			clients[i] = nodes[0].findKeyInPartition(0, fmt.Sprint("existing-", round, "-", i))
			nodes.sendRequests(clients[i], 1)
		}
		migration := cluster.BeginMigration(slot, target)
		load.waitForTraffic()
		for _, client := range clients {
			nodes.assertSharedQuota(client, quota-nodeCount)
			nodes.assertSharedQuota(nodes[0].findKeyInPartition(0, "new-"+client), quota)
			migration.MoveKeys(5)
		}
		migration.Finish()
		for _, client := range clients {
			nodes.assertSharedQuota(client, 0)
			if usedUnits := nodes[0].getUsage(client, quotaRules[0]); usedUnits != quota {
				t.Errorf("%s: the higher limit was charged %d for %d requests", client, usedUnits, quota)
			}
		}
	}
	load.stopAndVerifyExact()
}

// The source of a slot migration rejects a script's access to any key that it does not
// hold, even if the key existed when the script started.
func TestKeyDeletionDuringSlotMigration(t *testing.T) {
	t.Parallel()
	cluster := redistest.StartCluster(t, 2, 0, "--hz", "1") // delays the active expiry of keys
	slot := findSlot(t, cluster, 0)
	clock := new(fakeClock)
	n := newNode(t, cluster.URL(), redisstore.Options{})
	fakeClockNode := newNode(t, cluster.URL(), redisstore.Options{Clock: clock.now})
	log, shortRule := quotaRules[0], compileRules(weir.TokenBucket(1, 200*time.Millisecond))[0]

	refunded, reset, expired := newChecks(n.findKeyInPartition(0, "refunded"), log), newChecks(n.findKeyInPartition(0, "reset"), log), newChecks(n.findKeyInPartition(0, "expired"), log)
	expiring := newChecks(n.findKeyInPartition(0, "expiring"), log, shortRule)
	n.mustDecide(refunded...)
	n.mustDecide(reset...)
	fakeClockNode.mustDecide(expired...)
	clock.advance(2 * day)
	n.mustDecide(expiring...)
	cluster.BeginMigration(slot, cluster.Nodes[1])

	for _, step := range []struct {
		name          string
		node          *node
		checks        []weir.Check
		expectedUsage int64
	}{
		{"a key that expires", n, expiring, 2},
		{"a refund of the only charge", n, []weir.Check{refunded[0].Adjustment(-1)}, 0},
		{"a reset", n, []weir.Check{{Rule: log, Key: reset[0].Key, Mode: store.Clear}}, 0},
		{"a log whose entries have expired", fakeClockNode, expired, 1},
	} {
		time.Sleep(expiring[1].Decision().ResetAfter + 2*time.Millisecond)
		d := step.node.mustDecide(step.checks...)
		if usedUnits := step.node.getUsage(step.checks[0].Key, log); !d.Allowed || d.Degraded || usedUnits != step.expectedUsage {
			t.Errorf("%s: got %+v with %d used, expected %d", step.name, d, usedUnits, step.expectedUsage)
		}
	}
}

func TestCluster(t *testing.T) {
	t.Parallel()
	cluster := redistest.StartCluster(t, 3, 0)
	nodes := newNodeGroup(t, cluster.URL(), redisstore.Options{})

	t.Run("tags are spread evenly over the slots", func(t *testing.T) {
		nodeGroup{nodes[0]}.decideConcurrently(partitionCount, func(i int) []weir.Check { return newChecks(nodes[0].findKeyInPartition(i, "key"), quotaRules[1]) })
		var tagsPerRange [partitionCount]int
		for _, server := range cluster.Nodes {
			for _, key := range listKeys(server) {
				tagsPerRange[cluster.Slot(key)*partitionCount/slotCount]++
			}
		}
		for i, keyCount := range tagsPerRange {
			if keyCount != 1 {
				t.Errorf("slot range %d has %d tags, expected 1", i, keyCount)
			}
		}
	})

	t.Run("keys are spread evenly over the tags", func(t *testing.T) {
		var keyCount [partitionCount]int
		for i := range 1000 * partitionCount {
			keyCount[nodes[0].store.Partition(fmt.Sprint("10.0.", i/256, ".", i%256))]++
		}
		for tag, n := range keyCount {
			if n < 850 || n > 1150 {
				t.Errorf("tag %d has %d keys, expected about 1000", tag, n)
			}
		}
	})

	for _, key := range []string{"{}", "{a}", "{a}b", "}{", "{", ""} {
		nodes.assertSharedQuota(key, quota)
	}

	t.Run("a limit per user with a global one", func(t *testing.T) {
		const userCount, perUser, globalLimit = 10, 6, 50
		for i, user := range compileAllAlgorithms(perUser) {
			global, name := compileAllAlgorithms(globalLimit)[i], user.Params.Kind
			buildChecks := func(i int) []weir.Check {
				return append(newChecks(fmt.Sprint("user-", i%userCount), user), newChecks("global", global)...)
			}
			firstUser := nodes.decideConcurrently(attemptsPerNode, func(int) []weir.Check { return buildChecks(0) })
			allUsers := nodes.decideConcurrently(userCount*perUser, buildChecks)
			if firstUser != (decisionCounts{admittedCount: perUser}) || allUsers != (decisionCounts{admittedCount: globalLimit - perUser}) {
				t.Errorf("%v: one user got %+v, expected %d; then all users got %+v, expected %d", name, firstUser, perUser, allUsers, globalLimit-perUser)
			}
			var chargedCount int64
			for i := range userCount {
				chargedCount += nodes[0].getUsage(buildChecks(i)[0].Key, user)
			}
			if chargedCount != globalLimit {
				t.Errorf("%v: the users were charged %d for %d requests", name, chargedCount, globalLimit)
			}
		}
	})
}
