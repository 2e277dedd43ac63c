package checkapi

import (
	"strings"
	"testing"
	"time"
)

func TestForwardAuth(t *testing.T) {
	n := startNode(t, `
trusted_proxies: [10.0.0.0/8]
limits:
  api: {when: {path: /api, method: DELETE, host: shop.example}, key: [ip, cookies.s, headers.User-Agent], rate: 1/min}
  polite: {when: {path: /polite}, rate: 0, on_exceeded: {status_code: 200, response_body: later, headers: {X-Why: busy}}}
  slots: {when: {path: /slots}, concurrent: 1}
  logins: {when: {path: /login}, rate: 5/min, count: {status: 401}}
  models: {when: {path: /models, body.model: large}, rate: 5/min}
  bytes: {when: {path: /upload}, rate: 5000/min, cost: body_bytes}
  tokens: {when: {path: /tokens}, rate: 5/min, cost: {settle: response.headers.X-Cost}}
  trial: {concurrent: 1, mode: shadow}
`, new(fakeClock).newStore())
	for _, c := range []struct {
		endpoint, uri, forwardedFor string
		status                      int
		body, header, value         string
	}{
		{"forward-auth", "/api?x=1", "192.0.2.1", 200, "", "X-RateLimit-Remaining", "0"},
		{"forward-auth", "/API/", "198.51.100.9, 192.0.2.1, 10.0.0.1", 429, `"limit":"api"`, "Retry-After", "60"},
		{"auth-request", "/api", "192.0.2.1", 403, `"limit":"api"`, "Retry-After", "60"},
		{"auth-request", "/api", "192.0.2.2", 200, "", "RateLimit", `"api";r=0;t=60`},
		{"forward-auth", "/polite", "192.0.2.1", 429, "later", "X-Why", "busy"},
		{"forward-auth", "/free", "192.0.2.1", 200, "", "RateLimit", ""},
		{"forward-auth", "/api", "", 400, "client address", "", ""},
		{"auth-request", "", "192.0.2.1", 400, "X-Forwarded-Uri", "", ""},
		{"forward-auth", "/slots", "192.0.2.1", 501, `\"slots\" cannot work over forward-auth`, "", ""},
		{"auth-request", "/login", "192.0.2.1", 501, "the response's status", "", ""},
		{"forward-auth", "/models", "192.0.2.1", 501, "the request's body", "", ""},
		{"forward-auth", "/upload", "192.0.2.1", 501, "the request's body", "", ""},
		{"forward-auth", "/tokens", "192.0.2.1", 501, "a cost from the response", "", ""},
	} {
		actual := n.sendRequest("GET", "/v1/"+c.endpoint+"?cost=0", "", "Cookie", "s=1",
			"X-Forwarded-Method", "DELETE", "X-Forwarded-Host", "shop.example:443", "X-Forwarded-Uri", c.uri, "X-Forwarded-For", c.forwardedFor)
		if actual.status != c.status || !strings.Contains(actual.body, c.body) || actual.header.Get(c.header) != c.value {
			t.Errorf("case %+v: unexpected response %+v", c, actual)
		}
	}
}

func TestForwardAuthDelaysResponse(t *testing.T) {
	n := startNode(t, "limits: {smooth: {key: global, rate: 1/100ms, on_exceeded: {delay: 1s}}}", new(fakeClock).newStore())
	n.sendRequest("GET", "/v1/forward-auth", "")
	startTime := time.Now()
	if actual := n.sendRequest("GET", "/v1/forward-auth", ""); actual.status != 200 || time.Since(startTime) < 100*time.Millisecond {
		t.Errorf("after %v: response = %+v, expected 200 after at least 100 ms", time.Since(startTime), actual)
	}
}
