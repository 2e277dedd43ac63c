package redisstore

import (
	"errors"
	"testing"
	"time"

	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/store"
)

func startStore(t *testing.T, opts Options) (*Store, *redistest.Server) {
	server := redistest.Start(t)
	opts.Timeout = testutil.WaitTimeout
	s := testutil.Must(New(server.URL(), opts))
	t.Cleanup(s.Close)
	return s, server
}

func newReservation() []store.Check {
	return []store.Check{{Rule: probeRule, Key: "client", Cost: 1, Mode: store.Reserve}}
}

// newExpiredReceipt returns the receipt of a call that was sent receiptTTL ago.
func newExpiredReceipt(s *Store) *receipt {
	r := s.newReceipt(0, 0, 1)
	r.created = r.created.Add(-receiptTTL)
	if s.opts.Clock == nil {
		r.sentAt.Add(-receiptTTL.Milliseconds())
	}
	return r
}

func TestExpiredReceiptHasUnknownOutcome(t *testing.T) {
	t.Parallel()
	for _, clock := range []func() time.Time{nil, time.Now} {
		s, _ := startStore(t, Options{Clock: clock})
		r := newExpiredReceipt(s)
		for range 2 { // as when the first query's reply is lost
			if outcome, _, err := r.queryOutcome(t.Context(), s.client.Load()); outcome != store.OutcomeUnknown {
				t.Errorf("got the outcome %d (%v), expected OutcomeUnknown", outcome, err)
			}
		}
	}
}

func TestCallIsRejectedAfterItsFenceExpires(t *testing.T) {
	t.Parallel()
	s, server := startStore(t, Options{})
	reply, redisTime, err := newExpiredReceipt(s).runScript(t.Context(), s.client.Load(), logFeature|otherModesFeature, []string{s.getUnusedKey(0)}, []string{""})
	if keyCount := testutil.Must(server.Do("DBSIZE").AsInt64()); reply != nil || redisTime == 0 || err != nil || keyCount != 0 {
		t.Errorf("got %q, %d, %v and %d keys, expected only Redis's time", reply, redisTime, err, keyCount)
	}
}

func TestClockSkewDoesNotRejectCalls(t *testing.T) {
	t.Parallel()
	s, server := startStore(t, Options{})
	for _, skew := range []time.Duration{time.Hour, -time.Hour} {
		server.Do("FLUSHALL")
		s.redisClockOffset.Store(skew.Milliseconds())
		checks := newReservation()
		if err := s.Decide(t.Context(), checks); err != nil || !checks[0].Charged {
			t.Errorf("with a skew of %v got %v and %+v, expected a charge", skew, err, checks[0].CheckResult)
		}
		if offset := time.Duration(s.redisClockOffset.Load()) * time.Millisecond; offset.Abs() > time.Minute {
			t.Errorf("the clock offset is still %v", offset)
		}
	}
}

func TestReceiptSlotsAreBounded(t *testing.T) {
	t.Parallel()
	s, _ := startStore(t, Options{})
	b := &s.batchers[0]
	var last *receipt
	b.mu.Lock()
	for range maxReceiptSlots {
		last = b.acquireReceipt()
	}
	b.mu.Unlock()
	if err := s.Decide(t.Context(), newReservation()); !errors.Is(err, store.ErrOverloaded) || !errors.Is(err, store.ErrNotApplied) {
		t.Errorf("without a free slot Decide returned %v, expected ErrOverloaded and ErrNotApplied", err)
	}
	b.mu.Lock()
	b.releaseReceipt(last)
	b.mu.Unlock()
	if err := s.Decide(t.Context(), newReservation()); err != nil {
		t.Errorf("with a free slot Decide returned %v", err)
	}
}
