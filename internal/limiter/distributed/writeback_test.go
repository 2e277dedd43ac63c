package distributed

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir/internal/limiter/memstore"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/store"
)

var errRefused = fmt.Errorf("connection refused: %w", store.ErrNotApplied)

// A faultyStore is a memory store whose calls a test can intercept.
type faultyStore struct {
	*memstore.Store

	mu        sync.Mutex
	intercept func([]store.Check) error // the call is applied if it returns nil
	isClosed  bool
}

func (s *faultyStore) setIntercept(intercept func([]store.Check) error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.intercept = intercept
}

func (s *faultyStore) setError(err error) { s.setIntercept(func([]store.Check) error { return err }) }

func (s *faultyStore) Decide(ctx context.Context, checks []store.Check) error {
	s.mu.Lock()
	intercept := s.intercept
	s.mu.Unlock()
	if err := intercept(checks); err != nil {
		return err
	}
	return s.Store.Decide(ctx, checks)
}

func (s *faultyStore) Err() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isClosed {
		return store.ErrClosed
	}
	return nil
}

// runWithLimiter runs test on a virtual clock, with a store that refuses every call.
func runWithLimiter(t *testing.T, test func(t *testing.T, l *Limiter, backend *faultyStore)) {
	synctest.Test(t, func(t *testing.T) {
		backend := &faultyStore{Store: memstore.New(memstore.Options{})}
		backend.setError(errRefused)
		defer func() {
			backend.mu.Lock()
			backend.isClosed = true
			backend.mu.Unlock()
			time.Sleep(10 * time.Second)
		}()
		test(t, newTestLimiter(backend), backend)
	})
}

func newTestLimiter(backend store.Store) *Limiter {
	return New(backend, Options{OnFailure: store.FailLocal, Log: testutil.DiscardLogger})
}

var dailyRule = &store.Rule{ID: [2]uint64{1, 1}, Params: store.Params{Kind: store.FixedWindow, Capacity: 100, Period: (24 * time.Hour).Microseconds()}}

func newCharge(key string, cost int64) store.Check {
	return store.Check{Rule: dailyRule, Key: key, Cost: cost}
}

func mustDecide(t *testing.T, l *Limiter, c store.Check) *store.Check {
	t.Helper()
	checks := []store.Check{c}
	if err := l.Decide(t.Context(), checks); err != nil {
		t.Error(err)
	}
	return &checks[0]
}

func newPendingError() error {
	return &store.IncompleteError{Err: errors.New("timeout"), Resolve: func([]store.Check) store.Outcome { return store.OutcomePending }}
}

func TestResetClearsUsageThatAFullStoreRejects(t *testing.T) {
	runWithLimiter(t, func(t *testing.T, l *Limiter, backend *faultyStore) {
		backend.setIntercept(func(checks []store.Check) error {
			if checks[0].Cost > 0 {
				return store.ErrFull
			}
			return nil
		})
		mustDecide(t, l, newCharge("key", 100))
		if err := l.Reset(t.Context(), []store.Check{{Rule: dailyRule, Key: "key", Mode: store.Clear}}); err != nil {
			t.Fatal(err)
		}
		if !mustDecide(t, l, newCharge("key", 1)).WithinLimit {
			t.Error("the key is refused after its reset")
		}
		if writes := l.Export(); len(writes) != 1 || writes[0].Cost != 1 {
			t.Errorf("the buffer holds %+v, expected a cost of 1", writes)
		}
	})
}

func TestFullStoreIsRetriedAtABoundedRate(t *testing.T) {
	runWithLimiter(t, func(t *testing.T, l *Limiter, backend *faultyStore) {
		backend.setError(store.ErrFull)
		for i := range 1000 {
			mustDecide(t, l, newCharge(fmt.Sprint(i), 1))
		}
		time.Sleep(time.Second)
		calls := make(chan struct{}, 20_000)
		backend.setIntercept(func([]store.Check) error { calls <- struct{}{}; return store.ErrFull })
		time.Sleep(time.Second)
		if callCount := len(calls); callCount == 0 || callCount > 200 {
			t.Errorf("%d calls in a second, expected 1 to 200", callCount)
		}
		backend.setError(nil)
		time.Sleep(200 * time.Millisecond)
		if pending, stored := l.Stats().Pending, backend.Len(); pending != 0 || stored != 1000 {
			t.Errorf("%d counters are pending and %d stored, expected 0 and 1000", pending, stored)
		}
	})
}

