package membership

import (
	"context"
	"encoding/json"
	"net/http"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir/internal/control/kvstore"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/testutil"
)

const queuePolicy = `
max_waiters: 2
attributes:
  tenant: {from: headers.X-Tenant, show: true}
limits:
  backend:
    key: global
    concurrent: {adaptive: {max: 1}}
    queue:
      timeout: 200ms
      fair_by: [tenant, headers.X-Secret]
      priority: {by: tenant, batch: low, default: normal}
  unused: {when: {path: /unused}, concurrent: 1, queue: {timeout: 1s}}
`

func startQueueNode(t *testing.T, store kvstore.Store) *testNode {
	node := startNode(t, store)
	node.opts.Engine.SetPolicy(testutil.Must(compiler.Parse("weir.yaml", []byte(queuePolicy))).Policy)
	return node
}

// decideRequest decides a request that has an X-Tenant header for each of tenants.
func (n *testNode) decideRequest(ctx context.Context, tenants ...string) *engine.Admission {
	header := http.Header{"X-Tenant": tenants, "X-Secret": {"hunter2"}}
	return n.opts.Engine.Decide(ctx, &policy.StaticRequest{HTTPMethod: http.MethodGet, RawPath: "/", Address: netip.MustParseAddr("192.0.2.1"), Header: header})
}

// enqueueRequest returns once the request is in the queue, or has been shed.
func (n *testNode) enqueueRequest(ctx context.Context, tenants ...string) {
	go func() {
		admission := n.decideRequest(ctx, tenants...)
		admission.Wait(ctx)
		admission.Finish()
	}()
	synctest.Wait()
}

func TestHeartbeatReportsWaitsAndShedCauses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		node := startQueueNode(t, new(kvstore.Memory))
		getQueue := func() *engine.QueueStats {
			synctest.Wait()
			limits := node.buildHeartbeat().Limits
			testutil.AssertEqual(t, "limits with counts", len(limits), 1)
			return limits[0].Queue
		}
		holder := node.decideRequest(t.Context(), "acme")
		ctx, abandonRequest := context.WithCancel(t.Context())
		node.enqueueRequest(ctx, "acme")
		for range 2 {
			node.enqueueRequest(t.Context(), "batch")
		}
		testutil.AssertEqual(t, "waiters", getQueue().WaiterCount, 2)
		testutil.AssertEqual(t, "adaptive", *getQueue().Adaptive, engine.AdaptiveStats{ControllerCount: 1, Limit: 1, InFlightCount: 1})
		abandonRequest()
		time.Sleep(300 * time.Millisecond)
		node.enqueueRequest(t.Context(), "acme")
		time.Sleep(50 * time.Millisecond)
		holder.Finish()

		queue := getQueue()
		testutil.AssertEqual(t, "abandoned", queue.ShedCounts["normal"]["abandoned"], 1)
		testutil.AssertEqual(t, "max_waiters", queue.ShedCounts["low"]["max_waiters"], 1)
		testutil.AssertEqual(t, "timeout", queue.ShedCounts["low"]["timeout"], 1)
		testutil.AssertEqual(t, "shed", queue.SumShedCounts(), 3)
		testutil.AssertEqual(t, "waits", queue.WaitCount, 1)
		testutil.AssertEqual(t, "seconds waited", queue.WaitSeconds, 0.05)
		testutil.AssertEqual(t, "cumulative buckets", [...]uint64{queue.WaitHistogram[0.025], queue.WaitHistogram[0.05], queue.WaitHistogram[60]}, [...]uint64{0, 1, 1})
	})
}

func TestShedKeysAreSummedRedactedAndExpired(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := new(kvstore.Memory)
		a, b := startQueueNode(t, store), startQueueNode(t, store)
		for _, node := range []*testNode{a, b} {
			defer node.decideRequest(t.Context(), "acme").Finish()
			node.enqueueRequest(t.Context(), "batch")
		}
		b.enqueueRequest(t.Context(), "conflicting", "values")
		time.Sleep(1500 * time.Millisecond)

		nodes := testutil.Must(a.ListNodes(t.Context()))
		keys := MergeShedKeys(nodes, "backend")
		if len(keys) != 2 {
			t.Fatalf("shed keys are %+v, expected 2", keys)
		}
		testutil.AssertEqual(t, "first key", keys[0].Key.Text, "digest:"+keys[0].Key.Digest+" (batch *)")
		testutil.AssertEqual(t, "its count", keys[0].ShedCount, 2)
		testutil.AssertEqual(t, "second key", keys[1].Key.Text, "* (invalid value)")
		testutil.AssertEqual(t, "keys of another limit", len(MergeShedKeys(nodes, "unused")), 0)
		if topKeys := MergeTopKeys(nodes, "", false); len(topKeys) != 1 || topKeys[0].Key.Text != "global" {
			t.Errorf("top keys are %+v, expected only the limit's own key", topKeys)
		}
		if encoded := string(testutil.Must(json.Marshal(nodes))); strings.Contains(encoded, "hunter2") {
			t.Errorf("a heartbeat contains the secret: %s", encoded)
		}
		time.Sleep(2 * topKeysRotationInterval)
		testutil.AssertEqual(t, "keys after two windows", len(MergeShedKeys(testutil.Must(a.ListNodes(t.Context())), "")), 0)
	})
}
