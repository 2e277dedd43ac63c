package main_test

import (
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/weir/weir/internal/testutil"
)

var (
	http1Client = newClient((*http.Protocols).SetHTTP1)
	http2Client = newClient((*http.Protocols).SetUnencryptedHTTP2)
)

func newClient(enableProtocol func(*http.Protocols, bool)) *http.Client {
	transport := &http.Transport{Protocols: new(http.Protocols), MaxIdleConnsPerHost: 64}
	enableProtocol(transport.Protocols, true)
	return &http.Client{Transport: transport, Timeout: 2 * testutil.WaitTimeout}
}

// An httpResult is a response. If the request failed, status is 0 and body is the error text.
type httpResult struct {
	status int
	header http.Header
	body   string
}

// sendRequest may be called from any goroutine. header alternates names and values.
func sendRequest(t *testing.T, client *http.Client, method, url, body string, header ...string) httpResult {
	request, err := http.NewRequestWithContext(t.Context(), method, url, strings.NewReader(body))
	if err != nil {
		return httpResult{body: err.Error()}
	}
	for i := 0; i < len(header); i += 2 {
		request.Header.Add(header[i], header[i+1])
	}
	response, err := client.Do(request)
	if err != nil {
		return httpResult{body: err.Error()}
	}
	defer response.Body.Close()
	content, err := io.ReadAll(response.Body)
	if err != nil {
		return httpResult{body: err.Error()}
	}
	return httpResult{response.StatusCode, response.Header, string(content)}
}

// statusCounts counts responses by status code.
type statusCounts map[int]int

func (s statusCounts) assertEqual(t *testing.T, expected statusCounts) {
	t.Helper()
	if !maps.Equal(s, expected) {
		t.Errorf("responses by status: actual %v, expected %v", s, expected)
	}
}

// sendConcurrently calls request requestCount times, with at most 50 calls in flight.
func sendConcurrently(requestCount int, request func(i int) httpResult) statusCounts {
	indexes, results := make(chan int, requestCount), make(chan int)
	for i := range requestCount {
		indexes <- i
	}
	close(indexes)
	for range min(requestCount, 50) {
		go func() {
			for i := range indexes {
				results <- request(i).status
			}
		}()
	}
	counts := make(statusCounts)
	for range requestCount {
		counts[<-results]++
	}
	return counts
}

// A backend is an upstream that responds with its name. It blocks a request that has an
// X-Block header until barrier is released, and returns 401 for /login unless the body
// is "password=right".
type backend struct {
	url                        string
	requestCount, blockedCount atomic.Int64
	barrier                    atomic.Pointer[sync.WaitGroup]
}

func startBackend(t *testing.T, name string) *backend {
	b := new(backend)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		b.requestCount.Add(1)
		body, _ := io.ReadAll(r.Body)
		if r.Header.Get("X-Block") != "" {
			barrier := b.barrier.Load()
			b.blockedCount.Add(1)
			barrier.Wait()
		}
		switch {
		case r.URL.Path == "/login" && string(body) != "password=right":
			w.WriteHeader(http.StatusUnauthorized)
		case r.URL.Path == "/v1/messages": // echoes the body, so the request sets the reported usage
			w.Header().Set("Content-Type", "application/json")
			_, _ = w.Write(body)
		default:
			_, _ = io.WriteString(w, name)
		}
	}))
	t.Cleanup(server.Close)
	b.url = server.URL
	return b
}

// blockRequests starts requestCount calls of request, which must send X-Block, and
// returns when all are blocked in the backend.
func (b *backend) blockRequests(t *testing.T, requestCount int, request func(i int) httpResult) (releaseRequests func() statusCounts) {
	t.Helper()
	barrier, results := new(sync.WaitGroup), make(chan int, requestCount)
	barrier.Add(1)
	b.barrier.Store(barrier)
	b.blockedCount.Store(0)
	for i := range requestCount {
		go func() { results <- request(i).status }()
	}
	releaseBarrier := sync.OnceFunc(barrier.Done)
	t.Cleanup(releaseBarrier)
	testutil.WaitUntil(t, "the requests to reach the backend", func() bool { return b.blockedCount.Load() == int64(requestCount) })
	return func() statusCounts {
		releaseBarrier()
		return sendConcurrently(requestCount, func(int) httpResult { return httpResult{status: <-results} })
	}
}
