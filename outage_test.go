package weir_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/limiter/memstore"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/store"
)

// A remoteStore is a memory store that a limiter treats as remote, with a partition for
// each first letter of a key. It tests the limiter's handling of failures on a virtual
// clock; package redisstore tests real servers.
type remoteStore struct {
	*memstore.Store
	callCount atomic.Int64

	mu            sync.Mutex
	failure       error
	failingPrefix string // Decide fails for keys with this prefix
}

var (
	errNotSent   = fmt.Errorf("connection refused: %w", store.ErrNotApplied)
	errReplyLost = errors.New("no reply")
)

func (s *remoteStore) setFailure(prefix string, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.failingPrefix, s.failure = prefix, err
}

func (s *remoteStore) Err() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.failure
}

func (s *remoteStore) Partition(key string) int { return int((key + " ")[0]) }

func (s *remoteStore) Decide(ctx context.Context, checks []weir.Check) (err error) {
	s.callCount.Add(1)
	s.mu.Lock()
	if strings.HasPrefix(checks[0].Key, s.failingPrefix) {
		err = s.failure
	}
	s.mu.Unlock()
	if err == nil || errors.Is(err, errReplyLost) {
		return errors.Join(s.Store.Decide(ctx, checks), err)
	}
	return err
}

func withRemoteStore(t *testing.T, test func(t *testing.T, backend *remoteStore)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		backend := &remoteStore{Store: memstore.New(memstore.Options{})}
		test(t, backend)
		backend.setFailure("", weir.ErrClosed)
		time.Sleep(second)
	})
}

func TestFailurePolicies(t *testing.T) {
	withRemoteStore(t, func(t *testing.T, backend *remoteStore) {
		backend.setFailure("", errNotSent)
		limit := weir.FixedWindow(3, hour)
		for policy, expected := range map[weir.FailurePolicy]int{0: 3, weir.FailLocal: 3, weir.FailOpen: 10} {
			lim := newLimiter(t, limit, weir.WithStore(backend), weir.WithFailurePolicy(policy))
			if actual := countAdmitted(t, lim, "key", 10); actual != expected || !mustAllow(t, lim, "key").Degraded || !lim.Degraded() {
				t.Errorf("%v admitted %d, expected %d with Degraded set", policy, actual, expected)
			}
		}
		limit.OnFailure = weir.FailClosed
		lim := newLimiter(t, limit, weir.WithStore(backend), weir.WithFailurePolicy(weir.FailOpen))
		if _, err := lim.Allow(t.Context(), "key"); !errors.Is(err, weir.ErrUnavailable) {
			t.Errorf("FailClosed: error = %v, expected ErrUnavailable", err)
		}
		if _, err := lim.Allow(t.Context(), "key", weir.DryRun()); !errors.Is(err, weir.ErrUnavailable) {
			t.Errorf("FailClosed dry run: error = %v, expected ErrUnavailable", err)
		}
		shadow := weir.Check{Rule: compileLimit(t, limit), Key: "shadow", Cost: 1, Mode: store.Shadow}
		if d, _ := mustDecide(t, lim, shadow); !d.Allowed {
			t.Error("a FailClosed limit in Shadow mode refused the request")
		}
		if d, _ := mustDecide(t, lim, weir.Check{Rule: compileLimit(t, weir.FixedWindow(0, hour)), Key: "blocked"}, shadow); d.Allowed {
			t.Error("the request was allowed despite a refusal on another partition")
		}
		if err := newLimiter(t, weir.FixedWindow(3, hour), weir.WithStore(backend)).Reset(t.Context(), "key"); err == nil {
			t.Error("Reset returned nil during the outage, expected an error")
		}
	})
}

func TestOverloadIsNotAFailure(t *testing.T) {
	withRemoteStore(t, func(t *testing.T, backend *remoteStore) {
		lim := newLimiter(t, weir.FixedWindow(3, hour), weir.WithStore(backend))
		backend.setFailure("", weir.ErrOverloaded)
		if _, err := lim.Allow(t.Context(), "key"); !errors.Is(err, weir.ErrOverloaded) {
			t.Errorf("error = %v, expected ErrOverloaded", err)
		}
		if backend.setFailure("", nil); lim.Degraded() {
			t.Error("Degraded() = true after ErrOverloaded, expected false")
		}
	})
}

