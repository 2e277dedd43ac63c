package httplimit_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"testing"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/blockingstore"
	"github.com/weir/weir/internal/testutil/grpcresponse"
	"github.com/weir/weir/policy"
)

// A testHandler calls disconnect to cancel its request's context.
type testHandler func(w http.ResponseWriter, disconnect func())

// measureCharge returns the net units charged for one request to handler under limitFields.
func measureCharge(t *testing.T, limitFields string, w http.ResponseWriter, handler testHandler) int {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	h := newLimitedHandler(t, "rate: 100000/365d, algorithm: sliding_window_log, headers: true, "+limitFields, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/probe" {
			handler(w, cancel)
		}
	})
	getRemaining := func() int {
		return testutil.Must(strconv.Atoi(sendGet(h, "/probe").Header().Get("X-RateLimit-Remaining")))
	}
	first, second := getRemaining(), getRemaining()
	func() {
		defer func() {
			if p := recover(); p != nil {
				testutil.AssertEqual[any](t, "the panic", p, http.ErrAbortHandler)
			}
		}()
		h.ServeHTTP(w, httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil))
	}()
	return second - getRemaining() - (first - second)
}

type failingWriter struct{ http.ResponseWriter }

func (failingWriter) Write([]byte) (int, error) { return 0, io.ErrClosedPipe }

func TestTruncatedResponseIsChargedAtLeastItsReservation(t *testing.T) {
	const cost = "cost: {reserve: 4000, settle: response.body.usage}"
	writeEvent := func(w http.ResponseWriter, data string) {
		w.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprint(w, "data: ", data, "\n\n")
	}
	const initialUsageJSON = `{"usage":1}`
	for name, c := range map[string]struct {
		expected int
		handler  testHandler
	}{
		"complete":   {1, func(w http.ResponseWriter, _ func()) { writeEvent(w, initialUsageJSON) }},
		"disconnect": {4000, func(w http.ResponseWriter, disconnect func()) { writeEvent(w, initialUsageJSON); disconnect() }},
		"panic":      {4000, func(w http.ResponseWriter, _ func()) { writeEvent(w, initialUsageJSON); panic(http.ErrAbortHandler) }},
		"short body": {4000, func(w http.ResponseWriter, _ func()) {
			w.Header().Set("Content-Length", "99")
			writeEvent(w, initialUsageJSON)
		}},
		"disconnect before a higher usage": {5000, func(w http.ResponseWriter, disconnect func()) {
			disconnect()
			writeEvent(w, `{"usage":5000}`)
		}},
		"disconnect after the final event": {1, func(w http.ResponseWriter, disconnect func()) {
			writeEvent(w, initialUsageJSON)
			writeEvent(w, "[DONE]")
			disconnect()
		}},
		"disconnect before the final event": {4000, func(w http.ResponseWriter, disconnect func()) {
			writeEvent(w, initialUsageJSON)
			disconnect()
			writeEvent(w, "[DONE]")
		}},
	} {
		testutil.AssertEqual(t, name, measureCharge(t, cost, httptest.NewRecorder(), c.handler), c.expected)
	}
	testutil.AssertEqual(t, "write error", measureCharge(t, cost, failingWriter{httptest.NewRecorder()}, func(w http.ResponseWriter, _ func()) { writeEvent(w, initialUsageJSON) }), 4000)
}

func TestCountMatchesGRPCStatusInEveryForm(t *testing.T) {
	statusByCode := []int{200, 499, 500, 400, 504, 404, 409, 403, 429, 400, 409, 400, 501, 500, 503, 500, 401}
	for form, writeResponse := range grpcresponse.Writers {
		for code, status := range statusByCode {
			for field, expected := range map[string]int{"status": 1, "except": 0} {
				count := fmt.Sprintf("count: {%s: %d}", field, status)
				charge := measureCharge(t, count, httptest.NewRecorder(), func(w http.ResponseWriter, _ func()) { writeResponse(w, strconv.Itoa(code)) })
				testutil.AssertEqual(t, fmt.Sprint(form, ", code ", code, ", ", count), charge, expected)
			}
		}
	}
}

func TestDisconnectDoesNotRefundCountedRequest(t *testing.T) {
	handlers := map[string]testHandler{
		"no response": func(_ http.ResponseWriter, disconnect func()) { disconnect() },
		"500": func(w http.ResponseWriter, disconnect func()) {
			disconnect()
			w.WriteHeader(http.StatusInternalServerError)
		},
		"CANCELLED in a trailer frame": func(w http.ResponseWriter, disconnect func()) {
			w.Header().Set("Content-Type", "application/grpc-web")
			w.WriteHeader(http.StatusOK)
			disconnect()
			fmt.Fprint(w, "\x80\x00\x00\x00\x0dgrpc-status:1")
		},
	}
	for name, handler := range handlers {
		testutil.AssertEqual(t, name, measureCharge(t, "count: {status: 401}", httptest.NewRecorder(), handler), 1)
	}
}

func TestHandlerWithoutWriteCountsAsStatus200(t *testing.T) {
	for count, expected := range map[string]int{"count: {status: 200}": 1, "count: {status: 401}": 0} {
		testutil.AssertEqual(t, count, measureCharge(t, count, httptest.NewRecorder(), func(http.ResponseWriter, func()) {}), expected)
	}
}

func TestSlotIsReleasedIfClientCancelsDuringStoreCall(t *testing.T) {
	for _, isIncomplete := range []bool{false, true} {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		store := blockingstore.New(isIncomplete, cancel)
		limit := httplimit.New(testutil.Must(policy.Parse("weir.yaml", []byte("limits: {slots: {concurrent: 1}}"))), testutil.Must(weir.New(weir.WithStore(store))))
		h := limit(http.HandlerFunc(writeHello))
		recordResponse(h, httptest.NewRequestWithContext(ctx, http.MethodGet, "/", nil))
		store.WaitForRelease(t)
		testutil.AssertEqual(t, "status of the next request", sendGet(h, "/").Code, 200)
	}
}
