package replication

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"math/rand/v2"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"github.com/weir/weir/internal/control/kvstore"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/store"
)

var (
	errOutage = errors.New("outage")
	testRule  = &store.Rule{ID: [2]uint64{1, 2}}
)

// A testBackend is one node's connection to the cluster's tables.
type testBackend struct {
	store.Store
	tables                         *atomic.Pointer[kvstore.Memory]
	failure                        atomic.Pointer[error]
	denied                         atomic.Bool // makes Put and Read fail while Err returns nil
	readCount, putCount, byteCount atomic.Int64
}

func (b *testBackend) setErr(err error) { b.failure.Store(&err) }

func (b *testBackend) Err() error {
	if err := b.failure.Load(); err != nil {
		return *err
	}
	return nil
}

func (b *testBackend) Put(ctx context.Context, table string, r kvstore.Record) (bool, error) {
	if b.putCount.Add(1); b.Err() != nil || b.denied.Load() {
		return false, errOutage
	}
	return b.tables.Load().Put(ctx, table, r)
}

func (b *testBackend) Read(ctx context.Context, table, cursor string) (kvstore.Page, error) {
	if b.readCount.Add(1); b.Err() != nil || b.denied.Load() {
		return kvstore.Page{}, errOutage
	}
	page, err := b.tables.Load().Read(ctx, table, cursor)
	for _, r := range page.Records {
		b.byteCount.Add(int64(len(r.Name) + 32 + len(r.Value)))
	}
	return page, err
}

type testNode struct {
	*Replicator
	backend *testBackend
}

type testCluster struct {
	t      *testing.T
	tables atomic.Pointer[kvstore.Memory]
	nodes  []*testNode
	log    testutil.SyncBuffer
}

// runWithCluster runs test on a virtual clock. It fails if a goroutine outlives its store.
func runWithCluster(t *testing.T, test func(t *testing.T, c *testCluster)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		c := &testCluster{t: t}
		c.tables.Store(new(kvstore.Memory))
		defer time.Sleep(2 * pollInterval)
		defer c.setErr(store.ErrClosed)
		test(t, c)
	})
}

func (c *testCluster) newNode() *testNode {
	backend := &testBackend{tables: &c.tables}
	n := &testNode{New(backend, slog.New(slog.NewTextHandler(&c.log, nil))), backend}
	c.nodes = append(c.nodes, n)
	return n
}

func (c *testCluster) startNode(globalLimits ...string) *testNode {
	n := c.newNode()
	for _, name := range globalLimits {
		n.JoinTrafficSharing(name)
	}
	n.Start()
	synctest.Wait()
	return n
}

func (c *testCluster) setErr(err error) {
	for _, n := range c.nodes {
		n.backend.setErr(err)
	}
}

func (c *testCluster) readTable(name string) map[string]kvstore.Record {
	synctest.Wait()
	return testutil.Must(kvstore.ReadAll(c.t.Context(), c.tables.Load(), name))
}

// publishState publishes a ban of the given duration or, if that is 0, a reset.
func (n *testNode) publishState(key string, duration time.Duration) store.State {
	now := time.Now().UnixMicro()
	usage := store.State{At: now, Expires: now + duration.Microseconds(), Used: duration.Milliseconds()}
	n.Publish(&store.Check{Rule: testRule, Key: key, Usage: usage})
	return usage
}

// assertStateAfter expects no state if expected is the zero State.
func (c *testCluster) assertStateAfter(delay time.Duration, key string, expected store.State, nodes ...*testNode) {
	c.t.Helper()
	time.Sleep(delay)
	synctest.Wait()
	for i, n := range nodes {
		if actual, found := n.Lookup(&store.Check{Rule: testRule, Key: key}); actual != expected || found != (expected != store.State{}) {
			c.t.Errorf("node %d has %+v for %q, expected %+v", i+1, actual, key, expected)
		}
	}
}

const pollDelay = pollInterval + time.Millisecond

