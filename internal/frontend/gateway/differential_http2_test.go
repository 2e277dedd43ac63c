package gateway

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	frames "golang.org/x/net/http2"

	"github.com/weir/weir/internal/frontend/httpadapter"
)

// TestUpstreamReceivesExactlyTheCountedHTTP2Requests is the HTTP/2 form of
// TestUpstreamReceivesExactlyTheCountedRequests. It also sends each forwarded request
// directly to net/http's HTTP/2 server, which must parse it as the upstream did.
//
// A stream with an invalid body may be counted before it is reset, so the limit "total"
// excludes such streams. They must never reach the upstream in full.
func TestUpstreamReceivesExactlyTheCountedHTTP2Requests(t *testing.T) {
	runOnTopologies(t, []topology{plainHTTP2, h2cHTTP2}, func(f *fixture) {
		for seed := range uint64(2) {
			compareWithNetHTTP(newFixture(f.TB, f.topology), seed)
		}
	})
}

// describeHead returns the attributes of r that a limit can read, without surrounding whitespace.
func describeHead(r *http.Request) string {
	var values []string
	for _, name := range []string{"X-Key", "Cookie"} {
		for _, value := range r.Header[name] {
			values = append(values, name+": "+strings.Trim(value, " \t"))
		}
	}
	return fmt.Sprintf("%+q %+q %+q %+q", r.Method, r.Host, r.RequestURI, values)
}

func compareWithNetHTTP(f *fixture, seed uint64) {
	const quota, streamCount, streamsPerConn = 100_000, 250, 10
	type receivedRequest struct {
		*http.Request
		body string
	}
	var mu sync.Mutex
	received := make(map[string][]receivedRequest) // by X-Id
	upstreamURL := f.startUpstream(func(_ http.ResponseWriter, r *http.Request) {
		if body, err := io.ReadAll(r.Body); err == nil {
			mu.Lock()
			defer mu.Unlock()
			received[r.Header.Get("X-Id")] = append(received[r.Header.Get("X-Id")], receivedRequest{r.Clone(context.Background()), string(body)})
		}
	})
	f.startGateway(fmt.Sprintf(`upstream: %s
limits:
  each: {key: [method, host, path, headers.X-Key, headers.Cookie], rate: 1/365d, headers: false}
  total: {when: {headers.X-Framing: valid}, key: global, rate: %d/365d, algorithm: sliding_window_log}`, upstreamURL, quota))
	referenceAddr := strings.TrimPrefix(newFixture(f.TB, h2cHTTP2).startUpstream(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Parsed", describeHead(r))
	}), "h2c://")

	g := requestGenerator{Rand: rand.New(rand.NewPCG(seed, 0))}
	var streams []generatedStream
	var conn *frameConn
	for id := range streamCount {
		if id%streamsPerConn == 0 {
			conn = dialFrames(f, f.addr)
		}
		streams = append(streams, g.generateStream(id))
		conn.sendStream(streams[id].streamSpec)
		streams[id].status = conn.readResponseHead()[":status"]
		if (id+1)%streamsPerConn == 0 {
			conn.Close()
		}
	}
	f.requireNoError(f.gateway.Shutdown(f.Context()))

	mu.Lock()
	defer mu.Unlock()
	f.assertEqual("requests counted", quota-1-f.getRemaining(), len(received))
	for id, s := range streams {
		requests, description := received[strconv.Itoa(id)], fmt.Sprintf("seed %d: %q %q %q", seed, s.head, s.chunks, s.trailers)
		if len(requests) == 0 {
			continue
		}
		if len(requests) > 1 || !s.hasValidBody || s.status != "200" {
			f.Errorf("%s: forwarded %d times, with status %q", description, len(requests), s.status)
		}
		r := requests[0]
		f.assertEqual(description+": body", r.body, strings.Join(s.chunks, ""))

		reference := dialFrames(f, referenceAddr)
		if s.trailers != nil { // net/http resets a stream for some trailers that Weir drops
			s.chunks, s.trailers = append(s.chunks, ""), nil
		}
		reference.sendStream(s.streamSpec)
		if strings.HasSuffix(upstreamURL, "//"+r.Host) {
			r.Host = "" // a request without an authority is forwarded with the upstream's host
		}
		f.assertEqual(description+": head", describeHead(r.Request), reference.readResponseHead()["x-parsed"])
		reference.Close()

		// Read the key as the most permissive server would: from aliases and trailers too.
		r.Header["X-Key"] = slices.Concat(r.Header["X-Key"], r.Header["X_key"], r.Trailer["X-Key"], r.Trailer["X_key"])
		r.Header["Cookie"] = slices.Concat(r.Header["Cookie"], r.Trailer["Cookie"])
		admission := f.engine.Decide(f.Context(), httpadapter.Request{HTTP: r.Request})
		f.assertEqual(description+": the limit that has counted it", admission.RefusedBy, "each")
		admission.Finish()
	}
	if len(received) < streamCount/4 || len(received) > streamCount*3/4 {
		f.Errorf("%d of %d requests were forwarded, expected 25%% to 75%%", len(received), streamCount)
	}
}

