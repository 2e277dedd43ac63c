package checkapi

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/weir/weir/internal/testutil"
)

// sendRaw writes input to a new connection, and returns the status of each
// response until the server closes it.
func (n *testNode) sendRaw(input io.Reader) (statuses []int) {
	conn := testutil.Must(net.Dial("tcp", n.addr))
	defer conn.Close()
	_, _ = io.Copy(conn, input) // fails if the server closes the connection first
	for in := bufio.NewReader(conn); ; {
		resp, err := http.ReadResponse(in, nil)
		if err != nil {
			return statuses
		}
		resp.Body.Close()
		statuses = append(statuses, resp.StatusCode)
	}
}

func TestAmbiguousFramingClosesTheConnection(t *testing.T) {
	const (
		body        = "{\n\n\"attributes\": {\"user\": \"a\"}\r\n\r\n}\n\n"
		requestLine = "POST /v1/check HTTP/1.1\r\nHost: weir\r\n"
		chunkedHead = requestLine + "Transfer-Encoding: chunked\r\n\r\n"
		lastRequest = "GET /healthcheck HTTP/1.1\r\nHost: weir\r\nConnection: close\r\n\r\n"
	)
	chunk := fmt.Sprintf("%x\r\n%s\r\n", len(body), body)
	contentLengthRequest := fmt.Sprintf("%sContent-Length: %d\r\n\r\n%s", requestLine, len(body), body)
	n := startNode(t, perUserPolicy, new(fakeClock).newStore())
	for request, expected := range map[string][]int{
		chunkedHead + chunk + "0\r\n\r\n":                                                             {200, 200},
		chunkedHead + chunk + "0\r\nX: y\r\n\r\n":                                                     {200, 200},
		chunkedHead + chunk + "0\r\n\r\n" + contentLengthRequest:                                      {200, 200, 200},
		chunkedHead + chunk + "0\r\n\n":                                                               {400},
		chunkedHead + "000" + chunk + "0;x\r\n\r\n":                                                   {200, 200},
		chunkedHead + chunk + "00;x=y\r\n\n":                                                          {400},
		contentLengthRequest + chunkedHead + chunk + "0\r\n\n":                                        {200, 400},
		requestLine + "Transfer-Encoding: identity\r\n\r\n":                                           {400},
		"GET /healthcheck#x HTTP/1.1\r\nHost: a\r\n\r\n":                                              {400},
		chunkedHead + "0\r\n\n":                                                                       {400},
		chunkedHead + chunk + "0\n\r\n":                                                               {400},
		chunkedHead + chunk + "0\r\nX: y\r\n\n":                                                       {400},
		chunkedHead + chunk + "0\r\nX: y\n\r\n":                                                       {400},
		"GET /healthcheck HTTP/1.1\r\nHost: a\r\n\n":                                                  {400},
		requestLine + "X: y\nTransfer-Encoding: chunked\r\n\r\n" + chunk + "0\r\n\r\n":                {400},
		requestLine + "content-length: 3\r\nTransfer-Encoding: chunked\r\n\r\n" + chunk + "0\r\n\r\n": {400},
	} {
		if actual := n.sendRaw(strings.NewReader(request + lastRequest)); !slices.Equal(actual, expected) {
			t.Errorf("%q: statuses %v, expected %v", request, actual, expected)
		}
		// After a 400, the TCP reset caused by the unread bytes could discard the response.
		if expected[len(expected)-1] != http.StatusOK {
			continue
		}
		if actual := n.sendRaw(iotest.OneByteReader(strings.NewReader(request + lastRequest))); !slices.Equal(actual, expected) {
			t.Errorf("%q, a byte at a time: statuses %v, expected %v", request, actual, expected)
		}
	}
}

// fasthttp 1.81 returns received trailers from Peek and PeekAll.
func TestTrailersAreNotReadAsHeaders(t *testing.T) {
	const head = "POST /v1/forward-auth HTTP/1.1\r\nHost: weir\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n"
	const policyYAML = "limits: {blocked: {key: global, when: {headers.X-Plan: blocked}, rate: 0}}"
	n := startServer(t, newServer(policyYAML, new(fakeClock).newStore(), "secret"))
	const tokenField = tokenHeader + ": secret\r\n"
	for _, trailerDeclaration := range []string{"", "Trailer: X-Plan, " + tokenHeader + "\r\n"} {
		for request, expected := range map[string]int{
			"\r\n0\r\n" + tokenField + "\r\n":                                401,
			tokenField + "\r\n0\r\nX-Plan: blocked\r\n\r\n":                  200,
			tokenField + "X-Plan: blocked\r\n\r\n0\r\nX-Plan: other\r\n\r\n": 429,
		} {
			if actual := n.sendRaw(strings.NewReader(head + trailerDeclaration + request)); !slices.Equal(actual, []int{expected}) {
				t.Errorf("%q: statuses %v, expected %d", trailerDeclaration+request, actual, expected)
			}
		}
	}
}