func TestBanReplicatesAndExpires(t *testing.T) {
	runWithCluster(t, func(t *testing.T, c *testCluster) {
		a, b := c.startNode(), c.startNode()
		ban := a.publishState("secret", time.Minute)
		c.assertStateAfter(pollDelay, "secret", ban, a, b, c.startNode())
		c.assertStateAfter(0, "other", store.State{}, a, b)
		b.Publish(&store.Check{Rule: testRule, Key: "secret", Usage: ban})

		const expectedName, expectedValue = "c_0JZV8U5pr0vL4hh5wWwQ", "00035d013b37e00000035d013ecb6700000000000000ea600000000000000000"
		if records := c.readTable("replicated"); len(records) != 1 || fmt.Sprintf("%x", records[expectedName].Value) != expectedValue {
			t.Errorf("stored %v, expected %s: %s", records, expectedName, expectedValue)
		}
		if count := b.backend.putCount.Load(); count != 0 {
			t.Errorf("a known ban caused %d writes, expected 0", count)
		}
		c.assertStateAfter(time.Minute, "secret", store.State{}, a, b, c.startNode())
	})
}

func TestLaterStateWins(t *testing.T) {
	runWithCluster(t, func(_ *testing.T, c *testCluster) {
		a, b, lateNode := c.startNode(), c.startNode(), c.startNode()
		lateNode.backend.setErr(errOutage)
		lateNode.publishState("key", time.Hour)
		reset := a.publishState("key", 0) // has the same timestamp as lateNode's ban
		c.assertStateAfter(time.Second, "key", reset, a, b)
		lateNode.backend.setErr(nil)
		c.assertStateAfter(time.Second, "key", reset, a, b, lateNode)

		a.publishState("key", 0)
		ban := a.publishState("key", time.Hour)
		c.assertStateAfter(pollDelay, "key", ban, a, b, lateNode)
	})
}

func TestPublishIsRetriedAfterAnOutage(t *testing.T) {
	runWithCluster(t, func(_ *testing.T, c *testCluster) {
		a, b := c.startNode(), c.startNode()
		a.backend.setErr(errOutage)
		ban := a.publishState("key", time.Hour)
		c.assertStateAfter(time.Minute, "key", store.State{}, b)
		a.backend.setErr(nil)
		c.assertStateAfter(2*pollDelay, "key", ban, b)
	})
}

func TestResetIsRetainedAfterItsRecordExpires(t *testing.T) {
	replica := newCounterReplica(new(kvstore.Memory))
	newReset := func(i int) *store.Check {
		return &store.Check{Rule: testRule, Key: fmt.Sprint(i), Usage: store.State{At: 5, Expires: 5}}
	}
	const resetCount = 2*resetGenerationSize + 1
	for i := range resetCount {
		if replica.addLocalState(newReset(i)); i%1000 == 0 {
			replica.deleteExpired(time.Now().AddDate(0, 1, 0))
		}
	}
	for i, expected := range map[int]bool{0: false, resetCount - resetGenerationSize: true, resetCount - 1: true} {
		if usage, found := replica.lookupState(newReset(i)); found != expected || found && usage != newReset(i).Usage {
			t.Errorf("reset %d: got %+v, %v; expected %v", i, usage, found, expected)
		}
	}
}

func TestBansAndResetsAreBoundedSeparately(t *testing.T) {
	runWithCluster(t, func(t *testing.T, c *testCluster) {
		a, b := c.startNode(), c.startNode()
		for i := range maxRecordsPerKind + 5 {
			a.publishState(fmt.Sprint(i), time.Hour)
		}
		c.assertStateAfter(time.Second, fmt.Sprint(maxRecordsPerKind), store.State{}, b)
		if count := len(c.readTable(counterTable)); count != maxRecordsPerKind || !strings.Contains(c.log.String(), "too many bans") {
			t.Errorf("the table has %d records and the log %q; expected %d and a warning", count, c.log.String(), maxRecordsPerKind)
		}
		c.assertStateAfter(pollDelay, "quota", a.publishState("quota", 0), b)
		c.assertStateAfter(pollDelay, "0", a.publishState("0", 0), b)
	})
}

