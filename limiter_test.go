package weir_test

import (
	"context"
	"errors"
	"math"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/store"
)

func TestInvalidLimitsAreRejected(t *testing.T) {
	for expected, limit := range map[string]weir.Limit{
		"period 0s is out of range":  weir.TokenBucket(1, 0),
		"from 1ms to a year":         weir.FixedWindow(1, 367*day),
		"rate -1 is out of range":    weir.TokenBucket(-1, second),
		"rate NaN is out of range":   {Rate: math.NaN(), Period: second},
		"use 0 to 10^12":             weir.TokenBucket(1e12+1, day),
		"at most 10^9 a second":      weir.TokenBucket(1e6+1, ms),
		"too many decimals":          {Rate: 1.0 / 3, Period: second},
		"fractional rate":            {Algorithm: weir.AlgorithmFixedWindow, Rate: 0.5, Period: second},
		"takes a capacity":           weir.SlidingWindowLog(1, second).WithCapacity(2),
		"over 100 years":             weir.TokenBucket(1, day).WithCapacity(1e6),
		"needs fixed_window":         {Rate: 1, Calendar: weir.Month},
		"period of day, week or mon": {Algorithm: weir.AlgorithmFixedWindow, Rate: 1, Period: hour, Location: time.UTC},
	} {
		if _, err := weir.New(limit); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("error = %v, expected it to contain %q", err, expected)
		}
	}
	if _, err := weir.New(weir.TokenBucket(1, second), weir.TokenBucket(2, second)); err == nil {
		t.Error("New accepted two limits with the same rule ID, expected an error")
	}
}

func TestInvalidCallsChargeNothing(t *testing.T) {
	limit := weir.FixedWindow(5, hour)
	lim, rule := newLimiter(t, limit, weir.WithStore(newMemoryStore(new(virtualClock)))), compileLimit(t, limit)
	mustAllow(t, lim, "key")
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()

	_, negativeErr := lim.Allow(t.Context(), "key", weir.Cost(-1))
	_, cancelledErr := lim.Allow(cancelled, "key")
	_, duplicateErr := lim.Decide(t.Context(), []weir.Check{{Rule: rule, Key: "key", Cost: 1}, {Rule: rule, Key: "key", Cost: 1}})
	_, noRuleErr := lim.Decide(t.Context(), []weir.Check{{}})
	_, noLimitsErr := newLimiter(t).Allow(t.Context(), "key")
	for i, err := range []error{negativeErr, cancelledErr, duplicateErr, noRuleErr, noLimitsErr} {
		if err == nil {
			t.Errorf("call %d returned nil, expected an error", i+1)
		}
	}
	if actual := getRemaining(t, lim, rule, "key"); actual != 4 {
		t.Errorf("%d remaining, expected 4", actual)
	}
}

func TestDryRunAndReset(t *testing.T) {
	server := redistest.Start(t)
	for name, algorithm := range algorithms {
		t.Run(name, func(t *testing.T) {
			runOnEachStore(t, server, func(t *testing.T, clock *virtualClock, newStore func() weir.Store) {
				local := newLimiter(t, algorithm(2, hour), weir.WithStore(newStore()))
				remote := newLimiter(t, algorithm(2, hour), weir.WithStore(newStore()))
				if actual := formatDecision(mustAllow(t, local, "key", weir.DryRun(), weir.Cost(2))); actual != "2 remaining" {
					t.Errorf("dry run decision = %s, expected 2 remaining", actual)
				}
				if actual := countAdmitted(t, local, "key", 3) + countAdmitted(t, remote, "key", 1) + countAdmitted(t, local, "other", 2); actual != 4 {
					t.Errorf("%d admitted, expected 4", actual)
				}
				if mustAllow(t, local, "key", weir.DryRun()).Allowed {
					t.Error("a dry run was allowed on an exhausted limit")
				}
				if err := local.Reset(t.Context(), "key"); err != nil {
					t.Fatal(err)
				}
				if !mustAllow(t, local, "key").Allowed || mustAllow(t, local, "other").Allowed {
					t.Error(`after Reset, expected "key" to be allowed and "other" to be refused`)
				}
				clock.set(100 * ms)
				if !mustAllow(t, remote, "key").Allowed {
					t.Error("another node still refuses 100 ms after the reset")
				}
			})
		})
	}
}

func TestRefusedRequestChargesNoOtherLimit(t *testing.T) {
	runOnEachStore(t, redistest.Start(t), func(t *testing.T, _ *virtualClock, newStore func() weir.Store) {
		lim := newLimiter(t, weir.WithStore(newStore()))
		user, global := compileLimit(t, weir.TokenBucket(1, minute).Named("user")), compileLimit(t, weir.TokenBucket(3, minute).Named("global"))
		var d weir.Decision
		for key := range strings.SplitSeq("AAAAAB", "") {
			d, _ = mustDecide(t, lim, weir.Check{Rule: user, Key: key, Cost: 1}, weir.Check{Rule: global, Cost: 1})
		}
		if remaining := getRemaining(t, lim, global, ""); !d.Allowed || remaining != 1 {
			t.Errorf("decision for key B = %+v, global remaining = %d; expected an admission and 1", d, remaining)
		}
	})
}

