package gateway

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	frames "golang.org/x/net/http2"

	"github.com/weir/weir/internal/testutil"
)

// These tests run the loads of test/memory at a small scale, against a small budget.

const (
	otherAddress = "127.0.0.2"
	bodyPolicy   = "limits: {closed: {when: {headers.X-Key: refused}, rate: 0}, api: {key: body.user, rate: 1000/h}}"
)

// cloneWithNewClient returns a fixture whose client has its own connections, from sourceAddress.
func (f *fixture) cloneWithNewClient(sourceAddress string) *fixture {
	listener, err := net.Listen("tcp", sourceAddress+":0")
	if err != nil {
		f.Skipf("%s is not a loopback address here: %v", sourceAddress, err)
	}
	listener.Close()
	transport := f.client.Transport.(*http.Transport).Clone()
	transport.DialContext = (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(sourceAddress)}}).DialContext
	f.Cleanup(transport.CloseIdleConnections)
	return &fixture{TB: f.TB, topology: f.topology, addr: f.addr, client: &http.Client{Transport: transport}}
}

func (f *fixture) waitForReservedBytes(maxBytes int64) {
	f.Helper()
	testutil.WaitUntilSuccess(f, "memory to be released", func() error {
		if reserved := f.gateway.Stats().Memory.Reserved; reserved > maxBytes {
			return fmt.Errorf("%d bytes are reserved, expected at most %d", reserved, maxBytes)
		}
		return nil
	})
}

func (f *fixture) assertNoEvictionsOrDenials() {
	f.Helper()
	stats := f.gateway.Stats().Memory
	f.assertEqual("evictions and denials", fmt.Sprint(stats.Evictions, stats.Denials), "0 0")
}

// serveIdleStream keeps the response to /stream open, and ends other responses immediately.
func serveIdleStream(w http.ResponseWriter, r *http.Request) {
	if r.URL.Path == "/stream" {
		writeAndFlush(w, "first")
		<-r.Context().Done()
	}
}

func TestZeroWindowStreamsDoNotExcludeOtherClients(t *testing.T) {
	runOnTopologies(t, []topology{plainHTTP2, h2cHTTP2}, func(f *fixture) {
		f.memoryLimit = 4 << 20
		f.startWithUpstream("", func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/large" {
				_, _ = io.CopyN(w, zeroReader{}, 64<<10)
			}
		})
		var conns []*frameConn
		for range 8 {
			c := dialFrames(f, f.addr, frames.Setting{ID: frames.SettingInitialWindowSize})
			for range 50 {
				c.sendStream(streamSpec{head: []field{{":method", "GET"}, {":scheme", "http"}, {":authority", "a"}, {":path", "/large"}}})
			}
			conns = append(conns, c)
		}
		testutil.WaitUntil(f, "the budget to be exhausted", func() bool {
			stats := f.gateway.Stats().Memory
			return stats.Denials+stats.Evictions > 0
		})
		other := f.cloneWithNewClient(otherAddress)
		testutil.WaitUntil(f, "the other client to be served", func() bool { return other.sendGet("/").StatusCode == http.StatusOK })
		f.assertEqual("within the budget and its margin", f.gateway.Stats().Memory.Reserved <= f.memoryLimit/8*9, true)

		for _, c := range conns {
			c.Close()
		}
		other.client.CloseIdleConnections()
		f.waitForReservedBytes(0)
	})
}

func TestIdleConnectionsDoNotRetainLargeHeads(t *testing.T) {
	runOnTopologies(t, clientTopologies, func(f *fixture) {
		const connCount = 20
		maxConnBytes := int64(connCost)
		if f.useTLS {
			maxConnBytes += tlsCost
		}
		if f.useHTTP2 {
			maxConnBytes += 16 << 10 // the Framer's read buffer
		}
		f.memoryLimit = connCount*maxConnBytes + 2<<20
		f.startWithUpstream("", echoTarget)
		for range connCount {
			f.assertEqual("status", f.cloneWithNewClient("127.0.0.1").sendGet("/", "X-Large", strings.Repeat("~", 66_000)).StatusCode, 200)
		}
		f.waitForReservedBytes(connCount * maxConnBytes)
		f.assertEqual("open connections", f.gateway.Stats().OpenConnections, connCount)
		f.assertNoEvictionsOrDenials()
	})
}

func TestMaxConnectionsIdleStreamsFitTheBudget(t *testing.T) {
	// The budget under GOMEMLIMIT=450MiB, scaled from the default max_connections to connCount.
	const connCount, memoryLimit = 100, 450 << 20 / 8 * 5 / 100
	for name, c := range map[string]struct{ requestFields, responseHead string }{
		"SSE":       {"", "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n"},
		"WebSocket": {"Connection: Upgrade\r\nUpgrade: websocket\r\n", "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"},
	} {
		t.Run(name, func(t *testing.T) {
			f, allOpened := newParallelHTTP1Fixture(t), make(chan struct{})
			f.memoryLimit = memoryLimit
			f.startGateway(fmt.Sprint("max_connections: ", connCount, "\nupstream: ", f.startRawUpstream(func(upstream *rawConn) {
				upstream.readRequest()
				upstream.sendText(c.responseHead)
				select {
				case <-allOpened:
					upstream.sendText("event")
				case <-f.Context().Done():
				}
			})))
			var conns []*rawConn
			for range connCount {
				conn := f.dialGateway().sendText("GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n" + c.requestFields + "\r\n")
				f.assertNextBytes(conn.reader, c.responseHead[:len("HTTP/1.1 200")])
				conns = append(conns, conn)
			}
			close(allOpened)
			for _, conn := range conns {
				f.assertEqual("received the event", strings.Contains(f.readAll(conn.reader), "event"), true)
			}
			f.assertNoEvictionsOrDenials()
		})
	}
}

