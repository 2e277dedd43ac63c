package checkapi

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"math/rand/v2"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/valyala/fasthttp"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testutil/redistest"
)

func TestBatch(t *testing.T) {
	var c fakeClock
	for _, store := range []weir.Store{c.newStore(), connectRedis(t, redistest.Start(t), c.now)} {
		n := startNode(t, perUserPolicy, store)
		const a, b = `{"attributes":{"user":"a"},"cost":6}`, `{"attributes":{"user":"b"}}`
		n.assertFields("/v1/check", "["+a+",{}]", "reason", "check 2: the request has neither a limit's key nor a client address")
		n.assertFields("/v1/check", "["+a+","+a+","+b+"]", "*.allowed", "[true,false,true]", "*.limits.0.remaining", "[4,4,9]")
		n.assertFields("/v1/check", "[]", "", "[]")
	}
}

// The store timeout applies per check, so it does not bound the duration of a batch of 1,000
// checks.
func TestBatchIsCanceledAtShutdownDeadline(t *testing.T) {
	var s *Server
	s = newServer(perUserPolicy, weir.NewMemoryStore(weir.MemoryOptions{Clock: func() time.Time {
		s.cancelDecisions() // the store reads the clock during the first check
		return time.Now()
	}}), "")
	actual := response{body: s.runCheck(`[{"attributes":{"user":"a"}},{"attributes":{"user":"a"}}]`)}
	if actual.getField("*.allowed") != "[true,false]" || actual.getField("1.status") != "503" {
		t.Errorf("got %s, expected an allowed check and then a 503", actual.body)
	}
}

// A slowStore takes about 1 ms per call. Concurrent calls complete in reverse order.
type slowStore struct {
	weir.Store
	inFlight, maxInFlight atomic.Int64
}

func (s *slowStore) Decide(ctx context.Context, checks []weir.Check) error {
	n := s.inFlight.Add(1)
	defer s.inFlight.Add(-1)
	for peak := s.maxInFlight.Load(); n > peak && !s.maxInFlight.CompareAndSwap(peak, n); {
		peak = s.maxInFlight.Load()
	}
	time.Sleep(time.Millisecond - time.Duration(n))
	return s.Store.Decide(ctx, checks)
}

func (s *Server) runCheck(body string) string {
	var c fasthttp.RequestCtx
	c.Request.SetBodyString(body)
	s.handleCheck(&c)
	return string(c.Response.Body())
}

func formatJSONArray(items []string) string { return "[" + strings.Join(items, ",") + "]" }

func buildBatch(n int, getUserID func(i int) int) string {
	checks := make([]string, n)
	for i := range checks {
		checks[i] = fmt.Sprintf(`{"attributes":{"user":"%d"}}`, getUserID(i))
	}
	return formatJSONArray(checks)
}

func TestBatchResultsMatchSequentialChecks(t *testing.T) {
	const policyYAML = `
attributes: {user: {}, team: {}}
limits:
  user: {key: user, rate: 10/h}
  team: {when: {has: team}, key: team, rate: 30/h, algorithm: sliding_window_log}
  login: {when: {path: /login}, key: [user, headers.K], rate: 2/h, on_exceeded: {ban: 1h}}
  slow: {when: {path: /slow}, key: user, rate: 6/h, capacity: 1, on_exceeded: {delay: 1h}}
  slots: {when: {path: /slots}, key: user, concurrent: 1}
  trial: {when: {path: /trial}, key: global, rate: 9/h, mode: shadow}
`
	reservationPattern := regexp.MustCompile(`"reservation":"[^"]*"`)
	for seed, userCount := range []int{3, 40, 400, 100_000} {
		random := rand.New(rand.NewPCG(uint64(seed), 0))
		checks := make([]string, 400)
		for i := range checks {
			team, path := "", "/"
			if random.IntN(userCount) < 10 {
				team = fmt.Sprint(random.IntN(3))
			}
			if random.IntN(userCount) < 200 {
				path += []string{"login", "slow", "slots", "trial"}[random.IntN(4)]
			}
			checks[i] = fmt.Sprintf(`{"request":{"path":%q,"headers":{"K":"%d"}},"attributes":{"user":"%d","team":%q},"cost":%d,"dry_run":%t}`,
				path, i%2, random.IntN(userCount), team, random.IntN(4), random.IntN(8) == 0)
		}
		synctest.Test(t, func(t *testing.T) {
			batchResponse := newServer(policyYAML, &slowStore{Store: new(fakeClock).newStore()}, "").runCheck(formatJSONArray(checks))
			var results []jsontext.Value
			err := json.Unmarshal([]byte(reservationPattern.ReplaceAllString(batchResponse, `"reservation":""`)), &results)
			if err != nil || len(results) != len(checks) {
				t.Fatalf("response = %.200s, expected an array of %d results", batchResponse, len(checks))
			}
			sequentialServer := newServer(policyYAML, &slowStore{Store: new(fakeClock).newStore()}, "")
			for i, check := range checks {
				if expected := reservationPattern.ReplaceAllString(sequentialServer.runCheck(check), `"reservation":""`); string(results[i]) != expected {
					t.Fatalf("with %d users, check %d:\n  actual %s\nexpected %s", userCount, i+1, results[i], expected)
				}
			}
		})
	}
}

func TestChecksWithDistinctKeysShareRoundTrip(t *testing.T) {
	for _, c := range []struct{ checkCount, userCount, roundTrips int }{{100, 100, 1}, {maxBatchSize, maxBatchSize, 8}, {100, 25, 4}, {5, 1, 5}} {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			newServer(perUserPolicy, &slowStore{Store: new(fakeClock).newStore()}, "").runCheck(buildBatch(c.checkCount, func(i int) int { return i % c.userCount }))
			if actual := int(time.Since(start).Round(time.Millisecond).Milliseconds()); actual != c.roundTrips {
				t.Errorf("%+v: %d round trips, expected %d", c, actual, c.roundTrips)
			}
		})
	}
}

func TestConcurrentBatchesBoundInFlightStoreCalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const batchCount, batchSize = 20, 100
		store := &slowStore{Store: new(fakeClock).newStore()}
		s := newServer(perUserPolicy, store, "")
		var clients sync.WaitGroup
		for b := range batchCount {
			clients.Go(func() {
				if actual := s.runCheck(buildBatch(batchSize, func(i int) int { return b*batchSize + i })); strings.Count(actual, `"remaining":9`) != batchSize {
					t.Errorf("response = %.200s, expected %d results with remaining 9", actual, batchSize)
				}
			})
		}
		clients.Wait()
		if actual, expected := store.maxInFlight.Load(), int64(1024+batchCount); actual != expected {
			t.Errorf("%d concurrent store calls, expected %d", actual, expected)
		}
	})
}
