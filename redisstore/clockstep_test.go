package redisstore

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/store"
)

// steppingEpoch starts a month, and is in the future, so that Redis expires no key.
var steppingEpoch = time.Date(2101, time.January, 1, 0, 0, 0, 0, time.UTC)

// A steppingStore runs decide.lua on a real Redis, with a virtual clock in place of TIME.
// The process's own clock, which Now returns, never steps.
type steppingStore struct {
	t      *testing.T
	server *redistest.Server
	offset time.Duration
	// elapsed is a time.Duration. The fallback's sweep reads it from another goroutine.
	elapsed atomic.Int64
}

func newSteppingStore(t *testing.T, server *redistest.Server) *steppingStore {
	return &steppingStore{t: t, server: server}
}

func (s *steppingStore) Partition(string) int { return 0 }
func (s *steppingStore) Err() error           { return nil }
func (s *steppingStore) Now() time.Time       { return steppingEpoch.Add(s.getElapsed()) }

func (s *steppingStore) getElapsed() time.Duration    { return time.Duration(s.elapsed.Load()) }
func (s *steppingStore) setElapsed(d time.Duration)   { s.elapsed.Store(int64(d)) }
func (s *steppingStore) advanceClock(d time.Duration) { s.elapsed.Add(int64(d)) }

func (s *steppingStore) Decide(_ context.Context, checks []store.Check) error {
	b, redisTime := newBatch(1, s.Now().UnixMicro()), s.Now().Add(s.offset)
	index := b.addDecision(checks, testutil.Must(new(hotKeyCache).appendCounters(nil, checks)))
	r := b.request
	source := strings.Replace(r.features.normalize().buildSource(), "call('TIME')", "{ ARGV[2], ARGV[3] }", 1)
	command := []string{"EVAL", source, strconv.Itoa(len(r.keys) + len(r.minimaCounters))}
	for _, key := range r.keys {
		command = append(command, string(key.appendKey(nil, s.t.Name())))
	}
	for _, i := range r.minimaCounters {
		command = append(command, string(r.keys[i].appendMinimaKey(nil, s.t.Name())))
	}
	command = append(command, string(r.appendRuns(r.appendHeader(nil, 0), b.groups)), fmt.Sprint(redisTime.Unix()), strconv.Itoa(redisTime.Nanosecond()/1000))
	if err := b.parseReply(testutil.Must(s.server.Do(command...).AsBytes())); err != nil || b.corruptCount > 0 {
		s.t.Fatalf("got error %v and %d corrupt values", err, b.corruptCount)
	}
	return b.readResults(index, checks)
}

func (s *steppingStore) applyCheck(c store.Check) *store.Check {
	checks := []store.Check{c}
	if err := s.Decide(s.t.Context(), checks); err != nil {
		s.t.Fatal(err)
	}
	return &checks[0]
}

// newAllowFunc returns a function that decides a request through a limiter and its denial cache.
func (s *steppingStore) newAllowFunc(limit weir.Limit) func(cost int64) weir.Decision {
	lim := testutil.Must(weir.New(limit, weir.WithStore(s)))
	return func(cost int64) weir.Decision { return testutil.Must(lim.Allow(s.t.Context(), "key", weir.Cost(cost))) }
}

func runOnEachAlgorithm(t *testing.T, n int64, period time.Duration, test func(t *testing.T, s *steppingStore, limit weir.Limit)) {
	t.Helper()
	server := redistest.Start(t)
	for _, limit := range []weir.Limit{
		weir.TokenBucket(n, period), weir.FixedWindow(n, period), weir.SlidingWindowCounter(n, period), weir.SlidingWindowLog(n, period),
		{Algorithm: weir.AlgorithmConcurrency, Rate: float64(n), Period: period},
	} {
		t.Run(limit.Algorithm.String(), func(t *testing.T) { test(t, newSteppingStore(t, server), limit) })
	}
}

func TestLimitsKeepRefillingAfterAClockStep(t *testing.T) {
	t.Parallel()
	runOnEachAlgorithm(t, 10, time.Second, func(t *testing.T, s *steppingStore, limit weir.Limit) {
		maxRefusedCount := 0
		if limit.Algorithm == weir.AlgorithmSlidingWindowCounter { // the longer window just reaches the limit
			maxRefusedCount = 1
		}
		allow := s.newAllowFunc(limit)
		for stepCount := range 6 {
			refusedCount := 0
			for range 21 { // each step is at another phase of the window
				if s.advanceClock(200 * time.Millisecond); !allow(1).Allowed {
					refusedCount++
				}
			}
			if refusedCount > maxRefusedCount {
				t.Errorf("after %d steps, %d requests were refused", stepCount, refusedCount)
			}
			s.offset -= time.Minute
		}
	})
}

