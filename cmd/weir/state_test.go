package main_test

import (
	"encoding/json/v2"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
)

func (n *node) stopWithSignal(signal syscall.Signal) {
	n.sendSignal(signal)
	n.waitForExit()
}

func listFiles(t *testing.T, directory string) string {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join(directory, "*"))
	testutil.AssertNoError(t, err)
	return strings.ReplaceAll(strings.Join(paths, " "), directory+"/", "")
}

func TestStatePersistsAcrossRestart(t *testing.T) {
	t.Parallel()
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		t.Run(signal.String(), func(t *testing.T) {
			t.Parallel()
			paths := []string{"token_bucket", "fixed_window", "sliding_window_counter", "sliding_window_log"}
			text := "store: {file: state/weir}\nlimits:\n"
			for _, name := range paths {
				text += fmt.Sprintf("  %s: {when: {path: /%[1]s}, algorithm: %[1]s, rate: 5/365d}\n", name)
			}
			config := writePolicyFile(t, text+`
  login: {when: {path: /ban}, rate: 1/h, on_exceeded: {ban: 24h}}
  blocked: {when: {path: /override}, rate: 5/h}
  cleared: {when: {path: /reset}, rate: 1/h}`)
			args := []string{"--config", config, "--upstream", startBackend(t, "").url}
			statePath := filepath.Join(filepath.Dir(config), "state", "weir")
			n := startNodeWithEnv(t, adminTokenEnv, args...)
			countStatuses := func(path string, requestCount int) statusCounts {
				return sendConcurrently(requestCount, func(int) httpResult { return n.getProxy("/" + path) })
			}
			for _, path := range paths {
				countStatuses(path, 3).assertEqual(t, statusCounts{200: 3})
			}
			countStatuses("ban", 2).assertEqual(t, statusCounts{200: 1, 429: 1})
			countStatuses("reset", 1).assertEqual(t, statusCounts{200: 1})
			n.mustRunCommand("reset", "cleared", "127.0.0.1")
			n.mustRunCommand("override", "set", "blocked", "127.0.0.1", "--rate=0", "--for=1h")
			// Flushes are sequential, so the second flush that grows the file began after
			// the changes above.
			for i := 0; i < 2 && signal == syscall.SIGKILL; i++ {
				size := len(readFile(t, statePath))
				n.mustRunCommand("mode", "cleared", "enforce")
				testutil.WaitUntil(t, "a flush", func() bool { return len(readFile(t, statePath)) > size })
			}
			n.stopWithSignal(signal)
			testutil.AssertEqual(t, "the address is in the file", strings.Contains(readFile(t, statePath), "127.0.0.1"), false)

			n = startNodeWithEnv(t, adminTokenEnv, args...)
			testutil.AssertEqual(t, "the override's status", n.getProxy("/override").status, 429)
			assertContains(t, n.mustRunCommand("override", "list"), "127.0.0.1")
			assertContains(t, n.mustRunCommand("explain", "GET", "/ban", "--ip", "127.0.0.1"), "banned for")
			testutil.AssertEqual(t, "the status after a reset", n.getProxy("/reset").status, 200)
			for _, path := range paths {
				countStatuses(path, 3).assertEqual(t, statusCounts{200: 2, 429: 1})
			}
			testutil.AssertEqual(t, "corruption log lines", len(n.findLogLines("is corrupt")), 0)
		})
	}
}

func TestReservationIsSettledAfterRestart(t *testing.T) {
	t.Parallel()
	args := []string{"--upstream", startBackend(t, "").url, "--decision-listen=127.0.0.1:0", "--config", writePolicyFile(t,
		"store: {file: state}\nlimits: {failures: {key: global, rate: 1/h, count: {status: 401}}}")}
	n := startNode(t, args...)
	postJSON := func(path, body string) httpResult {
		var addresses struct {
			Decision string `json:"decision"`
		}
		testutil.AssertNoError(t, json.Unmarshal([]byte(n.waitForLog(`"msg":"serving"`)), &addresses))
		return sendRequest(t, http1Client, http.MethodPost, "http://"+addresses.Decision+path, body, "Content-Type", "application/json")
	}
	var decision struct {
		Reservation string `json:"reservation"`
	}
	testutil.AssertNoError(t, json.Unmarshal([]byte(postJSON("/v1/check", "{}").body), &decision))
	n.stopWithSignal(syscall.SIGTERM)
	n = startNode(t, args...)
	testutil.AssertEqual(t, "the status while reserved", n.getProxy("/").status, 429)
	settlement := postJSON("/v1/settle", `{"status": 200, "reservation": "`+decision.Reservation+`"}`)
	testutil.AssertEqual(t, "the status after settling with "+settlement.body, n.getProxy("/").status, 200)
}

