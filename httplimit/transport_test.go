package httplimit_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
)

// A simulatedServer is a handler behind a random latency, on a virtual clock. It
// records the arrival time of each request and the number refused.
type simulatedServer struct {
	handler http.Handler
	latency time.Duration

	mu           sync.Mutex
	random       *rand.Rand
	arrivals     []time.Time
	refusedCount int
}

func newSimulatedServer(handler http.Handler, latency time.Duration) *simulatedServer {
	return &simulatedServer{handler: handler, latency: latency, random: rand.New(rand.NewPCG(1, 2))}
}

func (s *simulatedServer) sleepLatency() {
	s.mu.Lock()
	d := time.Duration(s.random.Float64() * float64(s.latency))
	s.mu.Unlock()
	time.Sleep(d)
}

func (s *simulatedServer) RoundTrip(req *http.Request) (*http.Response, error) {
	s.sleepLatency()
	defer s.sleepLatency()
	s.mu.Lock()
	defer s.mu.Unlock()
	w, receivedRequest := httptest.NewRecorder(), req.Clone(req.Context())
	receivedRequest.RemoteAddr = "192.0.2.1:1"
	s.handler.ServeHTTP(w, receivedRequest)
	if s.arrivals = append(s.arrivals, time.Now()); w.Code != http.StatusOK {
		s.refusedCount++
	}
	return w.Result(), nil
}

// newRefusingServer responds to the first n requests with status and headers
// (alternating names and values), and echoes the body of later ones.
func newRefusingServer(n, status int, headers ...string) *simulatedServer {
	return newSimulatedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var body []byte
		if r.Body != nil {
			body, _ = io.ReadAll(r.Body)
		}
		if n--; n >= 0 {
			for i := 0; i < len(headers); i += 2 {
				w.Header().Add(headers[i], headers[i+1])
			}
			w.WriteHeader(status)
		}
		_, _ = w.Write(body)
	}), 0)
}

// sendRequest returns the status and the body, or the error.
func sendRequest(ctx context.Context, rt http.RoundTripper, method, url string, body io.Reader, headers ...string) (string, error) {
	req, _ := http.NewRequestWithContext(ctx, method, url, body)
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	resp, err := (&http.Client{Transport: rt}).Do(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	return fmt.Sprint(resp.StatusCode, string(text)), err
}

// runWorkers divides the requests among workers, and expects each to succeed.
func runWorkers(t *testing.T, rt http.RoundTripper, url string, requestCount, workerCount int) {
	var workers sync.WaitGroup
	for range workerCount {
		workers.Go(func() {
			for range requestCount / workerCount {
				if actual, err := sendRequest(t.Context(), rt, "GET", url, nil); !strings.HasPrefix(actual, "200") {
					t.Errorf("response = %q, error = %v; expected status 200", actual, err)
				}
			}
		})
	}
	workers.Wait()
}

func TestPacingKeepsRefusalsUnderFivePercent(t *testing.T) {
	const burst = 20
	limits := []weir.Limit{
		weir.TokenBucket(burst, time.Second), weir.TokenBucket(burst, time.Minute), weir.FixedWindow(burst, 10*time.Second),
		weir.SlidingWindowCounter(burst, 10*time.Second), weir.SlidingWindowLog(burst, 10*time.Second),
	}
	for _, limit := range limits {
		for _, workerCount := range []int{1, 8, 10 * burst} {
			for _, droppedHeader := range []string{"", "RateLimit"} { // without RateLimit, only the X-RateLimit-* headers remain
				synctest.Test(t, func(t *testing.T) {
					middleware, err := httplimit.PerClient(limit)
					requireNoError(t, err)
					limitedHandler := middleware(http.HandlerFunc(writeHello))
					server, startTime := newSimulatedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
						limitedHandler.ServeHTTP(headerDroppingWriter{w, droppedHeader}, r)
					}), 20*time.Millisecond), time.Now()
					runWorkers(t, &httplimit.Transport{Base: server}, "http://api/", 10*burst, workerCount)
					if elapsed := time.Since(startTime); server.refusedCount*20 >= len(server.arrivals) || elapsed > 21*limit.Period {
						t.Errorf("%s per %v, %d workers, without header %q: %d of %d refused, in %v", limit.Algorithm, limit.Period, workerCount, droppedHeader, server.refusedCount, len(server.arrivals), elapsed)
					}
				})
			}
		}
	}
}

type headerDroppingWriter struct {
	http.ResponseWriter
	name string
}

func (h headerDroppingWriter) Write(p []byte) (int, error) {
	h.Header().Del(h.name)
	return h.ResponseWriter.Write(p)
}

