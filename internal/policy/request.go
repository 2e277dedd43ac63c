package policy

import (
	"errors"
	"net/http"
	"net/netip"
	"regexp"
	"strings"
)

// Request is the server-independent view of a request that evaluation reads. Returned
// strings may alias the server's buffers: they must remain valid until the request is
// finished, and a caller that retains one longer must copy it.
type Request interface {
	// Method is the HTTP method, as sent.
	Method() string
	// Host is the Host header or the authority, as sent.
	Host() string
	// Path is the path as sent: not decoded, not cleaned, without the query.
	Path() string
	// Query is the query as sent, without its question mark.
	Query() string
	// Peer is the remote address of the connection, or the zero Addr if there is none.
	// A request may also have the method PeerPort() uint16, which identifies its connection.
	Peer() netip.Addr
	// AppendHeader appends the value of each line of the named header to dst.
	// The name is in canonical form.
	AppendHeader(dst []string, name string) []string
	// ContentLength is the declared size of the body, or -1 if unknown.
	ContentLength() int64
	// Body returns the entire raw body, and preserves it for forwarding. It returns
	// ErrBodyTooLarge for a body of more than maxBytes. It is called at most once, and
	// only when a matching limit reads the body.
	Body(maxBytes int64) ([]byte, error)
}

// ErrBodyTooLarge is returned by [Request.Body] if the body exceeds maxBytes.
var ErrBodyTooLarge = errors.New("request body too large")

var httpTokenSyntax = regexp.MustCompile("^[\\w!#$%&'*+.^`|~-]+$")

// IsHTTPToken reports whether text is a valid method or header name (RFC 9110, section 5.6.2).
func IsHTTPToken(text string) bool { return httpTokenSyntax.MatchString(text) }

// A StaticRequest is a [Request] that is constructed from field values.
type StaticRequest struct {
	HTTPMethod, Authority, RawPath, RawQuery string

	Address netip.Addr
	Header  http.Header
	Content []byte
}

// SetLine sets the method and target from line, such as "GET /items?page=2". It
// returns false if line is malformed.
func (r *StaticRequest) SetLine(line string) bool {
	fields := strings.Fields(line)
	if len(fields) != 2 || !IsHTTPToken(fields[0]) {
		return false
	}
	r.HTTPMethod = strings.ToUpper(fields[0])
	return r.SetTarget(fields[1])
}

// SetTarget sets the path, query and any authority from target. It returns false if
// target is neither an absolute path nor a URL.
func (r *StaticRequest) SetTarget(target string) bool {
	r.RawPath, r.RawQuery, _ = strings.Cut(target, "?")
	if strings.HasPrefix(r.RawPath, "/") {
		return true
	}
	_, afterScheme, isURL := strings.Cut(r.RawPath, "://")
	authority, path, _ := strings.Cut(afterScheme, "/")
	if isURL {
		r.Authority, r.RawPath = authority, "/"+path
	}
	return isURL
}

// Method implements [Request].
func (r *StaticRequest) Method() string { return r.HTTPMethod }

// Host implements [Request].
func (r *StaticRequest) Host() string {
	if r.Authority == "" {
		return r.Header.Get("Host")
	}
	return r.Authority
}

// Path implements [Request].
func (r *StaticRequest) Path() string { return r.RawPath }

// Query implements [Request].
func (r *StaticRequest) Query() string { return r.RawQuery }

// Peer implements [Request].
func (r *StaticRequest) Peer() netip.Addr { return r.Address }

// AppendHeader implements [Request].
func (r *StaticRequest) AppendHeader(dst []string, name string) []string {
	return append(dst, r.Header[name]...)
}

// ContentLength implements [Request].
func (r *StaticRequest) ContentLength() int64 { return int64(len(r.Content)) }

// Body implements [Request].
func (r *StaticRequest) Body(maxBytes int64) ([]byte, error) {
	if r.ContentLength() > maxBytes {
		return nil, ErrBodyTooLarge
	}
	return r.Content, nil
}
