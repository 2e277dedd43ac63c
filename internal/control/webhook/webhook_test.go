package webhook

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/control/kvstore"
	"github.com/weir/weir/internal/control/overrides"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/limiter/metering"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/store"
)

const (
	secret     = "whsec_MDEyMzQ1Njc4OTAxMjM0NTY3ODkwMTIzNDU2Nzg5"
	policyText = `
attributes: {account: {show: true}, token:}
limits:
  budget: {%s, notify: {at: [80%%, 100%%], url: "http://crm.example/hook?token=hunter2", secret: ` + secret + `}}`
	meteredLimit = "key: account, rate: 100/month, meter: true"
)

// A fixture is the store and the receiver of the nodes of one test, which runs on a virtual clock.
type fixture struct {
	t        *testing.T
	counters weir.Store
	kv       countingKV
	log      testutil.SyncBuffer

	mu sync.Mutex
	// respond, if set, replaces the response 200.
	respond  func(http.ResponseWriter, *http.Request)
	attempts []attempt
}

type attempt struct {
	id, body string
	at       time.Time
	status   int
}

type countingKV struct {
	kvstore.Store
	putCount, readCount atomic.Int64
}

func (kv *countingKV) Put(ctx context.Context, table string, r kvstore.Record) (bool, error) {
	kv.putCount.Add(1)
	return kv.Store.Put(ctx, table, r)
}

func (kv *countingKV) Read(ctx context.Context, table, cursor string) (kvstore.Page, error) {
	kv.readCount.Add(1)
	return kv.Store.Read(ctx, table, cursor)
}

func runWithFixture(t *testing.T, test func(*fixture)) {
	synctest.Test(t, func(t *testing.T) {
		test(&fixture{t: t, counters: weir.NewMemoryStore(weir.MemoryOptions{Clock: time.Now}), kv: countingKV{Store: new(kvstore.Memory)}})
	})
}

// RoundTrip is the receiver.
func (f *fixture) RoundTrip(r *http.Request) (*http.Response, error) {
	body := testutil.Must(io.ReadAll(r.Body))
	if err := testutil.Must(standardwebhooks.NewWebhook(secret)).Verify(body, r.Header); err != nil {
		f.t.Errorf("invalid signature: %v", err)
	}
	f.mu.Lock()
	respond, response := f.respond, httptest.NewRecorder()
	f.mu.Unlock()
	if respond != nil {
		respond(response, r)
	}
	if err := r.Context().Err(); err != nil {
		return nil, err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.attempts = append(f.attempts, attempt{r.Header.Get("webhook-id"), string(body), time.Now(), response.Code})
	return response.Result(), nil
}

func (f *fixture) setResponse(respond func(http.ResponseWriter, *http.Request)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.respond = respond
}

func (f *fixture) setStatus(status int) {
	f.setResponse(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(status) })
}

// takeAttempts returns the attempts since its last call, after duration has passed.
func (f *fixture) takeAttempts(duration time.Duration) (attempts []attempt) {
	synctest.Sleep(duration)
	f.mu.Lock()
	defer f.mu.Unlock()
	attempts, f.attempts = f.attempts, nil
	return attempts
}

// assertAccepted waits for duration, and compares the accepted messages, as "key percent used", in any order.
func (f *fixture) assertAccepted(duration time.Duration, expected ...string) {
	f.t.Helper()
	var actual []string
	for _, a := range f.takeAttempts(duration) {
		var e event
		if testutil.AssertNoError(f.t, json.Unmarshal([]byte(a.body), &e)); a.status == http.StatusOK {
			actual = append(actual, fmt.Sprint(e.Data.Key[0], " ", e.Data.Percent, "% ", e.Data.Used))
		}
	}
	if slices.Sort(actual); !slices.Equal(actual, slices.Sorted(slices.Values(expected))) {
		f.t.Errorf("the receiver accepted %q, expected %q", actual, expected)
	}
}

type node struct {
	*Notifier
	engine *engine.Engine
	stop   func()
}

func parsePolicy(text string) *policy.Policy {
	return testutil.Must(compiler.Parse("weir.yaml", []byte(text))).Policy
}

