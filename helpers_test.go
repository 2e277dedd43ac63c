package weir_test

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/limiter/memstore"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
	"github.com/weir/weir/store"
)

// epoch is a Monday, and the start of a month and of every shorter window.
var epoch = time.Date(2024, time.January, 1, 0, 0, 0, 0, time.UTC)

// A virtualClock returns epoch plus elapsed.
type virtualClock struct{ elapsed atomic.Int64 }

func (c *virtualClock) now() time.Time      { return epoch.Add(time.Duration(c.elapsed.Load())) }
func (c *virtualClock) set(d time.Duration) { c.elapsed.Store(int64(d)) }

func newMemoryStore(clock *virtualClock) *memstore.Store {
	return memstore.New(memstore.Options{Clock: clock.now})
}

// newRedisStore returns a store whose key prefix is t.Name(), with a timeout long enough
// for a machine under CPU load.
func newRedisStore(t *testing.T, server *redistest.Server, clock *virtualClock) *redisstore.Store {
	t.Helper()
	store, err := redisstore.New(server.URL(), redisstore.Options{Prefix: t.Name(), Clock: clock.now, Timeout: time.Minute})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(store.Close)
	return store
}

// runOnEachStore runs test in memory and on Redis. Each call of newStore returns the
// store of another simulated process.
func runOnEachStore(t *testing.T, server *redistest.Server, test func(t *testing.T, clock *virtualClock, newStore func() weir.Store)) {
	t.Helper()
	t.Run("memory", func(t *testing.T) {
		clock := new(virtualClock)
		store := newMemoryStore(clock)
		test(t, clock, func() weir.Store { return store })
	})
	t.Run("redis", func(t *testing.T) {
		clock := new(virtualClock)
		test(t, clock, func() weir.Store { return newRedisStore(t, server, clock) })
	})
}

func newLimiter(t testing.TB, opts ...weir.Option) *weir.Limiter {
	t.Helper()
	lim, err := weir.New(append([]weir.Option{weir.WithLogger(testutil.DiscardLogger)}, opts...)...)
	if err != nil {
		t.Fatal(err)
	}
	return lim
}

func compileLimit(t testing.TB, limit weir.Limit) *weir.Rule {
	t.Helper()
	rule, err := limit.Compile()
	if err != nil {
		t.Fatal(err)
	}
	return rule
}

func mustAllow(t testing.TB, lim *weir.Limiter, key string, opts ...weir.CallOption) weir.Decision {
	t.Helper()
	d, err := lim.Allow(t.Context(), key, opts...)
	if err != nil {
		t.Error(err)
	}
	return d
}

// countAdmitted makes n requests and returns the number allowed.
func countAdmitted(t testing.TB, lim *weir.Limiter, key string, n int) int {
	t.Helper()
	allowedCount := 0
	for range n {
		if mustAllow(t, lim, key).Allowed {
			allowedCount++
		}
	}
	return allowedCount
}

func mustDecide(t testing.TB, lim *weir.Limiter, checks ...weir.Check) (weir.Decision, []weir.Check) {
	t.Helper()
	d, err := lim.Decide(t.Context(), checks)
	if err != nil {
		t.Error(err)
	}
	return d, checks
}

func getRemaining(t testing.TB, lim *weir.Limiter, rule *weir.Rule, key string) int64 {
	t.Helper()
	_, checks := mustDecide(t, lim, weir.Check{Rule: rule, Key: key, Mode: store.Peek})
	return checks[0].Decision().Remaining
}

var algorithms = map[string]func(int64, time.Duration) weir.Limit{
	"bucket":  weir.TokenBucket,
	"fixed":   weir.FixedWindow,
	"counter": weir.SlidingWindowCounter,
	"log":     weir.SlidingWindowLog,
}
