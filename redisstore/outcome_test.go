package redisstore_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
	"github.com/weir/weir/store"
)

const (
	// An outcomeFixture's counters start with initialUsage, and its decision costs faultCost.
	initialUsage, faultCost = 2, 3
	shortTimeout            = 300 * time.Millisecond
)

// An outcomeFixture is a store behind a fault proxy, and one decision to make on it.
type outcomeFixture struct {
	t      *testing.T
	server *redistest.Server
	proxy  *redistest.Proxy
	store  *redisstore.Store
	// observer reads Redis without the proxy.
	observer *redisstore.Store
	mode     store.Mode
}

func newOutcomeFixture(t *testing.T, mode store.Mode, opts redisstore.Options) *outcomeFixture {
	t.Helper()
	f := &outcomeFixture{t: t, server: redistest.Start(t), mode: mode}
	f.proxy = redistest.StartProxy(t, f.server)
	f.observer = newStore(t, f.server.URL(), redisstore.Options{Timeout: testutil.WaitTimeout, Clock: opts.Clock})
	if err := f.observer.Decide(t.Context(), f.newChecks(store.Enforce, initialUsage)); err != nil {
		t.Fatal(err)
	}
	f.store = newStore(t, f.proxy.URL(), opts)
	testutil.WaitUntilSuccess(t, "the store to connect", f.store.Err)
	return f
}

func (f *outcomeFixture) newChecks(mode store.Mode, cost int64) []weir.Check {
	checks := newChecks("client", quotaRules...)
	for i := range checks {
		checks[i].Mode, checks[i].Cost = mode, cost
	}
	return checks
}

// startDecision makes the decision on another goroutine, and returns a function that waits for its error.
func (f *outcomeFixture) startDecision(ctx context.Context) func() error {
	result := make(chan error, 1)
	go func() { result <- f.store.Decide(ctx, f.newChecks(f.mode, faultCost)) }()
	return func() error { return <-result }
}

func (f *outcomeFixture) readUsage() (usage []int64) {
	f.t.Helper()
	checks := f.newChecks(store.Peek, 0)
	if err := f.observer.Decide(f.t.Context(), checks); err != nil {
		f.t.Fatal(err)
	}
	for i := range checks {
		usage = append(usage, checks[i].Rule.Capacity()-checks[i].Decision().Remaining)
	}
	return usage
}

func (f *outcomeFixture) assertUsage(expected int64) {
	f.t.Helper()
	if usage := f.readUsage(); slices.ContainsFunc(usage, func(used int64) bool { return used != expected }) {
		f.t.Errorf("Redis holds %v, expected %d in each counter", usage, expected)
	}
}

func (f *outcomeFixture) waitUntilApplied() {
	f.t.Helper()
	testutil.WaitUntil(f.t, "Redis to apply the call", func() bool { return f.readUsage()[0] > initialUsage })
}

func (f *outcomeFixture) waitUntilHeld() {
	f.t.Helper()
	testutil.WaitUntil(f.t, "the call to be sent", func() bool { return f.proxy.HasHeldRequest("EVAL") })
}

func asIncomplete(t *testing.T, err error) *store.IncompleteError {
	t.Helper()
	incomplete, ok := errors.AsType[*store.IncompleteError](err)
	if !ok || errors.Is(err, store.ErrNotApplied) {
		t.Fatalf("Decide returned %v, expected an IncompleteError", err)
	}
	return incomplete
}

func waitForOutcome(t *testing.T, incomplete *store.IncompleteError, checks []weir.Check) (outcome store.Outcome) {
	t.Helper()
	testutil.WaitUntil(t, "the outcome", func() bool {
		outcome = incomplete.Resolve(checks)
		return outcome != store.OutcomePending
	})
	return outcome
}

func (f *outcomeFixture) assertPending(err error) {
	f.t.Helper()
	if outcome := asIncomplete(f.t, err).Resolve(f.newChecks(f.mode, faultCost)); outcome != store.OutcomePending {
		f.t.Errorf("the outcome is %d, expected OutcomePending", outcome)
	}
}

