package engine_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/control/overrides"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
	"github.com/weir/weir/store"
)

const singleAdaptiveSlot = "concurrent: {adaptive: {max: 1}}"

func getQueueStats(e *engine.Engine) *engine.QueueStats { return e.Stats().Limits[0].Queue }

func TestUnlimitedTierBypassesBucketQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &queueClients{engine: newEngine(t, `limits: {api: {key: global, rate: {by: query.k, free: unlimited, default: 1/s}, queue: {timeout: 5s}}}`)}
		for target := range strings.FieldsSeq("/1 /2 /3 /?k=free") {
			c.send(t.Context(), target)
		}
		c.group.Wait()
		testutil.AssertEqual(t, "order", strings.Join(c.admitted, " "), "/1 /?k=free /2 /3")
	})
}

func TestRefundedRequestDoesNotStallBucketQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &queueClients{engine: newEngine(t, "limits: {api: {key: global, rate: 10/s, cost: query.n, queue: {timeout: 2s}}}")}
		ctx, cancel := context.WithCancel(t.Context())
		c.send(t.Context(), "/?n=10")
		c.send(ctx, "/?n=10")
		c.send(t.Context(), "/?n=1")
		cancel()
		start := time.Now()
		c.group.Wait()
		testutil.AssertEqual(t, "elapsed time", time.Since(start), 200*time.Millisecond)
	})
}

func TestFailedAttemptKeepsQueueOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := newEngine(t, "limits: {api: {key: global, concurrent: 1, queue: {}}}")
		cancelled, cancel := context.WithCancel(t.Context())
		cancel()
		c := &queueClients{engine: e}
		c.send(t.Context(), "/first")
		time.Sleep(10 * time.Millisecond)
		for range 3 {
			c.send(cancelled, "/cancelled")
			c.send(t.Context(), "/next")
		}
		c.group.Wait()
		testutil.AssertEqual(t, "statuses", fmt.Sprint(c.statuses), "map[/cancelled 503:3 /first 0:1 /next 0:3]")
	})
}

func TestQueueTimeoutExcludesDelayOfAnotherLimit(t *testing.T) {
	for _, includesDelay := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			e := newEngine(t, "limits: {queued: {rate: 1/100ms, queue: {timeout: 200ms}}, paced: {rate: 1/s, on_exceeded: {delay: 5s}}}")
			decideRequest(e, newGetRequest("/"))
			start, admission, expected := time.Now(), e.Decide(t.Context(), newGetRequest("/")), "0 1s 0s"
			defer admission.Finish()
			if includesDelay {
				admission.Wait(t.Context())
			} else {
				admission.WaitInQueue(t.Context())
				expected = "0 100ms 900ms"
			}
			testutil.AssertEqual(t, "status, wait and remaining delay", fmt.Sprint(admission.Status, time.Since(start), admission.Delay()), expected)
		})
	}
}

func TestBucketQueueShedsRequestThatWouldMissItsDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := newEngine(t, "limits: {api: {rate: 1/s, queue: {timeout: 5s}}}")
		decideRequest(e, newGetRequest("/"))
		ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
		defer cancel()
		start, admission := time.Now(), e.Decide(ctx, newGetRequest("/"))
		defer admission.Finish()
		admission.Wait(ctx)
		testutil.AssertEqual(t, "status and wait", fmt.Sprint(admission.Status, time.Since(start)), "429 0s")
	})
}

func TestShadowQueueNeverWaits(t *testing.T) {
	for name, kind := range queueKinds {
		synctest.Test(t, func(t *testing.T) {
			c := &queueClients{engine: newEngine(t, "limits: {api: {mode: shadow, "+kind+", queue: {timeout: 10ms}}}")}
			for range 3 {
				c.send(t.Context(), "/")
			}
			testutil.AssertEqual(t, name+": waiters", c.engine.Stats().WaiterCount, 0)
			c.group.Wait()
			testutil.AssertEqual(t, name+": admitted requests", len(c.admitted), 3)
			testutil.AssertEqual(t, name+": shadow refusals", c.engine.Stats().Limits[0].ShadowRefusedCount, 2)
		})
	}
}

