package checkapi

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/testutil"
)

const perUserPolicy = `
attributes: {user: {}}
limits:
  api: {key: user, rate: 10/10s}
`

func TestCheck(t *testing.T) {
	var c fakeClock
	n := startNode(t, perUserPolicy, c.newStore())
	const checkFormat = `{"attributes":{"user":"acme"},"cost":%d,"dry_run":%t}`
	n.assertFields("/v1/check", fmt.Sprintf(checkFormat, 7, true), "allowed", "true", "limits.0.remaining", "10")
	n.assertFields("/v1/check", fmt.Sprintf(checkFormat, 7, false), "allowed", "true", "limits.0.remaining", "3", "limits.0.reset_after_sec", "7",
		"headers.RateLimit", `"api";r=3;t=1`, "reservation", "")
	c.advance(300 * time.Millisecond)
	n.assertFields("/v1/check", fmt.Sprintf(checkFormat, 4, false), "allowed", "false", "retry_after_sec", "0.7", "status", "429", "refused_by", "api",
		"headers.Retry-After", "1", "body", `{"error":"Too Many Requests","limit":"api","retry_after_sec":1}`)
	c.advance(700 * time.Millisecond)
	n.assertFields("/v1/check", fmt.Sprintf(checkFormat, 4, false), "allowed", "true", "limits.0.remaining", "0")
	n.assertFields("/v1/check", fmt.Sprintf(checkFormat, 11, false), "retry_after_sec", "", "reason", "a cost of 11 can never fit the capacity of 10")

	// All JSON encodings of a value map to the same counter.
	n.assertFields("/v1/check", ` {"attributes":{"user":42}}`, "limits.0.remaining", "9")
	n.assertFields("/v1/check", `{"attributes":{"us\u0065r":"\u00342"},"cost":1e0}`, "limits.0.remaining", "8")
	if actual := n.sendRequest("POST", "/v1/check", `{"attributes":{"user":"42"},"cost":null,"request":null}`); actual.getField("limits.0.remaining") != "7" {
		t.Errorf("with null cost and request: response = %+v, expected remaining 7", actual)
	}
}

func TestCheckParsesRequestFields(t *testing.T) {
	n := startNode(t, `
limits:
  all:
    when: {method: POST, path: "/shops/{id}", host: shop.example}
    key: [ip, params.id, query.q, headers.X-Key, cookies.c, body.model]
    rate: [5/s, 50/day]
  trial: {rate: 0, mode: shadow}
  smooth: {when: {path: /smooth}, rate: 1/s, on_exceeded: {delay: 5s}}
`, new(fakeClock).newStore())
	for i, request := range []string{
		`"method":"post","host":"shop.example","path":"/shops/1?q=a","ip":"192.0.2.1","headers":{"x-key":"k","cookie":"c=1"},"body":{"model":"m"}`,
		`"method":"POST","path":"https://shop.example/shops/1/?q=a","ip":"192.0.2.1:80","headers":{"X-KEY":["k"],"Cookie":["b=2","c=1"]},"body":"{\"model\":\"m\"}"`,
	} {
		n.assertFields("/v1/check", `{"request":{`+request+`}}`, "allowed", "true", "limits.name=trial.shadow", "true",
			"limits.quota=all/day.remaining", fmt.Sprint(49-i))
	}
	n.assertFields("/v1/check", `[{"request":{"path":"/smooth","ip":"::1"}},{"request":{"path":"/smooth","ip":"::1"}}]`, "0.delay_sec", "", "1.delay_sec", "1")
}

