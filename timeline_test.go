package weir_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testutil/redistest"
)

const (
	ms     = time.Millisecond
	second = time.Second
	minute = time.Minute
	hour   = time.Hour
	day    = 24 * hour
)

type limits = []weir.Limit

// A step is one or more requests at one time, and the expected decision of the last request.
type step struct {
	at        time.Duration
	newLimits limits // if set, replaces the limits for this and later steps
	cost      int64  // 0 means 1, and zeroCost means 0
	repeat    int    // 0 means 1
	expected  string
}

const zeroCost = -1

func formatDecision(d weir.Decision) string {
	switch {
	case d.Never:
		return fmt.Sprintf("never, %d remaining", d.Remaining)
	case !d.Allowed:
		return fmt.Sprintf("wait %v, %d remaining", d.RetryAfter, d.Remaining)
	case d.Delay > 0:
		return fmt.Sprintf("delay %v", d.Delay)
	}
	return fmt.Sprintf("%d remaining", d.Remaining)
}

func loadLocation(name string) *time.Location {
	location, err := time.LoadLocation(name)
	if err != nil {
		panic(err)
	}
	return location
}

var timelines = []struct {
	name   string
	limits limits
	steps  []step
}{
	{"a log counts requests at one timestamp", limits{weir.SlidingWindowLog(2, minute)}, []step{
		{repeat: 2, expected: "0 remaining"}, {expected: "wait 1m0s, 0 remaining"}, {at: minute, expected: "1 remaining"},
	}},
	{"a refusal charges nothing", limits{weir.TokenBucket(10, minute)}, []step{
		{cost: 8, expected: "2 remaining"}, {cost: 5, expected: "wait 18s, 2 remaining"}, {expected: "1 remaining"},
	}},
	{"limits with different periods have separate counters", limits{weir.TokenBucket(5, minute), weir.TokenBucket(50, day)}, []step{
		{repeat: 5, expected: "0 remaining"}, {expected: "wait 12s, 0 remaining"},
		{newLimits: limits{weir.TokenBucket(50, day)}, cost: zeroCost, expected: "45 remaining"},
	}},
	{"a short TTL is not rounded to zero", limits{weir.TokenBucket(3, second).WithCapacity(1)}, []step{
		{expected: "0 remaining"}, {at: 10 * ms, expected: "wait 323.334ms, 0 remaining"},
	}},
	{"a bucket retains fractional tokens", limits{weir.TokenBucket(10, 30*second)}, []step{
		{expected: "9 remaining"}, {at: second, expected: "8 remaining"}, {at: 2 * second, expected: "7 remaining"}, {at: 3 * second, expected: "7 remaining"},
	}},
	{"a rate of 1 per day", limits{weir.TokenBucket(1, day)}, []step{
		{expected: "0 remaining"}, {at: 23 * hour, expected: "wait 1h0m0s, 0 remaining"}, {at: day, expected: "0 remaining"},
	}},
	{"a high rate after a long idle time", limits{weir.TokenBucket(1e6, second)}, []step{
		{cost: 1e6, expected: "0 remaining"}, {at: 12 * hour, expected: "999999 remaining"},
	}},
	{"a rate of 5 per year", limits{weir.TokenBucket(5, 365*day)}, []step{
		{repeat: 5, expected: "0 remaining"}, {expected: "wait 1752h0m0s, 0 remaining"},
	}},
	{"the largest rate", limits{weir.TokenBucket(1e12-1, 365*day)}, []step{
		{cost: 1e12 - 1, expected: "0 remaining"}, {at: 73 * day, cost: zeroCost, expected: "199999999999 remaining"},
	}},
	{"the maximum token fractions per microsecond", limits{weir.TokenBucket(4.5e9, 4500*ms)}, []step{
		{cost: 4.5e9, expected: "0 remaining"}, {at: 4500*ms - time.Microsecond, cost: 4.5e9, expected: "wait 1µs, 4499999000 remaining"},
		{at: 4500 * ms, cost: 4.5e9, expected: "0 remaining"},
	}},
	{"a period below a second", limits{weir.TokenBucket(1, 200*ms)}, []step{
		{expected: "0 remaining"}, {at: 100 * ms, expected: "wait 100ms, 0 remaining"}, {at: 200 * ms, expected: "0 remaining"},
	}},
	{"a fractional rate", limits{{Rate: 0.5, Period: second}}, []step{
		{expected: "0 remaining"}, {at: second, expected: "wait 1s, 0 remaining"},
		{at: second, newLimits: limits{{Rate: 0.8, Period: second}}, expected: "wait 250ms, 0 remaining"},
	}},
	{"a rate of 0 refuses regardless of the capacity", limits{weir.TokenBucket(0, second).WithCapacity(5)}, []step{
		{expected: "never, 0 remaining"}, {cost: zeroCost, expected: "never, 0 remaining"},
	}},
	{"a sliding window counter with a limit of 1", limits{weir.SlidingWindowCounter(1, minute)}, []step{
		{expected: "0 remaining"}, {expected: "wait 2m0s, 0 remaining"},
	}},
	{"a cost above the capacity", limits{weir.TokenBucket(10, minute), weir.FixedWindow(1000, minute)}, []step{
		{cost: 100, expected: "never, 10 remaining"}, {cost: 1 << 62, expected: "never, 10 remaining"},
		{newLimits: limits{weir.FixedWindow(1000, minute)}, cost: zeroCost, expected: "1000 remaining"},
	}},
	{"a large cost in a log", limits{weir.SlidingWindowLog(20000, minute)}, []step{
		{cost: 9000, expected: "11000 remaining"}, {at: second, cost: 9000, expected: "2000 remaining"},
		{at: 2 * second, cost: 9000, expected: "wait 58s, 2000 remaining"}, {at: 2 * second, cost: 12000, expected: "wait 59s, 2000 remaining"},
	}},
	{"a log's RetryAfter is the expiry of its oldest charge", limits{weir.SlidingWindowLog(2, 10*second)}, []step{
		{expected: "1 remaining"}, {at: 6 * second, expected: "0 remaining"}, {at: 7 * second, expected: "wait 3s, 0 remaining"},
	}},
	{"a counter's RetryAfter follows the previous window's decay", limits{weir.SlidingWindowCounter(60, minute)}, []step{
		{cost: 60, expected: "0 remaining"}, {at: 72 * second, cost: 12, expected: "0 remaining"}, {at: 72 * second, expected: "wait 1s, 0 remaining"},
	}},
	{"the most restrictive limit sets the fields", limits{weir.TokenBucket(20, minute).Named("a"), weir.TokenBucket(2, minute).Named("b")}, []step{
		{expected: "1 remaining"},
	}},
	{"RetryAfter is the maximum over all limits", limits{weir.TokenBucket(1, second), weir.FixedWindow(1, hour)}, []step{
		{expected: "0 remaining"}, {expected: "wait 1h0m0s, 0 remaining"},
	}},
	{"a backward clock step refills no tokens", limits{weir.TokenBucket(10, 10*second)}, []step{
		{at: minute, cost: 10, expected: "0 remaining"}, {at: 50 * second, expected: "wait 11s, 0 remaining"}, {at: minute, expected: "wait 1s, 0 remaining"},
	}},
	{"a new limiter with the same limit preserves usage", limits{weir.TokenBucket(1, hour)}, []step{
		{expected: "0 remaining"}, {newLimits: limits{weir.TokenBucket(1, hour)}, expected: "wait 1h0m0s, 0 remaining"},
	}},
	{"a lowered limit applies immediately, and usage ends at its expiry", limits{weir.TokenBucket(10, minute)}, []step{
		{cost: 8, expected: "2 remaining"}, {newLimits: limits{weir.TokenBucket(5, minute)}, cost: 2, expected: "wait 48s, 0 remaining"},
		{cost: zeroCost, expected: "wait 36s, 0 remaining"}, {at: 48 * second, expected: "4 remaining"},
	}},
	{"a lowered limit applies to a log's existing entries", limits{weir.SlidingWindowLog(3, minute)}, []step{
		{expected: "2 remaining"}, {at: 10 * second, expected: "1 remaining"}, {at: 20 * second, expected: "0 remaining"},
		{at: 30 * second, newLimits: limits{weir.SlidingWindowLog(1, minute)}, expected: "wait 50s, 0 remaining"},
	}},
	{"a raised limit applies immediately", limits{weir.TokenBucket(1, day)}, []step{
		{repeat: 2, expected: "wait 24h0m0s, 0 remaining"}, {newLimits: limits{weir.TokenBucket(100, day)}, expected: "98 remaining"},
	}},
	{"MaxDelay allows requests with a delay", limits{{Rate: 10, Period: second, Capacity: 1, MaxDelay: 250 * ms}}, []step{
		{expected: "0 remaining"}, {expected: "delay 100ms"}, {expected: "delay 200ms"}, {expected: "wait 50ms, 0 remaining"},
		{at: 50 * ms, expected: "delay 250ms"}, {at: hour, cost: 2, expected: "never, 1 remaining"},
	}},
	{"a week starts on Monday", limits{{Algorithm: weir.AlgorithmFixedWindow, Rate: 1, Calendar: weir.Week}}, []step{
		{at: day, repeat: 2, expected: "wait 144h0m0s, 0 remaining"},
	}},
	{"a month window has the calendar month's length", limits{{Algorithm: weir.AlgorithmFixedWindow, Rate: 1, Calendar: weir.Month}}, []step{
		{at: 30 * day, repeat: 2, expected: "wait 24h0m0s, 0 remaining"}, {at: 31 * day, repeat: 2, expected: "wait 696h0m0s, 0 remaining"},
	}},
	{"a day of 23 hours", limits{{Algorithm: weir.AlgorithmFixedWindow, Rate: 1, Calendar: weir.Day, Location: loadLocation("America/Los_Angeles")}}, []step{
		{at: 69*day + 8*hour, repeat: 2, expected: "wait 23h0m0s, 0 remaining"}, {at: 70*day + 7*hour, repeat: 2, expected: "wait 24h0m0s, 0 remaining"},
	}},
}