// After a step, an exhausted limit admits nothing earlier than it would have without one,
// and at most one period later, at exactly the time that RetryAfter gave.
func TestClockStepPreservesUsage(t *testing.T) {
	t.Parallel()
	for _, period := range []time.Duration{time.Second, time.Minute, 24 * time.Hour} {
		t.Run(period.String(), func(t *testing.T) {
			runOnEachAlgorithm(t, 10, period, func(t *testing.T, s *steppingStore, limit weir.Limit) {
				for _, step := range []time.Duration{time.Millisecond, 1300 * time.Millisecond, time.Minute, 61700 * time.Millisecond, 400 * 24 * time.Hour} {
					s.offset = 0
					s.setElapsed(s.getElapsed().Truncate(period) + 10*period + 300*time.Millisecond) // just after a window boundary
					allow := s.newAllowFunc(limit.Named(step.String()))
					allow(10)
					unstepped := allow(4).RetryAfter
					s.offset = -step
					s.advanceClock(100 * time.Millisecond) // the cached refusal expires
					d := allow(4)
					if delay := d.RetryAfter + 100*time.Millisecond - unstepped; d.Allowed || delay < 0 || delay > min(step, period+100*time.Millisecond) {
						t.Fatalf("step %v: got %+v, and a RetryAfter of %v before the step", step, d, unstepped)
					}
					if s.advanceClock(d.RetryAfter - time.Microsecond); allow(4).Allowed {
						t.Errorf("step %v: admitted before the RetryAfter of %v", step, d.RetryAfter)
					}
					if s.advanceClock(time.Microsecond); !allow(4).Allowed {
						t.Errorf("step %v: refused after the RetryAfter of %v", step, d.RetryAfter)
					}
				}
			})
		})
	}
}

func TestClockStepIntoThePreviousMonthKeepsUsage(t *testing.T) {
	t.Parallel()
	s := newSteppingStore(t, redistest.Start(t))
	allow := s.newAllowFunc(weir.Limit{Algorithm: weir.AlgorithmFixedWindow, Rate: 100, Calendar: weir.Month})
	s.setElapsed(30 * time.Second)
	allow(60)
	s.offset = -time.Minute
	allow(40)
	s.advanceClock(time.Minute)
	if d := allow(1); d.Allowed || d.RetryAfter != 31*24*time.Hour-30*time.Second {
		t.Errorf("got %+v, expected a refusal until February", d)
	}
}

func TestRefundOfAChargeFromBeforeAClockStep(t *testing.T) {
	t.Parallel()
	runOnEachAlgorithm(t, 100, time.Hour, func(t *testing.T, s *steppingStore, limit weir.Limit) {
		rule := testutil.Must(limit.Compile())
		rule.Refundable = true
		s.setElapsed(40 * time.Minute)
		s.applyCheck(store.Check{Rule: rule, Cost: 30})
		reserved := s.applyCheck(store.Check{Rule: rule, Cost: 50})
		s.offset = -20 * time.Minute
		s.applyCheck(store.Check{Rule: rule, Cost: 5})
		if used := s.applyCheck(reserved.Adjustment(-50)).Usage.Used; used != 35 {
			t.Errorf("%d are in use, expected 35", used)
		}
	})
}

func TestExpiredChargeIsNotRefundedAfterAClockStep(t *testing.T) {
	t.Parallel()
	runOnEachAlgorithm(t, 10, time.Second, func(t *testing.T, s *steppingStore, limit weir.Limit) {
		rule := testutil.Must(limit.Compile())
		rule.Refundable = true
		reserved := s.applyCheck(store.Check{Rule: rule, Cost: 10})
		s.setElapsed(3 * time.Second)
		s.applyCheck(store.Check{Rule: rule, Cost: 8})
		s.offset = -time.Minute
		for range 2 { // the first refund shifts the counter
			if used := s.applyCheck(reserved.Adjustment(-5)).Usage.Used; used != 8 {
				t.Errorf("%d are in use, expected 8", used)
			}
		}
	})
}

func TestLeasesSurviveAClockStep(t *testing.T) {
	t.Parallel()
	s := newSteppingStore(t, redistest.Start(t))
	rule := testutil.Must(weir.Limit{Algorithm: weir.AlgorithmConcurrency, Rate: 10, Period: 8 * time.Second}.Compile())
	expectUsed := func(name string, c store.Check, expected int64) *store.Check {
		t.Helper()
		result := s.applyCheck(c)
		if result.Usage.Used != expected {
			t.Errorf("%s: %d leases are held, expected %d", name, result.Usage.Used, expected)
		}
		return result
	}
	acquire := store.Check{Rule: rule, Cost: 1}
	expectUsed("an abandoned lease", acquire, 1)
	s.setElapsed(6 * time.Second)
	renewed, released := expectUsed("second", acquire, 2), expectUsed("third", acquire, 3)
	s.offset = -time.Minute
	expectUsed("after the step", acquire, 4)
	s.advanceClock(2 * time.Second)
	expectUsed("the abandoned lease expires", acquire, 4)
	renewed = expectUsed("a renewal", renewed.Renewal(), 4)
	expectUsed("a release", released.Adjustment(-1), 3)
	expectUsed("a release after a renewal", renewed.Adjustment(-1), 2)
}
