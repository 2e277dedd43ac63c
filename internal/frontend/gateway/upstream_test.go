package gateway

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/transport/http1"
	"github.com/weir/weir/internal/transport/upstream"
)

const okResponse = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"

// waitForIdleConn waits until a connection is pooled, which happens after the response is sent.
func (f *fixture) waitForIdleConn() {
	testutil.WaitUntil(f, "a pooled connection", func() bool {
		pooled := false
		f.gateway.balancers.forEachServer(func(server *upstream.Server) {
			pooled = pooled || server.IdleConnCount() > 0
		})
		return pooled
	})
}

func TestConnectionIsReusedAfterEveryKindOfResponse(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		responses := []string{
			okResponse,
			"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1;x=y\r\no\r\n1\r\nk\r\n0\r\n\r\n",
			"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\nSum: 1\r\n\r\n",
			"HTTP/1.1 304 Not Modified\r\nContent-Length: 99\r\n\r\n",
			"HTTP/1.1 204 No Content\r\n\r\n",
			"HTTP/1.0 200 OK\r\nConnection: keep-alive\r\nContent-Length: 2\r\n\r\nok",
			"HTTP/1.0 200 OK\r\n\r\nok",
		}
		var connectionCount atomic.Int32
		f.startGateway("upstream: " + f.startRawUpstream(func(c *rawConn) {
			connectionCount.Add(1)
			for _, response := range responses {
				c.readRequest()
				c.sendText(response)
			}
		}))
		for _, response := range responses {
			res := f.sendGet("/")
			f.assertEqual(response, res.bodyText == "ok", res.StatusCode == http.StatusOK)
		}
		f.assertEqual("connections", connectionCount.Load(), 1)
	})
}

func TestIncompleteChunkDoesNotDelayHeadOrLargeData(t *testing.T) {
	const maxChunkRead = 32 << 10
	const head = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		f.startGateway("upstream: " + f.startRawUpstream(func(c *rawConn) {
			if c.readRequest().URL.Path == "/small" {
				c.sendText(head + "5\r\nhe")
			} else {
				c.sendText(head + "100000\r\n" + strings.Repeat("x", 3*maxChunkRead))
			}
			<-f.Context().Done()
		}))
		for path, byteCount := range map[string]int{"/small": 0, "/large": 3 * maxChunkRead} {
			res := f.openResponse(f.newRequest("GET", path, nil))
			f.assertNextBytes(res.Body, strings.Repeat("x", byteCount))
			res.Body.Close()
		}
	})
}

func TestHeaderIsNotRepeatedAsTrailer(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		f.startGateway("upstream: " + f.startRawUpstream(func(c *rawConn) {
			c.readRequest()
			c.sendText("HTTP/1.1 200 OK\r\nTrailer: Sum\r\nSum: early\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n")
		}))
		f.assertEqual("the trailer", f.sendGet("/").Trailer.Get("Sum"), "")
	})
}

func TestRoundRobinIsPerRoute(t *testing.T) {
	f := newParallelHTTP1Fixture(t)
	startNamedUpstream := func(name string) string {
		return f.startUpstream(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, name) })
	}
	f.startGateway(fmt.Sprintf("upstream: [%q, %q]\nroutes: [{path: /cheap}, {path: /heavy}]", startNamedUpstream("a"), startNamedUpstream("b")))
	var upstreamNames string
	for range 4 {
		f.sendGet("/cheap")
		upstreamNames += f.sendGet("/heavy").bodyText
	}
	f.assertEqual("upstreams of /heavy", upstreamNames, "abab")
}

func TestOnlySafeMethodsAreRetried(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		// Each connection responds once, and then reads a request and closes.
		var deliveryCount atomic.Int32
		url := f.startRawUpstream(func(c *rawConn) {
			for _, response := range []string{okResponse, ""} {
				if r := c.readRequest(); r != nil && r.URL.Path == "/subject" {
					deliveryCount.Add(1)
				}
				c.sendText(response)
			}
		})
		f.startGateway("upstream: " + url)
		for _, method := range []string{"POST", "PUT", "DELETE", "PATCH", "GET"} {
			f.assertEqual("warm-up request", f.sendGet("/").bodyText, "ok")
			f.waitForIdleConn()
			res := f.sendRequest(f.newRequest(method, "/subject", nil, "Idempotency-Key", "k"))
			expected := "502 1"
			if method == http.MethodGet {
				expected = "200 2"
			}
			f.assertEqual(method+": status and deliveries", fmt.Sprint(res.StatusCode, deliveryCount.Swap(0)), expected)
		}
	})
}

