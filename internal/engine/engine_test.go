package engine_test

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/store"
)

func parsePolicy(t testing.TB, text string) *policy.Policy {
	t.Helper()
	p, err := compiler.Parse("weir.yaml", []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return p.Policy
}

func newEngine(t testing.TB, text string, opts ...weir.Option) *engine.Engine {
	t.Helper()
	limiter, err := weir.New(append(opts, weir.WithLogger(testutil.DiscardLogger))...)
	if err != nil {
		t.Fatal(err)
	}
	return engine.New(parsePolicy(t, text), limiter, testutil.DiscardLogger)
}

func newGetRequest(target string) *policy.StaticRequest {
	r := &policy.StaticRequest{Address: netip.MustParseAddr("192.0.2.1"), Header: make(http.Header)}
	r.SetLine("GET " + target)
	return r
}

// decideRequest decides and finishes a request, and returns its status and body.
func decideRequest(e *engine.Engine, r policy.Request) string {
	admission := e.Decide(context.Background(), r)
	defer admission.Finish()
	if admission.Status == 0 {
		return "allowed"
	}
	return fmt.Sprint(admission.Status, " ", string(admission.Body))
}

func TestRefusalBodies(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := newEngine(t, `
limits:
  api: {when: {path: /api}, rate: 20/min, capacity: 1}
  closed: {when: {path: /closed}, rate: 0}
  heavy: {when: {path: /heavy}, rate: 5/s, cost: 6}
  keyed: {when: {path: /keyed}, key: query.k, rate: 5/s}
  'a"b': {when: {path: /own}, rate: 1/min, on_exceeded: {response_body: '{"in": {{retry_after}}, "by": "{{limit}}"}'}}
`)
		for target, expected := range map[string]string{
			"/api":           `429 {"error":"Too Many Requests","limit":"api","retry_after_sec":3}`,
			"/closed":        `429 {"error":"Too Many Requests","limit":"closed","reason":"the limit admits no requests"}`,
			"/heavy":         `429 {"error":"Too Many Requests","limit":"heavy","reason":"a cost of 6 can never fit the capacity of 5"}`,
			"/keyed?k=1&k=2": `400 {"error":"Bad Request","reason":"query.k is sent more than once, with different values"}`,
			"/own":           `429 {"in": 60, "by": "a\"b"}`,
		} {
			decideRequest(e, newGetRequest(target))
			if actual := decideRequest(e, newGetRequest(target)); actual != expected {
				t.Errorf("%s:\ngot      %s\nexpected %s", target, actual, expected)
			}
		}
	})
}

func TestReloadKeepsUsageAndStats(t *testing.T) {
	e := newEngine(t, "limits: {api: {rate: 2/h}}")
	decideRequest(e, newGetRequest("/"))
	decideRequest(e, newGetRequest("/"))
	e.SetPolicy(parsePolicy(t, "limits: {first: {rate: 9/h}, api: {rate: 3/h}}"))
	if first, second := decideRequest(e, newGetRequest("/")), decideRequest(e, newGetRequest("/")); first != "allowed" || second == "allowed" {
		t.Errorf("after raising the rate from 2/h to 3/h: got %s and %s, expected allowed and a refusal", first, second)
	}
	stats := e.Stats()
	if expected := (engine.LimitStats{Name: "api", AllowedCount: 3, RefusedCount: 1}); stats.Limits[1] != expected || stats.Requests[engine.Refused] != 1 {
		t.Errorf("got %+v, expected %+v", stats, expected)
	}
}

func TestDelayHasBoundedWaiters(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := newEngine(t, "max_waiters: 2\nlimits: {api: {rate: 10/s, capacity: 1, on_exceeded: {delay: 1s}}}")
		var group sync.WaitGroup
		results := make([]string, 6)
		for i := range results {
			if i == 5 {
				time.Sleep(150 * time.Millisecond) // the refused requests have been refunded
			}
			group.Go(func() {
				start, admission := time.Now(), e.Decide(t.Context(), newGetRequest("/"))
				defer admission.Finish()
				admission.Wait(t.Context())
				results[i] = fmt.Sprint(admission.Status, "/", time.Since(start))
			})
			synctest.Wait()
		}
		group.Wait()
		testutil.AssertEqual(t, "statuses and waits", strings.Join(results, " "), "0/0s 0/100ms 0/200ms 429/0s 429/0s 0/150ms")
	})
}