// assertOutcome asserts the outcome of the decision that returned err and, if that is
// known, that Redis and the results agree with it.
func (f *outcomeFixture) assertOutcome(err error, expected store.Outcome) {
	f.t.Helper()
	checks := f.newChecks(f.mode, faultCost)
	if outcome := waitForOutcome(f.t, asIncomplete(f.t, err), checks); outcome != expected {
		f.t.Fatalf("the outcome is %d, expected %d", outcome, expected)
	}
	switch expected {
	case store.OutcomeApplied:
		f.assertUsage(initialUsage + faultCost)
		for i := range checks {
			if c := &checks[i]; !c.Charged || c.Decision().Remaining != c.Rule.Capacity()-initialUsage-faultCost {
				f.t.Errorf("check %d has the result %+v", i, c.CheckResult)
			}
		}
	case store.OutcomeNotApplied:
		f.assertUsage(initialUsage)
	}
}

// runModes runs test for a mode without a receipt, and for one with a receipt on either clock.
func runModes(t *testing.T, timeout time.Duration, test func(f *outcomeFixture)) {
	t.Parallel()
	for name, c := range map[string]struct {
		mode  store.Mode
		clock func() time.Time
	}{"Enforce": {store.Enforce, nil}, "Reserve": {store.Reserve, nil}, "Force with the caller's clock": {store.Force, time.Now}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(newOutcomeFixture(t, c.mode, redisstore.Options{Timeout: timeout, Clock: c.clock}))
		})
	}
}

// getExpectedOutcome returns outcome if the decision writes a receipt, and OutcomeUnknown otherwise.
func (f *outcomeFixture) getExpectedOutcome(outcome store.Outcome) store.Outcome {
	if f.mode == store.Enforce {
		return store.OutcomeUnknown
	}
	return outcome
}

func TestOutcomeAfterStall(t *testing.T) {
	runModes(t, shortTimeout, func(f *outcomeFixture) {
		f.server.Pause()
		err := f.startDecision(f.t.Context())()
		testutil.WaitUntil(f.t, "the outage", func() bool { return f.store.Err() != nil })
		f.assertPending(err)
		if err := f.startDecision(f.t.Context())(); !errors.Is(err, store.ErrNotApplied) {
			f.t.Errorf("during the outage Decide returned %v, expected ErrNotApplied", err)
		}
		f.server.Resume()
		f.assertOutcome(err, store.OutcomeApplied)
	})
}

func TestOutcomeAfterLostReply(t *testing.T) {
	runModes(t, testutil.WaitTimeout, func(f *outcomeFixture) {
		f.proxy.DropReplies(true)
		wait := f.startDecision(f.t.Context())
		f.waitUntilApplied()
		f.proxy.CloseConnections()
		f.proxy.DropReplies(false)
		f.assertOutcome(wait(), f.getExpectedOutcome(store.OutcomeApplied))
	})
}

func TestOutcomeAfterLostRequest(t *testing.T) {
	runModes(t, testutil.WaitTimeout, func(f *outcomeFixture) {
		f.proxy.HoldRequests()
		wait := f.startDecision(f.t.Context())
		f.waitUntilHeld()
		f.proxy.CloseConnections()
		f.assertOutcome(wait(), f.getExpectedOutcome(store.OutcomeNotApplied))
	})
}

// The connection stays open but delivers no replies, so the store recovers on a new connection.
func TestDelayedRequestIsFenced(t *testing.T) {
	runModes(t, shortTimeout, func(f *outcomeFixture) {
		f.proxy.HoldRequests()
		f.assertOutcome(f.startDecision(f.t.Context())(), f.getExpectedOutcome(store.OutcomeNotApplied))
		f.proxy.DeliverHeldRequests(f.t)
		if f.mode == store.Enforce {
			f.assertUsage(initialUsage + faultCost)
		} else {
			f.assertUsage(initialUsage)
		}
	})
}

func TestLaterReceiptFencesDelayedRequest(t *testing.T) {
	t.Parallel()
	f := newOutcomeFixture(t, store.Reserve, redisstore.Options{Timeout: testutil.WaitTimeout})
	f.proxy.HoldRequests()
	wait := f.startDecision(t.Context())
	f.waitUntilHeld()
	f.proxy.CloseConnections()
	f.assertOutcome(wait(), store.OutcomeNotApplied)
	if err := f.store.Decide(t.Context(), f.newChecks(store.Reserve, 10)); err != nil {
		t.Fatal(err)
	}
	f.proxy.DeliverHeldRequests(t)
	f.assertUsage(initialUsage + 10)
	if keys := listReceiptKeys(f.server); len(keys) != 1 {
		t.Errorf("the receipts are %q, expected one reused slot", keys)
	}
}

