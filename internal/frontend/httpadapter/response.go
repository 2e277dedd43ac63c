package httpadapter

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"

	"github.com/weir/weir/internal/engine"
)

// Response is the [http.ResponseWriter] of a request that has an admission. It passes
// the response to the admission for settlement, and adds the admission's headers.
type Response struct {
	w              http.ResponseWriter
	admission      *engine.Admission
	observer       Observer
	tap            io.Writer // receives a copy of the body, if a cost or a status is read from it
	status         int
	bytesSent      int64
	declaredLength int64 // Content-Length, until that many bytes have been written
	writeFailed    bool
	handlerContext context.Context // set by Serve
	// tappedAfterTruncation invalidates the body's end marker: a handler that aborts may still
	// write the marker.
	tappedAfterTruncation bool
}

// NewResponse wraps w, the writer of req. The caller must defer Finish.
func NewResponse(w http.ResponseWriter, req *http.Request, admission *engine.Admission) *Response {
	return &Response{w: w, admission: admission, observer: NewObserver(admission, req.Header)}
}

// Serve calls h with r as its ResponseWriter, and settles the response if it is complete.
func (r *Response) Serve(h http.Handler, req *http.Request) {
	r.handlerContext = req.Context()
	if r.admission.IsTimed() && req.Body != nil && req.Body != http.NoBody {
		body := &timedBody{ReadCloser: req.Body, admission: r.admission}
		req.Body = body
		defer body.detachAdmission()
	}
	h.ServeHTTP(r, req)
	if r.status == 0 {
		if r.deferToErrorHandler() {
			return
		}
		r.beginResponse(getRecordedStatus(r.w))
	}
	// A handler that stops early returns normally, so only declaredLength and isTruncated detect
	// an incomplete response.
	isBelowDeclaredLength := r.declaredLength > 0 && req.Method != http.MethodHead && r.status != http.StatusNotModified
	if !isBelowDeclaredLength && !r.isTruncated() {
		r.Settle()
	}
}

// deferToErrorHandler reports whether the settlement now waits for echo, which writes a
// handler's error after all middleware has returned.
func (r *Response) deferToErrorHandler() bool {
	if !r.observer.countsByStatus || r.isClientDisconnected() {
		return false
	}
	echo, found := findEchoResponse(r.w)
	if !found {
		return false
	}
	admission := r.admission
	admission.ObserveResponse(0, r.Header())
	admission.WriteHeaders(r.Header())
	r.status, r.admission = http.StatusOK, nil
	echo.awaitStatus(r.handlerContext, func(status int) {
		admission.SetStatus(status)
		admission.Settle()
		admission.Finish()
	})
	return true
}

func (r *Response) isTruncated() bool {
	return r.writeFailed || r.handlerContext != nil && r.handlerContext.Err() != nil
}

func (r *Response) isClientDisconnected() bool {
	return r.handlerContext != nil && errors.Is(r.handlerContext.Err(), context.Canceled)
}

// Settle settles a response that is complete, and whose trailers are in the header map.
func (r *Response) Settle() {
	trailers := r.Header()
	if r.observer.AwaitsStatus() {
		for name, values := range r.Header() { // names with this prefix are not canonicalized
			if strings.EqualFold(name, http.TrailerPrefix+grpcStatusField) {
				trailers = http.Header{grpcStatusField: values}
			}
		}
	}
	r.tap, r.declaredLength = nil, 0
	r.observer.Settle(trailers)
}

// Refuse sends the admission's refusal.
func (r *Response) Refuse(req *http.Request) {
	r.writeLocalResponse(req, r.admission.Status, r.admission.Body)
}

// FormatStatusBody returns the generic body for a status that Weir generates.
func FormatStatusBody(status int) []byte {
	if status < http.StatusBadRequest {
		return nil
	}
	return []byte(`{"error":"` + http.StatusText(status) + `"}`)
}

// writeLocalResponse sends a response that Weir generates, without observing it.
func (r *Response) writeLocalResponse(req *http.Request, status int, body []byte) {
	r.status = status
	r.admission.WriteHeaders(r.Header())
	r.bytesSent = LocalResponse{Status: status, Body: body, Admission: r.admission}.Send(r.w, req)
}

// Finish finishes the admission. Unless it was settled, the response counts as truncated.
func (r *Response) Finish() {
	// A goroutine that outlives its handler must not use the pooled admission.
	if r.status == 0 {
		r.status = http.StatusInternalServerError
	}
	r.tap, r.declaredLength = nil, 0
	if r.tappedAfterTruncation {
		r.admission.ObserveFailure(0, true)
	}
	if r.admission != nil { // nil after deferToErrorHandler
		r.observer.Finish()
	}
}

// Status returns the status of the final response, or 0 before it begins.
func (r *Response) Status() int { return r.status }

// Header returns the header map of the wrapped writer.
func (r *Response) Header() http.Header { return r.w.Header() }

// WriteHeader sends a 1xx response unchanged, and a final response with the admission's headers.
func (r *Response) WriteHeader(status int) {
	if status >= http.StatusOK || status == http.StatusSwitchingProtocols {
		r.beginResponse(status)
	}
	r.w.WriteHeader(status)
}

func (r *Response) Write(p []byte) (int, error) {
	r.beginResponse(http.StatusOK)
	if r.tap != nil {
		_, _ = r.tap.Write(p) // Tap.Write never returns an error
		r.tappedAfterTruncation = r.isTruncated()
	}
	if r.declaredLength > 0 && r.bytesSent+int64(len(p)) >= r.declaredLength { // the client may send its next request before the handler returns
		r.Settle() // a gRPC call stays unsettled until it has a status
	}
	n, err := r.w.Write(p)
	r.bytesSent, r.writeFailed = r.bytesSent+int64(n), r.writeFailed || err != nil && !errors.Is(err, http.ErrBodyNotAllowed)
	return n, err
}

// Flush implements [http.Flusher].
func (r *Response) Flush() { _ = r.FlushError() }

// FlushError is Flush for [http.ResponseController].
func (r *Response) FlushError() error {
	r.beginResponse(http.StatusOK)
	err := http.NewResponseController(r.w).Flush()
	r.writeFailed = r.writeFailed || err != nil && !errors.Is(err, http.ErrNotSupported)
	return err
}

// Hijack implements [http.Hijacker]. Writes to the connection cannot be observed, so
// reservations stay charged. The admission's headers are added to the header map, for
// a handler that sends it.
func (r *Response) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, rw, err := http.NewResponseController(r.w).Hijack()
	if err == nil && r.status == 0 {
		r.status = http.StatusSwitchingProtocols
		r.admission.ObserveFirstByte()
		r.admission.WriteHeaders(r.Header())
	}
	return conn, rw, err
}

// Unwrap lets [http.ResponseController] reach the wrapped writer.
func (r *Response) Unwrap() http.ResponseWriter { return r.w }

func (r *Response) beginResponse(status int) {
	if r.status != 0 {
		return
	}
	r.status = status
	if declaredLength := r.Header().Get("Content-Length"); declaredLength != "" {
		r.declaredLength, _ = strconv.ParseInt(declaredLength, 10, 64)
	}
	if r.admission.IsTimed() && r.isTruncated() {
		r.admission.ObserveAbandonment()
	}
	if r.observer.countsByStatus && r.isClientDisconnected() {
		status = 0 // the disconnect may have caused the status, which must not trigger a refund
	}
	r.tap = r.observer.ObserveHead(status, r.Header())
	r.admission.WriteHeaders(r.Header())
}
