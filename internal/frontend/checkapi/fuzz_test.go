package checkapi

import (
	"encoding/json"
	"net/http"
	"testing"

	"github.com/valyala/fasthttp"
)

// For any request body, the response is valid JSON and its status is below 500.
func FuzzPost(f *testing.F) {
	paths := []string{"/v1/check", "/v1/settle", "/v1/renew", "/json"}
	s := newServer(reservationPolicy+`
  users: {key: [user, headers.X-Key, cookies.id, query.q, body.model], rate: 5/s, cost: {by: method, POST: 2, default: 1}}
attributes: {user: {}}
`, new(fakeClock).newStore(), "")
	for path, bodies := range [][]string{
		{
			`{"request":{"method":"POST","host":"a","path":"/llm?q=1","ip":"::1","headers":{"x-key":["a"],"Cookie":"id=2"},"body":{"model":"m"}}}`,
			`[{"attributes":{"user":"\ud800"},"request":{"ip":"192.0.2.1","path":"http://a//login/%2e"},"cost":1e3,"dry_run":true},null]`,
		},
		{`{"reservation":"e32jpr9D","cost":0,"status":204}`},
		{`{"reservation":"e32jpr9D"}`},
		{`{"domain":"d","hitsAddend":2,"descriptors":[{"entries":[{"key":"remote_address","value":"::1"},{"key":"path","value":"/x"}],"hitsAddend":0,"isNegativeHits":true},{}]}`},
	} {
		for _, body := range bodies {
			f.Add(uint8(path), []byte(body))
		}
	}
	f.Fuzz(func(t *testing.T, path uint8, body []byte) {
		var c fasthttp.RequestCtx
		c.Request.Header.SetMethod(http.MethodPost)
		c.Request.SetRequestURI(paths[int(path)%len(paths)])
		c.Request.SetBody(body)
		s.routeRequest(&c)
		if status := c.Response.StatusCode(); status >= http.StatusInternalServerError || !json.Valid(c.Response.Body()) {
			t.Errorf("status %d and body %s, expected a status below 500 and valid JSON", status, c.Response.Body())
		}
	})
}