func TestRetryDelays(t *testing.T) {
	const now = 946684800 // the start time of a synctest clock
	for _, c := range []struct {
		status   int
		headers  []string
		expected time.Duration
	}{
		{429, []string{"Retry-After", "8", "RateLimit", `"a";r=0;t=99`}, 8 * time.Second},
		{503, []string{"Retry-After", "Sat, 01 Jan 2000 01:00:08 GMT", "Date", "Sat, 01 Jan 2000 01:00:00 GMT"}, 8 * time.Second},
		{403, []string{"Retry-After", "8"}, 8 * time.Second},
		{429, []string{"Retry-After", "soon"}, time.Second},
		{429, []string{"X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "8"}, 8 * time.Second},
		{200, []string{"X-RateLimit-Remaining", "0", "X-RateLimit-Reset", fmt.Sprint(now + 8)}, 8 * time.Second},
		{200, []string{"X-RateLimit-Remaining", "0", "X-RateLimit-Reset", fmt.Sprint((now + 8) * 1000)}, 8 * time.Second},
		{200, []string{"RateLimit-Remaining", "0", "RateLimit-Reset", "8"}, 8 * time.Second},
		{200, []string{"RateLimit", `"a,\";r=0;t=99";r=5;t=50, "b";r=0;t=2`, "RateLimit", `"c"; r=0; t=8`}, 8 * time.Second},
		{200, []string{"RateLimit", `"a";r=1;t=8`}, 0},
		{200, []string{"RateLimit", `"a";r=NaN;t=8`, "X-RateLimit-Remaining", "-1", "Retry-After", "8"}, 0},
		{503, nil, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			server := newRefusingServer(1, c.status, c.headers...)
			transport := &httplimit.Transport{Base: server}
			for range 2 {
				if _, err := sendRequest(t.Context(), transport, "GET", "http://api/", nil); err != nil {
					t.Fatal(err)
				}
			}
			if actual := server.arrivals[1].Sub(server.arrivals[0]); actual < c.expected || actual > c.expected*5/4 {
				t.Errorf("%d %q: retry delay = %v, expected %v plus at most 25%% jitter", c.status, c.headers, actual, c.expected)
			}
		})
	}
}

func TestRetryDelaysAreJittered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		retryDelays := make(map[time.Duration]bool)
		for range 10 {
			server := newRefusingServer(1, 429, "Retry-After", "8")
			runWorkers(t, &httplimit.Transport{Base: server}, "http://api/", 1, 1)
			retryDelays[server.arrivals[1].Sub(server.arrivals[0])] = true
		}
		if len(retryDelays) < 5 {
			t.Errorf("retry delays of 10 clients = %v, expected at least 5 distinct values", retryDelays)
		}
	})
}

func TestOnlyIdempotentRequestsAreRetried(t *testing.T) {
	for _, c := range []struct {
		method, key              string
		body                     io.Reader
		refusalCount, retryCount int
		expected                 string
		sentCount                int
	}{
		{"GET", "", nil, 3, 0, "200", 4},
		{"GET", "", nil, 4, 0, "429", 4},
		{"GET", "", nil, 1, -1, "429", 1},
		{"PUT", "", strings.NewReader("text"), 2, 0, "200text", 3},
		{"PUT", "", io.MultiReader(strings.NewReader("stream")), 1, 0, "429stream", 1},
		{"POST", "", strings.NewReader("text"), 1, 0, "429text", 1},
		{"POST", "k", strings.NewReader("text"), 1, 0, "200text", 2},
	} {
		synctest.Test(t, func(t *testing.T) {
			server := newRefusingServer(c.refusalCount, 429)
			actual, err := sendRequest(t.Context(), &httplimit.Transport{Base: server, MaxRetries: c.retryCount}, c.method, "http://api/", c.body, "Idempotency-Key", c.key)
			if actual != c.expected || len(server.arrivals) != c.sentCount {
				t.Errorf("%+v: response = %q, error = %v, attempt count = %d", c, actual, err, len(server.arrivals))
			}
		})
	}
}

func TestRetryDelayBeyondMaxWaitFailsFast(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		transport, startTime := &httplimit.Transport{Base: newRefusingServer(1, 429, "Retry-After", "3600")}, time.Now()
		refusal, _ := sendRequest(t.Context(), transport, "GET", "http://api/", nil)
		for i := range 200 { // other hosts are not delayed, and do not evict the pacer
			runWorkers(t, transport, fmt.Sprint("http://host", i), 1, 1)
		}
		_, err := sendRequest(t.Context(), transport, "GET", "http://api/", nil)
		if refusal != "429" || !errors.Is(err, httplimit.ErrWaitTooLong) || time.Since(startTime) > 0 {
			t.Errorf("first response = %s, second error = %v, elapsed = %v; expected 429, ErrWaitTooLong and 0s", refusal, err, time.Since(startTime))
		}

		time.Sleep(59 * time.Minute)
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		if _, err := sendRequest(ctx, transport, "GET", "http://api/", nil); !errors.Is(err, context.Canceled) {
			t.Errorf("error after cancellation = %v, expected context.Canceled", err)
		}
	})
}

func TestServerWithoutLimitsIsNotPaced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const latency = 100 * time.Millisecond
		startTime := time.Now()
		runWorkers(t, &httplimit.Transport{Base: newSimulatedServer(http.HandlerFunc(writeHello), latency)}, "http://api/", 500, 500)
		if elapsed := time.Since(startTime); elapsed > 4*latency {
			t.Errorf("elapsed = %v, expected at most two round trips", elapsed)
		}
	})
}

func TestTransportsShareAnOutboundLimit(t *testing.T) {
	redis, server := redistest.Start(t), newRefusingServer(0, 0)
	for range 3 {
		store, err := redisstore.New(redis.URL(), redisstore.Options{Timeout: 30 * time.Second})
		requireNoError(t, err)
		defer store.Close()
		lim, err := weir.New(weir.TokenBucket(5, 24*time.Hour), weir.WithStore(store))
		requireNoError(t, err)
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		for range 3 {
			if _, err := sendRequest(ctx, &httplimit.Transport{Base: server, Limiter: lim}, "GET", "http://api/", nil); err != nil && !errors.Is(err, context.DeadlineExceeded) {
				t.Error(err)
			}
		}
	}
	if len(server.arrivals) != 5 {
		t.Errorf("three limiters sent %d requests, expected the shared limit of 5", len(server.arrivals))
	}
}
