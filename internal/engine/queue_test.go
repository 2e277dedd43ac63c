package engine_test

import (
	"context"
	"fmt"
	"math"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testutil"
)

// queueKinds holds a limit of each kind that admits 10 requests a second, if each takes 100 ms.
var queueKinds = map[string]string{
	"adaptive": "concurrent: {adaptive: {min: 1, max: 1}}",
	"fixed":    "concurrent: 1",
	"bucket":   "rate: 10/s, capacity: 1",
}

// runOnEachQueueKind runs test on a virtual clock, with a global limit named backend.
func runOnEachQueueKind(t *testing.T, queue, otherLimits string, test func(t *testing.T, c *queueClients)) {
	for name, kind := range queueKinds {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				text := fmt.Sprintf("limits:\n  backend: {key: global, %s, queue: {%s}}\n  %s", kind, queue, otherLimits)
				test(t, &queueClients{engine: newEngine(t, text)})
			})
		})
	}
}

// queueClients sends requests that take 100 ms, and records their statuses.
type queueClients struct {
	engine *engine.Engine
	group  sync.WaitGroup

	mu       sync.Mutex
	admitted []string       // targets, in order
	statuses map[string]int // counts, by target and status
}

func (c *queueClients) send(ctx context.Context, target string) {
	c.group.Go(func() {
		admission := c.engine.Decide(ctx, newGetRequest(target))
		defer admission.Finish()
		admission.Wait(ctx)
		c.mu.Lock()
		if c.statuses == nil {
			c.statuses = make(map[string]int)
		}
		if c.statuses[fmt.Sprint(target, " ", admission.Status)]++; admission.Status == 0 {
			c.admitted = append(c.admitted, target)
		}
		c.mu.Unlock()
		if admission.Status == 0 {
			time.Sleep(100 * time.Millisecond)
			admission.ObserveResponse(http.StatusOK, make(http.Header))
			admission.Settle()
		}
	})
	synctest.Wait()
}

// sendAtRates sends each target at its rate in requests a second, for duration.
func (c *queueClients) sendAtRates(ctx context.Context, duration time.Duration, rates map[string]int) {
	for tick := range int(duration / (10 * time.Millisecond)) {
		for target, rate := range rates {
			if tick*rate/100 != (tick+1)*rate/100 {
				c.send(ctx, target)
			}
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func (c *queueClients) countAdmitted(target string) int { return c.statuses[target+" 0"] }

func TestQueueServesByPriorityAndThenByKey(t *testing.T) {
	const queue = "timeout: 5s, fair_by: query.k, priority: {by: route, /checkout: high, /reports: low, default: normal}"
	runOnEachQueueKind(t, queue, "", func(t *testing.T, c *queueClients) {
		for target := range strings.FieldsSeq("/ / /reports /?k=a&1 /?k=a&2 /?k=a&3 /?k=b /checkout") {
			c.send(t.Context(), target)
		}
		c.group.Wait()
		// A bucket's second request has been charged before the others arrive.
		expected := "/ /checkout / /?k=a&1 /?k=b /?k=a&2 /?k=a&3 /reports"
		if strings.HasSuffix(t.Name(), "bucket") {
			expected = "/ / /checkout /?k=a&1 /?k=b /?k=a&2 /?k=a&3 /reports"
		}
		testutil.AssertEqual(t, "order", strings.Join(c.admitted, " "), expected)
	})
}

func TestQueueSharesByWeightAndConservesWork(t *testing.T) {
	const queue = "timeout: 2s, fair_by: query.k, weight: {by: query.k, premium: 3, default: 1}"
	runOnEachQueueKind(t, queue, "", func(t *testing.T, c *queueClients) {
		c.sendAtRates(t.Context(), time.Minute, map[string]int{"/?k=flood": 50, "/?k=premium": 20, "/?k=quiet": 1})
		c.group.Wait()
		testutil.AssertEqual(t, "admitted requests of the quiet tenant", c.countAdmitted("/?k=quiet"), 60)
		flood, premium := c.countAdmitted("/?k=flood"), c.countAdmitted("/?k=premium")
		if math.Abs(float64(premium)/float64(flood)-3) > 0.15 || flood+premium < 530 || flood+premium > 562 {
			t.Errorf("admitted %d and %d requests, expected about 540 in a ratio of 1 to 3", flood, premium)
		}
	})
}

func TestShedRequestIsChargedToNoLimit(t *testing.T) {
	runOnEachQueueKind(t, "timeout: 250ms", "daily: {rate: 100/day, algorithm: fixed_window}", func(t *testing.T, c *queueClients) {
		for range 20 {
			c.send(t.Context(), "/")
		}
		c.group.Wait()
		status := http.StatusTooManyRequests
		if strings.HasSuffix(t.Name(), "adaptive") {
			status = http.StatusServiceUnavailable
		}
		testutil.AssertEqual(t, "statuses", fmt.Sprint(c.statuses), fmt.Sprintf("map[/ 0:3 / %d:17]", status))
		explanation := c.engine.Explain(t.Context(), policy.Input{Request: newGetRequest("/")})
		testutil.AssertEqual(t, "remaining daily units", explanation.Matched[1].Quotas[0].Remaining, 97)
		stats := c.engine.Stats()
		testutil.AssertEqual(t, "refusals", stats.Requests[engine.Refused], 17)
		testutil.AssertEqual(t, "waiters", stats.WaiterCount, 0)
	})
}

func TestRequestThatAnotherLimitRefusesDoesNotWait(t *testing.T) {
	runOnEachQueueKind(t, "timeout: 5s", "closed: {when: {path: /closed}, rate: 0}", func(t *testing.T, c *queueClients) {
		for _, target := range []string{"/", "/", "/closed"} {
			c.send(t.Context(), target)
		}
		c.mu.Lock()
		testutil.AssertEqual(t, "immediate refusals", c.statuses["/closed 429"], 1)
		c.mu.Unlock()
		c.group.Wait()
	})
}

func TestRequestWhoseClientLeavesGivesUpItsTurn(t *testing.T) {
	runOnEachQueueKind(t, "timeout: 5s", "", func(t *testing.T, c *queueClients) {
		ctx, cancel := context.WithCancel(t.Context())
		c.send(t.Context(), "/first")
		for range 10 {
			c.send(ctx, "/cancelled")
		}
		c.send(t.Context(), "/last")
		cancel()
		start := time.Now()
		c.group.Wait()
		testutil.AssertEqual(t, "order", strings.Join(c.admitted, " "), "/first /last")
		testutil.AssertEqual(t, "elapsed time", time.Since(start), 200*time.Millisecond)
		testutil.AssertEqual(t, "abandoned requests", c.engine.Stats().Requests[engine.Abandoned], 10)
	})
}

func TestOneKeyCannotHoldAllWaiters(t *testing.T) {
	for name, limit := range map[string]string{
		"delay": "key: query.k, rate: 1/s, capacity: 1, on_exceeded: {delay: 1h}",
		"queue": "key: global, concurrent: 1, queue: {timeout: 10m, fair_by: query.k}",
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				c := &queueClients{engine: newEngine(t, "{max_waiters: 10, limits: {api: {"+limit+"}}}")}
				for range 50 {
					c.send(t.Context(), "/?k=flood")
				}
				for range 3 {
					c.send(t.Context(), "/?k=other")
				}
				testutil.AssertEqual(t, "waiters", c.engine.Stats().WaiterCount, 10)
				c.group.Wait()
				testutil.AssertEqual(t, "admitted requests of the other key", c.countAdmitted("/?k=other"), 3)
			})
		})
	}
}

