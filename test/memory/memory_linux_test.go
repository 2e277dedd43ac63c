package memory

import (
	"bufio"
	"bytes"
	"context"
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	frames "golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

var weirProgram = flag.String("weir", "", "absolute `path` of the weir binary to measure")

const (
	maxPeakMiB     = 512
	maxConnections = 10_000
	// maxHighMemoryStreams is the stream count that stays under maxPeakMiB if each stream uses
	// TLS or an HTTP/2 upstream.
	maxHighMemoryStreams = 5500
	// maxOutage is the maximum time between successful probes from probeAddress.
	maxOutage     = 5 * time.Second
	probeInterval = 100 * time.Millisecond
	// holdDuration is how long a test sustains the load after applyLoad returns.
	holdDuration = 2 * time.Second

	bodyPolicy = "limits: {closed: {when: {headers.X-Key: refused}, rate: 0}, api: {key: body.user, rate: 1000000/s}}"
	// brotliBody has a 16 MiB window, and decompresses to 16 MB.
	brotliBody = "\x9f\xff\x23\xf4\x00\x24\x40\xe2\xb1\x40\x72\x37\xe8\x01"
)

type scenario struct {
	name           string
	useTLS, useH2C bool
	policy         string
	probeBody      string
	applyLoad      func(*node)
}

func TestPeakMemory(t *testing.T) {
	if *weirProgram == "" {
		t.Skip("-weir is not set")
	}
	largeProbeBody := `{"user":"a","text":"` + strings.Repeat("x", 8<<20) + `"}`
	for _, s := range []scenario{
		{name: "zero window", applyLoad: openZeroWindowStreams(64 << 10)},
		{name: "zero window to h2c", useH2C: true, applyLoad: openZeroWindowStreams(1 << 20)},
		{name: "large header HTTP1", applyLoad: sendLargeHTTP1Headers},
		{name: "large header HTTP1 TLS", useTLS: true, applyLoad: sendLargeHTTP1Headers},
		{name: "large header HTTP2", applyLoad: sendLargeHTTP2Headers},
		{name: "large header HTTP2 TLS", useTLS: true, applyLoad: sendLargeHTTP2Headers},
		{name: "SSE", applyLoad: openIdleStreams("/sse", "", 200, maxConnections)},
		{name: "SSE TLS", useTLS: true, applyLoad: openIdleStreams("/sse", "", 200, maxHighMemoryStreams)},
		{name: "SSE to h2c", useH2C: true, applyLoad: openIdleStreams("/sse", "", 200, maxHighMemoryStreams)},
		{name: "SSE HTTP2", applyLoad: openIdleHTTP2Streams},
		{name: "WebSocket", applyLoad: openIdleStreams("/websocket", upgradeFields, 101, maxConnections)},
		{name: "WebSocket TLS", useTLS: true, applyLoad: openIdleStreams("/websocket", upgradeFields, 101, maxHighMemoryStreams)},
		{name: "response cost", policy: "limits: {api: {rate: 1000000/s, cost: {reserve: 1, settle: response.body.cost}}}", applyLoad: readLargeResponses},
		{name: "Brotli", policy: bodyPolicy, probeBody: `{"user":"a"}`, applyLoad: sendBrotliBodies},
		{name: "stalled uploads", policy: bodyPolicy, probeBody: largeProbeBody, applyLoad: sendStalledUploads("admitted")},
		{name: "refused uploads", policy: bodyPolicy, probeBody: largeProbeBody, applyLoad: sendStalledUploads("refused")},
		{name: "idle connections", applyLoad: openIdleConns},
	} {
		t.Run(s.name, func(t *testing.T) { runScenario(t, s) })
	}
}

func runScenario(t *testing.T, s scenario) {
	n := startNode(t, s)
	ctx, stopProbes := context.WithCancel(t.Context())
	var probes sync.WaitGroup
	for _, address := range []string{probeAddress, loadAddress} {
		probes.Go(func() { n.runProbes(ctx, address, s.probeBody) })
	}
	s.applyLoad(n)
	time.Sleep(holdDuration)
	stopProbes()
	probes.Wait()
	if n.expectedStreams > 0 {
		n.assertStreamsAreIdle()
	}
	peakMiB := n.readPeakMiB()
	if t.Logf("peak RSS: %d MiB", peakMiB); peakMiB >= maxPeakMiB {
		t.Errorf("expected a peak RSS under %d MiB", maxPeakMiB)
	}
}

// runProbes sends probes from address until ctx is done and either the last probe succeeded
// or maxOutage is exceeded. Only probeAddress must be served, since loadAddress generates the load.
func (n *node) runProbes(ctx context.Context, address, body string) {
	var probeCount, failureCount int
	var longestOutage time.Duration
	var err, lastErr error
	for lastSuccess := time.Now(); ctx.Err() == nil || err != nil && longestOutage <= maxOutage; time.Sleep(probeInterval) {
		err = n.sendProbe(address, body)
		if probeCount, longestOutage = probeCount+1, max(longestOutage, time.Since(lastSuccess)); err == nil {
			lastSuccess = time.Now()
		} else {
			failureCount, lastErr = failureCount+1, err
		}
	}
	n.Logf("%s: %d of %d requests failed (last error: %v); at most %v between successes", address, failureCount, probeCount, lastErr, longestOutage.Round(time.Millisecond))
	if address == probeAddress && longestOutage > maxOutage {
		n.Errorf("expected %s to be served within %v", address, maxOutage)
	}
}

// encodeRequests returns a client preface, and streamCount GET requests for path. fields
// alternates names and values.
func encodeRequests(initialWindow uint32, streamCount int, path string, fields ...string) []byte {
	const maxFrameSize = 16 << 10
	output, block := bytes.NewBufferString(frames.ClientPreface), new(bytes.Buffer)
	framer, encoder := frames.NewFramer(output, nil), hpack.NewEncoder(block)
	_ = framer.WriteSettings(frames.Setting{ID: frames.SettingInitialWindowSize, Val: initialWindow})
	fields = append([]string{":method", "GET", ":scheme", "http", ":authority", "a", ":path", path}, fields...)
	for index := range uint32(streamCount) {
		for i := 0; i < len(fields); i += 2 {
			_ = encoder.WriteField(hpack.HeaderField{Name: fields[i], Value: fields[i+1]})
		}
		fragment := block.Next(maxFrameSize)
		_ = framer.WriteHeaders(frames.HeadersFrameParam{StreamID: 2*index + 1, BlockFragment: fragment, EndStream: true, EndHeaders: block.Len() == 0})
		for block.Len() > 0 {
			fragment = block.Next(maxFrameSize)
			_ = framer.WriteContinuation(2*index+1, block.Len() == 0, fragment)
		}
	}
	return output.Bytes()
}

// openHTTP2Conns sends requests on each connection, and reads headersFrameCount HEADERS frames.
func (n *node) openHTTP2Conns(connCount int, requests []byte, headersFrameCount int) int {
	return n.openConns(connCount, "h2", func(conn net.Conn) error {
		_, err := conn.Write(requests)
		for framer, remaining := frames.NewFramer(nil, conn), headersFrameCount; err == nil && remaining > 0; {
			var frame frames.Frame
			if frame, err = framer.ReadFrame(); err == nil && frame.Header().Type == frames.FrameHeaders {
				remaining--
			}
		}
		return err
	})
}

func (n *node) assertCount(description string, actual, expected int) {
	n.Helper()
	if n.Logf("%s: %d of %d", description, actual, expected); actual != expected {
		n.Fail()
	}
}

func openZeroWindowStreams(responseSize int) func(*node) {
	return func(n *node) {
		n.openHTTP2Conns(200, encodeRequests(0, 250, fmt.Sprint("/json?", responseSize)), 0)
		time.Sleep(3 * holdDuration)
	}
}

var largeValue = strings.Repeat("~", 66_000) // HPACK Huffman coding does not compress "~"

func sendLargeHTTP1Headers(n *node) {
	request := formatPost("X-Large: "+largeValue+"\r\n", 0)
	n.assertCount("responses", n.openConns(4000, "http/1.1", func(conn net.Conn) error { return checkStatus(conn, request, 200) }), 4000)
}

func sendLargeHTTP2Headers(n *node) {
	n.assertCount("responses", n.openHTTP2Conns(4000, encodeRequests(65535, 1, "/", "x-large", largeValue), 1), 4000)
}

const upgradeFields = "Connection: Upgrade\r\nUpgrade: websocket\r\n"

// getStreamCount returns maxConnections minus a margin for the probes, capped by
// RLIMIT_NOFILE. Each stream needs two file descriptors.
func (n *node) getStreamCount() int {
	var limit syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit); err != nil {
		n.Fatal(err)
	}
	return int(min(maxConnections-10, limit.Cur/2-50))
}

