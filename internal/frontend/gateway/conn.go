package gateway

import (
	"cmp"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/netip"
	"runtime/debug"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/limiter/clock"
	"github.com/weir/weir/internal/memorybudget"
	"github.com/weir/weir/internal/transport/http1"
	"github.com/weir/weir/internal/transport/http2"
	"github.com/weir/weir/internal/transport/proxyprotocol"
)

const (
	// lingerTimeout bounds each wait for a client to stop sending and read the response.
	lingerTimeout = 2 * time.Second
	// maxUploadLinger bounds the total linger time, for a client that reads only after its
	// upload.
	maxUploadLinger = 30 * time.Second
	// A connection that has sent nothing for newConnGracePeriod counts as idle.
	newConnGracePeriod = time.Second

	// connCost estimates the memory of a connection with an idle HTTP/1.1 exchange, or with
	// no HTTP/2 stream: stacks, a read buffer and an upstream connection or HPACK tables.
	connCost = 27 << 10
	// tlsCost estimates the memory of the TLS state and record buffer.
	tlsCost = 24 << 10
)

// The states of a clientConn. An HTTP/2 connection is active until it lingers.
const (
	connNew int32 = iota
	connIdle
	connActive
	connLingering
	connClosed
)

// clientConn is an HTTP/1.1 or HTTP/2 connection from a client. It is the
// [memorybudget.Holder] of its account.
type clientConn struct {
	gateway     *Gateway
	socket      net.Conn
	stream      net.Conn // socket with a write timeout, and TLS if any
	timeoutConn idleTimeoutConn
	reader      http1.Reader
	peer        netip.Addr
	peerString  string
	account     *memorybudget.Account
	acceptedAt  time.Duration // process uptime
	peerPort    uint16
	overLimit   bool // accepted over max_connections: every request gets 503
	state       atomic.Int32
	isRefused   atomic.Bool
	// cancellation aborts the exchange of an HTTP/1.1 connection.
	cancellation *cancellation
	http2        atomic.Pointer[http2.Conn]
}

func newClientConn(g *Gateway, socket net.Conn) *clientConn {
	c := &clientConn{gateway: g, socket: socket, stream: socket, acceptedAt: clock.GetUptime(), cancellation: newCancellation()}
	if addr, err := netip.ParseAddrPort(socket.RemoteAddr().String()); err == nil {
		c.peer, c.peerPort = addr.Addr().Unmap().WithZone(""), addr.Port()
	}
	return c
}

// openAccount replaces the connection's account with one for c.peer, and reports whether the
// new account could reserve the connection's fixed cost.
func (c *clientConn) openAccount(budget *memorybudget.Budget) bool {
	if c.account != nil {
		c.account.Close()
	}
	if c.account = budget.OpenAccount(c.peer, c); c.gateway.tlsConfig != nil {
		return c.account.Reserve(connCost + tlsCost)
	}
	return c.account.Reserve(connCost)
}

func (c *clientConn) release() {
	c.forceClose()
	c.account.Close()
}

func (c *clientConn) IsIdle() bool {
	switch c.state.Load() {
	case connNew:
		return clock.GetUptime()-c.acceptedAt > newConnGracePeriod
	case connActive:
		conn := c.http2.Load()
		return conn != nil && conn.IsIdle() && clock.GetUptime()-c.acceptedAt > newConnGracePeriod
	}
	return true
}

func (c *clientConn) IsRefused() bool { return c.isRefused.Load() }
func (c *clientConn) Evict()          { c.forceClose() }

func (c *clientConn) setRefused(isRefused bool) {
	if c.isRefused.Load() != isRefused { // avoids cache-line contention between the connection's streams
		c.isRefused.Store(isRefused)
	}
}

