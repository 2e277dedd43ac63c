package engine_test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
	"github.com/weir/weir/store"
)

const meterAttributes = "attributes: {account: {from: query.a, show: true}, plan: {from: query.plan}}\n"

// A meterFixture is an engine whose policy has a limit named budget, on a virtual clock.
type meterFixture struct {
	*engine.Engine
	t   *testing.T
	now *atomic.Int64
}

// runOnBothStores runs test with the limits in YAML, from 20 January 2025.
func runOnBothStores(t *testing.T, limits string, test func(f meterFixture)) {
	for _, name := range []string{"memory", "redis"} {
		t.Run(name, func(t *testing.T) {
			f := meterFixture{t: t, now: new(atomic.Int64)}
			f.setTime("2025-01-20T12:00:00Z")
			clock := func() time.Time { return time.UnixMicro(f.now.Load()) }
			backend := weir.NewMemoryStore(weir.MemoryOptions{Clock: clock})
			if name == "redis" {
				redis := testutil.Must(redisstore.New(redistest.Start(t).URL(), redisstore.Options{Clock: clock, Timeout: time.Minute}))
				t.Cleanup(redis.Close)
				backend = redis
			}
			f.Engine = newEngine(t, meterAttributes+"limits:\n  "+limits, weir.WithStore(backend))
			test(f)
		})
	}
}

func (f meterFixture) setTime(text string) {
	f.now.Store(testutil.Must(time.Parse(time.RFC3339, text)).UnixMicro())
}

// sendRequests sends count requests for target, whose responses have status and an X-Cost of cost.
func (f meterFixture) sendRequests(count int, target string, status int, cost string) {
	for range count {
		admission := f.Decide(f.t.Context(), newGetRequest(target))
		if admission.Status == 0 {
			admission.ObserveResponse(status, http.Header{"X-Cost": {cost}})
			admission.Settle()
		}
		admission.Finish()
	}
}

// assertUsage compares the listing for query, at the current time unless query.At is set.
func (f meterFixture) assertUsage(query store.MeterQuery, expected ...string) {
	f.t.Helper()
	if query.Limit = "budget"; query.At == 0 {
		query.At = f.now.Load()
	}
	report, err := f.ListUsage(f.t.Context(), query)
	testutil.AssertNoError(f.t, err)
	var actual []string
	for _, u := range report.Usage {
		quota := "unlimited"
		if u.Quota != nil {
			quota = fmt.Sprint(*u.Quota)
		}
		actual = append(actual, fmt.Sprintf("%s %d/%s %s %s", strings.Join(u.Key, "+"), u.Used, quota, u.PeriodStart.Format("01-02T15"), u.PeriodEnd.Format("01-02T15")))
	}
	if !slices.Equal(actual, expected) {
		f.t.Errorf("usage for %+v:\ngot      %q\nexpected %q", query, actual, expected)
	}
}

const january, february = " 01-01T00 02-01T00", " 02-01T00 03-01T00"

var currentPeriod, previousPeriod = store.MeterQuery{}, store.MeterQuery{Previous: true}

func TestMeterCountsAdmittedRequests(t *testing.T) {
	runOnBothStores(t, `budget: {key: account, meter: true, cost: 2, rate: {by: plan, gold: unlimited, pro: [100/min, 20/month], default: 6/month}}
  other: {when: {path: /other}, rate: 1/h}`, func(f meterFixture) {
		f.sendRequests(5, "/?a=free", 200, "")
		f.sendRequests(5, "/?a=gold&plan=gold", 200, "")
		f.sendRequests(3, "/other?a=refused&plan=gold", 200, "")
		f.sendRequests(1, "/", 200, "")
		f.sendRequests(1, "/?a=ip:192.0.2.1", 200, "")
		f.DryRun(t.Context(), policy.Input{Request: newGetRequest("/?a=dry")}).Finish()
		f.assertUsage(currentPeriod, "free 6/6"+january, "gold 10/unlimited"+january, "ip:192.0.2.1 2/6"+january, "refused 2/unlimited"+january, "value:ip:192.0.2.1 2/6"+january)
		testutil.AssertEqual(f.t, "metered units", f.Stats().Limits[0].MeteredUnits, 22)

		// A reset keeps the meter, and an upgrade changes its quota.
		limit := f.Policy().Limit("budget")
		key := testutil.Must(f.Policy().ParseKey(limit, []string{"free"}))
		testutil.AssertNoError(f.t, f.Reset(t.Context(), limit, key))
		f.sendRequests(1, "/?a=free&plan=pro", 200, "")
		f.assertUsage(store.MeterQuery{Key: key.Digest}, "free 8/20"+january)
		testutil.AssertEqual(f.t, "explained usage", f.Explain(t.Context(), policy.Input{Request: newGetRequest("/?a=free")}).Matched[0].Usage.Used, 8)
	})
}