// A failingStore returns err while failing is set.
type failingStore struct {
	weir.Store
	err     error
	failing atomic.Bool
}

func (s *failingStore) Decide(ctx context.Context, checks []weir.Check) error {
	if s.failing.Load() {
		return s.err
	}
	return s.Store.Decide(ctx, checks)
}

func TestSlotsAreRenewedAndExpireAfterNodeFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const text = "limits: {slots: {concurrent: 1}}"
		store := weir.NewMemoryStore(weir.MemoryOptions{})
		connection := &failingStore{Store: store, err: weir.ErrClosed}
		holder, other := newEngine(t, text, weir.WithStore(connection)), newEngine(t, text, weir.WithStore(store))
		defer holder.Decide(t.Context(), newGetRequest("/")).Finish()
		for range 100 {
			if time.Sleep(time.Second); decideRequest(other, newGetRequest("/")) == "allowed" {
				t.Fatal("the slot expired while its request was in flight")
			}
		}
		synctest.Wait()
		connection.failing.Store(true)
		if time.Sleep(policy.LeaseTTL); decideRequest(other, newGetRequest("/")) != "allowed" {
			t.Error("the slot did not expire within LeaseTTL after its node failed")
		}
	})
}

func TestStoreErrorIs503UnlessAllLimitsAreInShadowMode(t *testing.T) {
	store := &failingStore{Store: weir.NewMemoryStore(weir.MemoryOptions{}), err: weir.ErrOverloaded}
	store.failing.Store(true)
	e := newEngine(t, "limits: {api: {when: {path: /api}, rate: 1/s}, watch: {rate: 1/s, mode: shadow}}", weir.WithStore(store))
	expected := `503 {"error":"Service Unavailable","reason":"the rate limiter is overloaded"}`
	if actual := decideRequest(e, newGetRequest("/api")); actual != expected {
		t.Errorf("got %s, expected %s", actual, expected)
	}
	if actual := decideRequest(e, newGetRequest("/other")); actual != "allowed" {
		t.Errorf("with only a shadow limit: got %s, expected allowed", actual)
	}
}

func TestShadowLimitNeverFailsReportedUsage(t *testing.T) {
	for mode, expected := range map[string]int{"shadow": 0, "enforce": http.StatusServiceUnavailable} {
		synctest.Test(t, func(t *testing.T) {
			backend := &failingStore{Store: weir.NewMemoryStore(weir.MemoryOptions{}), err: store.ErrNotApplied}
			backend.failing.Store(true)
			e := newEngine(t, "limits: {api: {rate: 9/day, on_failure: closed, mode: "+mode+"}}", weir.WithStore(backend))
			admission := e.RecordUsage(t.Context(), policy.Input{Request: newGetRequest("/"), Cost: new(int64(2))})
			if admission.Status != expected {
				t.Errorf("%s: status %d, expected %d", mode, admission.Status, expected)
			}
			admission.Finish()
			backend.failing.Store(false)
			time.Sleep(time.Second)
		})
	}
}

func TestSettlementIsAppliedOnceAfterOverload(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		backend := &failingStore{Store: weir.NewMemoryStore(weir.MemoryOptions{}), err: weir.ErrOverloaded}
		e := newEngine(t, "limits: {api: {rate: 1000/month, cost: {reserve: 100, settle: response.headers.X-Cost}}}", weir.WithStore(backend))
		admission := e.Decide(t.Context(), newGetRequest("/"))
		backend.failing.Store(true)
		admission.ObserveResponse(http.StatusOK, http.Header{"X-Cost": {"300"}})
		admission.Finish()
		time.Sleep(time.Second)
		backend.failing.Store(false)
		time.Sleep(time.Second)

		admission = e.DryRun(t.Context(), policy.Input{Request: newGetRequest("/")})
		defer admission.Finish()
		if actual := admission.Results[0]; actual.Remaining != 700 || actual.Degraded {
			t.Errorf("the result is %+v, expected 700 remaining in the store", actual.Decision)
		}
	})
}

