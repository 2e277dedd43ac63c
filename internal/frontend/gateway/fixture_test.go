package gateway

import (
	"bufio"
	"cmp"
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/memorybudget"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/testcert"
)

func TestMain(m *testing.M) {
	_ = flag.Set("test.parallel", "8") // a default; these tests are mostly idle
	goleak.VerifyTestMain(m)
}

// A topology is a combination of client protocol and upstream scheme.
type topology struct {
	name           string
	useHTTP2       bool // between the client and the gateway
	useTLS         bool // between the client and the gateway
	upstreamScheme string
}

var (
	plainHTTP1 = topology{name: "HTTP1", upstreamScheme: "http"}
	plainHTTP2 = topology{name: "HTTP2", useHTTP2: true, upstreamScheme: "http"}
	tlsHTTP1   = topology{name: "HTTP1 with TLS", useTLS: true, upstreamScheme: "https"}
	tlsHTTP2   = topology{name: "HTTP2 with TLS", useHTTP2: true, useTLS: true, upstreamScheme: "https"}
	h2cHTTP2   = topology{name: "HTTP2 to h2c", useHTTP2: true, upstreamScheme: "h2c"}

	plainTopologies  = []topology{plainHTTP1, plainHTTP2}
	clientTopologies = []topology{plainHTTP1, plainHTTP2, tlsHTTP1, tlsHTTP2}
	allTopologies    = []topology{
		plainHTTP1, plainHTTP2, tlsHTTP1, tlsHTTP2,
		{name: "HTTP1 to h2c", upstreamScheme: "h2c"},
		h2cHTTP2,
	}
)

// runOnTopologies calls runTest for each topology, in parallel.
func runOnTopologies(t *testing.T, topologies []topology, runTest func(*fixture)) {
	t.Parallel()
	for _, topology := range topologies {
		t.Run(topology.name, func(t *testing.T) {
			t.Parallel()
			runTest(newFixture(t, topology))
		})
	}
}

// fixture is a real gateway and engine, a client, and upstreams, on loopback.
type fixture struct {
	testing.TB
	topology
	certs          *testcert.Set
	limiterOptions []weir.Option
	memoryLimit    int64
	engine         *engine.Engine
	gateway        *Gateway
	addr           string
	client         *http.Client
	log            testutil.SyncBuffer
	accessLog      testutil.SyncBuffer
}

func newFixture(tb testing.TB, topology topology) *fixture {
	f := &fixture{TB: tb, topology: topology}
	if topology.useTLS || topology.upstreamScheme == "https" {
		f.certs = testcert.New(tb)
	}
	return f
}

// startWithUpstream starts an upstream that runs handler, and a gateway in front of it
// whose policy includes the YAML in extraPolicy.
func (f *fixture) startWithUpstream(extraPolicy string, handler http.HandlerFunc) {
	f.Helper()
	f.startGateway("upstream: " + f.startUpstream(handler) + "\n" + extraPolicy)
}

func (f *fixture) startUpstream(handler http.HandlerFunc) (url string) {
	server := httptest.NewUnstartedServer(handler)
	server.Config.ErrorLog, server.Config.MaxHeaderValueCount = log.New(io.Discard, "", 0), 2*maxHeaderFields
	if f.upstreamScheme == "https" {
		server.TLS, server.EnableHTTP2 = f.certs.ServerConfig(), true
		server.TLS.NextProtos = []string{"h2", "http/1.1"}
		server.StartTLS()
	} else {
		server.Config.Protocols = newProtocols(f.upstreamScheme == "h2c")
		server.Start()
	}
	f.Cleanup(server.Close)
	return f.upstreamScheme + "://" + server.Listener.Addr().String()
}

// startRawUpstream starts a TCP server that calls handleConn for each connection.
func (f *fixture) startRawUpstream(handleConn func(*rawConn)) (url string) {
	listener := f.newListener()
	var wg sync.WaitGroup
	wg.Go(func() {
		for {
			c, err := listener.Accept()
			if err != nil {
				return
			}
			wg.Go(func() {
				defer c.Close()
				handleConn(f.newRawConn(c))
			})
		}
	})
	f.Cleanup(func() {
		listener.Close()
		wg.Wait()
	})
	return "http://" + listener.Addr().String()
}

