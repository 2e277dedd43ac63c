// Package httpadapter adapts net/http's requests and responses to the engine, for the
// gateway's HTTP/2 path and the httplimit middleware.
//
// A body that a limit has read is still readable in full by the handler, and the
// engine observes a response before any of it is sent.
package httpadapter

import (
	"bytes"
	"io"
	"math"
	"net/http"
	"net/netip"
	"time"

	"github.com/weir/weir/internal/memorybudget"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/body"
)

// Request implements [policy.Request] for an [http.Request].
type Request struct {
	HTTP *http.Request
	// Writer, if not nil, lets the memory budget interrupt a blocked read of the body.
	Writer http.ResponseWriter
}

// Method returns the HTTP method.
func (r Request) Method() string { return r.HTTP.Method }

// Host returns the Host header or the authority.
func (r Request) Host() string { return r.HTTP.Host }

// Path returns the path, still escaped.
func (r Request) Path() string {
	if path := r.HTTP.URL.EscapedPath(); path != "" {
		return path
	}
	return "/" // an absolute URL may have no path, as in "GET http://example.com HTTP/1.1"
}

// Query returns the query, without its question mark.
func (r Request) Query() string { return r.HTTP.URL.RawQuery }

// Peer returns the address in RemoteAddr.
func (r Request) Peer() netip.Addr {
	if peer, err := netip.ParseAddrPort(r.HTTP.RemoteAddr); err == nil {
		return peer.Addr()
	}
	// Middleware that rewrites RemoteAddr often omits the port.
	peer, _ := netip.ParseAddr(r.HTTP.RemoteAddr)
	return peer
}

// AppendHeader appends each line of the named header to dst.
func (r Request) AppendHeader(dst []string, name string) []string {
	if name == "Host" { // net/http moves Host from Header to Request.Host
		return append(dst, r.HTTP.Host)
	}
	return append(dst, r.HTTP.Header[name]...)
}

// ContentLength returns the declared size of the body, or -1.
func (r Request) ContentLength() int64 { return r.HTTP.ContentLength }

// Body reads the body, and replaces r.HTTP.Body with a reader that starts at offset 0. The
// memory budget counts the body only during the read, since a handler cannot be evicted.
func (r Request) Body(limit int64) ([]byte, error) {
	remainder := r.HTTP.Body
	if remainder == nil || remainder == http.NoBody {
		return nil, nil
	}
	reservation := memorybudget.Reservation{Client: r.Peer(), Interrupt: r.interruptRead}
	defer reservation.Release()
	content, err := ReadBody(remainder, r.HTTP.ContentLength, limit, &reservation)
	r.HTTP.Body = struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(content), remainder), remainder}
	if err != nil {
		return nil, err
	}
	return content, nil
}

func (r Request) interruptRead() {
	if r.Writer != nil {
		// If Writer does not support deadlines, the body read fails only after the blocked Read returns.
		_ = http.NewResponseController(r.Writer).SetReadDeadline(time.Unix(1, 0))
	}
}

// ReadBody reads a body of the declared length (-1 if unknown) and at most limit
// bytes. It returns the bytes that it consumed even with an error, because a request
// that matches only shadow limits is still served. With or without an error, the caller
// must release reservation once it no longer refers to those bytes.
func ReadBody(r io.Reader, length, limit int64, reservation *memorybudget.Reservation) ([]byte, error) {
	if length > limit {
		return nil, policy.ErrBodyTooLarge
	}
	content, err := body.ReadAll(r, length, min(limit, math.MaxInt64-1)+1, reservation)
	if err == nil && int64(len(content)) > limit {
		err = policy.ErrBodyTooLarge
	}
	return content, err
}
