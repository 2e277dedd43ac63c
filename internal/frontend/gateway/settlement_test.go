package gateway

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/frontend/httpadapter"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/blockingstore"
	"github.com/weir/weir/internal/testutil/grpcresponse"
)

// In these policies, the limit "slots" refuses requests until the previous request is settled.
const (
	tokenPolicy = `limits:
  tokens: {rate: 1000000/365d, algorithm: sliding_window_log, cost: {reserve: 4000, settle: response.body.usage}}
  slots: {concurrent: 1}`
	failurePolicy = `limits:
  failures: {rate: 1000/365d, algorithm: sliding_window_log, count: {status: 401}}
  slots: {concurrent: 1}`
)

// measureCharge calls sendRequest, and returns the net units charged to the first limit after
// settlement.
func (f *fixture) measureCharge(sendRequest func()) int64 {
	waitForRemaining := func() (remaining int64) {
		testutil.WaitUntil(f, "the settlement", func() bool {
			request := httptest.NewRequest(http.MethodGet, "/", nil)
			request.RemoteAddr = "127.0.0.1:1"
			admission := f.engine.DryRun(f.Context(), policy.Input{Request: httpadapter.Request{HTTP: request}})
			defer admission.Finish()
			remaining = admission.Results[0].Remaining
			return admission.Status == 0
		})
		return remaining
	}
	before := waitForRemaining()
	sendRequest()
	return before - waitForRemaining()
}

func TestTruncatedResponseIsChargedAtLeastItsReservation(t *testing.T) {
	runOnTopologies(t, allTopologies, func(f *fixture) {
		abort := make(chan struct{})
		f.startWithUpstream(tokenPolicy, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Type", "text/event-stream")
			writeAndFlush(w, r.URL.Query().Get("events"))
			switch r.URL.Path {
			case "/disconnect":
				<-r.Context().Done()
			case "/abort":
				<-abort
				panic(http.ErrAbortHandler)
			}
		})
		for _, c := range []struct {
			path, events string
			expected     int64
		}{
			{"/complete", "data: {\"usage\":1}\n\n", 1},
			{"/disconnect", "data: {\"usage\":1}\n\n", 4000},
			{"/abort", "data: {\"usage\":1}\n\n", 4000},
			{"/disconnect", "data: {\"usage\":5000}\n\n", 5000},
			{"/disconnect", "data: {\"usage\":7}\n\ndata: [DONE]\n\n", 7},
		} {
			f.assertEqual(c.path+" "+c.events, f.measureCharge(func() {
				res := f.openResponse(f.newRequest("GET", c.path+"?events="+url.QueryEscape(c.events), nil))
				f.assertNextBytes(res.Body, c.events)
				if c.path == "/abort" {
					abort <- struct{}{}
				}
				if c.path != "/disconnect" {
					_, _ = io.Copy(io.Discard, res.Body)
				}
				res.Body.Close()
			}), c.expected)
		}
		f.assertEqual("MissingCost", f.engine.Stats().Limits[0].MissingCost, 0)
	})
}

func TestCompleteResponseIsChargedItsLastUsageOrItsReservation(t *testing.T) {
	runOnTopologies(t, allTopologies, func(f *fixture) {
		f.startWithUpstream(tokenPolicy, echoBody)
		f.assertEqual("an array", f.measureCharge(func() { f.sendPost("/", `[{"usage":100},{"usage":3000}]`) }), 3000)
		for range 2 {
			f.assertEqual("no usage", f.measureCharge(func() { f.sendPost("/", `{}`) }), 4000)
		}
		f.assertEqual("MissingCost", f.engine.Stats().Limits[0].MissingCost, 2)
		f.assertEqual("log lines", strings.Count(f.log.String(), "reported no cost"), 1)
	})
}

func TestClosedTunnelIsACompleteResponse(t *testing.T) {
	f := newParallelHTTP1Fixture(t)
	f.startGateway(tokenPolicy + "\nupstream: " + f.startRawUpstream(func(c *rawConn) {
		c.readRequest()
		c.sendText("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: chat\r\n\r\n")
	}))
	f.assertEqual("charge", f.measureCharge(func() {
		f.readAll(f.dialGateway().sendText("GET / HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: chat\r\n\r\n"))
	}), 4000)
	f.assertEqual("MissingCost", f.engine.Stats().Limits[0].MissingCost, 1)
}

