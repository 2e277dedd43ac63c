package checkapi

import (
	"strings"
	"testing"
)

const edgePolicy = `
client_ip_header: X-Real-IP
cors: {origins: ["https://app.example"]}
limits:
  closed: {when: {path: /closed}, rate: 0}
  client: {when: {path: /client}, rate: 1/h}
`

func TestForwardAuthClientIPHeaderCORSAndRPCErrors(t *testing.T) {
	n := startNode(t, edgePolicy, new(fakeClock).newStore())
	for _, c := range []struct {
		method, uri         string
		headers             []string
		status              int
		body, header, value string
	}{
		{"GET", "/client", []string{"X-Real-IP", "203.0.113.7"}, 200, "", "", ""},
		{"GET", "/client", []string{"X-Real-IP", "203.0.113.8"}, 200, "", "", ""},
		{"GET", "/client", []string{"X-Real-IP", "203.0.113.7"}, 429, "", "", ""},
		{"GET", "/client", nil, 200, "", "", ""},
		{"GET", "/closed", []string{"Origin", "https://other.example"}, 429, "", "Access-Control-Allow-Origin", "*"},
		{"GET", "/closed", []string{"Origin", "https://app.example"}, 429, "", "Access-Control-Allow-Credentials", "true"},
		// A 2xx status would make the proxy forward these requests.
		{"OPTIONS", "/closed", []string{"Origin", "https://app.example", "Access-Control-Request-Method", "PUT"}, 429, "", "Access-Control-Allow-Methods", "PUT"},
		{"POST", "/closed", []string{"Content-Type", "application/grpc-web"}, 429, "", "Grpc-Status", "8"},
		{"GET", "/closed?connect=v1", nil, 429, `"code":"resource_exhausted"`, "", ""},
	} {
		actual := n.sendRequest("GET", "/v1/forward-auth", "", append(c.headers, "X-Forwarded-Method", c.method, "X-Forwarded-Uri", c.uri, "X-Forwarded-For", "192.0.2.1")...)
		if actual.status != c.status || !strings.Contains(actual.body, c.body) || actual.header.Get(c.header) != c.value {
			t.Errorf("case %+v: unexpected response %+v", c, actual)
		}
	}
}

func TestCheckRefusalHasCORSHeaders(t *testing.T) {
	n := startNode(t, edgePolicy, new(fakeClock).newStore())
	for request, expected := range map[string][]string{
		`"headers":{"origin":"https://other.example"}`: {`"status":429`, `"Access-Control-Allow-Origin":"*"`},
		`"method":"OPTIONS","headers":{"Origin":"https://app.example","Access-Control-Request-Method":"PUT"}`: {
			`"allowed":false`, `"status":204`, `"Access-Control-Allow-Methods":"PUT"`, `"Vary":"Origin, Access-Control-Request-Method`,
		},
	} {
		actual := n.postJSON("/v1/check", `{"request":{"path":"/closed","ip":"192.0.2.1",`+request+`}}`)
		for _, text := range expected {
			if !strings.Contains(actual.body, text) {
				t.Errorf("%s: the response %s lacks %s", request, actual.body, text)
			}
		}
	}
}