func TestStoreCallCountDependsOnUsage(t *testing.T) {
	runWithCluster(t, func(t *testing.T, c *testCluster) {
		unused, started, denied := c.newNode(), c.startNode(), c.startNode()
		denied.backend.denied.Store(true)
		time.Sleep(time.Minute + time.Millisecond)
		for n, expected := range map[*testNode]int64{unused: 0, started: 241, denied: 20} {
			if readCount, putCount := n.backend.readCount.Load(), n.backend.putCount.Load(); readCount != expected || putCount != 0 {
				t.Errorf("got %d reads and %d writes, expected %d and 0", readCount, putCount, expected)
			}
		}
		if log := c.log.String(); strings.Count(log, "cannot replicate") != 1 {
			t.Errorf("got the log %q, expected one warning", log)
		}
	})
}

func TestUnreachableReplicatorStopsPolling(t *testing.T) {
	backend := &testBackend{tables: new(atomic.Pointer[kvstore.Memory])}
	backend.tables.Store(new(kvstore.Memory))
	r := New(backend, testutil.DiscardLogger)
	r.JoinTrafficSharing("api")
	worker := weak.Make(r.worker)
	testutil.WaitUntil(t, "the goroutine to release its state", func() bool {
		runtime.GC()
		return worker.Value() == nil
	})
	runtime.KeepAlive(backend)
}

func TestStoreWithoutTablesDisablesReplication(t *testing.T) {
	r, check := New(struct{ store.Store }{}, testutil.DiscardLogger), &store.Check{Rule: testRule, Usage: store.State{At: 1, Expires: 2}}
	r.Start()
	r.Publish(check)
	r.JoinTrafficSharing("api")
	r.CountRequest("api")
	if _, found := r.Lookup(check); found || r.GetShare("api") != 1 {
		t.Errorf("got found %v and the share %v, expected false and 1", found, r.GetShare("api"))
	}
}

// sendTraffic counts requestCounts[i] requests to "api" on node i, every 50 ms.
func (c *testCluster) sendTraffic(duration time.Duration, requestCounts ...int) {
	for range duration / (50 * time.Millisecond) {
		for i, count := range requestCounts {
			for range count {
				c.nodes[i].CountRequest("api")
			}
		}
		time.Sleep(50 * time.Millisecond)
	}
	synctest.Wait()
}

func (c *testCluster) assertShares(name string, expected ...float64) {
	c.t.Helper()
	for i := range expected {
		if actual := c.nodes[i].GetShare(name); math.Abs(actual-expected[i]) > 0.01 {
			c.t.Errorf("node %d has the share %.3f of %s, expected %.3f", i+1, actual, name, expected[i])
		}
	}
}

func TestSharesAreProportionalToTraffic(t *testing.T) {
	runWithCluster(t, func(t *testing.T, c *testCluster) {
		const oneThird = 1.0 / 3
		c.startNode("api", "pair")
		c.startNode("api", "pair")
		c.startNode("api")
		c.sendTraffic(500 * time.Millisecond)
		c.assertShares("api", oneThird, oneThird, oneThird)

		skewed := []float64{0.9*0.75 + 0.1/3, 0.9*0.25 + 0.1/3, 0.1 / 3}
		c.sendTraffic(15*time.Second, 3, 1, 0)
		c.assertShares("api", skewed...)
		c.assertShares("pair", 0.5, 0.5)
		c.setErr(errOutage)
		c.sendTraffic(time.Minute, 0, 0, 5)
		c.assertShares("api", skewed...)

		// The first node to reconnect must not treat the other nodes as stopped.
		c.nodes[0].backend.setErr(nil)
		c.sendTraffic(time.Second)
		c.assertShares("pair", 0.5)

		c.tables.Store(new(kvstore.Memory))
		c.setErr(nil)
		c.sendTraffic(20 * time.Second)
		c.assertShares("api", oneThird, oneThird, oneThird)
		c.nodes[1].backend.setErr(store.ErrClosed)
		c.sendTraffic(4 * time.Second)
		c.assertShares("api", 0.5)
		c.assertShares("pair", 1)
		if allocations := testing.AllocsPerRun(100, func() { c.nodes[0].CountRequest("api") }); allocations != 0 {
			t.Errorf("CountRequest makes %v allocations, expected 0", allocations)
		}
	})
}

