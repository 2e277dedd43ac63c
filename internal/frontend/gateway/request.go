package gateway

import (
	"net/http"
	"net/netip"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/weir/weir/internal/transport/httpheader"
)

// request is the engine's input, and also the only source of the upstream request,
// so the two cannot differ. On HTTP/1.1 its strings alias the connection's buffers, and are
// valid only until the next request.
type request struct {
	method        string
	host          string
	path          string
	querySuffix   string          // empty, or "?" and the query
	header        httpheader.List // without Host and the hop-by-hop fields
	contentLength int64           // -1 if unknown
	isChunked     bool            // whether an HTTP/1.1 upstream receives the body with chunked encoding
	isHTTP2       bool
	hopOptions    hopOptions
	peer          netip.Addr

	namesReadByEngine []string // header names passed to AppendHeader
}

func (r *request) Method() string       { return r.method }
func (r *request) Host() string         { return r.host }
func (r *request) Path() string         { return r.path }
func (r *request) Query() string        { return strings.TrimPrefix(r.querySuffix, "?") }
func (r *request) Peer() netip.Addr     { return r.peer }
func (r *request) ContentLength() int64 { return r.contentLength }

func (r *request) AppendHeader(dst []string, name string) []string {
	r.namesReadByEngine = append(r.namesReadByEngine, name)
	switch {
	case name == "Host":
		return append(dst, r.host)
	case name == "Upgrade" && r.hopOptions.upgrade != "": // Upgrade is forwarded, so limits must be able to match it
		return append(dst, r.hopOptions.upgrade)
	}
	return r.header.AppendValues(dst, name)
}

// validateRequest parses target and removes the hop-by-hop fields; method, host, header
// and contentLength must be set. It returns 0 if the request should be passed to the engine,
// and otherwise the response status.
func (x *exchange) validateRequest(target string) int {
	x.namesReadByEngine = x.namesReadByEngine[:0]
	switch {
	case len(x.header) > maxHeaderFields:
		return http.StatusRequestHeaderFieldsTooLarge
	case x.method == http.MethodConnect:
		return http.StatusNotImplemented
	case x.method == http.MethodOptions && target == "*":
		return http.StatusOK // addresses the gateway itself, and matches no route
	case !x.parseTarget(target) || !httpguts.ValidHostHeader(x.host):
		return http.StatusBadRequest
	}
	var ok bool
	if x.hopOptions, ok = x.removeHopByHop(&x.header); !ok {
		return http.StatusBadRequest
	}
	if x.hopOptions.upgrade != "" && (!x.hopOptions.listsUpgrade || x.contentLength != 0 || isHTTPUpgrade(x.hopOptions.upgrade)) {
		x.hopOptions.upgrade = "" // a server may ignore Upgrade
	}
	return 0
}

// parseTarget sets path and querySuffix, and host for the absolute form. It returns
// false if target is invalid, or if upstreams could parse it differently.
func (r *request) parseTarget(target string) bool {
	// Servers differ on whether '#' terminates the path.
	if strings.IndexByte(target, '#') >= 0 || strings.IndexByte(target, ' ') >= 0 {
		return false
	}
	r.path, r.querySuffix = target, ""
	if i := strings.IndexByte(target, '?'); i >= 0 {
		r.path, r.querySuffix = target[:i], target[i:]
	}
	if strings.HasPrefix(r.path, "/") {
		return true
	}
	// In the absolute form the authority replaces Host (RFC 9112, section 3.2.2).
	scheme, afterScheme, _ := strings.Cut(r.path, "://")
	r.host, r.path = afterScheme, "/"
	if i := strings.IndexByte(afterScheme, '/'); i >= 0 {
		r.host, r.path = afterScheme[:i], afterScheme[i:]
	}
	if strings.Contains(r.host, "@") {
		r.host = "" // keeps a password out of the access log
	}
	return r.host != "" && (isSameToken(scheme, "http") || isSameToken(scheme, "https"))
}

func (r *request) hasExpectContinue() bool {
	return r.contentLength != 0 && isSameToken(r.header.Get("Expect"), "100-continue")
}

// decrementMaxForwards reports whether the request may be forwarded (RFC 9110, section 7.6.2).
func (r *request) decrementMaxForwards() bool {
	if r.method != http.MethodOptions && r.method != http.MethodTrace {
		return true
	}
	hopCount, err := strconv.ParseUint(r.header.Get("Max-Forwards"), 10, 64)
	if err == nil && hopCount > 0 {
		r.header.Set("Max-Forwards", strconv.FormatUint(hopCount-1, 10))
	}
	return err != nil || hopCount > 0
}

// getFinalRecipientStatus returns the status of a request that may not be forwarded. TRACE
// is not implemented, since it would echo credentials.
func (r *request) getFinalRecipientStatus() int {
	if r.method == http.MethodTrace {
		return http.StatusNotImplemented
	}
	return http.StatusOK
}

// isSafeMethod reports whether the method is read-only (RFC 9110, section 9.2.1).
func (r *request) isSafeMethod() bool {
	switch r.method {
	case http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace:
		return true
	}
	return false
}

// hasResponseBody reports whether a response with this status has a body.
func (r *request) hasResponseBody(status int) bool {
	return r.method != http.MethodHead && status >= http.StatusOK &&
		status != http.StatusNoContent && status != http.StatusNotModified
}