// serve detects the client's protocol, and serves the connection until it ends.
func (c *clientConn) serve() {
	g := c.gateway
	defer func() { g.logPanic(recover()) }()
	if c.overLimit {
		defer time.AfterFunc(overLimitLifetime, c.forceClose).Stop()
	}
	// One deadline covers the PROXY header, the TLS handshake and the first request's headers.
	c.setReadTimeout(g.settings.HeaderTimeout)
	if g.settings.ProxyProtocol && g.engine.Policy().IsTrustedProxy(c.peer) && !c.readProxyHeader() {
		return
	}
	if c.peer.IsValid() {
		c.peerString = c.peer.String()
	}
	c.timeoutConn = idleTimeoutConn{Conn: c.stream, timeout: g.settings.IdleTimeout}
	if c.stream = &c.timeoutConn; g.tlsConfig != nil {
		c.stream = tls.Server(c.stream, g.tlsConfig)
	}
	c.reader = http1.NewReader(c.stream)

	const http2Prefix = "PRI "
	prefix, err := c.reader.Peek(len(http2Prefix))
	switch tlsConn, isTLS := c.stream.(*tls.Conn); {
	case err != nil:
		c.rejectCleartext(err)
	case proxyprotocol.HasHeader(c.reader.PeekBuffered()):
		c.rejectProxyHeader()
	case !c.state.CompareAndSwap(connNew, connActive):
	case string(prefix) == http2Prefix, isTLS && tlsConn.ConnectionState().NegotiatedProtocol == "h2":
		c.serveHTTP2()
	default:
		c.serveHTTP1()
	}
}

// readProxyHeader replaces c.peer by the source address of a PROXY header, if there is one.
// It returns false if the connection must be closed.
func (c *clientConn) readProxyHeader() bool {
	stream, source, err := proxyprotocol.Accept(c.socket)
	if err == nil {
		c.stream, c.peer = stream, cmp.Or(source, c.peer)
		return c.overLimit || c.openAccount(c.gateway.budget)
	}
	if !isDisconnect(err) && !isDeadlineExceeded(err) {
		c.gateway.log.Warn("proxy_protocol: cannot read the header", "peer", c.peer.String(), "error", err)
		c.sendRejection(proxyprotocol.RejectionResponse)
	}
	return false
}

func (c *clientConn) rejectProxyHeader() {
	proxyprotocol.LogRejection(c.gateway.log, c.peer, c.gateway.settings.ProxyProtocol)
	c.sendRejection(proxyprotocol.RejectionResponse)
}

// rejectCleartext sends a 400 response if err shows that the client sent cleartext to
// a TLS listener.
func (c *clientConn) rejectCleartext(err error) {
	record, ok := errors.AsType[tls.RecordHeaderError](err)
	if !ok || record.Conn == nil {
		return
	}
	if c.stream = record.Conn; proxyprotocol.HasHeader(record.RecordHeader[:]) {
		c.rejectProxyHeader()
	} else {
		c.sendRejection("HTTP/1.0 400 Bad Request\r\n\r\nThis port expects HTTPS.\n")
	}
}

func (c *clientConn) sendRejection(response string) {
	_, _ = io.WriteString(c.stream, response)
	c.lingerAndDiscard(lingerTimeout)
}

// setReadTimeout sets the read deadline to timeout from now. It ignores the error,
// because the next read of a closed socket fails too.
func (c *clientConn) setReadTimeout(timeout time.Duration) {
	_ = c.socket.SetReadDeadline(computeDeadline(timeout))
}

// lingerAndDiscard half-closes the connection, and discards input while it keeps arriving, for
// up to maxDuration. Closing a socket with unread input sends a TCP reset, which can discard
// a response in transit.
func (c *clientConn) lingerAndDiscard(maxDuration time.Duration) {
	closeWrite(c.stream)
	c.state.Store(connLingering)
	start := clock.GetUptime()
	_, _ = io.Copy(io.Discard, readerFunc(func(p []byte) (int, error) {
		if c.gateway.draining.Load() {
			maxDuration = lingerTimeout
		}
		c.setReadTimeout(min(start+maxDuration-clock.GetUptime(), lingerTimeout))
		return c.socket.Read(p)
	}))
}

// forceClose aborts the connection's exchanges and closes the socket, in any state.
func (c *clientConn) forceClose() {
	c.cancellation.abortExchange(errClientDisconnected)
	_ = c.socket.Close()
}

// startDrain closes an idle HTTP/1.1 connection, and sends GOAWAY on an HTTP/2 one.
func (c *clientConn) startDrain(includeNew bool) {
	if conn := c.http2.Load(); conn != nil {
		conn.Shutdown()
	} else if c.state.CompareAndSwap(connIdle, connClosed) || includeNew && c.state.CompareAndSwap(connNew, connClosed) {
		c.forceClose()
	}
}

func closeWrite(conn net.Conn) {
	if halfCloser, ok := conn.(interface{ CloseWrite() error }); ok {
		_ = halfCloser.CloseWrite()
	}
}

// logPanic logs recovered, the result of recover, unless it is nil.
func (g *Gateway) logPanic(recovered any) {
	if recovered != nil {
		g.log.Error("panic while serving a request", "panic", recovered, "stack", string(debug.Stack()))
	}
}