func buildOptions(store weir.Store, limits limits) []weir.Option {
	opts := []weir.Option{weir.WithStore(store)}
	for _, limit := range limits {
		opts = append(opts, limit)
	}
	return opts
}

func TestTimelines(t *testing.T) {
	server := redistest.Start(t)
	for _, timeline := range timelines {
		t.Run(timeline.name, func(t *testing.T) {
			runOnEachStore(t, server, func(t *testing.T, clock *virtualClock, newStore func() weir.Store) {
				store := newStore()
				lim := newLimiter(t, buildOptions(store, timeline.limits)...)
				for i, s := range timeline.steps {
					clock.set(s.at)
					if s.newLimits != nil {
						lim = newLimiter(t, buildOptions(store, s.newLimits)...)
					}
					cost := max(s.cost, 1)
					if s.cost == zeroCost {
						cost = 0
					}
					var d weir.Decision
					for range max(s.repeat, 1) {
						d = mustAllow(t, lim, "key", weir.Cost(cost))
					}
					if actual := formatDecision(d); actual != s.expected {
						t.Errorf("step %d: decision = %q, expected %q", i+1, actual, s.expected)
					}
				}
			})
		})
	}
}

func TestOnlyFixedWindowAdmitsDoubleAtABoundary(t *testing.T) {
	runOnEachStore(t, redistest.Start(t), func(t *testing.T, clock *virtualClock, newStore func() weir.Store) {
		for name, expected := range map[string]int{"fixed": 20, "log": 10, "counter": 10, "bucket": 10} {
			lim := newLimiter(t, algorithms[name](10, minute), weir.WithStore(newStore()))
			clock.set(59 * second)
			actual := countAdmitted(t, lim, "key", 10)
			clock.set(61 * second)
			if actual += countAdmitted(t, lim, "key", 10); actual != expected {
				t.Errorf("%s admitted %d, expected %d", name, actual, expected)
			}
		}
	})
}

func TestSteadyTraffic(t *testing.T) {
	runOnEachStore(t, redistest.Start(t), func(t *testing.T, clock *virtualClock, newStore func() weir.Store) {
		// countPerSecond counts the requests admitted in each of ten seconds.
		countPerSecond := func(limit weir.Limit, interval time.Duration) (bySecond [10]int, total int) {
			lim := newLimiter(t, limit, weir.WithStore(newStore()))
			for at := time.Duration(0); at < 10*second; at += interval {
				clock.set(at)
				n := countAdmitted(t, lim, "key", 1)
				bySecond[at/second] += n
				total += n
			}
			return bySecond, total
		}
		if actual, _ := countPerSecond(weir.SlidingWindowLog(5, second), 125*ms); actual != [10]int{5, 5, 5, 5, 5, 5, 5, 5, 5, 5} {
			t.Errorf("a log of 5/s under 8/s admitted %v", actual)
		}
		if _, actual := countPerSecond(weir.TokenBucket(3, second), 100*ms); actual != 32 { // 3 + 9.9 × 3, rounded down
			t.Errorf("a bucket of 3/s admitted %d, expected 32", actual)
		}
	})
}