func TestResponseLargerThanTheBudgetIsReadForItsCost(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		f.memoryLimit = 1 << 20
		body := `{"text":"` + strings.Repeat("x", 4<<20) + `","cost":7}`
		f.startWithUpstream("limits: {api: {rate: 100/365d, cost: {reserve: 1, settle: response.body.cost}}}", func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "application/json")
			fmt.Fprint(w, body)
		})
		f.assertEqual("body", f.sendGet("/").bodyText, body)
		f.assertEqual("remaining", f.sendGet("/").Header.Get("X-RateLimit-Remaining"), 100-7-1)
		f.assertNoEvictionsOrDenials()
	})
}

func TestBrotliWindowIsReservedFromTheBudget(t *testing.T) {
	const brotliBody = "\x9f\xff\x23\xf4\x00\x24\x40\xe2\xb1\x40\x72\x37\xe8\x01" // 16 MB, with a 16 MiB window
	for memoryLimit, expected := range map[int64]int{8 << 20: 503, 64 << 20: 413} {
		f := newFixture(t, plainHTTP1)
		f.memoryLimit = memoryLimit
		f.startWithUpstream(bodyPolicy, f.failIfForwarded)
		f.assertEqual("status", f.sendPost("/", brotliBody, "Content-Type", "application/json", "Content-Encoding", "br").StatusCode, expected)
		f.waitForReservedBytes(connCost)
	}
}

func formatUploadHead(key string, contentLength int) string {
	return fmt.Sprintf("POST / HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nX-Key: %s\r\nContent-Length: %d\r\n\r\n", key, contentLength)
}

func TestStalledUploadsDoNotExcludeOtherClients(t *testing.T) {
	f := newParallelHTTP1Fixture(t)
	f.memoryLimit = 4 << 20
	f.startWithUpstream(bodyPolicy, echoTarget)
	testutil.WaitUntil(f, "the budget to be exhausted", func() bool {
		f.dialGateway().sendText(formatUploadHead("admitted", 1<<20) + "{" + strings.Repeat(" ", 200<<10))
		stats := f.gateway.Stats().Memory
		return stats.Denials+stats.Evictions > 0
	})
	body := `{"user":"a","text":"` + strings.Repeat("x", 400<<10) + `"}`
	f.assertEqual("the other client's status", f.cloneWithNewClient(otherAddress).sendPost("/", body).StatusCode, 200)
}

func TestBodyOfRefusedClientIsNotRead(t *testing.T) {
	f := newParallelHTTP1Fixture(t)
	f.startWithUpstream(bodyPolicy, f.failIfForwarded)
	f.assertEqual("status without the body", f.dialGateway().sendText(formatUploadHead("refused", 32<<20)).readResponse().StatusCode, 429)
	f.waitForReservedBytes(connCost)
}

func TestIdleConnectionIsEvictedAtMaxConnections(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		f.startWithUpstream("max_connections: 2", serveIdleStream)
		f.cloneWithNewClient("127.0.0.1").openResponse(f.newRequest("GET", "/stream", nil))
		idleConn := f.dialGateway().sendText(rootRequest)
		idleConn.readResponse()
		testutil.WaitUntil(f, "a new connection to be served", func() bool { return f.sendGet("/").StatusCode == http.StatusOK })
		idleConn.assertClosed()
		f.assertEqual("evictions", f.gateway.Stats().Memory.Evictions, 1)
	})
}

func TestLargestHolderIsEvictedAtMaxConnections(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		const maxConnections = 4
		f.startWithUpstream(fmt.Sprint("max_connections: ", maxConnections), serveIdleStream)
		openStream := func(sourceAddress string) (status int) {
			return f.cloneWithNewClient(sourceAddress).openResponse(f.newRequest("GET", "/stream", nil)).StatusCode
		}
		for range maxConnections {
			f.assertEqual("status within max_connections", openStream("127.0.0.1"), 200)
		}
		for _, expected := range []int{200, 200, 503} { // until each client has maxConnections/2 connections
			f.assertEqual("the other client's status", openStream(otherAddress), expected)
			testutil.WaitUntil(f, "the evicted connection to close", func() bool { return f.gateway.Stats().OpenConnections == maxConnections })
		}
		f.assertEqual("the first client's status", openStream("127.0.0.1"), 503)
		f.assertEqual("evictions", f.gateway.Stats().Memory.Evictions, 2)
	})
}