func (f *fixture) startNode(limitFields string) *node {
	log := slog.New(slog.NewTextHandler(&f.log, nil))
	e := engine.New(parsePolicy(fmt.Sprintf(policyText, limitFields)), testutil.Must(weir.New(weir.WithStore(f.counters), weir.WithLogger(log))), log)
	n := &node{Notifier: New(Options{Engine: e, KV: &f.kv, Log: log, Transport: f}), engine: e}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { n.Run(ctx) })
	n.stop = func() { cancel(); running.Wait() }
	f.t.Cleanup(n.stop)
	return n
}

func newInput(account string, cost int64) policy.Input {
	return policy.Input{
		Request: &policy.StaticRequest{Address: netip.MustParseAddr("192.0.2.1")}, Cost: &cost,
		Attributes: []policy.AttributeValue{{Name: "account", Value: account}, {Name: "token", Value: account}},
	}
}

func (n *node) chargeAccount(account string, cost int64) {
	n.engine.DecideInput(context.Background(), newInput(account, cost)).Finish()
}

func TestEachShareIsSentOncePerKeyAndPeriod(t *testing.T) {
	for _, meter := range []string{"true", "false"} {
		runWithFixture(t, func(f *fixture) {
			fields := "key: account, rate: 100/h, algorithm: fixed_window, meter: " + meter
			first, second := f.startNode(fields), f.startNode(fields)
			first.chargeAccount("acme", 79)
			f.assertAccepted(time.Second)
			first.chargeAccount("acme", 1)
			f.assertAccepted(time.Second, "acme 80% 80")
			second.chargeAccount("acme", 1)
			second.chargeAccount("globex", 100)
			f.assertAccepted(2*tombstoneTTL, "globex 80% 100", "globex 100% 100")
			f.startNode(fields).chargeAccount("acme", 19)
			f.assertAccepted(time.Hour, "acme 100% 100")
			second.chargeAccount("acme", 90)
			f.assertAccepted(time.Second, "acme 80% 90")
			testutil.AssertEqual(f.t, "pending messages", first.Stats().PendingCount, 0)
			page := testutil.Must(first.engine.ListUsage(f.t.Context(), store.MeterQuery{Limit: "budget", At: time.Now().UnixMicro()}))
			testutil.AssertEqual(f.t, "the key is listed", strconv.FormatBool(len(page.Usage) > 0), meter)
		})
	}
}

func TestMessageFormatAndOrder(t *testing.T) {
	runWithFixture(t, func(f *fixture) {
		f.startNode(meteredLimit+", billing_anchor: 15").chargeAccount("acme", 100)
		attempts := f.takeAttempts(time.Second)
		testutil.AssertEqual(f.t, "the first body", attempts[0].body, `{"type":"usage.threshold_reached","timestamp":"2000-01-01T00:00:00.25Z","data":`+
			`{"limit":"budget","key":["acme"],"used":100,"quota":100,"period_start":"1999-12-15T00:00:00Z","period_end":"2000-01-15T00:00:00Z","percent":80}}`)
		// Nodes of different releases must compute the same IDs.
		testutil.AssertEqual(f.t, "the IDs", attempts[0].id+" "+attempts[1].id, "msg_58cda2b0005a4eff7e464dd26ad349fd msg_48cb28ae64bbce7a27bf59bb426cad80")
	})
}

func TestSecretKeyIsSentAsDigest(t *testing.T) {
	runWithFixture(t, func(f *fixture) {
		f.startNode("key: token, rate: 100/month").chargeAccount("hunter2", 80)
		if body := f.takeAttempts(time.Second)[0].body; strings.Contains(body, "hunter2") || !strings.Contains(body, `"key":["digest:`) {
			f.t.Errorf("the body is %s, expected the key's digest only", body)
		}
	})
}

func TestReservationIsNotSettledUsage(t *testing.T) {
	for _, meter := range []string{"true", "false"} {
		runWithFixture(t, func(f *fixture) {
			n := f.startNode("key: account, rate: 100/month, cost: {reserve: 90, settle: response.headers.Cost}, meter: " + meter)
			settleRequest := func(cost int64) {
				admission := n.engine.DecideInput(f.t.Context(), newInput("acme", 90))
				reservation, _ := admission.Detach()
				admission.Finish()
				n.chargeAccount("acme", 90) // is refused
				f.assertAccepted(time.Second)
				testutil.AssertNoError(f.t, n.engine.Settle(f.t.Context(), reservation, http.StatusOK, &cost, nil))
			}
			settleRequest(5)
			settleRequest(75)
			f.assertAccepted(time.Second, "acme 80% 80")
		})
	}
}

