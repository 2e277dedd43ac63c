package httpadapter

import (
	"net/http"
	"strconv"

	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/transport/httpheader"
)

// A LocalResponse is a response that Weir generates instead of an upstream or a handler.
type LocalResponse struct {
	Status int
	Body   []byte
	// Admission is nil if the request was rejected before it was decided.
	Admission *engine.Admission
	// Policy supplies the CORS origins if Admission is nil. Policy may also be nil.
	Policy *policy.Policy
}

// A LocalRequest holds the request fields that determine the format of a LocalResponse.
type LocalRequest struct {
	Method string
	// Query, without its question mark, identifies a Connect GET call.
	Query string
	// Header is nil if the request could not be parsed.
	Header  httpheader.Header
	IsHTTP2 bool
}

// NewLocalRequest returns the LocalRequest of r.
func NewLocalRequest(r *http.Request) LocalRequest {
	return LocalRequest{Method: r.Method, Query: r.URL.RawQuery, Header: r.Header, IsHTTP2: r.ProtoMajor == 2}
}

// Format returns the status and body to send in the protocol of req, and completes header,
// which has the admission's fields. The values in header may alias req's strings. The caller
// adds Content-Length, unless req is gRPC or the status is 204.
func (r LocalResponse) Format(req LocalRequest, header httpheader.Header) (status int, body []byte) {
	if req.Header != nil {
		if r.Status, r.Body = r.ApplyCORS(req, header); r.Status == http.StatusNoContent {
			return r.Status, nil
		}
		if protocol := req.detectProtocol(); protocol != protocolHTTP && (r.Status >= http.StatusBadRequest || r.isRefusal()) {
			return r.formatRPCError(protocol, req, header)
		}
	}
	if header.Get("Content-Type") == "" {
		header.Set("Content-Type", "application/json")
	}
	return r.Status, r.Body
}

// isAdmissionResponse reports whether r is the engine's response, and not a later failure.
func (r LocalResponse) isAdmissionResponse() bool {
	return r.Admission != nil && r.Admission.Status == r.Status
}

// isRefusal reports whether a limit refused the request.
func (r LocalResponse) isRefusal() bool {
	return r.isAdmissionResponse() && r.Admission.RefusedBy != ""
}

// Send formats r for req and writes it to w, whose header has the admission's fields. It
// returns the number of body bytes sent.
func (r LocalResponse) Send(w http.ResponseWriter, req *http.Request) int64 {
	localRequest := NewLocalRequest(req)
	status, body := r.Format(localRequest, w.Header())
	if !localRequest.IsGRPC() && status != http.StatusNoContent {
		w.Header().Set("Content-Length", strconv.Itoa(len(body)))
	}
	w.WriteHeader(status)
	if req.Method == http.MethodHead || len(body) == 0 {
		return 0
	}
	n, _ := w.Write(body) // fails only if the client has disconnected
	return int64(n)
}
