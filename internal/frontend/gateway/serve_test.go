package gateway

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/transport/http1"
)

func TestConnectionOverMaxConnectionsReturns503(t *testing.T) {
	runOnTopologies(t, clientTopologies, func(f *fixture) {
		f.startWithUpstream("max_connections: 1", serveIdleStream)
		firstClient := f.cloneWithNewClient("127.0.0.1")
		stream := firstClient.openResponse(f.newRequest("GET", "/stream", nil)) // an idle connection would be evicted
		f.assertEqual("over max_connections", f.sendGet("/").bodyText, `{"error":"Service Unavailable"}`)
		stats := f.gateway.Stats()
		f.assertEqual("open and refused", fmt.Sprint(stats.OpenConnections, stats.RefusedConnections), "1 1")

		stream.Body.Close()
		testutil.WaitUntil(f, "the first connection to close", func() bool {
			firstClient.client.CloseIdleConnections()
			return f.gateway.Stats().OpenConnections == 0
		})
		f.assertEqual("within max_connections", f.sendGet("/").StatusCode, 200)
	})
}

func TestFieldCountBelowLimitIsForwarded(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		const fieldCount = maxHeaderFields - 5 // the client adds default fields
		f.startWithUpstream("", func(_ http.ResponseWriter, r *http.Request) { f.assertEqual("fields", len(r.Header["A"]), fieldCount) })
		f.assertEqual("status", f.sendGet("/", slices.Repeat([]string{"A", "b"}, fieldCount)...).StatusCode, 200)
	})
}

func TestOversizedHeadReturns431(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		f.startWithUpstream("", f.failIfForwarded)
		f.assertEqual("too many fields", f.sendGet("/", slices.Repeat([]string{"A", "b"}, maxHeaderFields+1)...).StatusCode, 431)

		// An HTTP/2 client receives the header size limit in SETTINGS, and may fail before sending.
		halfLimitValue := strings.Repeat("x", http1.MaxHeadBytes/2+1000)
		res, err := f.client.Do(f.newRequest("GET", "/", nil, "A", halfLimitValue, "B", halfLimitValue))
		if err != nil {
			f.assertEqual(err.Error(), f.useHTTP2 && strings.Contains(err.Error(), "header list"), true)
			return
		}
		defer res.Body.Close()
		f.assertEqual("status", res.StatusCode, 431)
	})
}

func TestShutdownWaitsForRequestsInFlight(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		unblock := make(chan struct{})
		f.startWithUpstream("", func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/slow" {
				writeAndFlush(w, "begun ")
				<-unblock
				writeAndFlush(w, "and finished")
			}
		})
		idleConn, unusedConn := f.dialGateway().sendText(rootRequest), f.dialGateway()
		idleConn.readResponse()
		slowResponse := f.openResponse(f.newRequest("GET", "/slow", nil))

		stopped := make(chan struct{})
		go func() {
			defer close(stopped)
			f.assertEqual("Shutdown", f.gateway.Shutdown(f.Context()), nil)
		}()
		idleConn.assertClosed()
		unusedConn.assertClosed()
		select {
		case <-stopped:
			f.Error("Shutdown did not wait")
		default:
		}
		close(unblock)
		f.assertEqual("body", f.readAll(slowResponse.Body), "begun and finished")
		f.waitForSignal("Shutdown", stopped)
	})
}

func TestShutdownClosesActiveConnsAtDeadline(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		cancelled := make(chan struct{})
		f.startWithUpstream("", func(w http.ResponseWriter, r *http.Request) {
			writeAndFlush(w, "endless")
			<-r.Context().Done()
			close(cancelled)
		})
		res := f.openResponse(f.newRequest("GET", "/", nil))
		ctx, cancel := context.WithTimeout(f.Context(), 5*drainPollInterval)
		defer cancel()
		f.assertEqual("deadline exceeded", errors.Is(f.gateway.Shutdown(ctx), context.DeadlineExceeded), true)
		f.waitForSignal("the upstream's request to end", cancelled)
		_, err := io.ReadAll(res.Body)
		f.assertEqual("the client received an error", err != nil, true)
		f.assertEqual("Serve after Shutdown", f.gateway.Serve(f.newListener()), nil)
	})
}

// New connections go to a second gateway, as behind a load balancer. net/http retries a POST
// only if GOAWAY or REFUSED_STREAM shows that it was not processed.
func TestShutdownLosesNoHTTP2Request(t *testing.T) {
	runOnTopologies(t, []topology{plainHTTP2, h2cHTTP2}, func(f *fixture) {
		const callerCount, requestsPerCaller = 32, 30
		var receivedCount atomic.Int64
		loadStarted := make(chan struct{})
		handler := func(w http.ResponseWriter, r *http.Request) {
			if receivedCount.Add(1) == callerCount*requestsPerCaller/4 {
				close(loadStarted)
			}
			echoBody(w, r)
		}
		replacement := newFixture(f.TB, f.topology)
		replacement.startWithUpstream("", handler)
		f.startWithUpstream("", handler)
		var dialAddr atomic.Pointer[string]
		dialAddr.Store(&f.addr)
		f.client.Transport.(*http.Transport).DialContext = func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, *dialAddr.Load())
		}
		f.sendGet("/")
		dialAddr.Store(&replacement.addr)

		var callers sync.WaitGroup
		for caller := range callerCount {
			callers.Go(func() {
				for i := range requestsPerCaller {
					body := fmt.Sprint(caller, i)
					res, err := f.client.Do(f.newRequest("POST", "/", strings.NewReader(body)))
					if f.assertEqual("error", err, nil); err == nil {
						echoed, _ := io.ReadAll(res.Body)
						res.Body.Close()
						f.assertEqual("body", string(echoed), body)
					}
				}
			})
		}
		f.waitForSignal("the load to start", loadStarted)
		f.assertEqual("Shutdown", f.gateway.Shutdown(f.Context()), nil)
		callers.Wait()
		f.assertEqual("requests received", receivedCount.Load(), 1+callerCount*requestsPerCaller)
	})
}