func TestUnlimitedKeyHasNoThresholds(t *testing.T) {
	runWithFixture(t, func(f *fixture) {
		n := f.startNode("key: account, rate: {by: account, acme: unlimited, default: 100/month}, meter: true, mode: shadow")
		n.chargeAccount("acme", 500)
		n.chargeAccount("globex", 500)
		f.assertAccepted(time.Second, "globex 80% 500", "globex 100% 500")
	})
}

func TestRefusalDetectsMissedShare(t *testing.T) {
	runWithFixture(t, func(f *fixture) {
		crashed, n := f.startNode(meteredLimit), f.startNode(meteredLimit)
		crashed.stop()
		crashed.chargeAccount("acme", 100)
		n.chargeAccount("acme", 1)
		f.assertAccepted(time.Second, "acme 80% 100", "acme 100% 100")

		n.chargeAccount("globex", 50)
		key := n.engine.Explain(f.t.Context(), newInput("globex", 1)).Matched[0].Key
		n.engine.SetOverrides([]overrides.Override{{Limit: "budget", Key: &key, Rates: []string{"40/month"}}})
		n.chargeAccount("globex", 1)
		f.assertAccepted(time.Second, "globex 80% 50", "globex 100% 50")
	})
}

func TestKeyAboveThresholdCostsNoStoreCall(t *testing.T) {
	runWithFixture(t, func(f *fixture) {
		n := f.startNode("key: account, rate: 10000/month")
		n.chargeAccount("acme", 8000)
		f.assertAccepted(time.Second, "acme 80% 8000")
		putCount := f.kv.putCount.Load()
		for range 100 {
			n.chargeAccount("acme", 1)
		}
		testutil.AssertEqual(f.t, "queued readings", n.Stats().QueuedCount, 0)

		n.engine.SetPolicy(parsePolicy("limits: {other: {rate: 1/s}}"))
		readCount := f.kv.readCount.Load()
		f.assertAccepted(time.Second)
		testutil.AssertEqual(f.t, "calls without notify", f.kv.putCount.Load()+f.kv.readCount.Load(), putCount+readCount)
	})
}

func TestFailedAttemptsBackOff(t *testing.T) {
	runWithFixture(t, func(f *fixture) {
		f.setResponse(func(w http.ResponseWriter, r *http.Request) { http.Redirect(w, r, "/login", http.StatusFound) })
		first, second := f.startNode(meteredLimit), f.startNode(meteredLimit)
		first.chargeAccount("acme", 80)
		attempts := f.takeAttempts(20 * time.Minute)
		for i, backoff := 1, time.Second; i < len(attempts); i, backoff = i+1, min(2*backoff, maxBackoff) {
			if delay := attempts[i].at.Sub(attempts[i-1].at); delay < backoff*3/4 || delay > backoff+pollInterval || attempts[i].id+attempts[i].body != attempts[0].id+attempts[0].body {
				f.t.Errorf("attempt %d is %+v after %v, expected the first message after about %v", i, attempts[i], delay, backoff)
			}
		}
		if failureCount := first.Stats().FailureCount + second.Stats().FailureCount; len(attempts) < 12 || failureCount != uint64(len(attempts)) {
			f.t.Errorf("got %d attempts and %d failures, expected at least 12 of each", len(attempts), failureCount)
		}
		first.stop()
		f.setStatus(http.StatusOK)
		f.assertAccepted(2*maxBackoff, "acme 80% 80")
	})
}

func TestRetryAfterDelaysNextAttempt(t *testing.T) {
	runWithFixture(t, func(f *fixture) {
		f.setResponse(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Retry-After", "60")
			w.WriteHeader(http.StatusTooManyRequests)
		})
		f.startNode(meteredLimit).chargeAccount("acme", 80)
		testutil.AssertEqual(f.t, "attempts in 100 s", len(f.takeAttempts(100*time.Second)), 2)
	})
}

