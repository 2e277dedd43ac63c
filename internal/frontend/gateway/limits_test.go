package gateway

import (
	"compress/gzip"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir/internal/testutil"
)

func TestExceededLimitReturns429(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		var forwardedCount atomic.Int32
		f.startWithUpstream("limits: {api: {rate: 1/h, key: headers.X-Key}}", func(http.ResponseWriter, *http.Request) { forwardedCount.Add(1) })
		f.assertEqual("remaining", f.sendGet("/", "x-key", "a").Header.Get("X-RateLimit-Remaining"), "0")

		res := f.sendPost("/", strings.Repeat("x", 200_000), "X-KEY", "a")
		f.assertEqual("status", res.StatusCode, 429)
		f.assertEqual("Content-Type", res.Header["Content-Type"], "[application/json]")
		f.assertEqual("has error body and Retry-After", strings.Contains(res.bodyText, `"Too Many Requests"`) && res.Header.Get("Retry-After") != "", true)
		f.assertEqual("HEAD", f.sendRequest(f.newRequest("HEAD", "/", nil, "X-Key", "a")).StatusCode, 429)
		f.assertEqual("another key", f.sendGet("/", "X-Key", "b").StatusCode, 200)
		f.assertEqual("requests forwarded", forwardedCount.Load(), 2)
	})
}

func TestLimitsReadTheQueryTheCookiesAndTheLength(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		f.startWithUpstream("limits: {bytes: {rate: 100/365d, key: [query.user, cookies.team], cost: body_bytes}}", echoBody)
		for _, testCase := range []struct{ user, team, expected string }{{"a", "x", "95"}, {"a", "x", "90"}, {"b", "x", "95"}, {"a", "y", "95"}} {
			res := f.sendPost("/?user="+testCase.user, "hello", "Cookie", "other=1; team="+testCase.team)
			f.assertEqual(fmt.Sprint(testCase), res.Header.Get("X-RateLimit-Remaining"), testCase.expected)
		}
	})
}

func TestKeyAliasesAndTrailersAreNotForwarded(t *testing.T) {
	runOnTopologies(t, allTopologies, func(f *fixture) {
		f.startWithUpstream("limits: {api: {rate: 9/h, key: headers.X-Key}}", func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			fmt.Fprint(w, r.Header["X-Key"], r.Header["X_key"], r.Header["X_other"], r.Trailer["X-Key"], r.Trailer["Checksum"])
		})
		req := f.newRequest("POST", "/", io.MultiReader(strings.NewReader("body")), "X-Key", "counted", "X_Key", "alias", "X_Other", "kept")
		req.Trailer = http.Header{"X-Key": {"late"}, "Checksum": {"kept"}}
		f.assertEqual("upstream request", f.sendRequest(req).bodyText, "[counted] [] [kept] [] [kept]")
	})
}

func TestBodyReadByLimitIsForwarded(t *testing.T) {
	runOnTopologies(t, allTopologies, func(f *fixture) {
		f.startWithUpstream("limits: {api: {rate: 1/h, key: body.user}}", echoBody)
		for i, padding := range []int{0, 0, 0, 20_000, 20_000, 20_000} {
			body := fmt.Sprintf(`{"padding":%q,"user":"u%d"}`, strings.Repeat("x", padding), i)
			for _, expected := range []int{200, 429} {
				req := f.newRequest("POST", "/", strings.NewReader(body), "Content-Type", "application/json")
				switch i % 3 {
				case 1:
					req.ContentLength = -1
				case 2:
					req.Header.Set("Expect", "100-continue")
				}
				res := f.sendRequest(req)
				f.assertEqual("status", res.StatusCode, expected)
				f.assertEqual("echoed", res.bodyText == body, expected == 200)
			}
		}
	})
}

func TestOversizedBodyReturns413UnlessLimitIsShadow(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		f.startWithUpstream(`max_body_size: 100000
limits:
  enforced: {when: {path: /enforced}, rate: 9/h, key: body.user}
  shadow: {when: {path: /shadow}, rate: 9/h, key: body.user, mode: shadow}`, echoBody)
		body := `{"padding":"` + strings.Repeat("x", 200_000) + `"}`
		postBody := func(target string) response {
			return f.sendRequest(f.newRequest("POST", target, io.MultiReader(strings.NewReader(body)), "Content-Type", "application/json"))
		}
		f.assertEqual("under a shadow limit", postBody("/shadow").bodyText, body)
		f.assertEqual("under an enforced limit", postBody("/enforced").StatusCode, 413)
	})
}