func TestDeliveredRequestDoesNotFailOver(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		f.startGateway(fmt.Sprintf("upstream: [%q, %q]", f.startRawUpstream(func(c *rawConn) { c.readRequest() }), f.startUpstream(f.failIfForwarded)))
		f.assertEqual("status", f.sendPost("/", "pay").StatusCode, 502)
		f.assertEqual("upstream errors", f.getUpstreamErrors(), "map[response:1]")
	})
}

func TestConnectionClosedWhileIdleIsNotReused(t *testing.T) {
	t.Parallel()
	for name, finalBytes := range map[string]string{"closed": "", "timed out": "HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\n\r\n"} {
		t.Run(name, func(t *testing.T) {
			f := newParallelHTTP1Fixture(t)
			idle, closed := make(chan struct{}), make(chan struct{}, 2)
			f.startGateway("upstream: " + f.startRawUpstream(func(c *rawConn) {
				c.readRequest()
				c.sendText(okResponse)
				<-idle
				// With SO_LINGER set, Close blocks until the peer acknowledges the FIN.
				_ = c.Conn.(*net.TCPConn).SetLinger(1)
				c.sendText(finalBytes).Close()
				closed <- struct{}{}
			}))
			f.sendGet("/")
			f.waitForIdleConn()
			close(idle)
			f.waitForSignal("the upstream to close", closed)
			f.assertEqual("POST", f.sendPost("/", "pay").bodyText, "ok")
		})
	}
}

func TestConnectionWithUnreadBytesIsNotReused(t *testing.T) {
	f := newParallelHTTP1Fixture(t)
	f.startGateway("upstream: " + f.startRawUpstream(func(c *rawConn) {
		for r := c.readRequest(); r != nil; r = c.readRequest() {
			switch r.URL.Path {
			case "/extra":
				c.sendText(okResponse + "HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\npoison")
			case "/half":
				c.sendText("HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\nhalf")
				f.assertEqual("another request on a half-read connection", c.readRequest() != nil, false)
			default:
				c.sendText(okResponse) // includes a body even for HEAD
			}
		}
	}))
	for _, leaveUnreadBytes := range []func(){
		func() { f.sendGet("/extra") },
		func() { f.sendRequest(f.newRequest("HEAD", "/", nil)) },
		func() { f.openResponse(f.newRequest("GET", "/half", nil)).Body.Close() },
	} {
		leaveUnreadBytes()
		f.assertEqual("the next response", f.sendGet("/").bodyText, "ok")
	}
}

func TestMalformedResponseReturns502AndIsNotLogged(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		responses := []string{
			"secret\r\n\r\n",
			"HTTP/1.1 200 OK\r\nSet-Cookie secret\r\n\r\n",
			"HTTP/1.1 200 OK\r\nSet-Cookie: secret\x00\r\n\r\n",
			"HTTP/1.1 200 OK\r\nSet-Cookie: secret",
			"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\nSet-Cookie: secret\r\n\r\nok",
			"HTTP/1.1 200 OK\r\nTransfer-Encoding: secret\r\n\r\n",
			"HTTP/1.1 200 OK\r\nSet-Cookie: " + strings.Repeat("secret", http1.MaxHeadBytes) + "\r\n\r\n",
			"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: secret\r\n\r\n",
		}
		var responseCount atomic.Int32
		f.startGateway("upstream: " + f.startRawUpstream(func(c *rawConn) {
			c.readRequest()
			c.sendText(responses[responseCount.Add(1)-1])
		}))
		for _, response := range responses {
			f.assertEqual(fmt.Sprintf("%.60q", response), f.sendGet("/").StatusCode, 502)
		}
		f.assertLog("cause=response", "secret")
	})
}

func TestUpstreamThatStopsReadingReturns504(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		f.startGateway("timeouts: {response: 200ms}\nupstream: " + f.startRawUpstream(func(*rawConn) { <-f.Context().Done() }))
		f.assertEqual("status", f.sendRequest(f.newRequest("POST", "/", io.LimitReader(zeroReader{}, 1<<30))).StatusCode, 504)
	})
}

func TestReloadKeepsConnectionsOfRetainedUpstreams(t *testing.T) {
	f := newParallelHTTP1Fixture(t)
	var openedCount, closedCount atomic.Int32
	countConnections := func(c *rawConn) {
		openedCount.Add(1)
		for c.readRequest() != nil {
			c.sendText(okResponse)
		}
		closedCount.Add(1)
	}
	oldURL, newURL := f.startRawUpstream(countConnections), f.startRawUpstream(countConnections)
	f.startGateway("upstream: " + oldURL)
	for range 3 {
		f.sendGet("/")
		f.engine.SetPolicy(f.parsePolicy("upstream: " + oldURL).Policy)
	}
	f.assertEqual("connections opened", openedCount.Load(), 1)

	f.engine.SetPolicy(f.parsePolicy("upstream: " + newURL).Policy)
	f.assertEqual("from the new upstream", f.sendGet("/").bodyText, "ok")
	testutil.WaitUntil(f, "the old connection to close", func() bool { return closedCount.Load() == 1 })
}

