package httpadapter

import (
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/frontend/grpcstatus"
	"github.com/weir/weir/internal/transport/httpheader"
)

const grpcStatusField = "Grpc-Status"

// An Observer passes an HTTP response to its admission. If a limit counts by status, it
// replaces the 200 of a gRPC or gRPC-Web response with the call's status. A call whose
// status is never received stays charged.
type Observer struct {
	admission      *engine.Admission
	countsByStatus bool
	// awaitsStatus is set while the status is expected in the trailers.
	awaitsStatus bool
	// isTruncated is set if the client's deadline caused the status.
	isTruncated bool
	deadline    time.Time // from grpc-timeout
	webTap      *webStatusTap
}

// NewObserver returns the observer of a request that has just been decided. The caller must
// call Observer.Finish instead of admission.Finish.
func NewObserver(admission *engine.Admission, requestHeader httpheader.Header) Observer {
	o := Observer{admission: admission}
	for i := range admission.Results {
		o.countsByStatus = o.countsByStatus || admission.Results[i].Match.Limit.Count != nil
	}
	if o.countsByStatus {
		if timeout, ok := grpcstatus.ParseTimeout(requestHeader.Get("Grpc-Timeout")); ok {
			o.deadline = time.Now().Add(timeout)
		}
	}
	return o
}

// ObserveHead is [engine.Admission.ObserveResponse] for an HTTP status and header.
func (o *Observer) ObserveHead(status int, h httpheader.Header) (tap io.Writer) {
	if !o.countsByStatus || status != http.StatusOK {
		return o.admission.ObserveResponse(status, h)
	}
	if code := h.Get(grpcStatusField); code != "" { // a trailers-only response
		return o.admission.ObserveResponse(o.convertCode(code), h)
	}
	subtype, isGRPC := strings.CutPrefix(strings.ToLower(h.Get("Content-Type")), "application/grpc")
	if !isGRPC {
		return o.admission.ObserveResponse(status, h)
	}
	o.awaitsStatus, tap = true, o.admission.ObserveResponse(0, h)
	if !strings.HasPrefix(subtype, "-web") {
		return tap
	}
	if o.webTap = newWebStatusTap(h, strings.HasPrefix(subtype, "-web-text")); tap != nil {
		return io.MultiWriter(tap, o.webTap)
	}
	return o.webTap
}

// convertCode returns the HTTP status for a grpc-status value. It returns 0 for a
// failure after the client's deadline; otherwise a short deadline would get a refund.
func (o *Observer) convertCode(code string) int {
	status := grpcstatus.ToHTTP(grpcstatus.ParseCode(code))
	if o.isTruncated = status != http.StatusOK && !o.deadline.IsZero() && !time.Now().Before(o.deadline); o.isTruncated {
		return 0
	}
	return status
}

// AwaitsStatus reports whether Settle needs the response's trailers.
func (o *Observer) AwaitsStatus() bool { return o.awaitsStatus }

// Settle settles a complete response. Afterwards the tap must not be used.
func (o *Observer) Settle(trailers httpheader.Header) {
	if o.readTrailerFrame(); o.awaitsStatus {
		o.setTrailerStatus(trailers.Get(grpcStatusField))
	}
	o.settleUnlessPending()
}

func (o *Observer) settleUnlessPending() {
	if !o.awaitsStatus && !o.isTruncated {
		o.admission.Settle()
	}
}

func (o *Observer) setTrailerStatus(code string) {
	if code != "" {
		o.awaitsStatus = false
		o.admission.SetStatus(o.convertCode(code))
	}
}

func (o *Observer) readTrailerFrame() {
	if o.webTap != nil {
		o.setTrailerStatus(o.webTap.findStatus())
		o.webTap = nil
	}
}

// Finish finishes the admission. Unless Settle was called, the response counts as
// truncated.
func (o *Observer) Finish() {
	if o.webTap != nil { // a client may disconnect as soon as it has the trailer frame
		o.readTrailerFrame()
		o.settleUnlessPending()
	}
	o.admission.Finish()
	*o = Observer{}
}