func TestCountMatchesGRPCStatusInEveryForm(t *testing.T) {
	runOnTopologies(t, allTopologies, func(f *fixture) {
		f.startWithUpstream(failurePolicy, func(w http.ResponseWriter, r *http.Request) {
			grpcresponse.Writers[r.Header.Get("Form")](w, r.URL.RawQuery)
		})
		for form := range grpcresponse.Writers {
			for code, expected := range map[string]int{"16": 1, "0": 0, "7": 0} {
				f.assertEqual(form+" "+code, f.measureCharge(func() { f.sendGet("/?"+code, "Form", form) }), expected)
			}
			f.assertEqual(form+" after the deadline", f.measureCharge(func() { f.sendGet("/?4", "Form", form, "Grpc-Timeout", "1n") }), 1)
			f.assertEqual(form+" before the deadline", f.measureCharge(func() { f.sendGet("/?4", "Form", form, "Grpc-Timeout", "1H") }), 0)
		}
	})
}

func TestCountMatchesStatusOfRealGRPCServer(t *testing.T) {
	runOnTopologies(t, []topology{plainHTTP2, tlsHTTP2}, func(f *fixture) {
		f.startGateway(strings.Replace(failurePolicy, "401", "409", 1) + "\nupstream: " + f.startGRPCUpstream())
		ctx, client := f.dialGRPC()
		for text, expected := range map[string]codes.Code{"hello": codes.OK, "stop": codes.Aborted} {
			charge := f.measureCharge(func() {
				f.assertEqual("code", status.Code(client.Invoke(ctx, "/test.Echo/Say", wrapperspb.String(text), new(wrapperspb.StringValue))), expected)
			})
			f.assertEqual(text+" is counted", charge == 1, expected == codes.Aborted)
		}
	})
}

func TestGRPCCallIsCountedIfClientDisconnectsBeforeStatus(t *testing.T) {
	runOnTopologies(t, allTopologies, func(f *fixture) {
		f.startWithUpstream(failurePolicy, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Type", r.Header.Get("Accept"))
			writeAndFlush(w, r.URL.Query().Get("body"))
			<-r.Context().Done()
		})
		for _, c := range []struct {
			contentType, body string
			expected          int
		}{
			{"application/grpc", "\x00\x00\x00\x00\x00", 1},
			{"application/grpc-web", "\x80\x00\x00\x00\x0egrpc-status:1", 1},
			{"application/grpc-web", "\x80\x00\x00\x00\x0dgrpc-status:0", 0},
		} {
			f.assertEqual(fmt.Sprint(c), f.measureCharge(func() {
				res := f.openResponse(f.newRequest("GET", "/?body="+url.QueryEscape(c.body), nil, "Accept", c.contentType))
				f.assertNextBytes(res.Body, c.body)
				res.Body.Close()
			}), c.expected)
		}
	})
}

func TestSlotIsReleasedIfClientCancelsDuringStoreCall(t *testing.T) {
	for _, isIncomplete := range []bool{false, true} {
		t.Run(fmt.Sprint("incomplete=", isIncomplete), func(t *testing.T) {
			runOnTopologies(t, plainTopologies, func(f *fixture) {
				ctx, cancel := context.WithCancel(f.Context())
				defer cancel()
				clientDone := make(chan struct{})
				store := blockingstore.New(isIncomplete, func() {
					cancel()
					<-clientDone
				})
				f.limiterOptions = []weir.Option{weir.WithStore(store)}
				f.startWithUpstream("limits: {slots: {concurrent: 1}}", func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
				_, err := f.client.Do(f.newRequest("GET", "/", nil).WithContext(ctx)) //nolint:bodyclose // the request fails
				close(clientDone)
				f.assertEqual("cancelled", errors.Is(err, context.Canceled), true)
				store.WaitForRelease(f)
				f.requireNoError(f.engine.Limiter().Distributed().Flush(f.Context()))
			})
		})
	}
}
