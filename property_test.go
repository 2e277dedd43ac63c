package weir_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/limiter/algorithm"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/internal/zerocopy"
	"github.com/weir/weir/redisstore"
	"github.com/weir/weir/store"
)

type random struct{ *rand.Rand }

func newRandom(seed int) random { return random{rand.New(rand.NewPCG(uint64(seed), 1))} }

func pickOne[T any](r random, choices ...T) T { return choices[r.IntN(len(choices))] }

// nextLimit returns a valid limit, including the extremes of each range.
func (r random) nextLimit(name string) weir.Limit {
	return r.changeRate(weir.Limit{
		Name:      name,
		Algorithm: weir.Algorithm(r.IntN(4)),
		Period:    pickOne(r, ms, 7*ms, second, 30*second, minute, 1234567*time.Microsecond, day, 365*day),
	})
}

func (r random) changeRate(l weir.Limit) weir.Limit {
	for {
		l.Rate = float64(1 + r.Int64N(pickOne[int64](r, 3, 10, 10, 50, 1e6, 1e12)))
		if l.Algorithm == weir.AlgorithmTokenBucket {
			l.Rate /= pickOne(r, 1.0, 1, 10, 100)
			l.Capacity = pickOne(r, 0, 1+r.Int64N(20), r.Int64N(1e12))
		}
		if _, err := l.Compile(); err == nil {
			return l
		}
	}
}

func (r random) nextCost(l weir.Limit) int64 {
	return pickOne(r, 0, 1, 1, 1, 2, r.Int64N(getCapacity(l)/8+2), r.Int64N(getCapacity(l)+2))
}

// nextInterval returns a duration in proportion to l's period, which often ends on a
// window boundary.
func (r random) nextInterval(l weir.Limit, now time.Time) time.Duration {
	period := l.Period.Microseconds()
	toBoundary := period - now.UnixMicro()%period
	micros := pickOne(r, 0, 0, 1, r.Int64N(period/50), r.Int64N(period/50), r.Int64N(period/10), r.Int64N(period/10))
	if r.IntN(12) == 0 {
		micros = pickOne(r, toBoundary, toBoundary-1, period, r.Int64N(2*period))
	}
	return time.Duration(micros) * time.Microsecond
}

// Both stores return the model's decision and values, including all-or-nothing
// charging and an exact RetryAfter.
func TestStoresAgreeWithTheModel(t *testing.T) {
	server := redistest.Start(t)
	for seed := range 60 {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			runOnEachStore(t, server, func(t *testing.T, clock *virtualClock, newStore func() weir.Store) {
				compareWithModel(t, newRandom(seed), clock, newStore())
			})
		})
	}
}

func compareWithModel(t *testing.T, r random, clock *virtualClock, store weir.Store) {
	lim := newLimiter(t, weir.WithStore(store))
	_, cachesDenials := store.(*redisstore.Store)
	limits := limits{r.nextLimit("a"), r.nextLimit("b"), r.nextLimit("c")}
	models := make([]model, len(limits))
	for step := range 150 {
		indexes := r.Perm(len(limits))[:pickOne(r, 1, 1, 2, 3)]
		clock.elapsed.Add(int64(r.nextInterval(limits[0], clock.now())))
		if r.IntN(20) == 0 {
			limits[indexes[0]] = r.changeRate(limits[indexes[0]])
		}
		var checks []weir.Check
		for _, i := range indexes {
			checks = append(checks, weir.Check{Rule: compileLimit(t, limits[i]), Cost: r.nextCost(limits[i])})
		}
		isAllowedAt := func(at int64) bool {
			for j, i := range indexes {
				if checks[j].Cost > models[i].getAvailableUnits(limits[i], at) {
					return false
				}
			}
			return true
		}

		now := clock.now().UnixMicro()
		d, _ := mustDecide(t, lim, checks...)
		wait := d.RetryAfter.Microseconds()
		switch never := slices.ContainsFunc(checks, func(c weir.Check) bool { return c.Cost > c.Rule.Capacity() }); {
		case d.Allowed != isAllowedAt(now) || d.Never != never:
			t.Fatalf("step %d: %+v, but the model disagrees: %+v", step, d, limits)
		case !d.Allowed && !never && (!isAllowedAt(now+wait) || isAllowedAt(now+wait-1)):
			t.Fatalf("step %d: %v is not the minimum RetryAfter for %+v", step, d.RetryAfter, limits)
		}
		for j, i := range indexes {
			m, limit := &models[i], limits[i]
			if d.Allowed {
				m.addCharge(limit, now, checks[j].Cost)
			}
			remaining := m.getAvailableUnits(limit, now)
			// A cached sliding log refusal does not reflect charges that expire before
			// the blocking charge.
			stale := !checks[j].WithinLimit && limit.Algorithm == weir.AlgorithmSlidingWindowLog && cachesDenials
			if actual := checks[j].Decision().Remaining; actual > max(remaining, 0) || actual < remaining && !stale {
				t.Fatalf("step %d: %d remaining, expected %d: %+v", step, actual, remaining, limit)
			}
			refill := now + algorithm.RefillAfter(&checks[j]).Microseconds()
			if checks[j].WithinLimit && remaining < getCapacity(limit) && (m.getAvailableUnits(limit, refill) <= remaining || m.getAvailableUnits(limit, refill-1) > remaining) {
				t.Fatalf("step %d: RefillAfter = %v, expected the time until Remaining increases: %+v", step, algorithm.RefillAfter(&checks[j]), limit)
			}
		}
	}
}

