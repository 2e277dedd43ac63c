package main

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"net"
	"net/http"

	"github.com/weir/weir/internal/testutil/testcert"
)

// A request is an HTTP request, independent of the protocol version.
type request struct {
	method, path string
	headers      []header
	body         []byte
}

// A header is a request header. Its name is lowercase, as HTTP/2 requires.
type header struct{ name, value string }

func (req *request) addHeader(name, value string) {
	req.headers = append(req.headers, header{name, value})
}

// newRequest returns the request that an API client sends for key. A key always maps to
// the same route.
func (w workload) newRequest(key string) request {
	req := request{method: http.MethodGet, path: fmt.Sprintf("/api/r%d/items", max(parseKeyNumber(key), 0)%max(w.ruleCount, 1))}
	req.addHeader("x-api-key", key)
	if w.feature.modifyRequest != nil {
		w.feature.modifyRequest(&req, key)
	}
	return req
}

// A protocol builds the request for a key and parses the response, for one kind of
// listener.
type protocol struct {
	buildRequest func(w workload, key string) request
	isAllowed    func(status int, body []byte) (bool, error)
}

var proxyProtocol = protocol{buildRequest: workload.newRequest, isAllowed: isAllowedStatus}

func isAllowedStatus(status int, body []byte) (bool, error) {
	if status != http.StatusOK && status != http.StatusTooManyRequests {
		return false, fmt.Errorf("status %d: %.200s", status, body)
	}
	return status == http.StatusOK, nil
}

var forwardAuthProtocol = protocol{
	buildRequest: func(w workload, key string) request {
		req := w.newRequest(key)
		req.addHeader("x-forwarded-method", req.method)
		req.addHeader("x-forwarded-host", "api.example")
		req.addHeader("x-forwarded-uri", req.path)
		req.addHeader("x-forwarded-for", "203.0.113.7")
		req.path = "/v1/forward-auth"
		return req
	},
	isAllowed: isAllowedStatus,
}

var checkProtocol = protocol{
	buildRequest: func(w workload, key string) request {
		req := w.newRequest(key)
		return request{
			method: http.MethodPost, path: "/v1/check", headers: []header{{"content-type", "application/json"}},
			body: fmt.Appendf(nil, `{"request":{"method":%q,"path":%q,"ip":"203.0.113.7","headers":{"X-API-Key":%q}}}`, req.method, req.path, key),
		}
	},
	isAllowed: func(status int, body []byte) (bool, error) {
		allowed := bytes.HasPrefix(body, []byte(`{"allowed":true`))
		if status != http.StatusOK || !allowed && !bytes.HasPrefix(body, []byte(`{"allowed":false`)) {
			return false, fmt.Errorf("status %d: %.200s", status, body)
		}
		return allowed, nil
	},
}

// checkBatchProtocol sends 100 checks per request: key, and 99 keys derived from it. Only
// the first result is parsed.
var checkBatchProtocol = protocol{
	buildRequest: func(w workload, key string) request {
		req := checkProtocol.buildRequest(w, key)
		checks := [][]byte{req.body}
		for i := range 99 {
			checks = append(checks, bytes.Replace(req.body, []byte(key), fmt.Append(nil, key, "-", i), 1))
		}
		req.body = fmt.Appendf(nil, "[%s]", bytes.Join(checks, []byte(",")))
		return req
	},
	isAllowed: func(status int, body []byte) (bool, error) {
		return checkProtocol.isAllowed(status, bytes.TrimPrefix(body, []byte("[")))
	},
}

// An endpoint is a listener's address and the client settings for it.
type endpoint struct {
	addr      string
	tlsConfig *tls.Config // nil for cleartext
	http2     bool
	protocol
	workload workload
}

func (e endpoint) newInstance(s *serverProcess) instance {
	if e.workload.h2load != nil {
		return instance{server: s, h2loadEndpoint: &e, newCallers: e.connectNetHTTP}
	}
	if e.http2 {
		return instance{server: s, newCallers: e.connectHTTP2}
	}
	return instance{server: s, wrkEndpoint: &e, newCallers: func(h *harness, callerCount int) (callers []requestFunc) {
		for range callerCount {
			callers = append(callers, e.dialHTTP1(h))
		}
		return callers
	}}
}

func newClientTLSConfig(certs *testcert.Set) *tls.Config {
	config := certs.ClientConfig()
	config.ServerName = "localhost"
	return config
}

func (e endpoint) dial() (net.Conn, error) {
	conn, err := net.DialTimeout("tcp", e.addr, waitTimeout)
	if err == nil && e.tlsConfig != nil {
		conn = tls.Client(conn, e.tlsConfig)
	}
	return conn, err
}