func TestUnresponsiveReceiver(t *testing.T) {
	runWithFixture(t, func(f *fixture) {
		var inFlightCount atomic.Int64
		f.setResponse(func(_ http.ResponseWriter, r *http.Request) { inFlightCount.Add(1); <-r.Context().Done() })
		n := f.startNode(meteredLimit)
		var expected []string
		for i := range 20 {
			n.chargeAccount(fmt.Sprint(i), 80)
			expected = append(expected, fmt.Sprint(i, " 80% 80"))
		}
		f.assertAccepted(time.Second)
		testutil.AssertEqual(f.t, "attempts in flight", inFlightCount.Load(), maxAttemptsInFlight)
		f.assertAccepted(attemptTimeout)
		if log := f.log.String(); !strings.Contains(log, "was not accepted") || strings.Contains(log, "hunter2") {
			f.t.Errorf("the log is %s, expected a failure without the URL", log)
		}
		start := time.Now()
		n.stop()
		testutil.AssertEqual(f.t, "the duration of the shutdown", time.Since(start), shutdownTimeout)
		f.setStatus(http.StatusOK)
		f.startNode(meteredLimit)
		f.assertAccepted(3*time.Second, expected...)
	})
}

// A failingKV fails the writes for which shouldFail returns true.
type failingKV struct {
	kvstore.Memory
	shouldFail func(kvstore.Record) bool
}

func (kv *failingKV) Put(ctx context.Context, table string, r kvstore.Record) (bool, error) {
	if kv.shouldFail(r) {
		return false, errors.New("injected failure")
	}
	return kv.Memory.Put(ctx, table, r)
}

func TestFailedOutboxWriteNeitherLosesNorRepeatsMessage(t *testing.T) {
	for _, revision := range []int64{1, 2, tombstoneRevision} {
		runWithFixture(t, func(f *fixture) {
			recoveryTime := time.Now().Add(time.Minute)
			f.kv.Store = &failingKV{shouldFail: func(r kvstore.Record) bool { return r.Revision == revision && time.Now().Before(recoveryTime) }}
			n := f.startNode(meteredLimit)
			n.chargeAccount("acme", 80)
			f.assertAccepted(2*time.Minute, "acme 80% 80")
			testutil.AssertEqual(f.t, "the stats", n.Stats(), Stats{DeliveredCount: 1})
		})
	}
}

func TestMessageExpires(t *testing.T) {
	runWithFixture(t, func(f *fixture) {
		f.setStatus(http.StatusInternalServerError)
		m := newMessage(&Reading{Meter: store.Meter{Limit: "budget"}, Key: make([]byte, store.MeterKeyLength)}, policy.FullShare)
		m.expiresAt = time.Now().Add(time.Minute)
		testutil.Must(f.kv.Put(f.t.Context(), OutboxTable, m.toRecord()))
		n := f.startNode(meteredLimit)
		f.takeAttempts(61 * time.Second)
		testutil.AssertEqual(f.t, "later attempts", len(f.takeAttempts(5*time.Minute)), 0)
		testutil.AssertEqual(f.t, "expired messages", n.Stats().ExpiredCount, 1)
	})
}

func TestFullQueueRejectsReadingUntilItHasCapacity(t *testing.T) {
	var queue readingQueue
	notify, check := &policy.Notify{Shares: []policy.Share{policy.FullShare}}, store.Check{Rule: metering.NewRule(store.Meter{Quota: 1}), Usage: store.State{Used: 1}}
	for i := range maxQueueLength + 1 {
		check.Key = strconv.Itoa(1e9+i) + "123456789012"
		queue.ObserveCharge(notify, &check)
	}
	testutil.AssertEqual(t, "dropped readings", queue.droppedCount.Load(), 1)
	queue.takeReadings(1, true)
	queue.ObserveCharge(notify, &check)
	testutil.AssertEqual(t, "the queue's length", queue.getLength(), maxQueueLength)
	testutil.AssertEqual(t, "allocations above a threshold", testing.AllocsPerRun(10, func() { queue.ObserveCharge(notify, &check) }), 0)
}
