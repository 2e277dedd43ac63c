// Package blockingstore provides a store that blocks its first call, so that a test can
// cancel a request during its decision.
package blockingstore

import (
	"context"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/store"
)

// A Store wraps a memory store on a fixed clock, so that no lease expires. Its first call is always applied.
type Store struct {
	store.Store
	onFirstCall  func()
	isIncomplete bool
	started      atomic.Bool
	firstCheck   atomic.Pointer[store.Check]
}

// New returns a store whose first call waits for onFirstCall to return. If isIncomplete is
// set, that call then returns a [store.IncompleteError].
func New(isIncomplete bool, onFirstCall func()) *Store {
	now := time.Now()
	return &Store{Store: weir.NewMemoryStore(weir.MemoryOptions{Clock: func() time.Time { return now }}), onFirstCall: onFirstCall, isIncomplete: isIncomplete}
}

// Decide implements [store.Store].
func (s *Store) Decide(ctx context.Context, checks []store.Check) error {
	if s.started.Swap(true) {
		return s.Store.Decide(ctx, checks)
	}
	s.onFirstCall()
	applied := slices.Clone(checks)
	if err := s.Store.Decide(context.Background(), applied); err != nil {
		return err
	}
	if applied[0].Charged {
		s.firstCheck.Store(&store.Check{Rule: checks[0].Rule, Key: strings.Clone(checks[0].Key), Mode: store.Peek})
	}
	resolve := func(checks []store.Check) store.Outcome {
		for i := range checks {
			checks[i].CheckResult = applied[i].CheckResult
		}
		return store.OutcomeApplied
	}
	if !s.isIncomplete {
		resolve(checks)
		return nil
	}
	if ctx.Err() != nil {
		return &store.IncompleteError{Err: ctx.Err(), Resolve: resolve}
	}
	return &store.IncompleteError{Err: os.ErrDeadlineExceeded, Resolve: resolve}
}

// WaitForRelease waits until the first call has charged its counter, and that counter's
// usage is 0 again.
func (s *Store) WaitForRelease(tb testing.TB) {
	tb.Helper()
	testutil.WaitUntil(tb, "the first call's charge to be released", func() bool {
		first := s.firstCheck.Load()
		if first == nil {
			return false
		}
		checks := []store.Check{*first}
		return s.Store.Decide(tb.Context(), checks) == nil && checks[0].Usage.Used == 0
	})
}
