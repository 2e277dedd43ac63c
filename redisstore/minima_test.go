package redisstore_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
)

func compileRefundableBucket() *weir.Rule {
	rule := compileRules(weir.TokenBucket(1000, day))[0]
	rule.Refundable = true
	return rule
}

func TestMinimaKeyIsBoundedAndExpires(t *testing.T) {
	t.Parallel()
	server, clock := redistest.Start(t), new(fakeClock)
	n, rule := newNode(t, server.URL(), redisstore.Options{Clock: clock.now}), compileRefundableBucket()
	for range 100 {
		clock.advance(time.Second)
		n.mustApply(newChecks("client", rule)...)
	}
	keys := slices.Sorted(slices.Values(listKeys(server)))
	if len(keys) != 2 || keys[1] != keys[0]+":m" {
		t.Fatalf("got the keys %q, expected a counter and its minima", keys)
	}
	if size := queryInt(server, "STRLEN", keys[1]); size != 27+31*21 {
		t.Errorf("the minima have %d bytes, expected a header and 31 minima", size)
	}
	assertMaxTTL(t, server, day+time.Minute)
}

func TestCorruptMinimaAreReplaced(t *testing.T) {
	t.Parallel()
	server, clock := redistest.Start(t), new(fakeClock)
	n, rule := newNode(t, server.URL(), redisstore.Options{Clock: clock.now}), compileRefundableBucket()
	for _, command := range append(newCorruptingCommands(clock.now())[:14], []string{"SET", strings.Repeat("\xff", 27+21)}) {
		server.Do("FLUSHALL")
		charge := n.mustApply(weir.Check{Rule: rule, Key: "client", Cost: 10})[0]
		key := slices.Max(listKeys(server))
		server.Do("DEL", key)
		server.Do(append([]string{command[0], key}, command[1:]...)...)
		if used := n.mustApply(charge.Adjustment(-4))[0].Usage.Used; used != 6 || len(testutil.Must(server.Do("GET", key).ToString())) != 27+21 {
			t.Errorf("%.40q: %d are in use, expected 6 and new minima", command, used)
		}
	}
}

// The source of a migration rejects a script that names both a key it holds and one it does not.
func TestRefundableBucketDuringSlotMigration(t *testing.T) {
	t.Parallel()
	cluster := redistest.StartCluster(t, 2, 0)
	slot, rule := findSlot(t, cluster, 1), compileRefundableBucket()
	n := newNode(t, cluster.URL(), redisstore.Options{Clock: new(fakeClock).now})
	key := n.findKeyInPartition(1, "client")
	expected := n.mustApply(weir.Check{Rule: rule, Key: key, Cost: 1})[0].Usage.Used
	migration := cluster.BeginMigration(slot, cluster.Nodes[1])
	for range 4 {
		migration.MoveKeys(1)
		charge := n.mustApply(weir.Check{Rule: rule, Key: key, Cost: 5})[0]
		if expected += 2; n.mustApply(charge.Adjustment(-3))[0].Usage.Used != expected {
			t.Fatalf("expected %d in use", expected)
		}
	}
}
