package gateway

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"
)

const (
	proxyProtocolPolicy = "proxy_protocol: true\ntrusted_proxies: [127.0.0.1]\n"
	proxyHeaderV1       = "PROXY TCP4 203.0.113.7 10.0.0.1 12345 80\r\n"
	proxyHeaderV2       = "\r\n\r\n\x00\r\nQUIT\n\x21\x11\x00\x0c\xcb\x00\x71\x07\x0a\x00\x00\x01\x30\x39\x00\x50"
	proxiedRequest      = "GET / HTTP/1.1\r\nHost: a\r\n\r\n"
)

// A headerPrefixConn sends header in the same segment as its first write.
type headerPrefixConn struct {
	net.Conn
	header string
}

func (c *headerPrefixConn) Write(p []byte) (int, error) {
	_, err := c.Conn.Write(append([]byte(c.header), p...))
	c.header = ""
	return len(p), err
}

// setProxyHeader replaces the client by one whose connections start with header.
func (f *fixture) setProxyHeader(header string) {
	transport := f.client.Transport.(*http.Transport).Clone()
	transport.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		return &headerPrefixConn{conn, header}, err
	}
	f.client = &http.Client{Transport: transport}
	f.Cleanup(transport.CloseIdleConnections)
}

func TestProxyHeaderSetsThePeer(t *testing.T) {
	runOnTopologies(t, []topology{plainHTTP1, plainHTTP2, tlsHTTP1, tlsHTTP2}, func(f *fixture) {
		f.startWithUpstream(proxyProtocolPolicy+"limits: {api: {rate: 2/h}}", func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprint(w, r.Header.Get("X-Forwarded-For"))
		})
		for _, c := range []struct{ header, expected string }{
			{proxyHeaderV1, "203.0.113.7"},
			{proxyHeaderV2, "203.0.113.7"},
			{"", "198.51.100.1, 127.0.0.1"},
			{"\r\n\r\n\x00\r\nQUIT\n\x20\x00\x00\x00", "198.51.100.1, 127.0.0.1"}, // LOCAL
		} {
			f.setProxyHeader(c.header)
			f.assertEqual("X-Forwarded-For", f.sendGet("/", "X-Forwarded-For", "198.51.100.1").bodyText, c.expected)
		}
		f.setProxyHeader(proxyHeaderV1)
		f.assertEqual("status of the client's third request", f.sendGet("/").StatusCode, 429)
	})
}

func TestUnacceptedProxyHeaderReturns400AndIsLogged(t *testing.T) {
	runOnTopologies(t, []topology{plainHTTP1, tlsHTTP1}, func(f *fixture) {
		for _, c := range []struct{ policy, header string }{
			{"trusted_proxies: [127.0.0.1]", proxyHeaderV1},
			{"", proxyHeaderV2},
			{"proxy_protocol: true\ntrusted_proxies: [10.0.0.1]", proxyHeaderV1},
			{proxyProtocolPolicy, proxyHeaderV2 + proxyHeaderV1},
			{proxyProtocolPolicy, "PROXY TCP4 nonsense\r\n"},
		} {
			f := newFixture(f.TB, f.topology)
			f.startWithUpstream(c.policy, f.failIfForwarded)
			conn := f.dialGateway().sendText(c.header + proxiedRequest)
			f.assertEqual("status", conn.readResponse().StatusCode, 400)
			f.assertEqual("log lines that name the setting", strings.Count(f.log.String(), "proxy_protocol"), 1)
		}
	})
}

func TestIncompleteProxyHeaderTimesOut(t *testing.T) {
	t.Parallel()
	f := newFixture(t, plainHTTP1)
	f.startWithUpstream(proxyProtocolPolicy+"timeouts: {header: 50ms}", f.failIfForwarded)
	f.dialGateway().sendText("PROXY TCP4 ").assertClosed()
}

func TestClientIPHeaderIsForwardedOnlyFromTrustedPeer(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		for proxy, expected := range map[string]string{"127.0.0.1": "[203.0.113.7] []", "10.0.0.1": "[] []"} {
			f := newFixture(f.TB, f.topology)
			f.startWithUpstream("client_ip_header: CF-Connecting-IP\ntrusted_proxies: "+proxy, func(w http.ResponseWriter, r *http.Request) {
				fmt.Fprint(w, r.Header["Cf-Connecting-Ip"], r.Header["Cf_connecting_ip"])
			})
			f.assertEqual("upstream's fields", f.sendGet("/", "cf-connecting-IP", "203.0.113.7", "CF_Connecting_IP", "192.0.2.1").bodyText, expected)
		}
	})
}