func openIdleStreams(path, fields string, status, maxCount int) func(*node) {
	return func(n *node) {
		streamCount, request := min(n.getStreamCount(), maxCount), "GET "+path+" HTTP/1.1\r\nHost: a\r\n"+fields+"\r\n"
		n.openConns(streamCount, "http/1.1", func(conn net.Conn) error { return checkStatus(conn, request, status) })
		n.expectedStreams = streamCount
	}
}

func openIdleHTTP2Streams(n *node) {
	const streamsPerConn = 100
	connCount := n.getStreamCount() / streamsPerConn
	n.openHTTP2Conns(connCount, encodeRequests(65535, streamsPerConn, "/sse"), streamsPerConn)
	n.expectedStreams = connCount * streamsPerConn
}

func (n *node) assertStreamsAreIdle() {
	const maxCores = 0.05
	start := n.readCPUTime()
	time.Sleep(holdDuration)
	cores := float64(n.readCPUTime()-start) / float64(holdDuration)
	if n.Logf("CPU: %.3f cores", cores); cores > maxCores {
		n.Errorf("expected at most %v cores", maxCores)
	}
	n.assertCount("open streams", int(n.openStreams.Load()), n.expectedStreams)
}

func readLargeResponses(n *node) {
	n.assertCount("responses", n.openConns(4, "http/1.1", func(conn net.Conn) error {
		fmt.Fprintf(conn, "GET /json?%d HTTP/1.1\r\nHost: a\r\n\r\n", 32<<20)
		res, err := http.ReadResponse(bufio.NewReader(conn), nil)
		if err != nil {
			return err
		}
		defer res.Body.Close()
		_, err = io.CopyN(io.Discard, res.Body, 32<<20)
		return err
	}), 4)
}

func sendBrotliBodies(n *node) {
	request := formatPost("Content-Encoding: br\r\n", len(brotliBody)) + brotliBody
	n.Logf("413 responses: %d of 500", n.openConns(500, "http/1.1", func(conn net.Conn) error { return checkStatus(conn, request, 413) }))
}

func sendStalledUploads(key string) func(*node) {
	return func(n *node) {
		request := []byte(formatPost("X-Key: "+key+"\r\n", 32<<20) + "{" + strings.Repeat(" ", 15<<20))
		n.openConns(33, "http/1.1", func(conn net.Conn) error {
			_, err := conn.Write(request)
			return err
		})
		time.Sleep(holdDuration)
	}
}

func openIdleConns(n *node) {
	n.assertCount("responses", n.openConns(maxConnections, "http/1.1", func(conn net.Conn) error { return checkStatus(conn, formatPost("", 0), 200) }), maxConnections)
}