// The script and the memory store return equal results in every mode, with usage beyond
// the limit, refunds, delays, leases and a clock that moves backward.
func TestLuaAgreesWithGo(t *testing.T) {
	server := redistest.Start(t)
	for seed := range 80 {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			clock := new(virtualClock)
			goResults := runRandomTimeline(t, newRandom(seed), clock, newMemoryStore(clock))
			luaResults := runRandomTimeline(t, newRandom(seed), clock, newRedisStore(t, server, clock))
			for i, expected := range goResults {
				if actual := luaResults[i]; actual.CheckResult != expected.CheckResult {
					t.Fatalf("check %d, mode %d, cost %d, %+v:\nLua %+v\nGo  %+v", i, expected.Mode, expected.Cost, expected.Rule.Params, actual.CheckResult, expected.CheckResult)
				}
			}
		})
	}
}

func runRandomTimeline(t *testing.T, r random, clock *virtualClock, backend weir.Store) (decidedChecks []weir.Check) {
	clock.set(0)
	limits := limits{r.nextLimit("a"), r.nextLimit("b"), r.nextLimit("c")}
	switch l := &limits[0]; l.Algorithm {
	case weir.AlgorithmTokenBucket:
		l.MaxDelay = pickOne(r, 0, min(l.Period/3, hour).Truncate(time.Microsecond))
	case weir.AlgorithmSlidingWindowLog:
		l.Algorithm = pickOne(r, l.Algorithm, weir.AlgorithmConcurrency)
	}
	charges := make([][]weir.Check, len(limits))
	for range 200 {
		delay := r.nextInterval(limits[0], clock.now())
		if r.IntN(15) == 0 {
			delay = -delay
		}
		clock.elapsed.Add(int64(delay))

		indexes := r.Perm(len(limits))[:pickOne(r, 1, 2, 3)]
		var checks []weir.Check
		for _, i := range indexes {
			if r.IntN(20) == 0 {
				limits[i] = r.changeRate(limits[i])
			}
			c := weir.Check{Cost: r.nextCost(limits[i]), Mode: pickOne(r, store.Enforce, store.Enforce, store.Reserve, store.Shadow, store.Peek, store.Force, store.ChargeAvailable)}
			if recent := charges[i][max(len(charges[i])-10, 0):]; len(recent) > 0 && r.IntN(4) == 0 {
				earlier := pickOne(r, recent...)
				c = pickOne(r, earlier.Adjustment(-earlier.Cost), earlier.Adjustment(-r.nextCost(limits[i])), earlier.Renewal())
			} else if r.IntN(60) == 0 {
				c.Mode = store.Clear
			}
			c.Rule = compileLimit(t, limits[i])
			c.Rule.Refundable = i < 2 && r.IntN(30) > 0 // a write without Refundable makes a bucket's minima stale
			checks = append(checks, c)
		}
		if err := backend.Decide(t.Context(), checks); err != nil {
			t.Fatal(err)
		}
		for j, i := range indexes {
			if checks[j].Charged {
				charges[i] = append(charges[i], checks[j])
			}
		}
		decidedChecks = append(decidedChecks, checks...)
	}
	return decidedChecks
}