func TestFenceIsWrittenToFullRedis(t *testing.T) {
	t.Parallel()
	f := newOutcomeFixture(t, store.Reserve, redisstore.Options{Timeout: testutil.WaitTimeout})
	f.server.Do("CONFIG", "SET", "maxmemory", "1")
	f.proxy.HoldRequests()
	wait := f.startDecision(t.Context())
	f.waitUntilHeld()
	f.proxy.CloseConnections()
	f.assertOutcome(wait(), store.OutcomeNotApplied)
	// A refusal writes only its receipt, which here overwrites the fence.
	refused := f.newChecks(store.Reserve, 2*quota)
	if err := f.store.Decide(t.Context(), refused); err != nil || store.AllAllowed(refused) {
		t.Errorf("got %v and %+v, expected a refusal", err, refused)
	}
	f.server.Do("CONFIG", "SET", "maxmemory", "0")
	f.proxy.DeliverHeldRequests(t)
	f.assertUsage(initialUsage)
}

func TestOutcomeAfterCancellation(t *testing.T) {
	runModes(t, testutil.WaitTimeout, func(f *outcomeFixture) {
		ctx, cancel := context.WithCancel(f.t.Context())
		f.proxy.HoldRequests()
		wait := f.startDecision(ctx)
		f.waitUntilHeld()
		cancel()
		err := wait()
		f.assertPending(err)
		if !errors.Is(err, context.Canceled) {
			f.t.Errorf("Decide returned %v, expected the context's error", err)
		}
		if err := f.startDecision(ctx)(); !errors.Is(err, context.Canceled) || !errors.Is(err, store.ErrNotApplied) {
			f.t.Errorf("with a cancelled context Decide returned %v, expected its error and ErrNotApplied", err)
		}
		f.proxy.ResumeRequests()
		f.assertOutcome(err, store.OutcomeApplied)
	})
}

// Some callers cancel in flight and the others in the queue, in batches that they share.
func TestConcurrentCancellationsMatchRedis(t *testing.T) {
	t.Parallel()
	const callerCount = 60
	f := newOutcomeFixture(t, store.Enforce, redisstore.Options{Timeout: time.Hour})
	rule := compileRules(weir.SlidingWindowLog(callerCount, day))[0]
	newRequest := func(i int) []weir.Check { return newChecks(fmt.Sprint("client-", i%3), rule) }
	f.server.Pause()
	var (
		errs    [callerCount]error
		callers sync.WaitGroup
	)
	for errorChunk := range slices.Chunk(errs[:], 6) {
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		for i := range errorChunk {
			callers.Go(func() { errorChunk[i] = f.store.Decide(ctx, newRequest(i)) })
		}
		callers.Wait()
		cancel()
	}
	f.server.Resume()

	var appliedCounts [3]int64
	unsentCount := 0
	for i, err := range errs {
		if errors.Is(err, store.ErrNotApplied) {
			unsentCount++
		} else if waitForOutcome(t, asIncomplete(t, err), newRequest(i)) == store.OutcomeApplied {
			appliedCounts[i%3]++
		}
	}
	for i, expected := range appliedCounts {
		peek := []weir.Check{{Rule: rule, Key: newRequest(i)[0].Key, Mode: store.Peek}}
		if err := f.store.Decide(t.Context(), peek); err != nil || peek[0].Usage.Used != expected {
			t.Errorf("key %d has used %d (%v), but %d decisions were reported as applied", i, peek[0].Usage.Used, err, expected)
		}
	}
	if unsentCount == 0 {
		t.Error("every decision was sent, expected queued calls without callers to be dropped")
	}
}

func TestCloseWaitsForCallInFlight(t *testing.T) {
	t.Parallel()
	f := newOutcomeFixture(t, store.Enforce, redisstore.Options{Timeout: testutil.WaitTimeout})
	f.proxy.SetLatency(50 * time.Millisecond)
	wait := f.startDecision(t.Context())
	f.waitUntilApplied()
	start := time.Now()
	f.store.Close()
	// On a loaded machine the reply may take longer than Close waits.
	if err, elapsed := wait(), time.Since(start); err != nil && elapsed < 250*time.Millisecond {
		t.Errorf("Decide returned %v after %v, expected its reply", err, elapsed)
	}
}