func TestMeterCountsBeyondShadowLimit(t *testing.T) {
	for _, cost := range []string{"3", "{reserve: 2, settle: response.headers.X-Cost}"} {
		runOnBothStores(t, "budget: {key: account, meter: true, mode: shadow, rate: 4/month, cost: "+cost+"}", func(f meterFixture) {
			f.sendRequests(5, "/?a=acme", 200, "3")
			f.assertUsage(currentPeriod, "acme 15/4"+january)
		})
	}
}

func TestMeterCountsSettledCost(t *testing.T) {
	runOnBothStores(t, `budget:
    key: account
    meter: true
    rate: {by: plan, gold: unlimited, default: 1000/month}
    count: {status: [2xx], reset_on: 205}
    cost: {reserve: 100, settle: response.headers.X-Cost}`, func(f meterFixture) {
		for _, target := range []string{"/?a=acme", "/?a=gold&plan=gold"} {
			f.sendRequests(2, target, 200, "7")
			f.sendRequests(1, target, 500, "9")
			f.sendRequests(1, target, 200, "") // the reserved cost
			f.sendRequests(1, target, 205, "1")
			unsent := f.Decide(t.Context(), newGetRequest(target))
			unsent.ObserveFailure(502, false)
			unsent.Finish()
		}
		f.assertUsage(currentPeriod, "acme 115/1000"+january, "gold 115/unlimited"+january)
		testutil.AssertEqual(f.t, "responses without a cost", f.Stats().Limits[0].MissingCost, 2)
	})
}

func TestMeterChargesPeriodOfAdmission(t *testing.T) {
	runOnBothStores(t, `budget:
    key: account
    meter: true
    rate: {by: plan, gold: unlimited, default: 1000/month}
    cost: {reserve: 100, settle: response.headers.X-Cost}`, func(f meterFixture) {
		f.setTime("2025-01-31T23:59:59Z")
		var reservations []string
		for _, target := range []string{"/?a=detached", "/?a=gold&plan=gold", "/?a=abandoned"} {
			admission := f.Decide(t.Context(), newGetRequest(target))
			text, _ := admission.Detach()
			reservations = append(reservations, text)
			admission.Finish()
		}
		observed := f.Decide(t.Context(), newGetRequest("/?a=observed"))
		f.assertUsage(currentPeriod)

		f.setTime("2025-02-01T00:00:05Z")
		observed.ObserveResponse(200, http.Header{"X-Cost": {"5"}})
		observed.Finish()
		for _, text := range reservations[:2] {
			testutil.AssertNoError(f.t, f.Settle(t.Context(), text, 200, new(int64(300)), nil))
			testutil.AssertEqual(f.t, "second settlement", f.Settle(t.Context(), text, 200, new(int64(300)), nil), engine.ErrReservationClosed)
		}
		f.assertUsage(currentPeriod)
		f.assertUsage(previousPeriod, "detached 300/1000"+january, "gold 300/unlimited"+january, "observed 5/1000"+january)
	})
}

func TestMeterKeepsPeriodsFor13Months(t *testing.T) {
	runOnBothStores(t, "budget: {key: account, meter: true, rate: 9/month}", func(f meterFixture) {
		inJanuary := store.MeterQuery{At: f.now.Load()}
		f.sendRequests(2, "/?a=acme", 200, "")
		f.setTime("2025-02-27T00:00:00Z")
		f.sendRequests(3, "/?a=acme", 200, "")
		f.assertUsage(currentPeriod, "acme 3/9"+february)
		f.assertUsage(previousPeriod, "acme 2/9"+january)
		f.setTime("2025-03-31T23:59:59Z")
		f.assertUsage(previousPeriod, "acme 3/9"+february)
		f.setTime("2026-02-28T23:59:59Z")
		f.assertUsage(previousPeriod)
		f.assertUsage(inJanuary, "acme 2/9"+january)
		f.setTime("2026-03-01T00:00:00Z")
		f.assertUsage(inJanuary)
	})
}

