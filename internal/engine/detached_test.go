package engine_test

import (
	"context"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
	"github.com/weir/weir/store"
)

// A reportCountingStore counts the checks that read or write reports of slots.
type reportCountingStore struct {
	failingStore
	reportCount atomic.Int64
}

func (s *reportCountingStore) Decide(ctx context.Context, checks []weir.Check) error {
	for i := range checks {
		if checks[i].Rule.Name == "\x00slots" {
			s.reportCount.Add(1)
		}
	}
	return s.failingStore.Decide(ctx, checks)
}

// runOnTwoNodes runs test on a virtual clock, with two engines that share a remote store.
func runOnTwoNodes(t *testing.T, limits string, test func(t *testing.T, issuer, other *engine.Engine, backend *reportCountingStore)) {
	synctest.Test(t, func(t *testing.T) {
		backend := &reportCountingStore{Store: weir.NewMemoryStore(weir.MemoryOptions{}), err: store.ErrUnavailable}
		text := "limits: {" + limits + "}"
		test(t, newEngine(t, text, weir.WithStore(backend)), newEngine(t, text, weir.WithStore(backend)), backend)
		backend.failing.Store(false)
		time.Sleep(time.Minute) // lets write-back end
	})
}

// reserveSlot returns "" if the request is refused.
func reserveSlot(t *testing.T, e *engine.Engine) (reservation string, delay time.Duration) {
	admission := e.Decide(t.Context(), newGetRequest("/"))
	defer admission.Finish()
	admission.WaitInQueue(t.Context())
	reservation, _ = admission.Detach()
	return reservation, admission.Delay()
}

// sendReservedRequests settles on settler 100 requests that each take 80 ms.
func sendReservedRequests(t *testing.T, issuer, settler *engine.Engine) {
	var group sync.WaitGroup
	for range 100 {
		time.Sleep(13 * time.Millisecond)
		group.Go(func() {
			reservation, delay := reserveSlot(t, issuer)
			time.Sleep(delay + 80*time.Millisecond)
			testutil.AssertNoError(t, settler.Settle(t.Context(), reservation, http.StatusOK, nil, nil))
		})
	}
	group.Wait()
}

func assertLatency(t *testing.T, e *engine.Engine) {
	t.Helper()
	if stats := getQueueStats(e); stats.Adaptive.InFlightCount != 0 || stats.Adaptive.LatencySeconds < 0.079 || stats.Adaptive.LatencySeconds > 0.081 {
		t.Errorf("%d requests are in flight with a latency of %g s, expected 0 and 0.08", stats.Adaptive.InFlightCount, stats.Adaptive.LatencySeconds)
	}
}

func TestLocalSettlementWritesNoReport(t *testing.T) {
	runOnTwoNodes(t, "api: {concurrent: adaptive}", func(t *testing.T, issuer, _ *engine.Engine, backend *reportCountingStore) {
		sendReservedRequests(t, issuer, issuer)
		assertLatency(t, issuer)
		testutil.AssertEqual(t, "checks of reports", backend.reportCount.Load(), 0)
	})
}

func TestLatencyExcludesDelayOfCaller(t *testing.T) {
	runOnTwoNodes(t, "api: {concurrent: adaptive}, paced: {rate: 50/s, capacity: 1, on_exceeded: {delay: 5s}}", func(t *testing.T, issuer, _ *engine.Engine, _ *reportCountingStore) {
		sendReservedRequests(t, issuer, issuer)
		assertLatency(t, issuer)
	})
}

func TestRemoteSettlementReportsLatency(t *testing.T) {
	runOnTwoNodes(t, "api: {concurrent: adaptive}", func(t *testing.T, issuer, other *engine.Engine, backend *reportCountingStore) {
		sendReservedRequests(t, issuer, other)
		backend.reportCount.Store(0)
		sendReservedRequests(t, issuer, other)
		time.Sleep(15 * time.Millisecond)
		assertLatency(t, issuer)
		if count := backend.reportCount.Load(); count > 1200 {
			t.Errorf("100 requests took %d checks of reports, expected at most 12 each", count)
		}
	})
}

func TestRemoteRenewalExtendsSlotUntilItExpires(t *testing.T) {
	runOnTwoNodes(t, "api: {"+singleAdaptiveSlot+"}", func(t *testing.T, issuer, other *engine.Engine, _ *reportCountingStore) {
		reservation, _ := reserveSlot(t, issuer)
		for _, node := range []*engine.Engine{other, other, issuer, other} {
			time.Sleep(policy.LeaseTTL - time.Millisecond)
			reservation = testutil.Must(node.Renew(t.Context(), reservation))
		}
		time.Sleep(policy.LeaseTTL - time.Millisecond)
		testutil.AssertEqual(t, "slots before the expiry", getQueueStats(issuer).Adaptive.InFlightCount, 1)
		time.Sleep(200 * time.Millisecond)
		testutil.AssertEqual(t, "slots after the expiry", getQueueStats(issuer).Adaptive.InFlightCount, 0)
	})
}

func TestStoreOutageDoesNotHoldSlots(t *testing.T) {
	runOnTwoNodes(t, "api: {concurrent: adaptive}", func(t *testing.T, issuer, other *engine.Engine, backend *reportCountingStore) {
		reservation, _ := reserveSlot(t, issuer)
		backend.failing.Store(true)
		testutil.AssertEqual(t, "the settlement failed", issuer.Settle(t.Context(), reservation, http.StatusOK, nil, nil) != nil, true)
		testutil.AssertEqual(t, "slots after a local settlement", getQueueStats(issuer).Adaptive.InFlightCount, 0)

		backend.failing.Store(false)
		sendReservedRequests(t, issuer, other)
		reserveSlot(t, issuer)
		backend.failing.Store(true)
		time.Sleep(100 * time.Millisecond)
		testutil.AssertEqual(t, "slots in remote mode", getQueueStats(issuer).Adaptive.InFlightCount, 0)
	})
}

func TestRemoteSettlementOnRedis(t *testing.T) {
	redis := redistest.Start(t)
	var nodes [2]*engine.Engine
	for i := range nodes {
		backend := testutil.Must(redisstore.New(redis.URL(), redisstore.Options{Timeout: time.Minute}))
		t.Cleanup(backend.Close)
		nodes[i] = newEngine(t, "limits: {api: {"+singleAdaptiveSlot+", queue: {timeout: 8s}}}", weir.WithStore(backend))
	}
	for i := range 6 { // from the third on, each needs the slot that the other node has settled
		reservation, _ := reserveSlot(t, nodes[i%2])
		reservation = testutil.Must(nodes[1-i%2].Renew(t.Context(), reservation))
		testutil.AssertNoError(t, nodes[1-i%2].Settle(t.Context(), reservation, http.StatusOK, nil, nil))
	}
}