// newUnreachableUpstream returns the URL of a port that refuses connections. It is the
// local port of an open connection, so no other test can bind it.
func (f *fixture) newUnreachableUpstream() (url string) {
	return f.upstreamScheme + "://" + f.dialListener().LocalAddr().String()
}

// dialListener returns a connection to a listener that never accepts it.
func (f *fixture) dialListener() net.Conn {
	listener := f.newListener()
	f.Cleanup(func() { listener.Close() })
	// An explicit LocalAddr stops the kernel from sharing the port with other outgoing connections.
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}}
	c, err := dialer.Dial("tcp", listener.Addr().String())
	f.requireNoError(err)
	f.Cleanup(func() { c.Close() })
	return c
}

func (f *fixture) newListener() net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	f.requireNoError(err)
	return listener
}

func (f *fixture) parsePolicy(yaml string) *compiler.File {
	f.Helper()
	if f.useTLS {
		yaml += fmt.Sprintf("\ntls: {cert_file: %q, key_file: %q}", f.certs.Server.CertFile, f.certs.Server.KeyFile)
	}
	if f.upstreamScheme == "https" {
		yaml += fmt.Sprintf("\nupstream_ca_file: %q", f.certs.CAFile)
	}
	file, err := compiler.Parse("weir.yaml", []byte(yaml))
	f.requireNoError(err)
	return file
}

func (f *fixture) startGateway(yaml string) {
	f.Helper()
	log := slog.New(slog.NewTextHandler(&f.log, nil))
	limiter, err := weir.New(f.limiterOptions...)
	f.requireNoError(err)
	file := f.parsePolicy(yaml)
	f.engine = engine.New(file.Policy, limiter, log)
	f.gateway, err = New(f.engine, file.Proxy, memorybudget.New(cmp.Or(f.memoryLimit, 1<<30)), log, &f.accessLog)
	f.requireNoError(err)

	listener := f.newListener()
	f.addr = listener.Addr().String()
	serveResult := make(chan error, 1)
	go func() { serveResult <- f.gateway.Serve(listener) }()

	transport := &http.Transport{Protocols: newProtocols(f.useHTTP2), DisableCompression: true, ExpectContinueTimeout: testutil.WaitTimeout}
	if f.useTLS {
		transport.TLSClientConfig = f.certs.ClientConfig()
	}
	f.client = &http.Client{Transport: transport}
	f.Cleanup(func() {
		transport.CloseIdleConnections()
		cancelledCtx, cancel := context.WithCancel(context.Background())
		cancel()
		_ = f.gateway.Shutdown(cancelledCtx)
		f.requireNoError(<-serveResult)
		if logText := f.log.String(); f.Failed() || strings.Contains(logText, "panic") {
			f.Errorf("the gateway logged:\n%s", logText)
		}
	})
}

func newProtocols(http2 bool) *http.Protocols {
	var protocols http.Protocols
	protocols.SetHTTP1(!http2)
	protocols.SetHTTP2(http2)
	protocols.SetUnencryptedHTTP2(http2)
	return &protocols
}

func (f *fixture) buildURL(target string) string {
	if f.useTLS {
		return "https://" + f.addr + target
	}
	return "http://" + f.addr + target
}

// newRequest builds a request. header alternates names and values.
func (f *fixture) newRequest(method, target string, body io.Reader, header ...string) *http.Request {
	f.Helper()
	ctx, cancel := context.WithTimeout(f.Context(), testutil.WaitTimeout)
	f.Cleanup(cancel)
	req, err := http.NewRequestWithContext(ctx, method, f.buildURL(target), body)
	f.requireNoError(err)
	for i := 0; i < len(header); i += 2 {
		req.Header[header[i]] = append(req.Header[header[i]], header[i+1])
	}
	return req
}

// A response's Body is closed in test cleanup. bodyText is set if the body has been read.
type response struct {
	*http.Response
	bodyText string
}

// openResponse sends req, and returns without reading the response body.
func (f *fixture) openResponse(req *http.Request) response {
	f.Helper()
	res, err := f.client.Do(req)
	f.requireNoError(err)
	f.Cleanup(func() { res.Body.Close() })
	return response{Response: res}
}