func TestDefaultStateFile(t *testing.T) {
	t.Parallel()
	upstream := startBackend(t, "").url
	for name, test := range map[string]struct {
		env               []string // names of the environment variables that are set to the test's directory
		arg               string
		expectedDirectory string // empty if no state file is expected
		expectsWarning    bool
	}{
		"systemd": {env: []string{"STATE_DIRECTORY", "XDG_STATE_HOME", "HOME"}, expectedDirectory: "."},
		"XDG":     {env: []string{"XDG_STATE_HOME", "HOME"}, expectedDirectory: "weir"},
		"home":    {env: []string{"HOME"}, expectedDirectory: ".local/state/weir"},
		"off":     {env: []string{"HOME"}, arg: "--state-file=off"},
		"port 0":  {env: []string{"HOME"}, arg: "--listen=127.0.0.1:0"},
		"no home": {expectsWarning: true},
	} {
		t.Run(name, func(t *testing.T) {
			directory := t.TempDir()
			var env []string
			for _, variable := range test.env {
				env = append(env, variable+"="+directory)
			}
			// While this socket holds the port, the node fails to bind it, after it has opened
			// its state file. Another test could bind a released port.
			listener := testutil.Must(net.Listen("tcp", "127.0.0.1:0"))
			defer listener.Close()
			address := listener.Addr().String()
			p := startProcess(t, env, strings.Fields("serve --rate=1/h --upstream="+upstream+" --listen="+address+" --admin-listen="+address+" "+test.arg)...)
			p.waitForExit()
			assertContains(t, p.readStderr(), "address already in use")
			testutil.AssertEqual(t, "a warning is logged", len(p.findLogLines("cannot use the default state file")) > 0, test.expectsWarning)
			expected := ""
			if test.expectedDirectory != "" {
				expected = strings.Replace(address, ":", "_", 1) + ".state"
			}
			testutil.AssertEqual(t, "files", listFiles(t, filepath.Join(directory, test.expectedDirectory)), expected)
			testutil.AssertEqual(t, "files in .local", listFiles(t, filepath.Join(directory, ".local")) != "", name == "home")
		})
	}
}

func TestUnusableNamedStateFileIsAnError(t *testing.T) {
	t.Parallel()
	otherFile, usedFile := writePolicyFile(t, "limits: {}"), filepath.Join(t.TempDir(), "state")
	args := []string{"--upstream", startBackend(t, "").url, "--rate=1/h", "--state-file"}
	startNode(t, append(args, usedFile)...)
	for path, expected := range map[string]string{otherFile: "is not a Weir state file", otherFile + "/state": "not a directory", usedFile: "is in use by another process"} {
		p := startProcess(t, nil, append([]string{"serve", "--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0"}, append(args, path)...)...)
		testutil.AssertEqual(t, "exit code", p.waitForExit(), 1)
		assertContains(t, p.readStderr(), expected)
	}
}

func TestBufferedWritesAreSavedForRedis(t *testing.T) {
	t.Parallel()
	redis, directory := redistest.Start(t), t.TempDir()
	args := []string{"--upstream", startBackend(t, "").url, "--rate=5/365d", "--redis", redis.URL(), "--state-file", filepath.Join(directory, "state"),
		"--config", writePolicyFile(t, longStoreTimeout)}
	redis.Kill()
	n := startNode(t, args...)
	sendConcurrently(3, func(int) httpResult { return n.getProxy("/") }).assertEqual(t, statusCounts{200: 3})
	testutil.AssertEqual(t, "files while running", listFiles(t, directory), "")
	n.stopWithSignal(syscall.SIGTERM)
	testutil.AssertEqual(t, "files after the outage", listFiles(t, directory), "state")

	redis.Restart()
	n = startNode(t, args...)
	n.waitForLog("restored the writes")
	testutil.AssertEqual(t, "files after the start", listFiles(t, directory), "")
	n.stopWithSignal(syscall.SIGTERM)
	testutil.AssertEqual(t, "files after a healthy shutdown", listFiles(t, directory), "")
	n = startNode(t, args...)
	sendConcurrently(5, func(int) httpResult { return n.getProxy("/") }).assertEqual(t, statusCounts{200: 2, 429: 3})
}

func TestPasswordFile(t *testing.T) {
	t.Parallel()
	redis := redistest.Start(t, "--requirepass", "sesame")
	config := writePolicyFile(t, "store: {timeout: 20s, password_file: password}")
	args := []string{"--upstream", startBackend(t, "").url, "--rate=5/day", "--redis", "redis://" + redis.Addr, "--config", config}
	p := startProcess(t, nil, append([]string{"serve", "--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0"}, args...)...)
	testutil.AssertEqual(t, "exit code", p.waitForExit(), 1)
	passwordPath := filepath.Join(filepath.Dir(config), "password")
	assertContains(t, p.readStderr(), "cannot read store.password_file: open "+passwordPath)

	testutil.AssertNoError(t, os.WriteFile(passwordPath, []byte("\ufeffsesame\r\n"), 0o600))
	n := startNode(t, args...)
	testutil.AssertEqual(t, "status", n.getProxy("/").status, 200)
	testutil.AssertEqual(t, "degraded", n.readMetric("weir_store_degraded"), 0)
}