func TestWaitersSurviveReload(t *testing.T) {
	runOnEachQueueKind(t, "timeout: 5s", "", func(t *testing.T, c *queueClients) {
		for range 4 {
			c.send(t.Context(), "/")
		}
		c.engine.SetPolicy(parsePolicy(t, "limits: {other: {rate: 1/s}}"))
		c.group.Wait()
		testutil.AssertEqual(t, "admitted requests", len(c.admitted), 4)
	})
}

func TestBanRefusesWithoutQueueing(t *testing.T) {
	runOnEachQueueKind(t, "timeout: 5s", "abuse: {when: {path: /abuse}, rate: 1/h, on_exceeded: {ban: 1h}}", func(t *testing.T, c *queueClients) {
		for target := range strings.FieldsSeq("/abuse / /abuse /abuse") {
			c.send(t.Context(), target)
		}
		testutil.AssertEqual(t, "banned requests", c.engine.Stats().Limits[1].BannedCount, 2)
		c.group.Wait()
		testutil.AssertEqual(t, "order", strings.Join(c.admitted, " "), "/abuse /")
	})
}

func TestOverrideOfAdaptiveLimit(t *testing.T) {
	for expected, override := range map[string]overrides.Override{
		"map[/ 0:2 / 503:2]": {Concurrent: new(int64(2))},
		"map[/ 0:4]":         {Rates: []string{"unlimited"}},
		"map[/ 503:4]":       {Rates: []string{"0"}},
	} {
		synctest.Test(t, func(t *testing.T) {
			c := &queueClients{engine: newEngine(t, "limits: {api: {"+singleAdaptiveSlot+", queue: {timeout: 50ms}}}")}
			override.Limit, override.Key = "api", &c.engine.Explain(t.Context(), policy.Input{Request: newGetRequest("/")}).Matched[0].Key
			c.engine.SetOverrides([]overrides.Override{override})
			for range 4 {
				c.send(t.Context(), "/")
			}
			c.group.Wait()
			testutil.AssertEqual(t, "statuses", fmt.Sprint(c.statuses), expected)
		})
	}
}

func TestClientDeadlinesDoNotLowerAdaptiveLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := newEngine(t, "limits: {api: {concurrent: {adaptive: {max: 500}}}}")
		var group sync.WaitGroup
		for i := range 3000 {
			time.Sleep(time.Millisecond)
			group.Go(func() {
				admission, latency, header := e.Decide(t.Context(), newGetRequest("/")), 50*time.Millisecond, make(http.Header)
				defer admission.Finish()
				if admission.Wait(t.Context()); i > 1000 && i%4 != 0 {
					latency, header = time.Millisecond, http.Header{"Grpc-Status": {"4"}}
				}
				time.Sleep(latency)
				admission.ObserveResponse(http.StatusOK, header)
			})
		}
		group.Wait()
		testutil.AssertEqual(t, "limit", getQueueStats(e).Adaptive.Limit, 500)
	})
}

