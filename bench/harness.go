package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"testing"
	"time"
)

// waitTimeout bounds every wait for a server.
const waitTimeout = 30 * time.Second

// runConfig holds the settings of a suite. waitForRound and recordSample are set per
// implementation.
type runConfig struct {
	sampleDuration   time.Duration
	roundCount       int
	weirBinary       string
	profileDirectory string // empty to disable profiling
	progressOutput   io.Writer
	pinned           bool
	// storeTimeout, if positive, overrides Weir's default, which a smoke test on a loaded
	// machine would exceed.
	storeTimeout time.Duration

	waitForRound func() bool
	recordSample func(sample)
}

// A harness owns the servers and temporary files of one run. Fatalf aborts the run and
// marks it invalid. It implements the subset of testing.TB that packages redistest and
// testcert use; any other TB method panics.
type harness struct {
	testing.TB
	runConfig
	ctx      context.Context
	name     string
	cleanups []func()
}

// An invalidRunError is the panic value that aborts a run.
type invalidRunError struct{ error }

// runWithHarness calls f with a new harness, runs its cleanups, and returns the error that
// aborted f, if any.
func runWithHarness(ctx context.Context, config runConfig, name string, f func(*harness)) (err error) {
	h := &harness{runConfig: config, ctx: ctx, name: name}
	defer func() {
		for _, cleanup := range slices.Backward(h.cleanups) {
			cleanup()
		}
		switch p := recover().(type) {
		case nil:
		case invalidRunError:
			err = p.error
		default:
			panic(p)
		}
	}()
	f(h)
	return nil
}

// runScoped calls f with a child harness, whose cleanups run before runScoped returns.
func (h *harness) runScoped(f func(*harness)) {
	h.requireNoError(runWithHarness(h.ctx, h.runConfig, h.name, f))
}

func (h *harness) Helper()           {}
func (h *harness) Cleanup(f func())  { h.cleanups = append(h.cleanups, f) }
func (h *harness) Fatal(args ...any) { h.Fatalf("%s", fmt.Sprint(args...)) }
func (h *harness) Fatalf(format string, args ...any) {
	panic(invalidRunError{fmt.Errorf(format, args...)})
}

func (h *harness) TempDir() string {
	dir, err := os.MkdirTemp("", "weir-bench")
	h.requireNoError(err)
	h.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

func (h *harness) requireNoError(err error) {
	if err != nil {
		panic(invalidRunError{err})
	}
}

// writeTempFile writes content to name in a new temporary directory, and returns the path.
func (h *harness) writeTempFile(name, content string) string {
	path := filepath.Join(h.TempDir(), name)
	h.requireNoError(os.WriteFile(path, []byte(content), 0o600))
	return path
}

// findFreeAddrs returns count distinct unused loopback addresses.
func (h *harness) findFreeAddrs(count int) (addrs []string) {
	for range count {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		h.requireNoError(err)
		defer l.Close() // Keeping the listeners open makes the ports distinct.
		addrs = append(addrs, l.Addr().String())
	}
	return addrs
}

// A serverProcess is a child process that is killed when its harness is cleaned up.
type serverProcess struct {
	harness *harness
	pid     int
	logPath string
	exited  chan struct{}
}

// newCommand returns a command that runs args on cpus, with env added to its environment.
func (h *harness) newCommand(cpus cpuList, env []string, args ...string) *exec.Cmd {
	if h.pinned {
		args = append([]string{"taskset", "-c", string(cpus)}, args...)
	}
	cmd := exec.CommandContext(h.ctx, args[0], args[1:]...)
	// An inherited WEIR_REDIS must not direct the load to a real store.
	cmd.Env = append(slices.DeleteFunc(os.Environ(), excludedEnvPattern.MatchString), env...)
	return cmd
}

var excludedEnvPattern = regexp.MustCompile(`^(WEIR|TRAEFIK)_`)

// startServer starts cmd, and waits until addr accepts connections.
func (h *harness) startServer(cmd *exec.Cmd, addr string) *serverProcess {
	logFile, err := os.Create(h.writeTempFile("log", ""))
	h.requireNoError(err)
	defer logFile.Close()
	cmd.Stdout, cmd.Stderr = logFile, logFile
	h.requireNoError(cmd.Start())
	s := &serverProcess{harness: h, pid: cmd.Process.Pid, logPath: logFile.Name(), exited: make(chan struct{})}
	go func() {
		_ = cmd.Wait() // The process is normally killed, so an error is expected.
		close(s.exited)
	}()
	h.Cleanup(func() {
		_ = cmd.Process.Kill() // Kill fails only if the process has exited.
		<-s.exited
	})
	s.waitUntilReady(func() error {
		conn, err := net.Dial("tcp", addr)
		if err == nil {
			conn.Close()
		}
		return err
	})
	return s
}

// waitUntilReady polls checkReady until it returns nil. It fails the run if the process
// exits or waitTimeout passes.
func (s *serverProcess) waitUntilReady(checkReady func() error) {
	timeout := time.After(waitTimeout)
	for err := checkReady(); err != nil; err = checkReady() {
		select {
		case <-s.exited:
			s.harness.Fatalf("the server exited: %s", s.readLog())
		case <-timeout:
			s.harness.Fatalf("the server is not ready: %v: %s", err, s.readLog())
		case <-time.After(5 * time.Millisecond):
		}
	}
}

func (s *serverProcess) readLog() []byte {
	text, err := os.ReadFile(s.logPath)
	s.harness.requireNoError(err)
	return text
}

// requireNoLogMatch fails the run if a line of the server's log matches pattern.
func (s *serverProcess) requireNoLogMatch(pattern string) {
	if line := regexp.MustCompile(`.*(` + pattern + `).*`).Find(s.readLog()); line != nil {
		s.harness.Fatalf("the server logged: %s", line)
	}
}