func TestCORSOnLocalResponses(t *testing.T) {
	const listedOrigin, otherOrigin = "https://app.example", "https://other.example"
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		f.startGateway("upstream: " + f.newUnreachableUpstream() + `
cors: {origins: ["` + listedOrigin + `"]}
limits:
  closed: {when: {path: /closed}, rate: 0}
  status200: {when: {path: /status200}, rate: 0, on_exceeded: {status_code: 200}}`)
		for _, c := range []struct{ method, path, origin, expected string }{
			{"GET", "/closed", listedOrigin, "429 [" + listedOrigin + "] [true] [] exposed"},
			{"GET", "/closed", otherOrigin, "429 [*] [] [] exposed"},
			{"GET", "/closed", listedOrigin + ".evil.example", "429 [*] [] [] exposed"},
			{"GET", "/closed", "", "429 [] [] [] "},
			{"GET", "/", listedOrigin, "502 [" + listedOrigin + "] [true] [] exposed"},
			{"GET", "/", otherOrigin, "502 [] [] [] "},
			{"OPTIONS", "/closed", listedOrigin, "204 [" + listedOrigin + "] [true] [PUT] "},
			{"OPTIONS", "/closed", otherOrigin, "429 [*] [] [] exposed"},
			{"OPTIONS", "/status200", otherOrigin, "429 [*] [] [] exposed"},
		} {
			res := f.sendRequest(f.newRequest(c.method, c.path, nil, "Origin", c.origin, "Access-Control-Request-Method", "PUT"))
			h, exposed := res.Header, ""
			if strings.Contains(h.Get("Access-Control-Expose-Headers"), "X-RateLimit-Remaining") {
				exposed = "exposed"
			}
			f.assertEqual(fmt.Sprint(c), fmt.Sprintf("%d %v %v %v %s", res.StatusCode,
				h["Access-Control-Allow-Origin"], h["Access-Control-Allow-Credentials"], h["Access-Control-Allow-Methods"], exposed), c.expected)
			f.assertEqual(fmt.Sprint(c, " varies by Origin"), h.Get("Vary") == "Origin", c.origin != "")
		}
	})
}

func TestLocalErrorsUseTheRPCProtocol(t *testing.T) {
	runOnTopologies(t, plainTopologies, func(f *fixture) {
		f.startGateway("upstream: " + f.newUnreachableUpstream() + "\nlimits: {api: {when: {path: /closed}, rate: 0, on_exceeded: {status_code: 403}}}")
		const refusal = `{"code":"resource_exhausted","message":"rate limit exceeded: api"}`
		for _, c := range []struct{ method, target, contentType, version, expected string }{
			{"POST", "/closed", "application/grpc-web+proto", "", "200 application/grpc-web+proto [8] "},
			{"POST", "/closed", "application/grpc-web-text", "", "200 application/grpc-web-text [8] "},
			{"POST", "/", "application/grpc-web", "", "200 application/grpc-web [14] "},
			{"POST", "/closed", "application/json", "1", "429 application/json [] " + refusal},
			{"POST", "/closed", "application/proto", "", "429 application/json [] " + refusal},
			{"GET", "/closed?encoding=json&connect=v1", "", "", "429 application/json [] " + refusal},
			{"POST", "/", "application/proto", "1", `503 application/json [] {"code":"unavailable","message":"Bad Gateway"}`},
			{"POST", "/closed", "application/connect+json", "", "200 application/connect+json [] \x02\x00\x00\x00\x4c" + `{"error":` + refusal + "}"},
			{"POST", "/", "application/json", "", `502 application/json [] {"error":"Bad Gateway"}`},
		} {
			res := f.sendRequest(f.newRequest(c.method, c.target, nil, "Content-Type", c.contentType, "Connect-Protocol-Version", c.version))
			f.assertEqual(c.target+" "+c.contentType, fmt.Sprintf("%d %s %v %s", res.StatusCode, res.Header.Get("Content-Type"), res.Header["Grpc-Status"], res.bodyText), c.expected)
		}
	})
}