func TestSharesAreRestoredAfterDataLoss(t *testing.T) {
	runWithCluster(t, func(_ *testing.T, c *testCluster) {
		c.startNode("api")
		c.sendTraffic(time.Second)
		c.tables.Store(new(kvstore.Memory))
		c.startNode("api")
		c.sendTraffic(time.Second)
		c.assertShares("api", 0.5, 0.5)
	})
}

// An outage may freeze the shares at any instant, so their sum must always be near 1.
func TestSharesSumToOneAtAnyOutageStart(t *testing.T) {
	for seed := range uint64(30) {
		runWithCluster(t, func(t *testing.T, c *testCluster) {
			random := rand.New(rand.NewPCG(seed, 0))
			for range 3 {
				c.startNode("api")
				time.Sleep(time.Duration(random.IntN(400)) * time.Millisecond)
			}
			c.sendTraffic(300 * time.Millisecond)
			for range 4 {
				requestCounts := []int{random.IntN(2) * 20, random.IntN(2), random.IntN(2) * 20}
				for range random.IntN(300) {
					c.sendTraffic(50*time.Millisecond, requestCounts...)
					if sum := c.nodes[0].GetShare("api") + c.nodes[1].GetShare("api") + c.nodes[2].GetShare("api"); math.Abs(sum-1) > 0.25 {
						t.Fatalf("seed %d: the shares add up to %.3f, expected 0.75 to 1.25", seed, sum)
					}
				}
			}
		})
	}
}

func TestTrafficReadsAreBoundedInALargeCluster(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const nodeCount, limitCount, seconds = 50, 1000, 120
		backend := &testBackend{tables: new(atomic.Pointer[kvstore.Memory])}
		backend.tables.Store(new(kvstore.Memory))
		shares := newTrafficShares(backend)
		for i := range limitCount {
			shares.getOrAddLimit(fmt.Sprint(i))
		}
		// The other nodes are simulated by their heartbeats. Each would write and read as
		// many bytes as this node.
		for second := range seconds {
			for i := 1; i < nodeCount; i++ {
				heartbeat := kvstore.Record{Name: fmt.Sprintf("%012d %s", i, heartbeatSuffix), Revision: int64(second + 1), ExpiresAt: time.Now().Add(heartbeatTTL)}
				testutil.Must(backend.Put(t.Context(), trafficTableName, heartbeat))
			}
			for _, limit := range *shares.limits.Load() {
				limit.requestCount.Add(uint64(second))
			}
			shares.sampleRequests(time.Now())
			if err := shares.syncTable(t.Context()); err != nil {
				t.Fatal(err)
			}
			if time.Sleep(time.Second); second == 0 {
				backend.byteCount.Store(0)
			}
		}
		const heartbeatBytes = (seconds - 1) * (nodeCount - 1) * int64(12+1+len(heartbeatSuffix)+32)
		ownBytes := backend.byteCount.Load() - heartbeatBytes
		if bytesPerSecond := ownBytes * nodeCount * nodeCount / seconds; bytesPerSecond < 200_000 || bytesPerSecond > 700_000 {
			t.Errorf("the nodes would read %d bytes per second, expected 200,000 to 700,000", bytesPerSecond)
		}
	})
}