func TestCheckIgnoresJSONWhitespace(t *testing.T) {
	n := startNode(t, "limits: {api: {key: [host, headers.X-Key, body.n], rate: 10/day}}", new(fakeClock).newStore())
	const check = `{"request":{"headers":{"host":"a","x-key":"k\\","b":[]},"body":{"s":"}\"]","n":7}},"dry_run":false,"cost":1}`
	var indented bytes.Buffer
	if err := json.Indent(&indented, []byte(check), "\r", "\t"); err != nil {
		t.Fatal(err)
	}
	padded := "\r\n" + strings.NewReplacer(`":`, "\"\n:", ",", "\n ,").Replace(indented.String()) + "\n"
	n.assertFields("/v1/check", check, "limits.0.remaining", "9")
	n.assertFields("/v1/check", padded, "limits.0.remaining", "8")
	n.assertFields("/v1/check", "\t["+padded+","+check+" ]", "*.limits.0.remaining", "[7,6]")
	n.assertFields("/v1/check", `{"request":{"host":"a","headers":{"X-Key":"k\u005c"},"body":"{\"n\":7}"}}`, "limits.0.remaining", "5")
}

func TestInvalidInputErrorNamesField(t *testing.T) {
	n := startNode(t, perUserPolicy, new(fakeClock).newStore())
	for _, c := range []struct {
		path, body string
		status     int
		reason     string
	}{
		{"/v1/check", ``, 400, "not valid JSON: empty input"},
		{"/v1/check", `{"cost":1`, 400, "not valid JSON: unexpected EOF"},
		{"/v1/check", `{"cost":}`, 400, "at byte 9"},
		{"/v1/check", `{}{}`, 400, "not valid JSON: unexpected data after the top-level value, at byte 2"},
		{"/v1/check", strings.Repeat("[", 500_000), 400, "max depth"},
		// A syntax error takes precedence, then the batch size, then the first invalid check.
		{"/v1/check", `{"cost":-1,}`, 400, "not valid JSON"},
		{"/v1/check", `[{"cost":-1},{]`, 400, "not valid JSON"},
		{"/v1/settle", `{"status":9}x`, 400, "not valid JSON"},
		{"/v1/check", "[" + strings.Repeat(`{"request":{"headers":{"a":[{}]}}},`, maxBatchSize) + "7]", 413, "has 1001 checks"},
		{"/v1/check", `[{},{"cost":-1}]`, 400, "check 1: the request has neither"},
		{"/v1/check", `[{"cost":-1},{}]`, 400, "check 1: cost must be"},
		{"/v1/check", `"text"`, 400, "a check must be an object"},
		{"/v1/check", `7`, 400, "a check must be an object"},
		{"/v1/check", `[7]`, 400, "check 1: a check must be an object"},
		{"/v1/check", `{}`, 400, "neither a limit's key nor a client address"},
		{"/v1/check", `{"attribute":{}}`, 400, `did you mean "attributes"?`},
		{"/v1/check", `{"attributes":{"usr":"a"}}`, 400, `unknown attribute "usr"; did you mean "user"?`},
		{"/v1/check", `{"attributes":{"user":["a"]}}`, 400, "attributes.user must be a string"},
		{"/v1/check", `{"request":{"url":"/"}}`, 400, `unknown field "url"`},
		{"/v1/check", `{"request":{"ip":"invalid"}}`, 400, "request.ip"},
		{"/v1/check", `{"request":{"path":"items"}}`, 400, "request.path"},
		{"/v1/check", `{"request":{"headers":{"a":[{}]}}}`, 400, "request.headers.a"},
		{"/v1/check", `{"cost":-1}`, 400, "cost must be an integer"},
		{"/v1/check", `{"cost":1.5}`, 400, "cost must be an integer"},
		{"/v1/check", `{"cost":1e99}`, 400, "cost must be an integer"},
		{"/v1/check", `{"cost":"1"}`, 400, "cost must be an integer"},
		{"/v1/check", `{"dry_run":"yes"}`, 400, "dry_run"},
		{"/v1/check", "[" + strings.Repeat("{},", maxBatchSize) + "{}]", 413, "the maximum is 1000"},
		{"/v1/check", strings.Repeat(" ", 2*maxBodySize), 413, "larger than 1048576 bytes"},
		{"/v1/settle", `{}`, 400, "reservation is missing"},
		{"/v1/settle", `{"reservation":"x"}`, 400, "not a reservation"},
		{"/v1/settle", `{"reservation":"x","cost":-5}`, 400, "cost must be"},
		{"/v1/settle", `{"reservation":"x","status":9}`, 400, "status must be"},
		{"/v1/renew", `{"reservation":"x","cost":1}`, 400, `unknown field "cost"`},
		{"/json", `{"domian":"x"}`, 400, "domian"},
		{"/json", `{"domain":"x"}`, 400, "no descriptors"},
		{"/v1/chek", `{}`, 404, "/v1/check"},
	} {
		if actual := n.postJSON(c.path, c.body); actual.status != c.status || !strings.Contains(actual.getField("reason"), c.reason) {
			t.Errorf("%s %.40s: %d %s, expected %d %s", c.path, c.body, actual.status, actual.body, c.status, c.reason)
		}
	}
	if actual := n.sendRequest("GET", "/v1/check", ""); actual.status != 405 || actual.header.Get("Allow") != "POST" {
		t.Errorf("GET /v1/check: response = %+v, expected 405 with Allow: POST", actual)
	}
}