func TestNodesShareAStoredLimitThroughTheirQueues(t *testing.T) {
	for _, name := range []string{"fixed", "bucket"} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				shared := struct{ weir.Store }{weir.NewMemoryStore(weir.MemoryOptions{})} // the wrapper makes it count as remote
				text := "limits: {backend: {key: global, " + queueKinds[name] + ", queue: {timeout: 2s, fair_by: query.k}}}"
				busy := &queueClients{engine: newEngine(t, text, weir.WithStore(shared))}
				quiet := &queueClients{engine: newEngine(t, text, weir.WithStore(shared))}
				for range 30 {
					quiet.send(t.Context(), "/?k=quiet")
					busy.sendAtRates(t.Context(), time.Second, map[string]int{"/?k=flood": 50})
				}
				busy.group.Wait()
				quiet.group.Wait()
				testutil.AssertEqual(t, "admitted requests of the quiet node", len(quiet.admitted), 30)
				if total := len(busy.admitted) + len(quiet.admitted); total < 285 || total > 322 {
					t.Errorf("admitted %d requests in 30 s, expected about 300", total)
				}
			})
		})
	}
}

func TestAdaptiveLimitProtectsABackend(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e, workers := newEngine(t, "limits: {backend: {concurrent: adaptive}}"), make(chan struct{}, 10)
		var (
			group      sync.WaitGroup
			mu         sync.Mutex
			count      int
			maxLatency time.Duration
		)
		start := time.Now()
		for range 6000 { // three times the capacity, for 20 s
			time.Sleep(time.Second / 300)
			group.Go(func() {
				admission := e.Decide(t.Context(), newGetRequest("/"))
				defer admission.Finish()
				if admission.Wait(t.Context()); admission.Status != 0 {
					return
				}
				sentAt := time.Now()
				workers <- struct{}{}
				time.Sleep(100 * time.Millisecond)
				<-workers
				admission.ObserveResponse(http.StatusOK, make(http.Header))
				mu.Lock()
				defer mu.Unlock()
				if elapsed := sentAt.Sub(start); elapsed >= 10*time.Second && elapsed < 20*time.Second {
					count, maxLatency = count+1, max(maxLatency, time.Since(sentAt))
				}
			})
		}
		group.Wait()
		if count < 900 || maxLatency > 300*time.Millisecond {
			t.Errorf("the backend served %d of 1000 requests, in up to %v", count, maxLatency)
		}
		testutil.AssertEqual(t, "requests in flight", e.Stats().Limits[0].Queue.Adaptive.InFlightCount, 0)
	})
}
