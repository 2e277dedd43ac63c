package gateway

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/weir/weir/internal/transport/http1"
)

const (
	rootRequest     = "GET / HTTP/1.1\r\nHost: a\r\n\r\n"
	postHeadPrefix  = "POST / HTTP/1.1\r\nHost: a\r\n"
	smuggledRequest = "GET /smuggled HTTP/1.1\r\nHost: a\r\n\r\n"
)

func newParallelHTTP1Fixture(t *testing.T) *fixture {
	t.Parallel()
	return newFixture(t, plainHTTP1)
}

func TestAmbiguousRequestIsRejectedAndClosesConnection(t *testing.T) {
	f := newParallelHTTP1Fixture(t)
	f.startWithUpstream("", f.failIfForwarded)
	for name, c := range map[string]struct {
		head   string
		status int
	}{
		"length, then chunked":        {postHeadPrefix + "Content-Length: 5\r\nTransfer-Encoding: chunked\r\n", 400},
		"chunked, then length":        {postHeadPrefix + "Transfer-Encoding: chunked\r\ncontent-length: 5\r\n", 400},
		"two lengths":                 {postHeadPrefix + "Content-Length: 5\r\nContent-Length: 5\r\n", 400},
		"a list of lengths":           {postHeadPrefix + "Content-Length: 5, 5\r\n", 400},
		"a signed length":             {postHeadPrefix + "Content-Length: +5\r\n", 400},
		"an overflowing length":       {postHeadPrefix + "Content-Length: 18446744073709551621\r\n", 400},
		"two encodings":               {postHeadPrefix + "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n", 400},
		"identity":                    {postHeadPrefix + "Transfer-Encoding: identity\r\n", 400},
		"identity with a length":      {postHeadPrefix + "Transfer-Encoding: identity\r\nContent-Length: 5\r\n", 400},
		"gzip, chunked":               {postHeadPrefix + "Transfer-Encoding: gzip, chunked\r\n", 400},
		"chunked in HTTP/1.0":         {"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n", 400},
		"a space before the colon":    {postHeadPrefix + "Transfer-Encoding : chunked\r\n", 400},
		"a space in a name":           {postHeadPrefix + "Transfer Encoding: chunked\r\n", 400},
		"a folded line":               {postHeadPrefix + "Transfer-Encoding:\r\n chunked\r\n", 400},
		"a bare LF":                   {postHeadPrefix + "X: y\nTransfer-Encoding: chunked\r\n", 400},
		"a bare CR":                   {postHeadPrefix + "X: y\rTransfer-Encoding: chunked\r\n", 400},
		"a bare LF as the end":        {postHeadPrefix + "\n", 400},
		"a NUL":                       {postHeadPrefix + "X: \x00\r\n", 400},
		"two hosts":                   {postHeadPrefix + "Host: b\r\n", 400},
		"no host":                     {"GET / HTTP/1.1\r\n", 400},
		"a path in the host":          {"GET / HTTP/1.1\r\nHost: a/b\r\n", 400},
		"a fragment":                  {"GET /login#x HTTP/1.1\r\nHost: a\r\n", 400},
		"a relative target":           {"GET login HTTP/1.1\r\nHost: a\r\n", 400},
		"another scheme":              {"GET ftp://a/ HTTP/1.1\r\nHost: a\r\n", 400},
		"a user in the target":        {"GET http://u@a/ HTTP/1.1\r\nHost: a\r\n", 400},
		"GET *":                       {"GET * HTTP/1.1\r\nHost: a\r\n", 400},
		"too many Connection options": {postHeadPrefix + "Connection: " + strings.Repeat("a,", 100) + "\r\n", 400},
		"CONNECT":                     {"CONNECT a:443 HTTP/1.1\r\nHost: a:443\r\n", 501},
		"an unknown version":          {"GET / HTTP/3.0\r\nHost: a\r\n", 505},
		"a head over MaxHeadBytes":    {postHeadPrefix + "X: " + strings.Repeat("x", http1.MaxHeadBytes) + "\r\n", 431},
		"OPTIONS *, local response":   {"OPTIONS * HTTP/1.1\r\nHost: a\r\n", 200},
	} {
		conn := f.dialGateway().sendText(c.head + "\r\n0\r\n\r\n" + smuggledRequest)
		f.assertEqual(name, conn.readResponse().StatusCode, c.status)
		conn.assertClosed()
	}
}