func TestAShadowLimitCountsAsIfEnforced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := newEngine(t, "limits: {watch: {rate: [1/s, 3/h], mode: shadow}}")
		for range 4 {
			for range 5 {
				decideRequest(e, newGetRequest("/"))
			}
			time.Sleep(time.Second)
		}
		if actual, expected := e.Stats().Limits[0], (engine.LimitStats{Name: "watch", AllowedCount: 3, ShadowRefusedCount: 17}); actual != expected {
			t.Errorf("got %+v, expected %+v", actual, expected)
		}
	})
}

func TestRefundDoesNotApplyToLaterWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e := newEngine(t, "limits: {failures: {rate: 1/min, algorithm: fixed_window, count: {status: 401}}}")
		slow := e.Decide(t.Context(), newGetRequest("/"))
		time.Sleep(time.Minute)
		decideRequest(e, newGetRequest("/"))
		slow.ObserveResponse(http.StatusOK, http.Header{})
		slow.Finish()
		if decideRequest(e, newGetRequest("/")) == "allowed" {
			t.Error("a refund for the previous window was applied to the current window")
		}
	})
}

func TestAnUntrustedForwardedForIsLoggedOnce(t *testing.T) {
	var log bytes.Buffer
	limiter, _ := weir.New()
	e := engine.New(parsePolicy(t, "limits: {api: {rate: 1/s}}"), limiter, slog.New(slog.NewTextHandler(&log, nil)))
	r := newGetRequest("/")
	decideRequest(e, r)
	r.Header.Set("X-Forwarded-For", "203.0.113.7")
	decideRequest(e, r)
	decideRequest(e, r)
	if actual := strings.Count(log.String(), "\n"); actual != 1 {
		t.Errorf("got %d log lines, expected 1: %s", actual, &log)
	}
}

// discardHeader is a no-op header, which excludes header map overhead from a benchmark.
type discardHeader struct{}

func (discardHeader) Get(string) string  { return "" }
func (discardHeader) Set(string, string) {}
func (discardHeader) Add(string, string) {}
func (discardHeader) Del(string)         {}

// BenchmarkDecide shows whether decision latency depends on non-matching limits; it should not.
func BenchmarkDecide(b *testing.B) {
	const baseline = "upstream: http://localhost\nlimits:\n  api: {when: {path: /api}, key: headers.X-Key, rate: 1e9/s}\n"
	const features = `
  tokens: {when: {path: /llm}, key: [user, body.model], rate: 10/s, cost: {reserve: body.max, settle: response.body.used}}
  slots: {when: {path: /slow}, key: user, concurrent: 10}
  logins: {when: {path: /login}, rate: 5/min, count: {status: 401}, on_exceeded: {ban: 1h}}
  daily: {when: {path: /report}, rate: {by: plan, gold: 9/day, default: 1/day}, timezone: Europe/Paris}
jwt: {jwks_url: "https://id.example/keys"}
attributes: {user: {from: jwt.sub}, plan: {from: user, lookup: {ada: gold}}}
`
	var limits, routes strings.Builder
	for i := range 1000 {
		fmt.Fprintf(&limits, "  l%d: {when: {path: \"/p%d/{id}\"}, rate: 10/s}\n", i, i)
		fmt.Fprintf(&routes, "  - {path: /p%d, upstream: \"http://localhost\"}\n", i)
	}
	for _, c := range [][2]string{
		{"one limit", baseline},
		{"with every feature", baseline + features},
		{"with 1000 routes and limits", baseline + limits.String() + "routes:\n" + routes.String()},
	} {
		b.Run(c[0], func(b *testing.B) {
			e, r := newEngine(b, c[1]), newGetRequest("/api/items/7?page=2")
			r.Header.Set("X-Key", "sk_live_0123456789abcdef")
			b.ReportAllocs()
			for b.Loop() {
				admission := e.Decide(context.Background(), r)
				admission.ObserveResponse(http.StatusOK, discardHeader{})
				admission.WriteHeaders(discardHeader{})
				admission.Finish()
			}
		})
	}
}

func TestExplainDescribesReservation(t *testing.T) {
	e := newEngine(t, "limits: {api: {rate: 100/s, cost: {reserve: [3, 4], settle: {from: response.body.n, times: 0.5}}}}")
	explanation := e.Explain(t.Context(), policy.Input{Request: newGetRequest("/")}).Matched[0]
	if explanation.Cost != 7 || explanation.SettledBy != "response.body.n times 0.5" {
		t.Errorf("actual %+v, expected a cost of 7 that response.body.n times 0.5 settles", explanation)
	}
}
