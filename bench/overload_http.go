package main

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/valyala/fasthttp"

	"github.com/weir/weir/internal/transport/rawconn"
)

// This file holds the bridge's HTTP/1.1 client and upstream. With net/http's, the
// implementations of one scenario would saturate two cores.

// routePaths is indexed by overloadsim.Request.Route.
var routePaths = [...]string{"/items", "/reports"}

// A proxyClient is a pool of connections to one proxy. It opens a connection whenever none is idle.
type proxyClient struct {
	addr    string
	timeout time.Duration

	mu        sync.Mutex
	idleConns []proxyConn
}

type proxyConn struct {
	net.Conn
	reader *bufio.Reader
}

func (c *proxyClient) acquireConn() (proxyConn, error) {
	c.mu.Lock()
	if last := len(c.idleConns) - 1; last >= 0 {
		defer c.mu.Unlock()
		conn := c.idleConns[last]
		c.idleConns = c.idleConns[:last]
		return conn, nil
	}
	c.mu.Unlock()
	conn, err := net.DialTimeout("tcp", c.addr, waitTimeout)
	if err != nil {
		return proxyConn{}, err
	}
	conn = rawconn.Wrap(conn)
	return proxyConn{conn, bufio.NewReader(conn)}, nil
}

// closeIdleConns must not run concurrently with a request.
func (c *proxyClient) closeIdleConns() {
	for _, conn := range c.idleConns {
		conn.Close()
	}
}

// sendRequest returns the status of the response to x, after it has read the whole body. It
// closes the connection if x.ctx ends first.
func (c *proxyClient) sendRequest(x *exchange) (status int, err error) {
	conn, err := c.acquireConn()
	if err != nil {
		return 0, err
	}
	stopClosing := context.AfterFunc(x.ctx, func() { conn.Close() })
	response := fasthttp.AcquireResponse()
	defer fasthttp.ReleaseResponse(response)
	_ = conn.SetReadDeadline(time.Now().Add(c.timeout)) // If this fails, so does the write.
	_, err = fmt.Fprintf(conn, "GET %s HTTP/1.1\r\nHost: backend\r\n%s: %s\r\n%s: %s\r\nX-Failsafe-Priority: %d\r\n\r\n",
		routePaths[x.request.Route], requestIDHeader, x.id, tenantHeader, x.request.Name, convertToFailsafePriority(x.request.Priority))
	if err == nil {
		err = response.Read(conn.reader)
	}
	if !stopClosing() || err != nil || response.ConnectionClose() {
		conn.Close()
		return response.StatusCode(), err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.idleConns = append(c.idleConns, conn)
	return response.StatusCode(), nil
}

// serveUpstream serves the proxies until l is closed. Each connection is served until its
// proxy closes it. A failure here reaches a client as a 502, which invalidates the run.
func (b *bridge) serveUpstream(l net.Listener) {
	for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
		go func() {
			defer conn.Close()
			var header fasthttp.RequestHeader
			for reader := bufio.NewReader(conn); header.Read(reader) == nil; {
				b.serveExchange(conn, string(header.Peek(requestIDHeader)))
			}
		}()
	}
}

// serveExchange passes request id to the simulated backend, and writes its response. It writes
// nothing more once the client has left, so that the proxy sees the disconnect as the cause.
func (b *bridge) serveExchange(w io.Writer, id string) {
	value, found := b.pendingExchanges.LoadAndDelete(id)
	if !found {
		return
	}
	x := value.(*exchange)
	b.postEvent(func() {
		if _, isPending := b.pending[x]; isPending {
			x.isForwarded = true
			x.node.Forward(x.request)
		}
	})
	waitUntilClosed := func(channel <-chan struct{}) bool {
		select {
		case <-channel:
			return true
		case <-x.ctx.Done():
			return false
		}
	}
	if !waitUntilClosed(x.responded) {
		return
	}
	const statusLine = "HTTP/1.1 %d %s\r\nContent-Type: text/plain\r\n"
	if !b.hasStreams {
		fmt.Fprintf(w, statusLine+"Content-Length: 2\r\n\r\nok", x.expectedStatus, http.StatusText(x.expectedStatus))
		return
	}
	fmt.Fprintf(w, statusLine+"Transfer-Encoding: chunked\r\n\r\n2\r\nok\r\n", x.expectedStatus, http.StatusText(x.expectedStatus))
	if waitUntilClosed(x.ended) {
		fmt.Fprint(w, "0\r\n\r\n")
	}
}