type generatedStream struct {
	streamSpec
	// hasValidBody is false if the DATA frames or trailers make the request malformed.
	hasValidBody bool
	status       string
}

// parseFields splits lines of the form "name=value".
func parseFields(lines ...string) (fields []field) {
	for line := range strings.SplitSeq(strings.Join(lines, "|"), "|") {
		if name, value, ok := strings.Cut(line, "="); ok {
			fields = append(fields, field{name, value})
		}
	}
	return fields
}

func (g *requestGenerator) generateStream(id int) generatedStream {
	s := generatedStream{hasValidBody: true}
	s.fragmentSize, s.padLength = []int{0, 0, 7, 40}[g.IntN(4)], []uint8{0, 0, 1, 255}[g.IntN(4)]
	if g.IntN(4) == 0 {
		s.priority = frames.PriorityParam{Weight: 7, Exclusive: true}
	}
	length := g.generateFrames(&s)
	path := g.chooseBiased("", "http://other", "*", " ", "x") + g.chooseOne("/", "/", "//", "/a/../", "/%2e/", "/a%2Fb/", "/A;p/", "/é/", `/\`) + "r" + strconv.Itoa(id) +
		g.chooseBiased("", "#f", "?", "?u=http://x/", " x", "\t", "\x7f", " HTTP/1.1\r\nX: y")
	pseudoFields := []string{
		":method=" + g.chooseBiased(g.chooseOne("GET", "POST", "PUT", "HEAD", "OPTIONS", "post"), "", "CONNECT", "GET /admin", "GET\t", "PRI", "G\xc3T"),
		g.chooseBiased(":scheme=http", ":scheme=https", ":scheme=ftp", ":scheme=http://other/#", ""),
		g.chooseBiased(":authority=a", ":authority=A:80", ":authority=[::1]", ":authority=u@a", ":authority=a b", ":authority=a/b", ":authority=", ""),
		":path=" + path,
	}
	regularFields := []string{
		g.chooseOne("x-key=k", "x-key= \tk ", "x-key=", "x-key=k|x-key=second", "x=no key"),
		g.chooseOne("", "", "cookie=a=1", "cookie=a=1|cookie=b=2", "cookie=a=1; b=2|cookie=|cookie=a=3"),
		g.chooseOne("", "", "x_key=alias", "expect=100-continue", "trailer=X-Key, Cookie, X", "te=trailers", "content_length=1", "transfer_encoding=chunked"),
		g.chooseBiased("", "host=a", "host=b", "host=a|host=b", "host="),
		g.chooseBiased("", "X-Key=upper", "x-key =spaced", "x-key: a\r\nx=y", "x=y\r\nx-key: injected", "x=y\nz", "x=\x00", "=empty", ":path=/late", ":protocol=websocket",
			"connection=x-key", "transfer-encoding=chunked", "upgrade=h2c", "te=gzip", "keep-alive=1"),
		g.generateContentLength(&s, length),
	}
	for _, fields := range [][]string{pseudoFields, regularFields} {
		g.Shuffle(len(fields), func(i, j int) { fields[i], fields[j] = fields[j], fields[i] })
		s.head = append(s.head, parseFields(fields...)...)
	}
	if s.head = append(s.head, field{"x-id", strconv.Itoa(id)}); s.hasValidBody {
		s.head = append(s.head, field{"x-framing", "valid"})
	}
	return s
}

// generateFrames may add a body that contains a complete request, and trailers. It returns
// the body's length.
func (g *requestGenerator) generateFrames(s *generatedStream) (length int) {
	const innerRequest = "0\r\n\r\nGET /inner HTTP/1.1\r\nHost: a\r\nX-Key: inner\r\n\r\n"
	switch splitIndex := g.IntN(len(innerRequest)); g.IntN(5) {
	case 0, 1:
		return 0
	case 2:
		s.chunks = []string{""}
	case 3:
		s.chunks = []string{innerRequest}
	case 4:
		s.chunks = []string{innerRequest[:splitIndex], "", innerRequest[splitIndex:], ""}
	}
	switch g.IntN(8) {
	case 0, 1:
		s.trailers = parseFields(g.chooseOne("x=y", "x-key=late", "x_key=late", "cookie=late=1", "x=y|host=late", "x=y|content-length=1"))
	case 2:
		s.trailers, s.hasValidBody = parseFields(g.chooseOne(":path=/late", "x=y\r\n\r\nGET / HTTP/1.1", "X=upper", "transfer-encoding=chunked")), false
	}
	return len(strings.Join(s.chunks, ""))
}

func (g *requestGenerator) generateContentLength(s *generatedStream, length int) string {
	switch g.IntN(8) {
	case 0, 1, 2:
		return fmt.Sprintf("content-length="+g.chooseBiased("%d", "00%d", "+%d", " %d", "%d, %[1]d", "%d|content-length=%[1]d", "%d|content-length=1", "0x%x"), length)
	case 3:
		if declaredLength := g.IntN(2*length + 2); declaredLength != length {
			s.hasValidBody = false
			return fmt.Sprint("content-length=", declaredLength)
		}
	}
	return ""
}