func TestOversizedRequestIsRejectedBeforeBodyIsRead(t *testing.T) {
	n := startNode(t, perUserPolicy, new(fakeClock).newStore())
	for request, expected := range map[string]int{
		"POST /v1/check HTTP/1.1\r\nHost: weir\r\nContent-Length: 9000000000\r\n\r\n":                 413,
		("GET /v1/forward-auth HTTP/1.1\r\nX: " + strings.Repeat("x", maxHeaderSize))[:maxHeaderSize]: 431,
		"not HTTP\r\n\r\n": 400,
	} {
		conn := testutil.Must(net.Dial("tcp", n.addr))
		testutil.Must(io.WriteString(conn, request))
		resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
		if err != nil || resp.Body.Close() != nil || resp.StatusCode != expected {
			t.Errorf("%.40q: %v, %v; expected %d", request, resp, err, expected)
		}
		conn.Close()
	}
}

func TestTokenAuthentication(t *testing.T) {
	n := startServer(t, newServer("limits: {api: {key: headers.Authorization, rate: 1/day}}", new(fakeClock).newStore(), "secret"))
	for _, path := range []string{"/v1/check", "/v1/settle", "/v1/renew", "/v1/forward-auth", "/v1/auth-request", "/json"} {
		for _, authorization := range []string{"", "Bearer", "Bearer secre", "Basic secret"} {
			if actual := n.sendRequest("POST", path, "{}", "Authorization", authorization); actual.status != http.StatusUnauthorized {
				t.Errorf("%s with Authorization %q: response = %+v, expected 401", path, authorization, actual)
			}
		}
	}
	for _, c := range []struct {
		expected int
		headers  []string
	}{
		{200, []string{"X-Weir-Token", "secret", "Authorization", "Bearer alice"}},
		{429, []string{"X-Weir-Token", "secret", "Authorization", "Bearer alice"}},
		// The decision token is not used as a limit key, which all clients would share.
		{200, []string{"Authorization", "bearer secret", "X-Forwarded-For", "192.0.2.1"}},
		{200, []string{"Authorization", "bearer secret", "X-Forwarded-For", "192.0.2.2"}},
	} {
		if actual := n.sendRequest("GET", "/v1/forward-auth", "", c.headers...); actual.status != c.expected {
			t.Errorf("headers %q: response = %+v, expected %d", c.headers, actual, c.expected)
		}
	}
	healthy := n.sendRequest("GET", "/healthcheck", "")
	n.StartDrain()
	if draining := n.sendRequest("GET", "/healthcheck", ""); healthy.status != 200 || healthy.body != "OK" || draining.status != 500 {
		t.Errorf("/healthcheck returned %+v before StartDrain and %+v after it, expected 200 and 500", healthy, draining)
	}
}
