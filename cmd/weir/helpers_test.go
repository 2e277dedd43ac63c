package main_test

import (
	"encoding/json"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/testutil"
)

// A process is a running weir command, which is killed when its test ends.
type process struct {
	t               *testing.T
	cmd             *exec.Cmd
	outputDirectory string // contains the files stdout and stderr
	exited          chan struct{}
}

// startProcess runs weir with args. It inherits no environment variables besides env.
func startProcess(t *testing.T, env []string, args ...string) *process {
	t.Helper()
	p := &process{t: t, cmd: exec.Command(binaryPath, args...), outputDirectory: t.TempDir(), exited: make(chan struct{})}
	createFile := func(name string) *os.File {
		f, err := os.Create(filepath.Join(p.outputDirectory, name))
		testutil.AssertNoError(t, err)
		t.Cleanup(func() { _ = f.Close() })
		return f
	}
	p.cmd.Env, p.cmd.Stdout, p.cmd.Stderr = append([]string{"GORACE=atexit_sleep_ms=0"}, env...), createFile("stdout"), createFile("stderr")
	testutil.AssertNoError(t, p.cmd.Start())
	go func() {
		defer close(p.exited)
		_ = p.cmd.Wait()
	}()
	t.Cleanup(func() {
		_ = p.cmd.Process.Kill()
		<-p.exited
		testutil.AssertEqual(t, "data races", len(p.findLogLines("DATA RACE")), 0)
		if t.Failed() {
			t.Logf("weir %s:\n%s", strings.Join(args, " "), p.readStderr())
		}
	})
	return p
}

func (p *process) readStdout() string {
	return readFile(p.t, filepath.Join(p.outputDirectory, "stdout"))
}
func (p *process) readStderr() string {
	return readFile(p.t, filepath.Join(p.outputDirectory, "stderr"))
}

func (p *process) sendSignal(s os.Signal) { testutil.AssertNoError(p.t, p.cmd.Process.Signal(s)) }

func (p *process) waitForExit() int {
	p.t.Helper()
	select {
	case <-p.exited:
	case <-time.After(testutil.WaitTimeout):
		p.t.Fatal("timed out waiting for the process to exit")
	}
	return p.cmd.ProcessState.ExitCode()
}

// findLogLines returns the complete lines of standard error that contain text.
func (p *process) findLogLines(text string) (lines []string) {
	for line := range strings.Lines(p.readStderr()) {
		if strings.Contains(line, text) && strings.HasSuffix(line, "\n") {
			lines = append(lines, line)
		}
	}
	return lines
}

func (p *process) waitForLog(text string) string {
	p.t.Helper()
	testutil.WaitUntil(p.t, "a log line containing "+text, func() bool { return len(p.findLogLines(text)) > 0 })
	return p.findLogLines(text)[0]
}

// A node is a "weir serve" process that listens on ephemeral ports.
type node struct {
	*process
	url, adminURL string
}

func startNode(t *testing.T, args ...string) *node {
	t.Helper()
	return startNodeWithEnv(t, nil, args...)
}

func startNodeWithEnv(t *testing.T, env []string, args ...string) *node {
	t.Helper()
	p := startProcess(t, env, append([]string{"serve", "--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0", "--log-format=json"}, args...)...)
	var addresses struct{ Proxy, Admin string }
	testutil.AssertNoError(t, json.Unmarshal([]byte(p.waitForLog(`"msg":"serving"`)), &addresses))
	return &node{p, "http://" + addresses.Proxy, "http://" + addresses.Admin}
}

func (n *node) getProxy(path string, header ...string) httpResult {
	return sendRequest(n.t, http1Client, http.MethodGet, n.url+path, "", header...)
}

func (n *node) getAdmin(path string) httpResult {
	return sendRequest(n.t, http1Client, http.MethodGet, n.adminURL+path, "")
}

// readMetric returns the value of series, which must match its text in /metrics exactly.
func (n *node) readMetric(series string) float64 {
	n.t.Helper()
	for line := range strings.Lines(n.getAdmin("/metrics").body) {
		if text, ok := strings.CutPrefix(line, series+" "); ok {
			value, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
			testutil.AssertNoError(n.t, err)
			return value
		}
	}
	n.t.Fatalf("expected /metrics to contain %s", series)
	return 0
}

// A cluster is a group of nodes started with the same arguments.
type cluster []*node

func startCluster(t *testing.T, nodeCount int, env []string, args ...string) (c cluster) {
	t.Helper()
	for range nodeCount {
		c = append(c, startNodeWithEnv(t, env, args...))
	}
	return c
}

// selectNode returns the node for request i, in round-robin order.
func (c cluster) selectNode(i int) *node { return c[i%len(c)] }

// sumOutcomes returns the total over all nodes of the requests that limit counted with outcome.
func (c cluster) sumOutcomes(limit, outcome string) (sum int) {
	for _, n := range c {
		sum += int(n.readMetric(`weir_limit_requests_total{limit="` + limit + `",outcome="` + outcome + `"}`))
	}
	return sum
}

func writePolicyFile(t *testing.T, text string) string {
	path := filepath.Join(t.TempDir(), "weir.yaml")
	writeFile(t, path, text)
	return path
}

func writeFile(t *testing.T, path, text string) {
	t.Helper()
	testutil.AssertNoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	testutil.AssertNoError(t, os.WriteFile(path, []byte(text), 0o600))
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	testutil.AssertNoError(t, err)
	return string(data)
}

func assertContains(t *testing.T, text, expected string) {
	t.Helper()
	if !strings.Contains(text, expected) {
		t.Errorf("expected %q in:\n%s", expected, text)
	}
}
