package httplimit_test

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/policy"
)

func newLimitedHandler(t *testing.T, limit string, next http.HandlerFunc, opts ...httplimit.Option) http.Handler {
	t.Helper()
	p, err := policy.Parse("weir.yaml", []byte("limits: {api: {"+limit+"}}"))
	requireNoError(t, err)
	lim, err := weir.New()
	requireNoError(t, err)
	return httplimit.New(p, lim, opts...)(next)
}

func requireNoError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func recordResponse(h http.Handler, r *http.Request) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	h.ServeHTTP(w, r)
	return w
}

func sendGet(h http.Handler, target string) *httptest.ResponseRecorder {
	return recordResponse(h, httptest.NewRequest(http.MethodGet, target, nil))
}

func TestPerClientCountsEachAddress(t *testing.T) {
	limit, err := httplimit.PerClient(weir.TokenBucket(1, time.Hour))
	requireNoError(t, err)
	for _, c := range []struct {
		peer     string
		expected int
	}{
		{"192.0.2.1:1000", 200}, {"192.0.2.1:2000", 429}, {"[::ffff:c000:201]:1", 429}, {"192.0.2.1", 429}, {"192.0.2.2:1000", 200},
	} {
		r := httptest.NewRequest(http.MethodGet, "/", nil)
		r.RemoteAddr = c.peer
		testutil.AssertEqual(t, c.peer, recordResponse(limit(http.HandlerFunc(writeHello)), r).Code, c.expected)
	}
}

func TestPerClientRejectsAnInvalidLimit(t *testing.T) {
	_, err := httplimit.PerClient(weir.TokenBucket(1, -time.Second))
	testutil.AssertEqual(t, "PerClient returned an error", err != nil, true)
}

func TestHeadersAreSetOnceForEveryWriteMethod(t *testing.T) {
	for name, handler := range map[string]http.HandlerFunc{
		"no write":    func(http.ResponseWriter, *http.Request) {},
		"Write":       writeHello,
		"WriteHeader": func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusTeapot) },
		"Flush":       func(w http.ResponseWriter, r *http.Request) { w.(http.Flusher).Flush(); writeHello(w, r) },
		"103 first":   func(w http.ResponseWriter, r *http.Request) { w.WriteHeader(http.StatusEarlyHints); writeHello(w, r) },
		"SetWriteDeadline": func(w http.ResponseWriter, _ *http.Request) {
			testutil.AssertEqual(t, "SetWriteDeadline", http.NewResponseController(w).SetWriteDeadline(time.Time{}), nil)
		},
		"Hijack": func(w http.ResponseWriter, _ *http.Request) {
			conn, _, err := w.(http.Hijacker).Hijack()
			testutil.AssertEqual(t, "Hijack", err, nil)
			defer conn.Close()
			_ = (&http.Response{ProtoMajor: 1, ProtoMinor: 1, StatusCode: http.StatusOK, Header: w.Header()}).Write(conn)
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := httptest.NewServer(newLimitedHandler(t, "rate: 5/h", handler))
			defer s.Close()
			res, err := s.Client().Get(s.URL)
			requireNoError(t, err)
			defer res.Body.Close()
			testutil.AssertEqual(t, "remaining", fmt.Sprint(res.Header.Values("X-RateLimit-Remaining")), "[4]")
			testutil.AssertEqual(t, "RateLimit lines", len(res.Header.Values("RateLimit")), 1)
		})
	}
}

func TestRefusalFollowsOnExceeded(t *testing.T) {
	h := newLimitedHandler(t, `rate: 0, on_exceeded: {status_code: 403, response_body: "no {{limit}}"}`, func(http.ResponseWriter, *http.Request) {
		t.Error("a refused request reached the handler")
	})
	w := sendGet(h, "/")
	testutil.AssertEqual(t, "refusal", fmt.Sprintf("%d %s, %s", w.Code, w.Body, w.Header().Get("Cache-Control")), "403 no api, no-store")
}

func TestHandlerReceivesBodyAfterLimitReadsIt(t *testing.T) {
	h := newLimitedHandler(t, "rate: 1/h, key: body.user", func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) })
	sendPost := func(body string) *httptest.ResponseRecorder {
		r := httptest.NewRequest(http.MethodPost, "/", strings.NewReader(body))
		r.Header.Set("Content-Type", "application/json")
		return recordResponse(h, r)
	}
	testutil.AssertEqual(t, "echoed body", sendPost(`{"user":"a"}`).Body.String(), `{"user":"a"}`)
	testutil.AssertEqual(t, "status for the same user", sendPost(`{"user":"a"}`).Code, 429)
	testutil.AssertEqual(t, "status for another user", sendPost(`{"user":"b"}`).Code, 200)
}

func TestCostIsSettledFromTheHandlersBody(t *testing.T) {
	h := newLimitedHandler(t, "rate: 1000000/365d, algorithm: fixed_window, cost: {reserve: 1, settle: response.body.used}", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, `{"used":`)
		fmt.Fprint(w, r.URL.RawQuery, "}")
	})
	sendGet(h, "/?1000000")
	testutil.WaitUntil(t, "the settlement", func() bool { return sendGet(h, "/?0").Code == http.StatusTooManyRequests })
}

func TestSlotIsReleasedWhenTheHandlerPanics(t *testing.T) {
	var h http.Handler
	h = newLimitedHandler(t, "concurrent: 1", func(_ http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/panic" {
			testutil.AssertEqual(t, "status while the slot is held", sendGet(h, "/").Code, 429)
			panic("boom")
		}
	})
	func() {
		defer func() { testutil.AssertEqual(t, "the panic", recover(), "boom") }()
		sendGet(h, "/panic")
	}()
	testutil.WaitUntil(t, "the slot to be released", func() bool { return sendGet(h, "/").Code == http.StatusOK })
}

func TestDelayEndsWithTheRequestsContext(t *testing.T) {
	h := newLimitedHandler(t, "rate: 1/min, on_exceeded: {delay: 1m}", writeHello)
	testutil.AssertEqual(t, "status of the first request", sendGet(h, "/").Code, 200)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	testutil.AssertEqual(t, "status of the second request", recordResponse(h, httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil)).Code, 503)
}

func TestRequestCancelledDuringItsDelayIsRefundedItsReservation(t *testing.T) {
	h := newLimitedHandler(t, "rate: 1/h, count: {status: [200]}, on_exceeded: {delay: 1h}", writeHello)
	testutil.AssertEqual(t, "status of the first request", sendGet(h, "/").Code, 200)
	// Without the refund, the third request would need a delay of 2h and be refused with 429.
	for range 2 {
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		defer cancel()
		testutil.AssertEqual(t, "status of a delayed request", recordResponse(h, httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil)).Code, 503)
	}
}

func TestWithLogger(t *testing.T) {
	var log strings.Builder
	r := httptest.NewRequest(http.MethodGet, "/", nil)
	r.Header.Set("X-Forwarded-For", "203.0.113.7")
	recordResponse(newLimitedHandler(t, "rate: 1/h", writeHello, httplimit.WithLogger(slog.New(slog.NewTextHandler(&log, nil)))), r)
	testutil.AssertEqual(t, "the log has an untrusted proxy warning", strings.Contains(log.String(), "X-Forwarded-For"), true)
}
