package httplimit

import (
	"cmp"
	"errors"
	"maps"
	"math/rand/v2"
	"net/http"
	"sync"
	"time"

	"github.com/weir/weir"
)

// ErrWaitTooLong is returned by a [Transport] for a request that it did not send,
// because the server requires a longer wait than MaxWait or the deadline allows.
var ErrWaitTooLong = errors.New("httplimit: the server's rate limit delay exceeds MaxWait or the request's deadline")

const (
	defaultRetries = 3
	defaultMaxWait = 5 * time.Minute
)

// Transport is an [http.RoundTripper] that obeys a server's rate limit headers. The
// zero Transport is ready to use, and is safe for concurrent use.
//
// It keeps the requests in flight within the remaining count that the server reports,
// and at 0 it waits for the reset. After a Retry-After it delays every request of that
// key for that long, plus up to 25% jitter.
//
// A request that receives 429, or 503 with Retry-After, is retried if its method is
// idempotent or it has an Idempotency-Key, and its body can be read again. Otherwise,
// or after MaxRetries, RoundTrip returns that response.
type Transport struct {
	// Base sends the requests. The default is [http.DefaultTransport].
	Base http.RoundTripper
	// Key identifies the server quota that a request uses. The default is the URL's host.
	Key func(*http.Request) string
	// Limiter, if set, has its Wait method called with the request's key before each
	// attempt. With a Redis store, it enforces one outbound limit across processes.
	Limiter *weir.Limiter
	// MaxRetries is the maximum number of retries: 3 if it is 0, and none if it is
	// negative.
	MaxRetries int
	// MaxWait is the longest delay that the transport waits for. The default is five
	// minutes.
	MaxWait time.Duration

	mu             sync.Mutex
	pacers         map[string]*pacer
	sweepThreshold int // len(pacers) at which idle pacers are next deleted
}

// RoundTrip implements [http.RoundTripper].
func (t *Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	key := req.URL.Host
	if t.Key != nil {
		key = t.Key(req)
	}
	p := t.acquirePacer(key)
	defer p.refCount.Add(-1)
	for attempt := 0; ; attempt++ {
		resp, retryDelay, err := t.sendAttempt(req, key, p, attempt)
		if err != nil || !isRetryable(resp) || attempt >= cmp.Or(t.MaxRetries, defaultRetries) || !t.canWait(req, retryDelay) {
			return resp, err
		}
		if req = cloneForRetry(req); req == nil {
			return resp, nil
		}
		_ = resp.Body.Close() // net/http drains the body, so that the connection is reused
	}
}

// sendAttempt sends req once, under a permit, and returns the delay that the server requires.
func (t *Transport) sendAttempt(req *http.Request, key string, p *pacer, attempt int) (*http.Response, time.Duration, error) {
	permit, err := p.acquirePermit(req.Context(), func(retryDelay time.Duration) bool { return t.canWait(req, retryDelay) })
	if err == nil {
		defer p.releasePermit(&permit)
		if t.Limiter != nil {
			_, err = t.Limiter.Wait(req.Context(), key)
		}
	}
	if err != nil {
		if req.Body != nil {
			_ = req.Body.Close()
		}
		return nil, 0, err
	}
	resp, err := t.base().RoundTrip(req)
	if err != nil {
		return nil, 0, err
	}
	permit.info = parseRateLimitInfo(resp, attempt)
	if retryDelay := permit.info.retryDelay; retryDelay > 0 {
		permit.info.retryDelay += rand.N(min(retryDelay/4, 10*time.Second) + 1)
	}
	return resp, permit.info.retryDelay, nil
}

func (t *Transport) base() http.RoundTripper {
	if t.Base == nil {
		return http.DefaultTransport
	}
	return t.Base
}

// CloseIdleConnections forwards [http.Client.CloseIdleConnections] to Base.
func (t *Transport) CloseIdleConnections() {
	(&http.Client{Transport: t.base()}).CloseIdleConnections()
}

func (t *Transport) canWait(req *http.Request, retryDelay time.Duration) bool {
	deadline, hasDeadline := req.Context().Deadline()
	return retryDelay <= cmp.Or(t.MaxWait, defaultMaxWait) && (!hasDeadline || retryDelay < time.Until(deadline))
}

// acquirePacer returns key's pacer, and increments its refCount.
func (t *Transport) acquirePacer(key string) *pacer {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.pacers == nil {
		t.pacers = make(map[string]*pacer)
	}
	if t.pacers[key] == nil {
		if len(t.pacers) >= t.sweepThreshold {
			maps.DeleteFunc(t.pacers, func(_ string, p *pacer) bool { return p.isIdle() })
			t.sweepThreshold = 2*len(t.pacers) + 64
		}
		t.pacers[key] = new(pacer)
	}
	t.pacers[key].refCount.Add(1)
	return t.pacers[key]
}

func isRetryable(resp *http.Response) bool {
	return resp.StatusCode == http.StatusTooManyRequests ||
		resp.StatusCode == http.StatusServiceUnavailable && resp.Header.Get("Retry-After") != ""
}

// cloneForRetry returns req with an unread body, or nil if a retry is not safe.
func cloneForRetry(req *http.Request) *http.Request {
	switch req.Method {
	case "", http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace, http.MethodPut, http.MethodDelete:
	default:
		if req.Header.Get("Idempotency-Key") == "" && req.Header.Get("X-Idempotency-Key") == "" {
			return nil
		}
	}
	if req.Body == nil || req.Body == http.NoBody {
		return req
	}
	if req.GetBody == nil {
		return nil
	}
	body, err := req.GetBody()
	if err != nil {
		return nil
	}
	clone := *req
	clone.Body = body
	return &clone
}
