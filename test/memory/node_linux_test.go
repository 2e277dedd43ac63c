package memory

import (
	"bytes"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/testcert"
)

const (
	loadAddress, probeAddress = "127.0.0.1", "127.0.0.2"
	dialConcurrency           = 32
	ioTimeout                 = 20 * time.Second
)

// A node is a weir process on loopback, and its upstream.
type node struct {
	*testing.T
	pid       int
	addr      string
	tlsConfig *tls.Config // nil for cleartext
	// openStreams counts the SSE responses and WebSockets that the upstream is serving.
	openStreams atomic.Int64
	// expectedStreams is the expected value of openStreams after the load is applied.
	expectedStreams int
}

func startNode(t *testing.T, s scenario) *node {
	n := &node{T: t}
	upstream := httptest.NewUnstartedServer(n)
	upstream.Config.Protocols, upstream.Config.ErrorLog = new(http.Protocols), log.New(io.Discard, "", 0)
	upstream.Config.Protocols.SetHTTP1(true)
	upstream.Config.Protocols.SetUnencryptedHTTP2(true)
	upstream.Start()
	t.Cleanup(upstream.Close)

	listener := testutil.Must(net.Listen("tcp", "127.0.0.1:0"))
	n.addr = listener.Addr().String()
	listener.Close()
	scheme := "http"
	if s.useH2C {
		scheme = "h2c"
	}
	policy := fmt.Sprintf("listen: %s\nadmin_listen: 127.0.0.1:0\nupstream: %s://%s\n%s\n", n.addr, scheme, upstream.Listener.Addr(), s.policy)
	if s.useTLS {
		certs := testcert.New(t)
		n.tlsConfig = certs.ClientConfig()
		n.tlsConfig.ServerName = "localhost"
		policy += fmt.Sprintf("tls: {cert_file: %q, key_file: %q}", certs.Server.CertFile, certs.Server.KeyFile)
	}
	policyPath := filepath.Join(t.TempDir(), "weir.yaml")
	if err := os.WriteFile(policyPath, []byte(policy), 0o600); err != nil {
		t.Fatal(err)
	}
	cmd := exec.Command(*weirProgram, "serve", "--config", policyPath)
	cmd.Env, cmd.Stderr, cmd.SysProcAttr = append(os.Environ(), "GOMEMLIMIT=450MiB", "STATE_DIRECTORY="+t.TempDir()), t.Output(), &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	n.pid = cmd.Process.Pid
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	testutil.WaitUntilSuccess(t, "the node to start", func() error { return n.sendProbe(probeAddress, "") })
	return n
}

var paddingChunk = bytes.Repeat([]byte("x"), 32<<10)

// ServeHTTP is the upstream's handler.
func (n *node) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch r.URL.Path {
	case "/sse":
		n.openStreams.Add(1)
		defer n.openStreams.Add(-1)
		w.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprint(w, "data: first\n\n")
		_ = http.NewResponseController(w).Flush()
		<-r.Context().Done()
	case "/websocket":
		n.openStreams.Add(1)
		defer n.openStreams.Add(-1)
		conn, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		defer conn.Close()
		fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
		_, _ = conn.Read(make([]byte, 1))
	case "/json":
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, `{"text":"`)
		size, _ := strconv.Atoi(r.URL.RawQuery)
		for range size / len(paddingChunk) {
			if _, err := w.Write(paddingChunk); err != nil {
				return
			}
		}
		fmt.Fprint(w, `","cost":7}`)
	default:
		_, _ = io.Copy(io.Discard, r.Body)
	}
}

func (n *node) dialNode(sourceAddress, protocol string) (net.Conn, error) {
	// Binding searches for a free port, which is slow with thousands of ports in use.
	dialer := net.Dialer{Timeout: ioTimeout}
	if sourceAddress != loadAddress {
		dialer.LocalAddr = &net.TCPAddr{IP: net.ParseIP(sourceAddress)}
	}
	conn, err := dialer.Dial("tcp", n.addr)
	if err != nil {
		return nil, err
	}
	if _ = conn.SetDeadline(time.Now().Add(ioTimeout)); n.tlsConfig == nil {
		return conn, nil
	}
	config := n.tlsConfig.Clone()
	config.NextProtos = []string{protocol}
	return tls.Client(conn, config), nil
}

// openConns opens connCount connections from loadAddress, which stay open until the test
// ends. It returns the number for which useConn succeeded.
func (n *node) openConns(connCount int, protocol string, useConn func(net.Conn) error) int {
	var startedCount, successCount atomic.Int64
	var wg sync.WaitGroup
	for range dialConcurrency {
		wg.Go(func() {
			for startedCount.Add(1) <= int64(connCount) {
				conn, err := n.dialNode(loadAddress, protocol)
				if err != nil {
					continue
				}
				if n.Cleanup(func() { conn.Close() }); useConn(conn) == nil {
					successCount.Add(1)
				}
			}
		})
	}
	wg.Wait()
	return int(successCount.Load())
}

// sendProbe sends a request on a new connection, and returns an error unless the status is 200.
func (n *node) sendProbe(sourceAddress, body string) error {
	conn, err := n.dialNode(sourceAddress, "http/1.1")
	if err != nil {
		return err
	}
	defer conn.Close()
	return checkStatus(conn, formatPost("X-Key: probe\r\n", len(body))+body, http.StatusOK)
}

func formatPost(fields string, contentLength int) string {
	return fmt.Sprintf("POST / HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\n%sContent-Length: %d\r\n\r\n", fields, contentLength)
}

// checkStatus sends request, and returns an error unless the response status is expected.
func checkStatus(conn net.Conn, request string, expected int) error {
	if _, err := io.WriteString(conn, request); err != nil {
		return err
	}
	statusLine := make([]byte, len("HTTP/1.1 200"))
	if _, err := io.ReadFull(conn, statusLine); err != nil {
		return err
	}
	if !strings.HasSuffix(string(statusLine), strconv.Itoa(expected)) {
		return fmt.Errorf("%s, expected %d", statusLine, expected)
	}
	return nil
}

func (n *node) readProcFile(name string) string {
	return string(testutil.Must(os.ReadFile(fmt.Sprintf("/proc/%d/%s", n.pid, name))))
}

func (n *node) readPeakMiB() int {
	return testutil.Must(strconv.Atoi(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindStringSubmatch(n.readProcFile("status"))[1])) >> 10
}

// readCPUTime returns the sum of utime and stime, which are in units of 10 ms.
func (n *node) readCPUTime() time.Duration {
	_, afterName, _ := strings.Cut(n.readProcFile("stat"), ") ")
	fields := strings.Fields(afterName)
	return time.Duration(testutil.Must(strconv.Atoi(fields[11]))+testutil.Must(strconv.Atoi(fields[12]))) * 10 * time.Millisecond
}