func TestMeterListsKeysWithDifferentPeriods(t *testing.T) {
	runOnBothStores(t, `budget:
    key: [account, method]
    meter: true
    timezone: America/New_York
    rate: {from: plan, default: 9/month}`, func(f meterFixture) {
		for _, day := range []string{"2025-03-08", "2025-03-09", "2025-03-10"} { // the second has 23 hours
			f.setTime(day + "T23:00:00Z")
			f.sendRequests(1, "/?a=daily&plan=5/day", 200, "")
			f.sendRequests(1, "/?a=monthly", 200, "")
		}
		f.assertUsage(currentPeriod, "daily+GET 1/5 03-10T04 03-11T04", "monthly+GET 3/9 03-01T05 04-01T04")
		f.assertUsage(previousPeriod, "daily+GET 1/5 03-09T05 03-10T04")
	})
}

func TestMeterRefundsRequestRefusedAfterAdmission(t *testing.T) {
	runOnBothStores(t, `budget: {key: account, meter: true, rate: 9/month}
  paced: {rate: 1/min, on_exceeded: {delay: 1h}}
max_waiters: 1`, func(f meterFixture) {
		ctx, cancel := context.WithCancel(t.Context())
		var group sync.WaitGroup
		for i, account := range []string{"acme", "acme", "acme", "refused"} {
			admission := f.Decide(ctx, newGetRequest("/?a="+account))
			defer admission.Finish()
			if i == 1 {
				group.Go(func() { admission.Wait(ctx) })
				testutil.WaitUntil(f.t, "the delay to start", func() bool { return f.Stats().WaiterCount == 1 })
				continue
			}
			admission.Wait(ctx)
			testutil.AssertEqual(f.t, "admitted", admission.Status == 0, i == 0)
		}
		cancel()
		group.Wait()
		testutil.AssertEqual(f.t, "metered units", f.Stats().Limits[0].MeteredUnits, 2)
		f.assertUsage(currentPeriod, "acme 2/9"+january)
	})
}

func TestMeterCountsIncurredCost(t *testing.T) {
	runOnBothStores(t, "budget: {key: account, meter: true, rate: 9/month}", func(f meterFixture) {
		for _, cost := range []int64{8, 8, 0, -3} {
			f.RecordUsage(t.Context(), policy.Input{Request: newGetRequest("/?a=acme"), Cost: &cost}).Finish()
		}
		f.assertUsage(currentPeriod, "acme 13/9"+january)
	})
}

func TestMeterListsUnrepresentableKeyByDigest(t *testing.T) {
	for target, value := range map[string]string{"/?a=%FF": "\xff", "/?a=" + strings.Repeat("x", 2000): strings.Repeat("x", 2000)} {
		runOnBothStores(t, "budget: {key: account, meter: true, rate: 9/month}", func(f meterFixture) {
			f.sendRequests(1, target, 200, "")
			key := testutil.Must(f.Policy().ParseKey(f.Policy().Limit("budget"), []string{value}))
			f.assertUsage(currentPeriod, "digest:"+key.Digest+" 1/9"+january)
		})
	}
}

func TestMeterUsesDefaultPeriodForTokenBucket(t *testing.T) {
	runOnBothStores(t, "budget: {key: account, meter: true, rate: {from: plan, default: 9/month}}", func(f meterFixture) {
		f.sendRequests(7, "/?a=acme&plan=5/min", 200, "")
		f.assertUsage(currentPeriod, "acme 5/unlimited"+january)
	})
}

func TestMeterMakesLongAttributeRateFixedWindow(t *testing.T) {
	runOnBothStores(t, "budget: {key: account, meter: true, rate: {from: plan, default: 9/month}, cost: {reserve: 40, settle: response.headers.X-Cost}}", func(f meterFixture) {
		admission := f.Decide(t.Context(), newGetRequest("/?a=acme&plan=50/3h"))
		reservation, _ := admission.Detach()
		admission.Finish()
		testutil.AssertNoError(f.t, f.Settle(t.Context(), reservation, 200, new(int64(5)), nil))
		f.sendRequests(3, "/?a=acme&plan=50/3h", 200, "5")
		f.assertUsage(currentPeriod, "acme 15/50 01-20T12 01-20T15")
	})
}
