// Package proxyprotocol reads the PROXY protocol header (v1 and v2) with which a TCP
// load balancer reports a client's address.
//
// The header is optional, because health checks often omit it. The caller reads it only
// from a trusted peer, at most once, before TLS and under a read deadline.
package proxyprotocol

import (
	"bufio"
	"bytes"
	"fmt"
	"log/slog"
	"net"
	"net/netip"

	"github.com/pires/go-proxyproto"
)

const (
	// MinPrefixBytes is the number of bytes that [HasHeader] needs. A
	// [crypto/tls.RecordHeaderError] contains the same number of bytes.
	MinPrefixBytes = 5
	// MinBufferSize is the smallest buffer for [ReadHeader]: the longest v1 header.
	MinBufferSize = 107

	// RejectionResponse is the response to a header that is malformed or not accepted.
	RejectionResponse = "HTTP/1.0 400 Bad Request\r\n\r\nThe PROXY protocol header is not accepted.\n"
)

var signatureV1 = []byte("PROXY ")

// HasHeader reports whether prefix, the first bytes of a connection, begins a header.
func HasHeader(prefix []byte) bool { return len(prefix) >= MinPrefixBytes && matchesSignature(prefix) }

// matchesSignature reports whether prefix and a signature are equal up to the shorter length.
func matchesSignature(prefix []byte) bool {
	matches := func(signature []byte) bool {
		return bytes.HasPrefix(prefix, signature) || bytes.HasPrefix(signature, prefix)
	}
	return matches(signatureV1) || matches(proxyproto.SIGV2)
}

// ReadHeader consumes the header, if r starts with one, and returns its source address.
// source is the zero Addr if there is no header or it has no IP address (LOCAL, UNKNOWN or
// a Unix socket); the connection's peer is then the client. err may wrap a read error.
func ReadHeader(r *bufio.Reader) (source netip.Addr, err error) {
	if found, err := waitForHeader(r); !found {
		return source, err
	}
	header, err := proxyproto.Read(r)
	if err != nil {
		return source, fmt.Errorf("invalid PROXY protocol header: %w", err)
	}
	if ip, _, ok := header.IPs(); ok && header.Command.IsProxy() {
		source, _ = netip.AddrFromSlice(ip)
	}
	return source.Unmap(), nil
}

// waitForHeader buffers a v2 signature or a whole v1 line, since proxyproto rejects a line
// that arrives in several segments. It returns false at the first byte that matches neither
// signature.
func waitForHeader(r *bufio.Reader) (found bool, err error) {
	for length := 1; ; length++ {
		prefix, err := r.Peek(length)
		switch {
		case err != nil, !matchesSignature(prefix):
			return false, err
		case bytes.Equal(prefix, proxyproto.SIGV2), prefix[0] == signatureV1[0] && prefix[length-1] == '\n', length == MinBufferSize:
			return true, nil
		}
	}
}

// Accept is [ReadHeader] for a connection without a buffer. The caller continues with
// stream, which is conn itself unless bytes after the header have been read.
func Accept(conn net.Conn) (stream net.Conn, source netip.Addr, err error) {
	r := bufio.NewReaderSize(conn, MinBufferSize)
	if source, err = ReadHeader(r); err != nil || r.Buffered() == 0 {
		return conn, source, err
	}
	buffered, _ := r.Peek(r.Buffered())
	return &prefixedConn{conn, buffered}, source, nil
}

// A prefixedConn returns prefix before the connection's input.
type prefixedConn struct {
	net.Conn
	prefix []byte
}

func (c *prefixedConn) Read(p []byte) (int, error) {
	if len(c.prefix) == 0 {
		return c.Conn.Read(p)
	}
	n := copy(p, c.prefix)
	c.prefix = c.prefix[n:]
	return n, nil
}

func (c *prefixedConn) CloseWrite() error {
	if halfCloser, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return halfCloser.CloseWrite()
	}
	return nil
}

// LogRejection logs that peer sent a header that is not accepted. isEnabled is the value
// of proxy_protocol. log must be throttled, because any client can trigger the warning.
func LogRejection(log *slog.Logger, peer netip.Addr, isEnabled bool) {
	if isEnabled {
		log.Warn("rejected a PROXY protocol header: proxy_protocol accepts one for each connection, from trusted_proxies only", "peer", peer.String())
	} else {
		log.Warn("rejected a PROXY protocol header; if the peer is your load balancer, set proxy_protocol and add it to trusted_proxies", "peer", peer.String())
	}
}