func TestOutageUsageIsWrittenBack(t *testing.T) {
	for name, algorithm := range algorithms {
		withRemoteStore(t, func(t *testing.T, backend *remoteStore) {
			var log testutil.SyncBuffer
			limit := algorithm(10, day)
			lim := newLimiter(t, limit, weir.WithStore(backend), weir.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
			countAdmitted(t, lim, "refused", 11)
			countAdmitted(t, lim, "light", 2)
			countAdmitted(t, lim, "heavy", 8)
			backend.setFailure("", errReplyLost)
			countAdmitted(t, lim, "lost", 3)

			backend.setFailure("", errNotSent)
			time.Sleep(minute)
			if actual := countAdmitted(t, lim, "refused", 5); actual != 0 {
				t.Errorf("%s: an exhausted key was admitted %d times during the outage, expected 0", name, actual)
			}
			if actual := countAdmitted(t, lim, "light", 3) + countAdmitted(t, lim, "heavy", 8) + countAdmitted(t, lim, "exhausted-locally", 12); actual != 3+2+10 {
				t.Errorf("%s: %d were admitted locally, expected 15", name, actual)
			}
			time.Sleep(minute)

			backend.setFailure("", nil)
			if mustAllow(t, lim, "exhausted-locally").Allowed {
				t.Errorf("%s: a key exhausted during the outage was admitted before its usage was written back", name)
			}
			time.Sleep(second)
			other, rule := newLimiter(t, weir.WithStore(backend)), compileLimit(t, limit)
			for key, expected := range map[string]int64{"light": 5, "heavy": 0, "lost": 7} {
				if actual := getRemaining(t, other, rule, key); actual != expected {
					t.Errorf("%s: %s has %d remaining, expected %d", name, key, actual, expected)
				}
			}
			if d, _ := mustDecide(t, other, weir.Check{Rule: rule, Key: "heavy"}); !d.Allowed {
				t.Errorf("%s: the written-back usage exceeds the limit", name)
			}
			if logLines := strings.Split(strings.TrimSpace(log.String()), "\n"); len(logLines) != 2 || lim.Degraded() {
				t.Errorf("%s: log lines = %q, expected one at the outage's start and one at its end", name, logLines)
			}
		})
	}
}

func TestDenialCacheLimitsStoreCalls(t *testing.T) {
	for name, algorithm := range algorithms {
		withRemoteStore(t, func(t *testing.T, backend *remoteStore) {
			lim := newLimiter(t, algorithm(1, hour), weir.TokenBucket(100, hour).Named("other"), weir.WithStore(backend))
			for range 1000 {
				mustAllow(t, lim, "key")
				time.Sleep(ms)
			}
			if actual := backend.callCount.Load(); actual != 13 { // one allowed request, and a refresh every 90 ms
				t.Errorf("%s: %d calls, expected 13", name, actual)
			}
		})
	}
}

func TestRefusedReservationsAreNotCached(t *testing.T) {
	withRemoteStore(t, func(t *testing.T, backend *remoteStore) {
		local, remote := newLimiter(t, weir.WithStore(backend)), newLimiter(t, weir.WithStore(backend))
		reserve := weir.Check{Rule: compileLimit(t, weir.FixedWindow(1, hour)), Cost: 1, Mode: store.Reserve}
		_, reservedChecks := mustDecide(t, remote, reserve)
		before, _ := mustDecide(t, local, reserve)
		mustDecide(t, remote, reservedChecks[0].Adjustment(-1))
		if after, _ := mustDecide(t, local, reserve); before.Allowed || !after.Allowed {
			t.Errorf("decision before the refund = %+v, after = %+v; expected a refusal, then an admission", before, after)
		}
	})
}

func TestPartitionsAreAllOrNothingAndFailIndependently(t *testing.T) {
	withRemoteStore(t, func(t *testing.T, backend *remoteStore) {
		lim := newLimiter(t, weir.WithStore(backend))
		user, global := compileLimit(t, weir.SlidingWindowLog(2, minute)), compileLimit(t, weir.FixedWindow(3, hour))
		sendRequest := func(key string) (weir.Decision, []weir.Check) {
			return mustDecide(t, lim, weir.Check{Rule: user, Key: key, Cost: 1}, weir.Check{Rule: global, Key: "global", Cost: 1})
		}
		sendRequest("ann")
		sendRequest("ann")
		backend.setFailure("bob", errNotSent)
		if d, checks := sendRequest("bob"); !d.Allowed || !checks[0].Degraded || checks[1].Degraded {
			t.Errorf("with one partition failing, checks = %+v; expected an admission with only the first check degraded", checks)
		}
		if d, _ := sendRequest("ann"); d.RetryAfter != hour {
			t.Errorf("RetryAfter = %v when both limits refuse, expected the maximum of 1h", d.RetryAfter)
		}
		for key, expected := range map[string]int64{"bob": 1, "cy": 2} {
			d, checks := sendRequest(key)
			if remaining := getRemaining(t, lim, user, key); d.Allowed || remaining != expected || checks[0].Decision().Remaining != expected {
				t.Errorf("%s, refused by the global limit, has %d remaining, expected %d: %+v", key, remaining, expected, checks[0])
			}
		}
	})
}