func TestNoOutcomeIsPendingAfterClose(t *testing.T) {
	runModes(t, testutil.WaitTimeout, func(f *outcomeFixture) {
		f.proxy.HoldRequests()
		wait := f.startDecision(f.t.Context())
		f.waitUntilHeld()
		f.store.Close()
		err := wait()
		if outcome := asIncomplete(f.t, err).Resolve(f.newChecks(f.mode, faultCost)); outcome != store.OutcomeUnknown || !errors.Is(err, store.ErrClosed) {
			f.t.Errorf("got %v with the outcome %d, expected ErrClosed and OutcomeUnknown", err, outcome)
		}
	})
}

func TestNoOutcomeIsPendingAfterRecovery(t *testing.T) {
	runModes(t, shortTimeout, func(f *outcomeFixture) {
		f.server.Pause()
		f.proxy.HoldRequests()
		err := f.startDecision(f.t.Context())()
		testutil.WaitUntil(f.t, "the outage", func() bool { return f.store.Err() != nil })
		f.server.Resume()
		testutil.WaitUntilSuccess(f.t, "recovery", f.store.Err)
		if outcome, expected := asIncomplete(f.t, err).Resolve(f.newChecks(f.mode, faultCost)), f.getExpectedOutcome(store.OutcomeNotApplied); outcome != expected {
			f.t.Errorf("the outcome is %d, expected %d", outcome, expected)
		}
	})
}

// The old primary applies and replicates the call, and is killed before the reply is delivered.
func TestOutcomeAfterFailover(t *testing.T) {
	t.Parallel()
	f := newOutcomeFixture(t, store.Reserve, redisstore.Options{Timeout: testutil.WaitTimeout})
	replica := redistest.Start(t)
	replica.Do(append([]string{"REPLICAOF"}, strings.Split(f.server.Addr, ":")...)...)
	f.proxy.DropReplies(true)
	wait := f.startDecision(t.Context())
	testutil.WaitUntil(t, "the receipt to be replicated", func() bool {
		result, _ := replica.Try("KEYS", "*receipt*") // fails while the replica is loading
		keys, _ := result.AsStrSlice()
		return len(keys) == 1
	})
	f.server.Kill()
	err := wait()
	f.assertPending(err)
	replica.Do("REPLICAOF", "NO", "ONE")
	f.proxy.SetTarget(replica)
	f.proxy.DropReplies(false)
	f.observer = newStore(t, replica.URL(), redisstore.Options{})
	f.assertOutcome(err, store.OutcomeApplied)
}

func listReceiptKeys(server *redistest.Server) []string {
	return testutil.Must(server.Do("KEYS", "*receipt*").AsStrSlice())
}

func TestOnlyChecksThatNeedAReceiptWriteOne(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	setACL(readDocumentedACL(t), server)
	s := newStore(t, withCredentials(server.URL(), documentedCredentials), redisstore.Options{})
	leased := *quotaRules[0]
	leased.Leased = true
	for rule, modes := range map[*weir.Rule][]store.Mode{
		quotaRules[0]: {store.Reserve, store.Force, store.ChargeAvailable, store.Renew, store.Clear},
		&leased:       {store.Enforce, store.Shadow, store.Reserve, store.Force, store.ChargeAvailable, store.Renew, store.Clear},
	} {
		for mode := range store.Clear + 1 {
			server.Do("FLUSHALL")
			for range 3 {
				if err := s.Decide(t.Context(), []weir.Check{{Rule: rule, Key: "client", Cost: 1, Mode: mode}}); err != nil {
					t.Fatal(err)
				}
			}
			keys := listReceiptKeys(server)
			if len(keys) > 1 || (len(keys) == 1) != slices.Contains(modes, mode) {
				t.Errorf("mode %d with Leased %t wrote the receipts %q", mode, rule.Leased, keys)
			}
			for _, key := range keys {
				if ttl := queryInt(server, "TTL", key); ttl < 500 || ttl > 600 {
					t.Errorf("%s has a TTL of %d s, expected 600 s", key, ttl)
				}
			}
		}
	}
}
