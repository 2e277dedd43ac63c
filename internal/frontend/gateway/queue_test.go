package gateway

import (
	"context"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/weir/weir/internal/testutil"
)

const singleSlotPolicy = `
access_log: true
limits:
  backend:
    concurrent: {adaptive: {max: 1}}
    queue: {timeout: 1m, priority: {by: route, /checkout: high, default: normal}}`

// startWithHeldSlot returns a stream that holds the only slot, and the paths of later requests.
func (f *fixture) startWithHeldSlot() (stream response, paths *testutil.SyncBuffer) {
	paths = new(testutil.SyncBuffer)
	f.startWithUpstream(singleSlotPolicy, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/stream" {
			writeAndFlush(w, "first")
			<-r.Context().Done()
			return
		}
		_, _ = io.WriteString(paths, r.URL.Path)
		echoBody(w, r)
	})
	return f.openResponse(f.newRequest("GET", "/stream", nil)), paths
}

func (f *fixture) waitForQueueState(waiterCount, inFlightCount int) {
	f.Helper()
	testutil.WaitUntil(f, "the expected waiters and requests in flight", func() bool {
		stats := f.engine.Stats().Limits[0].Queue
		return stats.WaiterCount == waiterCount && (stats.Adaptive == nil && inFlightCount == 0 || stats.Adaptive.InFlightCount == inFlightCount)
	})
}

func TestQueueForwardsUploadsByPriority(t *testing.T) {
	runOnTopologies(t, allTopologies, func(f *fixture) {
		stream, paths := f.startWithHeldSlot()
		var group sync.WaitGroup
		for i, path := range []string{"/upload", "/checkout"} {
			content := strings.Repeat(path, 20_000)
			req := f.newRequest("POST", path, io.MultiReader(strings.NewReader(content))) // of unknown length
			group.Go(func() { f.assertEqual("echoed body", f.sendRequest(req).bodyText, content) })
			f.waitForQueueState(i+1, 1)
		}
		stream.Body.Close()
		group.Wait()
		f.assertEqual("order", paths.String(), "/checkout/upload")
		f.waitForQueueState(0, 0)
	})
}

func TestDisconnectRemovesRequestFromQueue(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		stream, paths := f.startWithHeldSlot()
		ctx, cancel := context.WithCancel(f.Context())
		var group sync.WaitGroup
		group.Go(func() {
			if res, err := f.client.Do(f.newRequest("GET", "/cancelled", nil).WithContext(ctx)); err == nil {
				res.Body.Close()
			}
		})
		f.waitForQueueState(1, 1)
		cancel()
		group.Wait()
		testutil.WaitUntil(f, "the request to be dropped", func() bool { return strings.Contains(f.accessLog.String(), `"status":499`) })
		stream.Body.Close()
		f.sendGet("/next")
		f.assertEqual("forwarded paths", paths.String(), "/next")
	})
}

func TestGRPCTimeoutBoundsWait(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		f.startWithHeldSlot()
		res := f.sendGet("/", "Grpc-Timeout", "20m")
		f.assertEqual("status", res.StatusCode, 503)
		f.assertEqual("Retry-After", res.Header.Get("Retry-After"), "1")
	})
}

func TestTunnelHoldsAdaptiveSlot(t *testing.T) {
	f := newParallelHTTP1Fixture(t)
	f.startGateway(singleSlotPolicy + "\nupstream: " + f.startRawUpstream(func(c *rawConn) {
		c.readRequest()
		c.sendText("HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: tcp\r\n\r\n")
		_, _ = io.Copy(io.Discard, c.reader)
	}))
	first := f.dialGateway().sendText(upgradeRequest)
	f.assertEqual("first status", first.readResponse().StatusCode, 101)
	second := f.dialGateway().sendText(upgradeRequest)
	f.waitForQueueState(1, 1)
	first.Close()
	f.assertEqual("second status", second.readResponse().StatusCode, 101)
	second.Close()
	f.waitForQueueState(0, 0)
}

func TestShutdownServesWaiters(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		stream, _ := f.startWithHeldSlot()
		var group sync.WaitGroup
		group.Go(func() { f.assertEqual("body", f.sendPost("/", "queued").bodyText, "queued") })
		f.waitForQueueState(1, 1)
		group.Go(func() { f.assertEqual("Shutdown", f.gateway.Shutdown(f.Context()), nil) })
		testutil.WaitUntil(f, "the listener to close", func() bool {
			c, err := net.Dial("tcp", f.addr)
			return err != nil || c.Close() != nil
		})
		stream.Body.Close()
		group.Wait()
	})
}

func TestShutdownDeadlineCancelsWaiters(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		f.startWithHeldSlot()
		f.dialGateway().sendText(rootRequest)
		f.waitForQueueState(1, 1)
		ctx, cancel := context.WithCancel(f.Context())
		cancel()
		f.assertEqual("Shutdown", f.gateway.Shutdown(ctx), context.Canceled)
		f.waitForQueueState(0, 0)
	})
}