func TestCostIsSettledFromTheResponse(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		f.startWithUpstream("limits: {tokens: {key: global, rate: 1000/365d, cost: {reserve: 1, settle: response.body.used}}}", func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "application/json")
			w.Header().Set("Content-Encoding", "gzip")
			zw := gzip.NewWriter(w)
			fmt.Fprint(zw, `{"used":100}`)
			zw.Close()
		})
		f.sendGet("/")
		f.assertEqual("remaining after settlement", f.getRemaining(), 899)
	})
}

const loginPolicy = "limits: {logins: {rate: 5/15min, count: {status: [401]}, on_exceeded: {ban: 1h}}}\n"

func TestCountMatchesGatewayGenerated502(t *testing.T) {
	runOnTopologies(t, allTopologies, func(f *fixture) {
		f.startGateway("upstream: " + f.newUnreachableUpstream() + "\n" + loginPolicy)
		for range 6 {
			f.assertEqual("status", f.sendPost("/login", "x").StatusCode, 502)
		}
	})
}

func TestCountMatchesGatewayGenerated504(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		f.startWithUpstream(`timeouts: {response: 10ms}
limits:
  logins: {rate: 1/day, count: {status: [401]}}
  timeouts: {rate: 2/day, count: {status: [504]}}`, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
		f.assertEqual("statuses", fmt.Sprint(f.sendGet("/").StatusCode, f.sendGet("/").StatusCode), "504 504")
		f.assertEqual("refused by timeouts", strings.Contains(f.sendGet("/").bodyText, `"limit":"timeouts"`), true)
	})
}

func TestReservationIsRefundedOnlyIfTheRequestWasNotSent(t *testing.T) {
	runOnTopologies(t, allTopologies, func(f *fixture) {
		f.startGateway(fmt.Sprintf(`routes: [{path: /down, upstream: %q}, {path: /abort, upstream: %q}]
limits: {tokens: {rate: 100/365d, cost: {reserve: 30, settle: response.headers.X-Used}}}`,
			f.newUnreachableUpstream(), f.startUpstream(func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) })))
		for _, testCase := range []struct{ target, expected string }{{"/down", "502 100"}, {"/unrouted", "404 100"}, {"/abort", "502 70"}} {
			res := f.sendPost(testCase.target, "x")
			f.assertEqual(testCase.target, fmt.Sprint(res.StatusCode, " ", res.Header.Get("X-RateLimit-Remaining")), testCase.expected)
		}
	})
}

func TestCancelledRequestIsCountedIfItWasSent(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		ctx, cancel := context.WithCancel(f.Context())
		f.startWithUpstream("access_log: true\nlimits: {logins: {rate: 1/day, count: {status: [401]}}}", func(_ http.ResponseWriter, r *http.Request) {
			cancel()
			<-r.Context().Done()
		})
		if res, err := f.client.Do(f.newRequest("GET", "/", nil).WithContext(ctx)); err == nil {
			res.Body.Close()
		}
		testutil.WaitUntil(f, "the access log line", func() bool { return strings.Contains(f.accessLog.String(), `"status":499`) })
		f.assertEqual("status", f.sendGet("/").StatusCode, 429)
	})
}

func TestConcurrencySlotIsReleasedOnEveryOutcome(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		f.startWithUpstream("limits: {slots: {concurrent: 1}}", func(w http.ResponseWriter, r *http.Request) {
			switch r.URL.Path {
			case "/broken":
				panic(http.ErrAbortHandler)
			case "/stream":
				writeAndFlush(w, "first")
				<-r.Context().Done()
			}
		})
		waitForAdmission := func(target string) (res response) {
			testutil.WaitUntil(f, "a free concurrency slot", func() bool {
				res = f.openResponse(f.newRequest("GET", target, nil))
				return res.StatusCode != http.StatusTooManyRequests
			})
			return res
		}
		f.assertEqual("a successful request", waitForAdmission("/").StatusCode, 200)
		f.assertEqual("a failed request", waitForAdmission("/broken").StatusCode, 502)
		stream := waitForAdmission("/stream")
		f.assertEqual("during a stream", f.sendGet("/").StatusCode, 429)
		stream.Body.Close()
		f.assertEqual("after the stream is closed", waitForAdmission("/").StatusCode, 200)
	})
}