// Several nodes admit exactly the limit, and each admitted request gets a distinct
// Remaining, regardless of how requests are batched and coalesced.
func TestNodesTogetherAdmitExactlyTheLimit(t *testing.T) {
	server := redistest.Start(t)
	for name, algorithm := range algorithms {
		for seed := range 4 {
			t.Run(fmt.Sprint(name, " seed ", seed), func(t *testing.T) {
				runOnEachStore(t, server, func(t *testing.T, _ *virtualClock, newStore func() weir.Store) {
					r := newRandom(seed)
					limit, cost := 5+r.Int64N(200), 1+r.Int64N(3)
					var (
						callers         sync.WaitGroup
						remainingCounts = make([]atomic.Int32, limit)
					)
					for range 2 + r.IntN(2) {
						lim := newLimiter(t, algorithm(limit, minute), weir.WithStore(newStore()))
						for range 50 {
							callers.Go(func() {
								for range 4 {
									if d := mustAllow(t, lim, "key", weir.Cost(cost)); d.Allowed {
										remainingCounts[d.Remaining].Add(1)
									}
								}
							})
						}
					}
					callers.Wait()
					for remaining := range limit {
						expected := int32(0)
						if (limit-remaining)%cost == 0 {
							expected = 1
						}
						if actual := remainingCounts[remaining].Load(); actual != expected {
							t.Errorf("limit %d, cost %d: %d decisions have Remaining %d, expected %d", limit, cost, actual, remaining, expected)
						}
					}
				})
			})
		}
	}
}

// Hot keys keep separate counters, even if a key aliases a buffer that the caller reuses.
func TestHotKeysKeepSeparateCounters(t *testing.T) {
	const callerCount, roundCount, capacity = 200, 30, 100_000
	rule := compileLimit(t, weir.TokenBucket(capacity, day))
	lim := newLimiter(t, weir.WithStore(newRedisStore(t, redistest.Start(t), new(virtualClock))))
	var (
		callerGroup   sync.WaitGroup
		chargedCounts [3]atomic.Int64
	)
	for caller := range callerCount {
		callerGroup.Go(func() {
			text := []byte("key-0")
			for round := range roundCount {
				key, cost := (round/5+caller/150)%len(chargedCounts), int64(1+caller/100)
				text[4] = '0' + byte(key)
				mustDecide(t, lim, weir.Check{Rule: rule, Key: zerocopy.String(text), Cost: cost})
				chargedCounts[key].Add(cost)
			}
		})
	}
	callerGroup.Wait()
	for key := range chargedCounts {
		if actual, expected := getRemaining(t, lim, rule, fmt.Sprint("key-", key)), capacity-chargedCounts[key].Load(); actual != expected {
			t.Errorf("key %d has %d remaining, expected %d", key, actual, expected)
		}
	}
}

// Under concurrency, every limit has been charged for exactly the admitted requests.
func TestAllOrNothingUnderConcurrency(t *testing.T) {
	server := redistest.Start(t)
	for seed := range 8 {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			runOnEachStore(t, server, func(t *testing.T, _ *virtualClock, newStore func() weir.Store) {
				r := newRandom(seed)
				compileRandomRule := func(name string, n int64) *weir.Rule {
					return compileLimit(t, weir.Limit{Name: name, Algorithm: weir.Algorithm(r.IntN(4)), Rate: float64(n), Period: hour})
				}
				perUser, global, shadow := compileRandomRule("user", 20), compileRandomRule("global", 30+r.Int64N(120)), compileRandomRule("shadow", 7)
				nodes := []*weir.Limiter{newLimiter(t, weir.WithStore(newStore())), newLimiter(t, weir.WithStore(newStore()))}
				var (
					callers       sync.WaitGroup
					allowedCounts [6]atomic.Int64
				)
				for i := range 300 {
					callers.Go(func() {
						user := i / 2 % len(allowedCounts)
						checks := []weir.Check{
							{Rule: perUser, Key: fmt.Sprint(user), Cost: 1},
							{Rule: shadow, Key: fmt.Sprint(user), Cost: 1, Mode: store.Shadow},
							{Rule: global, Cost: 1},
						}
						if i%3 == 0 {
							slices.Reverse(checks)
						}
						if d, _ := mustDecide(t, nodes[i%2], checks...); d.Allowed {
							allowedCounts[user].Add(1)
						}
					})
				}
				callers.Wait()
				var total int64
				for user := range allowedCounts {
					n := allowedCounts[user].Load()
					total += n
					if actual := getRemaining(t, nodes[0], perUser, fmt.Sprint(user)); actual != 20-n {
						t.Errorf("user %d was admitted %d times and has %d of 20 remaining", user, n, actual)
					}
					if actual := getRemaining(t, nodes[0], shadow, fmt.Sprint(user)); actual != max(7-n, 0) {
						t.Errorf("user %d was admitted %d times and has %d of 7 remaining in the shadow limit", user, n, actual)
					}
				}
				if expected := min(global.Capacity(), 120); total != expected {
					t.Errorf("%d requests were admitted, expected %d", total, expected)
				}
				if actual := getRemaining(t, nodes[0], global, ""); actual != global.Capacity()-total {
					t.Errorf("%d requests were admitted and the global limit has %d of %d remaining", total, actual, global.Capacity())
				}
			})
		})
	}
}