func TestRefundDoesNotApplyToALaterWindow(t *testing.T) {
	server := redistest.Start(t)
	// Of 10 units, 6 are reserved at 50 s and 3 are charged at 90 s; the reservation is
	// then refunded.
	for name, expected := range map[string]int64{"fixed": 7, "counter": 7, "log": 7, "bucket": 7} {
		t.Run(name, func(t *testing.T) {
			runOnEachStore(t, server, func(t *testing.T, clock *virtualClock, newStore func() weir.Store) {
				lim, rule := newLimiter(t, weir.WithStore(newStore())), compileLimit(t, algorithms[name](10, minute))
				clock.set(50 * second)
				_, reserveChecks := mustDecide(t, lim, weir.Check{Rule: rule, Cost: 6, Mode: store.Reserve})
				clock.set(90 * second)
				mustDecide(t, lim, weir.Check{Rule: rule, Cost: 3})
				mustDecide(t, lim, reserveChecks[0].Adjustment(-6))
				if actual := getRemaining(t, lim, rule, ""); actual != expected {
					t.Errorf("%d remaining, expected %d", actual, expected)
				}
			})
		})
	}
}

func TestLeasesExpireUnlessRenewed(t *testing.T) {
	runOnEachStore(t, redistest.Start(t), func(t *testing.T, clock *virtualClock, newStore func() weir.Store) {
		lim := newLimiter(t, weir.WithStore(newStore()))
		rule := compileLimit(t, weir.Limit{Algorithm: weir.AlgorithmConcurrency, Rate: 3, Period: 8 * second})
		acquire := weir.Check{Rule: rule, Cost: 1, Mode: store.Reserve}
		_, renewalChecks := mustDecide(t, lim, acquire)
		_, releaseChecks := mustDecide(t, lim, acquire)
		mustDecide(t, lim, acquire) // this lease is never renewed or released
		assertRemaining := func(when string, expected int64) {
			t.Helper()
			if actual := getRemaining(t, lim, rule, ""); actual != expected {
				t.Errorf("%s: %d remaining, expected %d", when, actual, expected)
			}
		}
		assertRemaining("all leases acquired", 0)
		clock.set(5 * second)
		mustDecide(t, lim, releaseChecks[0].Adjustment(-1))
		_, renewalChecks = mustDecide(t, lim, renewalChecks[0].Renewal())
		assertRemaining("one lease released", 1)
		clock.set(8 * second)
		assertRemaining("one lease expired", 2)
		mustDecide(t, lim, renewalChecks[0].Adjustment(-1))
		assertRemaining("all leases released or expired", 3)
	})
}

func TestWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		lim, start := newLimiter(t, weir.TokenBucket(2, second)), time.Now()
		for range 6 {
			if _, err := lim.Wait(t.Context(), "key"); err != nil {
				t.Fatal(err)
			}
		}
		if _, err := lim.Wait(t.Context(), "key", weir.Cost(3)); !errors.Is(err, weir.ErrNever) {
			t.Errorf("Wait with a cost above the capacity returned %v, expected ErrNever", err)
		}
		shortCtx, cancel := context.WithTimeout(t.Context(), 499*ms)
		defer cancel()
		if _, err := lim.Wait(shortCtx, "key"); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("Wait with a deadline before the retry time returned %v, expected DeadlineExceeded", err)
		}
		time.AfterFunc(100*ms, cancel)
		longCtx, cancelLong := context.WithCancel(t.Context())
		context.AfterFunc(shortCtx, cancelLong)
		if _, err := lim.Wait(longCtx, "key"); !errors.Is(err, context.Canceled) {
			t.Errorf("a cancelled Wait returned %v, expected Canceled", err)
		}
		if elapsed := time.Since(start); elapsed != 2100*ms {
			t.Errorf("elapsed = %v, expected 2.1s", elapsed)
		}
	})
}

func TestWaitChargesNothingWhenItFails(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limit := weir.TokenBucket(1, second)
		limit.MaxDelay = minute
		lim := newLimiter(t, limit)
		mustAllow(t, lim, "key")
		ctx, cancel := context.WithTimeout(t.Context(), 100*ms)
		defer cancel()
		for range 50 {
			if d, err := lim.Wait(ctx, "key"); d.Allowed || !errors.Is(err, context.DeadlineExceeded) {
				t.Fatalf("Wait returned %+v and %v, expected a refusal and DeadlineExceeded", d, err)
			}
		}
		if dryRun, charged := mustAllow(t, lim, "key", weir.DryRun()), mustAllow(t, lim, "key"); dryRun.Delay != second || charged.Delay != second {
			t.Errorf("the delay is %v in a dry run and %v otherwise, expected 1s", dryRun.Delay, charged.Delay)
		}
	})
}

// Every window ends exactly where the local date changes, including in time zones whose
// DST transition is at midnight or shifts by 30 minutes.
func TestCalendarDaysEndWithTheDate(t *testing.T) {
	for _, name := range []string{"America/Los_Angeles", "America/Santiago", "America/Havana", "Asia/Beirut", "Australia/Lord_Howe", "Atlantic/Azores", "Asia/Kolkata"} {
		clock, location := new(virtualClock), loadLocation(name)
		limit := weir.Limit{Algorithm: weir.AlgorithmFixedWindow, Rate: 1e6, Calendar: weir.Day, Location: location}
		lim := newLimiter(t, limit, weir.WithStore(newMemoryStore(clock)))
		for at := time.Duration(0); at < 366*day; at += 150 * minute {
			clock.set(at)
			now := clock.now().In(location)
			expected := now
			for expected.Day() == now.Day() {
				expected = expected.Add(30 * minute)
			}
			if actual := now.Add(mustAllow(t, lim, "key").ResetAfter); !actual.Equal(expected) {
				t.Fatalf("%s: the day of %v ends at %v, expected %v", name, now, actual, expected)
			}
		}
	}
}
