package gateway

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/testutil"
)

func TestSlowHeadTimesOut(t *testing.T) {
	f := newParallelHTTP1Fixture(t)
	f.startWithUpstream("timeouts: {header: 500ms}", echoTarget)
	idleConn, newConn, reusedConn := f.dialGateway(), f.dialGateway().sendText(postHeadPrefix), f.dialGateway().sendText(rootRequest)
	reusedConn.readResponse()
	reusedConn.sendText(postHeadPrefix)
	go func() { // sending more lines does not extend the deadline
		for ; f.Context().Err() == nil; time.Sleep(50 * time.Millisecond) {
			reusedConn.sendText("X: y\r\n")
		}
	}()
	f.assertEqual("the first request", newConn.readResponse().StatusCode, 408)
	f.assertEqual("a later request", reusedConn.readResponse().StatusCode, 408)
	idleConn.assertClosed()
}

func TestIdleConnectionIsClosed(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		f.startWithUpstream("timeouts: {idle: 500ms}", echoTarget)
		f.sendGet("/")
		testutil.WaitUntil(f, "the connection to close", func() bool { return f.gateway.Stats().OpenConnections == 0 })
	})
}

func TestStalledUploadTimesOut(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		f.startWithUpstream("timeouts: {idle: 500ms}\nlimits: {api: {when: {path: /read}, rate: 9/h, key: body.user}}", echoBody)
		for _, target := range []string{"/forwarded", "/read"} {
			body, bodyWriter := f.newBodyPipe()
			go fmt.Fprint(bodyWriter, "{")
			f.assertEqual(target, f.sendRequest(f.newRequest("POST", target, body, "Content-Type", "application/json")).StatusCode, 408)
		}
	})
}

func TestClientThatStopsReadingTimesOut(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		aborted := make(chan struct{})
		f.startWithUpstream("timeouts: {idle: 500ms}", func(w http.ResponseWriter, _ *http.Request) {
			_, _ = io.Copy(w, zeroReader{})
			close(aborted)
		})
		f.openResponse(f.newRequest("GET", "/", nil).WithContext(f.Context()))
		f.waitForSignal("the download to be aborted", aborted)
	})
}

// longerThanTimeouts exceeds every timeout in shortTimeouts.
const (
	shortTimeouts      = "timeouts: {header: 1s, idle: 1s, response: 1s}\n"
	longerThanTimeouts = 1500 * time.Millisecond
)

func TestStreamsMayLastLongerThanTimeouts(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		uploaded := make(chan struct{})
		f.startWithUpstream(shortTimeouts, func(w http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodPost {
				echoBody(w, r)
				return
			}
			writeAndFlush(w, "before ")
			select {
			case <-uploaded:
				writeAndFlush(w, "after")
			case <-r.Context().Done():
			}
		})
		idleDownload := f.openResponse(f.newRequest("GET", "/", nil))

		const chunkCount = 30
		body, bodyWriter := f.newBodyPipe()
		go func() {
			defer bodyWriter.Close()
			for range chunkCount {
				fmt.Fprint(bodyWriter, "x")
				time.Sleep(longerThanTimeouts / chunkCount)
			}
		}()
		f.assertEqual("the slow upload", f.sendRequest(f.newRequest("POST", "/", body)).bodyText, strings.Repeat("x", chunkCount))
		close(uploaded)
		f.assertEqual("the idle download", f.readAll(idleDownload.Body), "before after")
	})
}
