package gateway

import (
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/weir/weir/internal/transport/http1"
)

// TestProxy runs proxyCases on every topology.
func TestProxy(t *testing.T) {
	t.Parallel()
	for name, test := range proxyCases {
		t.Run(name, func(t *testing.T) { runOnTopologies(t, allTopologies, test) })
	}
}

var proxyCases = map[string]func(*fixture){
	"the target is forwarded verbatim": func(f *fixture) {
		f.startWithUpstream("", echoTarget)
		for _, target := range []string{"/", "/a%2Fb/%6c", "//a//b/", "/a/../b/./c", "/a;v=1?x=1;y=%zz&&z", "/a?", "/caf%C3%A9?q=a+b"} {
			f.assertEqual("target", f.sendGet(target).bodyText, target)
		}
	},

	"a target is not re-escaped, and an ambiguous target returns 400": func(f *fixture) {
		f.startWithUpstream("", echoTarget)
		sendTarget := func(target string) response {
			req := f.newRequest("GET", "", nil)
			req.URL.Opaque = "//" + f.addr + target
			return f.sendRequest(req)
		}
		for _, target := range []string{"/a%2Fb|{c}", "//a%2Fb|{c}"} {
			f.assertEqual(target, strings.TrimPrefix(strings.TrimPrefix(sendTarget(target).bodyText, f.upstreamScheme+"://"), f.addr), target)
		}
		for _, target := range []string{"/login#x", "/login HTTP/1.1"} {
			f.assertEqual(target, sendTarget(target).StatusCode, 400)
		}
	},

	"any method and body size is forwarded": func(f *fixture) {
		f.startWithUpstream("", func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Seen", fmt.Sprint(r.Method, r.ContentLength))
			echoBody(w, r)
		})
		for _, method := range []string{"GET", "POST", "PUT", "DELETE", "PROPFIND"} {
			for _, size := range []int{0, 1, http1.BufferSize, 100_000} {
				body := strings.Repeat("x", size)
				res := f.sendRequest(f.newRequest(method, "/", strings.NewReader(body)))
				f.assertEqual("body", res.bodyText, body)
				f.assertEqual("method and length", res.Header.Get("Seen"), method+strconv.Itoa(size))
			}
		}
	},

	"a multipart form is forwarded unparsed": func(f *fixture) {
		f.startWithUpstream("", echoBody)
		const form = "preamble\r\n--b\r\nnot a header\r\n--b--"
		f.assertEqual("body", f.sendPost("/", form, "Content-Type", "multipart/form-data; boundary=b").bodyText, form)
	},

	"no default header is added": func(f *fixture) {
		f.startWithUpstream("", func(w http.ResponseWriter, r *http.Request) {
			f.assertEqual("request headers", slices.Sorted(maps.Keys(r.Header)), "[Content-Length Via X-Forwarded-For X-Forwarded-Host X-Forwarded-Proto]")
			w.Header()["Content-Type"] = nil
			w.Header().Set("Date", "Tue, 15 Nov 1994 08:12:31 GMT")
			fmt.Fprint(w, "<html>")
		})
		res := f.sendPost("/", "x", "User-Agent", "")
		f.assertEqual("response headers", res.Header, "map[Content-Length:[6] Date:[Tue, 15 Nov 1994 08:12:31 GMT]]")
	},

	"repeated headers and cookies keep their values": func(f *fixture) {
		cookies := []string{"a=1; Expires=Wed, 21 Oct 2099 07:28:00 GMT", "b=2", "a=3; Path=/x"}
		f.startWithUpstream("", func(w http.ResponseWriter, r *http.Request) {
			f.assertEqual("X-Many", r.Header["X-Many"], "[1 2 3]")
			f.assertEqual("Cookie", r.Header["Cookie"], `[a="x y"; flag; b=]`)
			w.Header()["Set-Cookie"] = cookies
		})
		res := f.sendGet("/", "X-Many", "1", "X-Many", "2", "X-Many", "3", "Cookie", `a="x y"; flag; b=`)
		f.assertEqual("Set-Cookie", strings.Join(res.Header["Set-Cookie"], "|"), strings.Join(cookies, "|"))
	},

	"repeated Content-Encoding fields are preserved": func(f *fixture) {
		f.startWithUpstream("", func(w http.ResponseWriter, r *http.Request) {
			w.Header()["Content-Encoding"] = []string{"deflate", "br"}
			w.Header().Set("Large", r.Header.Get("Large"))
			fmt.Fprint(w, "bytes")
		})
		for _, padding := range []int{1, 5 * http1.BufferSize} {
			res := f.sendGet("/", "Large", strings.Repeat("h", padding))
			f.assertEqual("Content-Encoding", strings.Join(res.Header["Content-Encoding"], ", "), "deflate, br")
		}
	},

	"header blocks of 64 KiB are forwarded in both directions": func(f *fixture) {
		largeValue := strings.Repeat("h", 64<<10)
		f.startWithUpstream("", func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Large", r.Header.Get("Large"))
			echoBody(w, r)
		})
		for _, value := range []string{"small", largeValue, "small"} {
			res := f.sendPost("/", "body", "Large", value)
			f.assertEqual("header", res.Header.Get("Large"), value)
			f.assertEqual("body", res.bodyText, "body")
		}
	},

	"hop-by-hop headers are removed": func(f *fixture) {
		f.startWithUpstream("", func(w http.ResponseWriter, r *http.Request) {
			f.assertEqual("Proxy-Authorization", r.Header["Proxy-Authorization"], "[]")
			f.assertEqual("TE", r.Header["Te"], "[trailers]")
			w.Header().Set("Keep-Alive", "timeout=5")
			w.Header().Set("Proxy-Authenticate", "Basic")
		})
		res := f.sendGet("/", "Proxy-Authorization", "Basic eDp5", "Te", "trailers")
		f.assertEqual("hop-by-hop headers", res.Header.Get("Keep-Alive")+res.Header.Get("Proxy-Authenticate"), "")
	},

	"an untrusted peer's forwarding headers are replaced": func(f *fixture) {
		f.startWithUpstream("", echoForwarding)
		scheme, _, _ := strings.Cut(f.buildURL(""), ":")
		f.assertEqual("upstream request", f.sendGet("/", forgedHeaders...).bodyText, fmt.Sprintf("%s [127.0.0.1] [%s] [%[1]s] [] [] []", f.addr, scheme))
	},

	"a trusted proxy's forwarding headers are extended": func(f *fixture) {
		f.startWithUpstream("trusted_proxies: [127.0.0.0/8]", echoForwarding)
		f.assertEqual("upstream request", f.sendGet("/", forgedHeaders...).bodyText,
			f.addr+" [192.0.2.1, 192.0.2.2, 127.0.0.1] [wss] [shop.example] [for=192.0.2.1] [192.0.2.1] []")
	},

	"HEAD, 204 and 304 have no body": func(f *fixture) {
		f.startWithUpstream("", func(w http.ResponseWriter, r *http.Request) {
			status, _ := strconv.Atoi(r.URL.Path[1:])
			w.Header().Set("Etag", `"v1"`)
			w.WriteHeader(status)
			fmt.Fprint(w, "hello")
		})
		head := f.sendRequest(f.newRequest("HEAD", "/200", nil))
		f.assertEqual("HEAD", fmt.Sprint(head.ContentLength, head.bodyText), "5")
		for _, status := range []string{"204", "304"} {
			res := f.sendGet("/" + status)
			f.assertEqual("response", fmt.Sprint(res.StatusCode, res.Header.Get("Etag"), res.bodyText), status+`"v1"`)
		}
		f.assertEqual("the next body", f.sendGet("/200").bodyText, "hello")
	},

	"chunks and trailers are forwarded in both directions": func(f *fixture) {
		f.startWithUpstream("", func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			w.Header().Set("Trailer", "Declared")
			writeAndFlush(w, string(body))
			w.Header().Set("Declared", r.Trailer.Get("Checksum"))
			w.Header().Set(http.TrailerPrefix+"Undeclared", "yes")
		})
		req := f.newRequest("POST", "/", io.MultiReader(strings.NewReader("one "), strings.NewReader("two")))
		req.Trailer = http.Header{"Checksum": {"abc"}}
		res := f.sendRequest(req)
		f.assertEqual("body", res.bodyText, "one two")
		f.assertEqual("trailers", res.Trailer, "map[Declared:[abc] Undeclared:[yes]]")
	},

	"each response write is flushed": func(f *fixture) {
		chunkReceived := make(chan struct{})
		f.startWithUpstream("", func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/sized" {
				w.Header().Set("Content-Length", "27")
			}
			for i := range 3 {
				writeAndFlush(w, fmt.Sprintf("data: %d\n\n", i))
				select {
				case <-chunkReceived:
				case <-r.Context().Done():
				}
			}
		})
		for _, target := range []string{"/events", "/sized"} {
			res := f.openResponse(f.newRequest("GET", target, nil))
			for i := range 3 {
				f.assertNextBytes(res.Body, fmt.Sprintf("data: %d\n\n", i))
				chunkReceived <- struct{}{}
			}
			f.assertEqual("remaining body", f.readAll(res.Body), "")
		}
	},

	"a head arrives before its body is written": func(f *fixture) {
		f.startWithUpstream("", func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set(r.Header.Get("Name"), r.Header.Get("Value"))
			writeAndFlush(w, "")
			<-r.Context().Done()
		})
		for name, value := range map[string]string{"Content-Type": "text/event-stream", "Content-Length": "5"} {
			f.assertEqual(name, f.openResponse(f.newRequest("GET", "/", nil, "Name", name, "Value", value)).Header.Get(name), value)
		}
	},

	"both bodies stream concurrently": func(f *fixture) {
		f.startWithUpstream("", echoDuplex)
		body, bodyWriter := f.newBodyPipe()
		res := f.openResponse(f.newRequest("POST", "/", body))
		for _, message := range []string{"ping", "pong"} {
			fmt.Fprint(bodyWriter, message)
			f.assertNextBytes(res.Body, message)
		}
		bodyWriter.Close()
		f.assertEqual("remaining body", f.readAll(res.Body), "")
	},

	"the upstream may respond before the upload ends": func(f *fixture) {
		f.startWithUpstream("", func(w http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodPost {
				w.WriteHeader(http.StatusRequestEntityTooLarge)
			}
			fmt.Fprint(w, r.Method)
		})
		body, bodyWriter := f.newBodyPipe()
		go func() { _, _ = bodyWriter.Write(make([]byte, 1000)) }()
		req := f.newRequest("POST", "/", body)
		req.ContentLength = 1 << 30
		res := f.sendRequest(req)
		f.assertEqual("early response", fmt.Sprint(res.StatusCode, res.bodyText), "413POST")
		f.assertEqual("the next response", f.sendGet("/").bodyText, "GET")
	},

	"Expect: 100-continue receives 100 Continue": func(f *fixture) {
		f.startWithUpstream("", echoBody)
		f.assertEqual("body", f.sendPost("/", "payload", "Expect", "100-continue").bodyText, "payload")
	},

	"a refused request receives no 100 Continue": func(f *fixture) {
		f.startWithUpstream("limits: {none: {rate: 0}}", f.failIfForwarded)
		req, interim := traceInterim(f.newRequest("POST", "/", strings.NewReader("payload"), "Expect", "100-continue"))
		f.assertEqual("status", f.sendRequest(req).StatusCode, 429)
		f.assertEqual("interim responses", *interim, "[]")
	},

	"interim responses are relayed": func(f *fixture) {
		f.startWithUpstream("limits: {api: {rate: 5/h}}", func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Link", "</app.css>; rel=preload")
			w.WriteHeader(http.StatusEarlyHints)
			w.Header().Del("Link")
			w.WriteHeader(http.StatusCreated)
		})
		req, interim := traceInterim(f.newRequest("GET", "/", nil))
		res := f.sendRequest(req)
		f.assertEqual("interim responses", *interim, "[103 </app.css>; rel=preload]")
		f.assertEqual("final response", fmt.Sprint(res.StatusCode, res.Header["Link"], res.Header["X-Ratelimit-Remaining"]), "201 [] [4]")
	},

	"a client disconnect cancels the upstream request": func(f *fixture) {
		requestReceived, cancelled := make(chan struct{}, 1), make(chan struct{}, 1)
		f.startWithUpstream("", func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/streaming" {
				writeAndFlush(w, "first")
			} else {
				requestReceived <- struct{}{}
			}
			_, _ = io.Copy(io.Discard, r.Body)
			<-r.Context().Done()
			cancelled <- struct{}{}
		})
		unfinishedBody, bodyWriter := f.newBodyPipe()
		for _, body := range []io.Reader{nil, strings.NewReader(strings.Repeat("x", 100_000)), unfinishedBody} {
			ctx, cancel := context.WithCancel(f.Context())
			go func() {
				<-requestReceived
				cancel()
				if body == unfinishedBody {
					bodyWriter.CloseWithError(context.Canceled)
				}
			}()
			if res, err := f.client.Do(f.newRequest("POST", "/", body).WithContext(ctx)); err == nil {
				res.Body.Close()
				f.Errorf("status %d, expected a cancellation error", res.StatusCode)
			}
			f.waitForSignal("the cancellation", cancelled)
		}
		f.openResponse(f.newRequest("GET", "/streaming", nil)).Body.Close()
		f.waitForSignal("the cancellation of a stream", cancelled)
		f.assertEqual("upstream errors", f.getUpstreamErrors(), "map[]")
	},

	"a truncated response causes a client error": func(f *fixture) {
		f.startWithUpstream("", func(w http.ResponseWriter, r *http.Request) {
			writeAndFlush(w, "the first half")
			_, _ = r.Body.Read(make([]byte, 1))
			panic(http.ErrAbortHandler)
		})
		res, err := f.client.Do(f.newRequest("GET", "/", nil))
		if err == nil {
			defer res.Body.Close()
			_, err = io.ReadAll(res.Body)
		}
		f.assertEqual("the client received an error", err != nil, true)
		f.assertEqual("upstream errors", len(f.getUpstreamErrors()), 1)
	},

	"an unreachable upstream returns 502, and the cause is only logged": func(f *fixture) {
		f.startGateway("upstream: " + f.newUnreachableUpstream() + "\nlimits: {api: {rate: 5/h}}")
		res := f.sendPost("/?token=secret", "body")
		f.assertEqual("response", fmt.Sprint(res.StatusCode, res.bodyText), `502{"error":"Bad Gateway"}`)
		f.assertEqual("remaining", res.Header.Get("X-RateLimit-Remaining"), "4")
		f.assertEqual("upstream errors", f.getUpstreamErrors(), "map[connect:1]")
		f.assertLog("cause=connect", "secret")
	},

	"a response timeout returns 504": func(f *fixture) {
		f.startWithUpstream("timeouts: {response: 100ms}", func(_ http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			<-r.Context().Done()
		})
		f.assertEqual("GET", f.sendGet("/").bodyText, `{"error":"Gateway Timeout"}`)
		f.assertEqual("POST", f.sendPost("/", strings.Repeat("x", 100_000)).StatusCode, 504)
		f.assertEqual("upstream errors", f.getUpstreamErrors(), "map[timeout:2]")
		f.assertLog("cause=timeout", "canceled")
	},

	"round-robin skips unreachable upstreams": func(f *fixture) {
		startNamedUpstream := func(name string) string {
			return f.startUpstream(func(w http.ResponseWriter, r *http.Request) {
				w.Header().Set("Name", name)
				echoBody(w, r)
			})
		}
		f.startGateway(fmt.Sprintf("upstream: [%q, %q, %q]", f.newUnreachableUpstream(), startNamedUpstream("a"), startNamedUpstream("b")))
		requestCounts, body := map[string]int{}, strings.Repeat("x", 50_000)
		for range 20 {
			res := f.sendPost("/", body)
			f.assertEqual("body", res.bodyText, body)
			requestCounts[res.Header.Get("Name")]++
		}
		f.assertEqual("requests per upstream", requestCounts, "map[a:10 b:10]")
	},

	"routes choose the upstream, its path and its Host": func(f *fixture) {
		url := f.startUpstream(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.Host, r.RequestURI) })
		_, upstreamHost, _ := strings.Cut(url, "://")
		f.startGateway(fmt.Sprintf(`routes:
  - {path: /kept, upstream: "%[1]s"}
  - {path: /stripped, upstream: "%[1]s/v2/", strip_prefix: true}
  - {path: /renamed, upstream: "%[1]s", rewrite_host: true}
  - {path: /only, host: shop.example, method: POST, upstream: "%[1]s/shop"}`, url))
		f.assertEqual("kept", f.sendGet("/kept/x?q").bodyText, f.addr+"/kept/x?q")
		f.assertEqual("stripped", f.sendGet("/stripped/a%2Fb?q").bodyText, f.addr+"/v2/a%2Fb?q")
		f.assertEqual("renamed", f.sendGet("/renamed").bodyText, upstreamHost+"/renamed")
		f.assertEqual("no route", f.sendGet("/other").bodyText, `{"error":"Not Found"}`)
		req := f.newRequest("POST", "/only", nil)
		f.assertEqual("another host", f.sendRequest(req).StatusCode, 404)
		req.Host = "shop.example"
		f.assertEqual("matching host", f.sendRequest(req).bodyText, "shop.example/shop/only")
		req.Method = http.MethodPut
		f.assertEqual("another method", f.sendRequest(req).StatusCode, 404)
	},
}