func TestExportWaitsForAFlushInFlight(t *testing.T) {
	runWithLimiter(t, func(t *testing.T, l *Limiter, backend *faultyStore) {
		mustDecide(t, l, newCharge("key", 7))
		started, rejected := make(chan struct{}), make(chan struct{})
		backend.setIntercept(func([]store.Check) error { close(started); <-rejected; return errRefused })
		<-started
		backend.setError(errRefused)
		time.AfterFunc(time.Millisecond, func() { close(rejected) })
		if writes := l.Export(); len(writes) != 1 || writes[0].Cost != 7 {
			t.Errorf("exported %+v, expected a cost of 7", writes)
		}
	})
}

func TestExportOmitsAChargeThatTheStoreMayApply(t *testing.T) {
	runWithLimiter(t, func(t *testing.T, l *Limiter, backend *faultyStore) {
		backend.setError(newPendingError())
		mustDecide(t, l, newCharge("key", 5))
		backend.setError(errRefused)
		mustDecide(t, l, newCharge("key", 2))
		if writes := l.Export(); len(writes) != 1 || writes[0].Cost != 2 {
			t.Errorf("exported %+v, expected only the cost of 2 that was never sent", writes)
		}
	})
}

func TestImportedWriteIsNotResentWhileItsCallIsIncomplete(t *testing.T) {
	runWithLimiter(t, func(t *testing.T, previous *Limiter, backend *faultyStore) {
		mustDecide(t, previous, newCharge("key", 7))
		l := newTestLimiter(backend)
		l.Import(previous.Export())
		writes := make(chan int64, 100)
		backend.setIntercept(func(checks []store.Check) error {
			if checks[0].Mode != store.Force {
				return errRefused
			}
			writes <- checks[0].Cost
			time.Sleep(100 * time.Millisecond)
			return newPendingError()
		})
		<-writes
		mustDecide(t, l, newCharge("key", 1)) // rekeys the imported counter with "key"
		time.Sleep(time.Second)
		if len(writes) > 0 {
			t.Errorf("a cost of %d was sent before the first call's outcome was known", <-writes)
		}
	})
}

func TestRefundedReservationsDoNotAccumulate(t *testing.T) {
	runWithLimiter(t, func(t *testing.T, l *Limiter, backend *faultyStore) {
		backend.setError(newPendingError()) // the flush loop then skips the counter
		for range 100 {
			charge := mustDecide(t, l, store.Check{Rule: dailyRule, Key: "key", Cost: 1, Mode: store.Reserve})
			backend.setError(errRefused)
			mustDecide(t, l, charge.Adjustment(-1))
		}
		l.buffer.mu.Lock()
		defer l.buffer.mu.Unlock()
		if counter := l.buffer.findCounter(new(newCharge("key", 0))); counter.head != counter.tail {
			t.Error("the counter has several operations, expected at most one")
		}
	})
}

func TestImportAddsToABufferedCounter(t *testing.T) {
	runWithLimiter(t, func(t *testing.T, previous *Limiter, backend *faultyStore) {
		l := newTestLimiter(backend)
		mustDecide(t, previous, newCharge("key", 4))
		mustDecide(t, l, newCharge("key", 3))
		l.Import(previous.Export())
		backend.setError(nil)
		time.Sleep(time.Second)
		if used := mustDecide(t, l, newCharge("key", 0)).Usage.Used; used != 7 {
			t.Errorf("the store holds %d, expected 7", used)
		}
	})
}

func TestAlternatingUndatedRefundsDoNotAccumulate(t *testing.T) {
	runWithLimiter(t, func(t *testing.T, l *Limiter, backend *faultyStore) {
		backend.setError(nil)
		mustDecide(t, l, newCharge("key", 60))
		backend.setError(errRefused)
		for range 50 {
			mustDecide(t, l, newCharge("key", 1))
			mustDecide(t, l, store.Check{Rule: dailyRule, Key: "key", Cost: -2, Mode: store.Force, ChargedAt: store.CurrentWindow})
		}
		l.buffer.mu.Lock()
		operationCount := 0
		for op := l.buffer.findCounter(new(newCharge("key", 0))).head; op != nil; op = op.next {
			operationCount++
		}
		l.buffer.mu.Unlock()
		backend.setError(nil)
		time.Sleep(time.Second)
		if used := mustDecide(t, l, newCharge("key", 0)).Usage.Used; used != 10 || operationCount > 3 {
			t.Errorf("the store holds %d after %d operations, expected 10 and at most 3", used, operationCount)
		}
	})
}