func TestMalformedChunksNeverCompleteARequest(t *testing.T) {
	f := newParallelHTTP1Fixture(t)
	f.startWithUpstream("", func(_ http.ResponseWriter, r *http.Request) {
		if _, err := io.ReadAll(r.Body); err == nil {
			f.failIfForwarded(nil, r)
		}
	})
	for _, chunks := range []string{
		"zz\r\n", "-1\r\n", "0x1\r\na\r\n0\r\n\r\n", "1\na\r\n0\r\n\r\n", "1\r\nabc\r\n0\r\n\r\n", "1;x\ny\r\na\r\n0\r\n\r\n",
		"10000000000000001\r\na\r\n0\r\n\r\n", "0\r\nContent-Length: 5\r\n\r\n", "0\r\nno colon\r\n\r\n",
		"0\r\n\n", "1\r\na\r\n0\r\n\n", "0\n\r\n", "1\r\na\n0\r\n\r\n", "0\r\nX: y\r\n\n", "0\r\nX: y\n\r\n", "0\r\nX: y\nZ: y\r\n\r\n",
	} {
		conn := f.dialGateway().sendText(postHeadPrefix + "Transfer-Encoding: chunked\r\n\r\n" + chunks + smuggledRequest)
		f.assertEqual(fmt.Sprintf("%q", chunks), conn.readResponse().StatusCode, 400)
		conn.assertClosed()
	}
}

func TestRefusedBodyIsNotParsedAsRequest(t *testing.T) {
	f := newParallelHTTP1Fixture(t)
	f.startWithUpstream("limits: {none: {when: {method: POST}, rate: 0}}", echoTarget)
	formatHead := func(n int) string {
		return fmt.Sprintf("%sContent-Length: %d\r\n", postHeadPrefix, n*len(smuggledRequest))
	}

	// A small body is discarded, whether it arrives with its head or after the response.
	conn := f.dialGateway().sendText(formatHead(1) + "\r\n" + smuggledRequest + formatHead(1) + "\r\n")
	f.assertEqual("statuses", fmt.Sprint(conn.readResponse().StatusCode, conn.readResponse().StatusCode), "429 429")
	f.assertEqual("the next request", conn.sendText(smuggledRequest+rootRequest).readResponse().bodyText, "/")

	for _, request := range []string{
		formatHead(5000) + "\r\n" + strings.Repeat(smuggledRequest, 5000),
		formatHead(1) + "Expect: 100-continue\r\n\r\n" + smuggledRequest,
		fmt.Sprintf("%sTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n", postHeadPrefix, len(smuggledRequest), smuggledRequest),
	} {
		conn := f.dialGateway().sendText(request)
		res := conn.readResponse()
		f.assertEqual("status and Connection: close", fmt.Sprint(res.StatusCode, res.Close), "429 true")
		conn.assertClosed()
	}
}

func TestPipelinedRequestsGetResponsesInOrder(t *testing.T) {
	f := newParallelHTTP1Fixture(t)
	f.startWithUpstream("", echoBody)
	var requests, bodies []string
	for i, size := range []int{1, 30_000, 0, 2, http1.BufferSize, 3} {
		body := strings.Repeat(fmt.Sprint(i), size)
		padding := strings.Repeat("p", 5000*i) // later heads exceed http1.BufferSize, so the read buffer grows
		requests = append(requests, fmt.Sprintf("%sPadding: %s\r\nContent-Length: %d\r\n\r\n%s", postHeadPrefix, padding, size, body))
		bodies = append(bodies, body)
	}
	conn := f.dialGateway().sendText(strings.Join(requests, ""))
	for _, body := range bodies {
		f.assertEqual("body", conn.readResponse().bodyText, body)
	}
}

func TestAbsoluteTargetOverridesHost(t *testing.T) {
	f := newParallelHTTP1Fixture(t)
	f.startWithUpstream("", func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.Host, " ", r.RequestURI) })
	for target, expected := range map[string]string{
		"http://b/x?y":   "b /x?y",
		"HTTPS://b:1?y/": "b:1 /?y/",
		"/x?u=http://c/": "a /x?u=http://c/",
		"//b/x":          "a //b/x",
	} {
		f.assertEqual(target, f.dialGateway().sendText("GET "+target+" HTTP/1.1\r\nHost: a\r\n\r\n").readResponse().bodyText, expected)
	}
}

func TestHeaderListedInConnectionIsNeitherCountedNorForwarded(t *testing.T) {
	f := newParallelHTTP1Fixture(t)
	f.startWithUpstream("limits: {api: {rate: 1/h, key: headers.X-Key}}", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Connection", "X-Private")
		w.Header().Set("X-Private", "for the gateway")
		fmt.Fprint(w, r.Header["X-Key"], r.Header["Connection"], r.Header["X-Forwarded-For"], r.Host, r.ContentLength)
	})
	sendWithKey := func(key string) response {
		return f.dialGateway().sendText(postHeadPrefix + "Connection: x-key, Host, Content-Length, X-Forwarded-For\r\nX-Key: " + key + "\r\nContent-Length: 1\r\n\r\nx").readResponse()
	}
	res := sendWithKey("a")
	f.assertEqual("upstream request", res.bodyText, "[] [] [127.0.0.1]a1")
	f.assertEqual("X-Private", res.Header["X-Private"], "[]")
	f.assertEqual("with a different key", sendWithKey("b").StatusCode, 429)
}