func TestConcurrentRequestsSucceedAcrossReloads(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		urls := []string{f.startUpstream(echoBody), f.startUpstream(echoBody)}
		f.startGateway("upstream: " + urls[0])
		var clients sync.WaitGroup
		for client := range 8 {
			clients.Go(func() {
				for i := range 40 {
					body := strings.Repeat(fmt.Sprint(client, i), 1+i*i*5)
					f.assertEqual("body", f.sendPost("/", body).bodyText, body)
					if client == 0 {
						f.engine.SetPolicy(f.parsePolicy("upstream: " + urls[i%2]).Policy)
					}
				}
			})
		}
		clients.Wait()
	})
}

func TestUnambiguousResponsesAreRelayed(t *testing.T) {
	const chunkedHead = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n"
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		responses := []string{
			"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nContent-Length: 2, 2\r\n\r\nok",
			"HTTP/1.1 200 OK\nContent-Length: 2\n\nok",
			chunkedHead + "Transfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n",
			chunkedHead + "Trailer: Content-Type, Content-Length\r\n\r\n2\r\nok\r\n0\r\nContent-Type: a/b\r\n\r\n",
			"HTTP/1.1 200 OK\r\nServer: a\r\nServer: b\r\nContent-Length: 2\r\n\r\nok",
		}
		f.startGateway("upstream: " + f.startRawUpstream(func(c *rawConn) {
			for _, response := range responses {
				c.readRequest()
				c.sendText(response)
			}
		}))
		var res response
		for _, text := range responses {
			res = f.sendGet("/")
			f.assertEqual(text, fmt.Sprint(res.StatusCode, res.bodyText, len(res.Trailer)), "200ok0")
			f.waitForIdleConn()
		}
		f.assertEqual("Server", res.Header["Server"], "[a b]")
	})
}

func TestConnectionIsClosedAfterConflictingFraming(t *testing.T) {
	for _, head := range []string{"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n", "HTTP/1.0 200 OK\r\nConnection: keep-alive\r\n"} {
		f := newFixture(t, plainHTTP1)
		closed := make(chan struct{})
		f.startGateway("upstream: " + f.startRawUpstream(func(c *rawConn) {
			c.readRequest()
			c.sendText(head + "Transfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n").assertClosed()
			close(closed)
		}))
		f.assertEqual("body", f.sendGet("/").bodyText, "ok")
		f.waitForSignal("the upstream connection to close", closed)
	}
}

func TestUnixSocketUpstream(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		directory, err := os.MkdirTemp("", "weir") // TempDir can exceed the maximum socket path
		f.requireNoError(err)
		f.Cleanup(func() { os.RemoveAll(directory) })
		listener, err := net.Listen("unix", directory+"/App.sock")
		f.requireNoError(err)
		server := &http.Server{Protocols: newProtocols(true), Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprintln(w, r.Proto, r.Host, r.RequestURI)
		})}
		server.Protocols.SetHTTP1(true)
		go func() { _ = server.Serve(listener) }()
		f.Cleanup(func() { server.Close() })
		f.startGateway(fmt.Sprintf("upstream: ['unix://%[1]s/missing.sock', 'unix://%[1]s/App.sock']\nroutes: [{path: /own, rewrite_host: true}]", directory))

		f.assertEqual("default Host", f.sendGet("/a/../b?c").bodyText, "HTTP/1.1 "+f.addr+" /a/../b?c\n")
		f.assertEqual("rewritten Host", f.sendGet("/own").bodyText, "HTTP/1.1 localhost /own\n")
		if f.useHTTP2 {
			f.assertEqual("gRPC", f.sendPost("/own", "x", "Content-Type", "application/grpc").bodyText, "HTTP/2.0 localhost /own\n")
		}
		f.assertEqual("the log names the socket", strings.Contains(f.log.String(), "upstream=unix:"+directory+"/missing.sock"), true)
	})
}

func TestHungUpstreamReceivesOneRequestWhileAnotherIsIdle(t *testing.T) {
	f := newParallelHTTP1Fixture(t)
	received := make(chan struct{}, 10)
	hungURL := f.startRawUpstream(func(c *rawConn) {
		c.readRequest()
		received <- struct{}{}
		<-f.Context().Done()
	})
	f.startGateway(fmt.Sprintf("upstream: [%q, %q]", hungURL, f.startUpstream(echoTarget)))
	f.dialGateway().sendText("GET / HTTP/1.1\r\nHost: a\r\n\r\n")
	f.waitForSignal("the hung upstream's request", received)
	for range 10 {
		f.assertEqual("status", f.sendGet("/").StatusCode, 200)
	}
}