func (f *fixture) sendRequest(req *http.Request) response {
	f.Helper()
	res := f.openResponse(req)
	res.bodyText = f.readAll(res.Body)
	return res
}

func (f *fixture) sendGet(target string, header ...string) response {
	f.Helper()
	return f.sendRequest(f.newRequest(http.MethodGet, target, nil, header...))
}

func (f *fixture) sendPost(target, body string, header ...string) response {
	f.Helper()
	return f.sendRequest(f.newRequest(http.MethodPost, target, strings.NewReader(body), header...))
}

// newBodyPipe returns a body that stays open until its writer is closed or the test ends.
func (f *fixture) newBodyPipe() (io.Reader, *io.PipeWriter) {
	r, w := io.Pipe()
	context.AfterFunc(f.Context(), func() { w.CloseWithError(context.Canceled) })
	return r, w
}

func (f *fixture) readAll(r io.Reader) string {
	f.Helper()
	b, err := io.ReadAll(r)
	f.requireNoError(err)
	return string(b)
}

// assertNextBytes reads len(expected) bytes from r, and compares them with expected.
func (f *fixture) assertNextBytes(r io.Reader, expected string) {
	f.Helper()
	actual := make([]byte, len(expected))
	_, err := io.ReadFull(r, actual)
	f.requireNoError(err)
	f.assertEqual("next bytes", string(actual), expected)
}

func (f *fixture) requireNoError(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

// assertEqual compares the fmt.Sprint forms of actual and expected. It may be called
// from an upstream's handler.
func (f *fixture) assertEqual(description string, actual, expected any) {
	f.Helper()
	if actualText, expectedText := fmt.Sprint(actual), fmt.Sprint(expected); actualText != expectedText {
		f.Errorf("%s = %.300q, expected %.300q", description, actualText, expectedText)
	}
}

func (f *fixture) waitForSignal(description string, event <-chan struct{}) {
	f.Helper()
	select {
	case <-event:
	case <-time.After(testutil.WaitTimeout):
		f.Fatalf("timed out waiting for %s", description)
	}
}

// rawConn sends unvalidated HTTP/1.1 text, as a client or as an upstream.
type rawConn struct {
	net.Conn
	fixture *fixture
	reader  *bufio.Reader
}

func (f *fixture) newRawConn(c net.Conn) *rawConn {
	_ = c.SetDeadline(time.Now().Add(testutil.WaitTimeout))
	return &rawConn{c, f, bufio.NewReader(c)}
}

func (f *fixture) dialGateway() *rawConn {
	f.Helper()
	c, err := net.Dial("tcp", f.addr)
	f.requireNoError(err)
	f.Cleanup(func() { c.Close() })
	return f.newRawConn(c)
}

// sendText ignores write errors, because many tests expect the peer to close.
func (c *rawConn) sendText(text string) *rawConn {
	_, _ = io.WriteString(c, text)
	return c
}

func (c *rawConn) readResponse() response {
	c.fixture.Helper()
	res, err := http.ReadResponse(c.reader, nil)
	c.fixture.requireNoError(err)
	defer res.Body.Close()
	return response{res, c.fixture.readAll(res.Body)}
}

// readRequest reads a whole request, and returns nil at the end of the connection.
func (c *rawConn) readRequest() *http.Request {
	req, err := http.ReadRequest(c.reader)
	if err != nil {
		return nil
	}
	_, _ = io.Copy(io.Discard, req.Body)
	return req
}

func (c *rawConn) assertClosed() {
	c.fixture.Helper()
	c.fixture.assertEqual("bytes before EOF", c.fixture.readAll(c.reader), "")
}

func writeAndFlush(w http.ResponseWriter, text string) {
	_, _ = io.WriteString(w, text)
	_ = http.NewResponseController(w).Flush()
}

func echoTarget(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.RequestURI) }

func echoBody(w http.ResponseWriter, r *http.Request) {
	if body, err := io.ReadAll(r.Body); err == nil {
		_, _ = w.Write(body)
	}
}

func (f *fixture) failIfForwarded(_ http.ResponseWriter, r *http.Request) {
	f.Errorf("%s %s reached the upstream", r.Method, r.RequestURI)
}