func TestHeaderNamesKeepTheirCaseAndOrder(t *testing.T) {
	f := newParallelHTTP1Fixture(t)
	f.startGateway("upstream: " + f.startRawUpstream(func(c *rawConn) {
		expected := "GET / HTTP/1.1\r\nHost: a\r\nz-LAST: 1\r\ncookie: a=1;b\r\nSOAPAction: 2\r\n"
		actual := make([]byte, len(expected))
		_, _ = io.ReadFull(c.reader, actual)
		f.assertEqual("request", string(actual), expected)
		c.sendText("HTTP/1.1 204 All Done\r\nETag: x\r\nx-lower: y\r\n\r\n")
	}))
	conn := f.dialGateway().sendText("GET / HTTP/1.1\r\nz-LAST: 1\r\nhost: a\r\ncookie: a=1;b\r\nSOAPAction: 2\r\n\r\n")
	f.assertNextBytes(conn.reader, "HTTP/1.1 204 All Done\r\nETag: x\r\nx-lower: y\r\n")
}

func TestHTTP10Client(t *testing.T) {
	f := newParallelHTTP1Fixture(t)
	f.startWithUpstream("", func(w http.ResponseWriter, r *http.Request) {
		w.WriteHeader(http.StatusEarlyHints)
		if r.URL.Path == "/stream" {
			writeAndFlush(w, "streamed ")
		}
		fmt.Fprint(w, "body")
	})
	conn := f.dialGateway()
	res := conn.sendText("GET / HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n").readResponse()
	f.assertEqual("kept alive", res.Header.Get("Connection")+" "+res.bodyText, "keep-alive body")
	res = conn.sendText("GET /stream HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n").readResponse()
	f.assertEqual("close-delimited body", fmt.Sprint(res.TransferEncoding, res.Close, res.bodyText), "[] truestreamed body")

	conn = f.dialGateway()
	f.assertEqual("by default", conn.sendText("GET / HTTP/1.0\r\n\r\n").readResponse().bodyText, "body")
	conn.assertClosed()
}

func TestNo100ContinueUnlessUpstreamSendsIt(t *testing.T) {
	f := newParallelHTTP1Fixture(t)
	f.startWithUpstream("", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusUnauthorized) })
	conn := f.dialGateway().sendText(postHeadPrefix + "Expect: 100-continue\r\nContent-Length: 5\r\n\r\n")
	f.assertEqual("the first response", conn.readResponse().StatusCode, 401)
	conn.assertClosed()
}

func TestUpgradeToHTTPOrTLSIsIgnored(t *testing.T) {
	f := newParallelHTTP1Fixture(t)
	f.startWithUpstream("", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Header["Upgrade"], r.Header["Http2-Settings"])
	})
	for _, protocols := range []string{"h2c", "websocket, H2C", "HTTP/2.0", "TLS/1.2"} {
		request := "GET / HTTP/1.1\r\nHost: a\r\nConnection: Upgrade, HTTP2-Settings\r\nHTTP2-Settings: AA\r\nUpgrade: " + protocols + "\r\n\r\n"
		f.assertEqual(protocols, f.dialGateway().sendText(request).readResponse().bodyText, "[] []")
	}
}

const upgradeRequest = "GET / HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n"

func TestDeclinedUpgradeOpensNoTunnel(t *testing.T) {
	f := newParallelHTTP1Fixture(t)
	f.startWithUpstream("limits: {api: {rate: 1/h}}", echoTarget)
	conn := f.dialGateway().sendText(upgradeRequest + smuggledRequest)
	f.assertEqual("statuses", fmt.Sprint(conn.readResponse().StatusCode, conn.readResponse().StatusCode), "200 429")
}

func TestTunnelRelaysBufferedBytesAndHalfClose(t *testing.T) {
	f := newParallelHTTP1Fixture(t)
	f.startGateway("upstream: " + f.startRawUpstream(func(c *rawConn) {
		c.readRequest()
		c.sendText("HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: tcp\r\n\r\nhello, ")
		received, _ := io.ReadAll(c.reader)
		c.sendText(string(received))
	}))
	conn := f.dialGateway().sendText(upgradeRequest + "early ")
	f.assertEqual("status", conn.readResponse().StatusCode, 101)
	f.requireNoError(conn.sendText("late").Conn.(*net.TCPConn).CloseWrite())
	f.assertEqual("tunnelled", f.readAll(conn.reader), "hello, early late")
}