func TestDelayedRequestsArePaced(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		f.startWithUpstream("limits: {paced: {rate: 1/200ms, on_exceeded: {delay: 10s}}}", echoBody)
		start := time.Now()
		for range 3 {
			f.assertEqual("body", f.sendPost("/", "delayed").bodyText, "delayed")
		}
		f.assertEqual("delayed by two intervals", time.Since(start) >= 390*time.Millisecond, true)
	})
}

func TestDisconnectCancelsDelayedRequest(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		var forwardedCount atomic.Int32
		f.startWithUpstream("access_log: true\nlimits: {paced: {rate: 1/min, on_exceeded: {delay: 1m}}}", func(http.ResponseWriter, *http.Request) { forwardedCount.Add(1) })
		f.sendGet("/")
		ctx, cancel := context.WithTimeout(f.Context(), 500*time.Millisecond)
		defer cancel()
		if res, err := f.client.Do(f.newRequest("GET", "/", nil).WithContext(ctx)); err == nil {
			res.Body.Close()
			f.Fatalf("status %d, expected a timeout", res.StatusCode)
		}
		testutil.WaitUntil(f, "the request to be dropped", func() bool { return strings.Contains(f.accessLog.String(), `"status":499`) })
		f.assertEqual("requests forwarded", forwardedCount.Load(), 1)
	})
}

func TestAccessLog(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		f.startWithUpstream("access_log: true\nlimits: {api: {rate: 1/h, key: headers.X-Key}}", echoBody)
		for i, expected := range []string{"200 5 <nil> true", "429 %d api false"} {
			res := f.sendPost("/orders?token=secret", "hello", "X-Key", "secret")
			testutil.WaitUntil(f, "the access log line", func() bool { return strings.Count(f.accessLog.String(), "\n") > i })
			var line map[string]any
			f.requireNoError(json.Unmarshal([]byte(strings.Split(f.accessLog.String(), "\n")[i]), &line))

			f.assertEqual("request", []any{line["ip"], line["method"], line["host"], line["path"], line["protocol"]},
				[]any{"127.0.0.1", "POST", f.addr, "/orders", res.Proto})
			f.assertEqual("outcome", []any{line["status"], line["bytes"], line["refused_by"], line["upstream"] != nil},
				"["+strings.Replace(expected, "%d", fmt.Sprint(len(res.bodyText)), 1)+"]")
			_, err := time.Parse(time.RFC3339Nano, fmt.Sprint(line["time"]))
			f.requireNoError(err)
		}
		f.assertEqual("log contains a secret", strings.Contains(f.accessLog.String(), "secret"), false)
	})
}

func TestAccessLogOmitsTargetPassword(t *testing.T) {
	f := newParallelHTTP1Fixture(t)
	f.startWithUpstream("access_log: true", f.failIfForwarded)
	f.assertEqual("status", f.dialGateway().sendText("GET http://ada:secret@a/ HTTP/1.1\r\nHost: a\r\n\r\n").readResponse().StatusCode, 400)
	testutil.WaitUntil(f, "the access log line", func() bool { return f.accessLog.String() != "" })
	f.assertEqual("log contains a secret", strings.Contains(f.accessLog.String(), "secret"), false)
}

func TestLimitsMatchForwardedUpgradeHeader(t *testing.T) {
	f := newParallelHTTP1Fixture(t)
	f.startWithUpstream("limits: {sockets: {when: {headers.Upgrade: WebSocket}, rate: 0}}", echoTarget)
	for protocols, expected := range map[string]int{"websocket": 429, "WEBSOCKET": 429, "tcp, websocket": 400, "tcp": 200} {
		request := "GET / HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: " + protocols + "\r\n\r\n"
		f.assertEqual(protocols, f.dialGateway().sendText(request).readResponse().StatusCode, expected)
	}
	f.assertEqual("no upgrade", f.sendGet("/").StatusCode, 200)
}