// Random requests, cancellations, outages and reloads must count each request once and leak nothing.
func TestQueuesLeakNothingUnderRandomLoad(t *testing.T) {
	const requestCount, text = 300, `
max_waiters: 12
limits:
  backend: {concurrent: {adaptive: {max: 3}}, queue: {timeout: 300ms, fair_by: query.k}}
  slots: {key: global, concurrent: 4, on_failure: closed, queue: {timeout: 200ms, priority: {by: query.k, "0": high, default: low}}}
  tokens: {key: global, rate: 90/s, capacity: 5, cost: query.n, queue: {timeout: 150ms, fair_by: query.k}}
  paced: {key: query.k, rate: 20/s, capacity: 1, on_exceeded: {delay: 200ms}}
  daily: {key: global, rate: 1000/day, algorithm: fixed_window}`
	for seed := range uint64(6) {
		synctest.Test(t, func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			backend := &failingStore{Store: weir.NewMemoryStore(weir.MemoryOptions{}), err: store.ErrOverloaded}
			e := newEngine(t, text, weir.WithStore(backend))
			var (
				group    sync.WaitGroup
				inFlight atomic.Int64
			)
			for i := range requestCount {
				time.Sleep(time.Duration(random.IntN(20)) * time.Millisecond)
				if backend.failing.Store(i/10 == 10); i%100 == 99 {
					e.SetPolicy(parsePolicy(t, text))
				}
				target, timeout := fmt.Sprintf("/?k=%d&n=%d", random.IntN(3), 1+random.IntN(4)), time.Duration(random.IntN(600))*time.Millisecond
				group.Go(func() {
					ctx, cancel := context.WithCancel(t.Context())
					defer time.AfterFunc(timeout, cancel).Stop()
					admission := e.Decide(ctx, newGetRequest(target))
					defer admission.Finish()
					if admission.Wait(ctx); admission.Status == 0 {
						if count := inFlight.Add(1); count > 3 {
							t.Errorf("seed %d: %d requests are in flight, expected at most 3", seed, count)
						}
						time.Sleep(40 * time.Millisecond)
						inFlight.Add(-1)
						admission.ObserveResponse(http.StatusOK, make(http.Header))
					}
				})
			}
			group.Wait()
			time.Sleep(time.Second)
			stats, total := e.Stats(), uint64(0)
			for _, count := range stats.Requests {
				total += count
			}
			matched := e.Explain(t.Context(), policy.Input{Request: newGetRequest("/?n=1")}).Matched
			testutil.AssertEqual(t, fmt.Sprint("seed ", seed, ": requests, waiters, adaptive slots and free slots"),
				fmt.Sprint(total, stats.WaiterCount, getQueueStats(e).Adaptive.InFlightCount, matched[1].Quotas[0].Remaining), fmt.Sprint(requestCount, 0, 0, 4))
			// A request that is cancelled during a delay stays charged.
			allowed, charged := stats.Requests[engine.Allowed], uint64(1000-matched[4].Quotas[0].Remaining)
			if allowed < 30 || charged < allowed || charged > allowed+stats.Requests[engine.Abandoned] {
				t.Errorf("seed %d: %d requests were charged, with outcomes %v", seed, charged, stats.Requests)
			}
		})
	}
}

func TestNodesShareBucketQueueOnRedis(t *testing.T) {
	redis, now := redistest.Start(t), time.Now()
	var nodes [2]*engine.Engine
	for i := range nodes {
		backend := testutil.Must(redisstore.New(redis.URL(), redisstore.Options{Timeout: time.Minute}))
		t.Cleanup(backend.Close)
		nodes[i] = newEngine(t, "limits: {api: {key: global, rate: 1000/s, capacity: 20, cost: query.n, queue: {timeout: 1m, fair_by: query.n}}}", weir.WithStore(backend))
	}
	var (
		group sync.WaitGroup
		mu    sync.Mutex
		costs []int // in order of admission
	)
	for i := range 120 { // each tenant sends 400 tokens, half of them to each node
		cost := 4
		if i%12 < 2 {
			cost = 20
		}
		group.Go(func() {
			admission := nodes[i%2].Decide(t.Context(), newGetRequest(fmt.Sprint("/?n=", cost)))
			defer admission.Finish()
			admission.Wait(t.Context())
			testutil.AssertEqual(t, "status", admission.Status, 0)
			mu.Lock()
			defer mu.Unlock()
			costs = append(costs, cost)
		})
	}
	group.Wait()
	if elapsed := time.Since(now); elapsed < 780*time.Millisecond {
		t.Errorf("800 tokens were admitted in %v, expected at least 780 ms", elapsed)
	}
	// Equal shares by request would give the first 400 tokens in a ratio of 5 to 1.
	totals := make(map[int]int)
	for i := 0; totals[4]+totals[20] < 400; i++ {
		totals[costs[i]] += costs[i]
	}
	if totals[4] < 120 || totals[20] < 120 {
		t.Errorf("the first 400 tokens by cost are %v, expected about 200 each; order: %v", totals, costs)
	}
}
