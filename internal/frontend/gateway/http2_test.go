package gateway

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"testing"
)

// sendFrames sends an HTTP/2 request as raw frames, so it may be invalid. A nil body sets
// END_STREAM on the HEADERS frame. It returns the response status, or "reset".
func (f *fixture) sendFrames(method string, body []byte, lengths ...string) (status string) {
	s := streamSpec{head: []field{{":method", method}, {":scheme", "http"}, {":authority", "a"}, {":path", "/"}}}
	for _, length := range lengths {
		s.head = append(s.head, field{"content-length", length})
	}
	if body != nil {
		s.chunks = []string{string(body)}
	}
	c := dialFrames(f, f.addr)
	c.sendStream(s)
	return cmp.Or(c.readResponseHead()[":status"], "reset")
}

func TestHTTP2StreamIsForwardedAsAtMostOneRequest(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		method   string
		body     []byte
		lengths  []string
		expected string // the request that the upstream receives, or empty
	}{
		"a correct length":             {"POST", []byte("abc"), []string{"3"}, `POST [3] "abc"`},
		"no body and no length":        {"POST", nil, nil, `POST [0] ""`},
		"a GET with no body or length": {"GET", nil, nil, `GET [] ""`},
		"a length and no body":         {"POST", nil, []string{"5"}, ""},
		"two lengths":                  {"POST", []byte("abc"), []string{"3", "0"}, ""},
		"one length twice":             {"POST", []byte("abc"), []string{"3", "3"}, `POST [3] "abc"`},
		"a non-numeric length":         {"POST", []byte{}, []string{"five"}, ""},
		"a body that is too short":     {"POST", []byte("abc"), []string{"5"}, ""},
		"a body that is too long":      {"POST", []byte("abcde"), []string{"3"}, ""},
		"a method that has a space":    {"GET /admin", nil, nil, ""},
	} {
		t.Run(name, func(t *testing.T) {
			f, received := newFixture(t, plainHTTP2), make(chan string, 1)
			f.startGateway("upstream: " + f.startRawUpstream(func(c *rawConn) {
				if r, err := http.ReadRequest(c.reader); err == nil {
					body, _ := io.ReadAll(r.Body)
					received <- fmt.Sprintf("%s %s %q", r.Method, r.Header["Content-Length"], body)
					c.sendText(okResponse)
				} else {
					received <- "malformed request"
				}
			}))
			status, actual := f.sendFrames(c.method, c.body, c.lengths...), ""
			if len(received) > 0 {
				actual = <-received
			}
			f.assertEqual("the upstream's request", actual, c.expected)
			f.assertEqual("status "+status+" is the upstream's", status == "200", c.expected != "")
		})
	}
}
