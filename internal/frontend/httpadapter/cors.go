package httpadapter

import (
	"net/http"
	"slices"
	"strings"

	"github.com/weir/weir/internal/transport/httpheader"
)

const (
	allowOriginField = "Access-Control-Allow-Origin"
	// exposedFields lists each name, because browsers ignore "*" in the response to a
	// credentialed request.
	exposedFields = "Retry-After, retry-after-ms, x-should-retry, RateLimit, RateLimit-Policy, " +
		"X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset, Grpc-Status, Grpc-Message"
)

// ApplyCORS is the part of Format that lets a page on another origin read r. It adds fields
// to header, and changes the status and body only if req is a preflight.
//
// An origin in cors.origins may read every local response, with credentials. Any other
// origin may read only a refusal, and its preflight is never approved, since that would
// override the upstream's CORS policy.
func (r LocalResponse) ApplyCORS(req LocalRequest, header httpheader.Header) (status int, body []byte) {
	origins, origin := r.getCORSOrigins(), req.Header.Get("Origin")
	isPublic := r.isRefusal() || r.isAdmissionResponse() && r.Status == http.StatusServiceUnavailable
	if (isPublic || len(origins) > 0) && (origin != "" || header.Get("Cache-Control") != "no-store") {
		header.Add("Vary", "Origin")
	}
	if origin == "" {
		return r.Status, r.Body
	}
	isPreflight := req.Method == http.MethodOptions && req.Header.Get("Access-Control-Request-Method") != ""
	switch {
	case slices.Contains(origins, origin):
		header.Set(allowOriginField, origin)
		header.Set("Access-Control-Allow-Credentials", "true")
		if isPreflight && r.isRefusal() {
			approvePreflight(req.Header, header)
			return http.StatusNoContent, nil
		}
	case !isPublic:
		return r.Status, r.Body
	case header.Get(allowOriginField) == "": // on_exceeded.headers or outer middleware may have set it
		header.Set(allowOriginField, "*")
	}
	header.Add("Access-Control-Expose-Headers", r.listExposedFields())
	if isPreflight && r.Status < http.StatusMultipleChoices { // a 2xx status_code would approve the preflight
		return http.StatusTooManyRequests, r.Body
	}
	return r.Status, r.Body
}

func (r LocalResponse) getCORSOrigins() []string {
	switch {
	case r.Admission != nil:
		return r.Admission.Policy().CORSOrigins
	case r.Policy != nil:
		return r.Policy.CORSOrigins
	}
	return nil
}

// listExposedFields returns exposedFields and the names in on_exceeded.headers.
func (r LocalResponse) listExposedFields() string {
	if !r.isRefusal() || len(r.Admission.RefusingLimit().Refusal.Headers) == 0 {
		return exposedFields
	}
	names := []string{exposedFields}
	for _, field := range r.Admission.RefusingLimit().Refusal.Headers {
		names = append(names, field.Name)
	}
	return strings.Join(names, ", ")
}

// approvePreflight converts a refusal's header to the header of a successful preflight. A
// browser does not expose a failed preflight to the page; after a successful one it sends
// the actual request, which is decided normally. Without Access-Control-Max-Age, the browser
// caches the approval for 5 seconds.
func approvePreflight(requestHeader, header httpheader.Header) {
	for _, name := range [...]string{"Content-Type", "Retry-After", "Retry-After-Ms", "X-Should-Retry"} {
		header.Del(name)
	}
	header.Set("Access-Control-Allow-Methods", requestHeader.Get("Access-Control-Request-Method"))
	if names := requestHeader.Get("Access-Control-Request-Headers"); names != "" {
		header.Set("Access-Control-Allow-Headers", names)
	}
	header.Add("Vary", "Access-Control-Request-Method, Access-Control-Request-Headers")
}
