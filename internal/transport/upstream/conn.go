package upstream

import (
	"context"
	"net"
	"time"

	"github.com/weir/weir/internal/transport/http1"
)

// A Conn is an HTTP/1.1 connection to a [Server], used by one exchange at a time.
type Conn struct {
	Socket net.Conn
	Stream net.Conn // Socket, or TLS over it
	Reader http1.Reader
	Head   http1.ResponseHead
	Body   http1.Body

	// The exchange sets these fields, which determine whether and how the pool reuses
	// the connection.
	RequestSent      bool // the whole request has been written
	ResponseReceived bool // the whole response has been read
	NeedsProbe       bool // the response must have no body, but a faulty server may send one

	isAlive   func() bool   // reports whether Socket is open and has no unread data
	idleSince time.Duration // process uptime
	expiresAt time.Duration // process uptime after which no request is started
}

// DialConn opens a new HTTP/1.1 connection to s.
func (s *Server) DialConn(ctx context.Context) (*Conn, error) {
	conn := &Conn{expiresAt: computeConnExpiry()}
	if s.Scheme == "https" {
		tlsConn, err := s.dialer.DialTLS(ctx, s.Addr, "http/1.1")
		if err != nil {
			return nil, err
		}
		conn.Socket, conn.Stream = tlsConn.NetConn(), tlsConn
	} else {
		socket, err := s.dialer.DialTCP(ctx, s.Addr)
		if err != nil {
			return nil, err
		}
		conn.Socket, conn.Stream = socket, socket
	}
	conn.Reader = http1.NewReader(conn.Stream)
	conn.isAlive = newLivenessProbe(conn.Socket)
	return conn, nil
}

// IsReusable reports whether the request and the response were both transferred in
// full, no further bytes were received, and the server keeps the connection open.
func (c *Conn) IsReusable() bool {
	return c.RequestSent && c.ResponseReceived && c.Body.Remaining() != http1.LengthUntilClose &&
		c.Reader.Buffered() == 0 && !c.Head.ConnectionClose()
}

// Close closes the socket. It never blocks, and may be called from any goroutine.
func (c *Conn) Close() { _ = c.Socket.Close() }