var forgedHeaders = []string{
	"X-Forwarded-For", "192.0.2.1", "X-Forwarded-For", "192.0.2.2", "X-Forwarded-Proto", "wss",
	"X-Forwarded-Host", "shop.example", "Forwarded", "for=192.0.2.1", "X-Real-Ip", "192.0.2.1", "X_forwarded_for", "192.0.2.3",
}

func echoForwarding(w http.ResponseWriter, r *http.Request) {
	fmt.Fprint(w, r.Host)
	for _, name := range []string{"X-Forwarded-For", "X-Forwarded-Proto", "X-Forwarded-Host", "Forwarded", "X-Real-Ip", "X_forwarded_for"} {
		fmt.Fprint(w, " ", r.Header[name])
	}
}

// echoDuplex writes and flushes each read of the request body.
func echoDuplex(w http.ResponseWriter, r *http.Request) {
	_ = http.NewResponseController(w).EnableFullDuplex()
	writeAndFlush(w, "")
	for buf := make([]byte, 1024); ; {
		n, err := r.Body.Read(buf)
		writeAndFlush(w, string(buf[:n]))
		if err != nil {
			return
		}
	}
}

func traceInterim(req *http.Request) (*http.Request, *[]string) {
	var responses []string
	return req.WithContext(httptrace.WithClientTrace(req.Context(), &httptrace.ClientTrace{
		Got1xxResponse: func(status int, header textproto.MIMEHeader) error {
			responses = append(responses, fmt.Sprint(status, " ", header.Get("Link")))
			return nil
		},
	})), &responses
}

// getUpstreamErrors returns the non-zero failure counts by cause.
func (f *fixture) getUpstreamErrors() map[string]uint64 {
	counts := f.gateway.Stats().UpstreamErrors
	maps.DeleteFunc(counts, func(_ string, n uint64) bool { return n == 0 })
	return counts
}

func (f *fixture) assertLog(expected, forbidden string) {
	f.Helper()
	if log := f.log.String(); !strings.Contains(log, expected) || strings.Contains(log, forbidden) {
		f.Errorf("expected a log with %q and without %q", expected, forbidden)
	}
}
