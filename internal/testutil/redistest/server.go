package redistest

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/testcert"
)

// Files in a server's directory.
const (
	configFile = "redis.conf"
	logFile    = "redis.log"
	socketFile = "redis.sock"
)

var errPortInUse = errors.New("port in use")

// Server is one Redis process.
type Server struct {
	// Addr is the server's listen address, as host:port.
	Addr string
	// Password authenticates Do and Try as the default user. Start reads it from
	// --requirepass; a test that changes the password must update it.
	Password string

	tb      testing.TB
	spec    serverSpec
	program string
	dir     string
	port    int
	process *process
	paused  bool
}

// serverSpec is the configuration of a server.
type serverSpec struct {
	config string   // lines for the configuration file
	args   []string // the command line, which overrides the file
	tls    bool
}

// withTLS requires TLS for clients, replication and the cluster bus. It has no effect
// if certs is nil.
func (s serverSpec) withTLS(certs *testcert.Set) serverSpec {
	if s.tls = certs != nil; s.tls {
		s.config += fmt.Sprintf("tls-ca-cert-file %q\ntls-cert-file %q\ntls-key-file %q\ntls-replication yes\ntls-cluster yes\n",
			certs.CAFile, certs.Server.CertFile, certs.Server.KeyFile)
	}
	return s
}

// Start runs a server without persistence and returns when it responds. args are
// appended to its command line, as in Start(t, "--maxmemory", "2mb").
func Start(tb testing.TB, args ...string) *Server {
	tb.Helper()
	return startServer(tb, serverSpec{config: dataNodeConfig, args: args})
}

// StartTLS is like Start, but the server requires TLS. It also requires a client
// certificate, unless args contains "--tls-auth-clients", "no".
func StartTLS(tb testing.TB, certs *testcert.Set, args ...string) *Server {
	tb.Helper()
	return startServer(tb, serverSpec{config: dataNodeConfig, args: args}.withTLS(certs))
}

// dataNodeConfig disables snapshots and the delay before a replica synchronization.
const dataNodeConfig = `
save ""
repl-diskless-sync yes
repl-diskless-sync-delay 0
`

func startServer(tb testing.TB, spec serverSpec) *Server {
	tb.Helper()
	s := &Server{tb: tb, spec: spec, program: findProgram(tb)}
	if i := slices.Index(spec.args, "--requirepass"); i >= 0 && i+1 < len(spec.args) {
		s.Password = spec.args[i+1]
		s.spec.config += fmt.Sprintf("masterauth %q\n", s.Password)
	}
	// tb.TempDir includes the test's name, which can exceed the maximum Unix socket path length.
	var err error
	if s.dir, err = os.MkdirTemp("", "redistest"); err != nil {
		tb.Fatalf("redistest: %v", err)
	}
	tb.Cleanup(func() {
		s.Kill()
		_ = os.RemoveAll(s.dir) // A forked child may still be writing to s.dir.
	})

	// An unrelated program can bind the port before Redis does.
	for range 5 {
		s.port = reservePort(tb)
		s.Addr = formatLoopbackAddr(s.port)
		if err = s.writeConfig(); err == nil {
			err = s.launchProcess()
		}
		if !errors.Is(err, errPortInUse) {
			break
		}
	}
	if err != nil {
		tb.Fatalf("redistest: starting %s: %v", s.program, err)
	}
	return s
}

// URL returns the server's address as a URL, without credentials.
func (s *Server) URL() string { return s.getScheme() + s.Addr }

func (s *Server) getScheme() string {
	if s.spec.tls {
		return "rediss://"
	}
	return "redis://"
}

// Kill sends SIGKILL and waits for the process to exit.
func (s *Server) Kill() {
	if s.process != nil {
		s.process.kill()
	}
}

// Restart kills the server if it is running and starts it on the same port. Its data is
// lost unless it was saved, as it is on a replica after a full synchronization. Cluster
// nodes and sentinels keep their peer lists.
func (s *Server) Restart() {
	s.tb.Helper()
	s.Kill()
	if err := s.launchProcess(); err != nil {
		s.tb.Fatalf("redistest: restarting %s: %v", s.Addr, err)
	}
}

// Pause sends SIGSTOP. The kernel still accepts connections and buffers commands, which
// run after Resume.
func (s *Server) Pause() {
	s.tb.Helper()
	s.sendSignal(syscall.SIGSTOP)
	s.paused = true
}

// Resume undoes Pause.
func (s *Server) Resume() {
	s.tb.Helper()
	s.sendSignal(syscall.SIGCONT)
	s.paused = false
}

func (s *Server) sendSignal(signal syscall.Signal) {
	s.tb.Helper()
	if err := s.process.cmd.Process.Signal(signal); err != nil {
		s.tb.Fatalf("redistest: signalling %s: %v", s.Addr, err)
	}
}

func (s *Server) isRunning() bool { return !s.paused && !s.process.hasExited() }

func (s *Server) getPath(file string) string { return filepath.Join(s.dir, file) }

// writeConfig uses a file rather than arguments because Sentinel records each
// server's role there, for its next start.
func (s *Server) writeConfig() error {
	listen := "port " + strconv.Itoa(s.port)
	if s.spec.tls {
		listen = "port 0\ntls-" + listen
	}
	config := fmt.Sprintf("bind %s\n%s\nunixsocket %q\ndir %q\n%s", loopback, listen, s.getPath(socketFile), s.dir, s.spec.config)
	return os.WriteFile(s.getPath(configFile), []byte(config), 0o600)
}

// launchProcess starts the process and waits until it responds.
func (s *Server) launchProcess() error {
	log, err := os.Create(s.getPath(logFile))
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := exec.Command(s.program, append([]string{s.getPath(configFile)}, s.spec.args...)...)
	cmd.Stdout, cmd.Stderr = log, log
	process, err := startProcess(cmd)
	if err != nil {
		return err
	}
	s.process, s.paused = process, false

	err = testutil.PollUntilSuccess(func() error {
		if process.hasExited() {
			return nil
		}
		return s.sendPing()
	})
	if process.hasExited() {
		err = errors.New(cmd.ProcessState.String())
	}
	if err == nil {
		return nil
	}
	output, _ := os.ReadFile(log.Name()) // The log only adds detail to err.
	if strings.Contains(string(output), "Address already in use") {
		err = errPortInUse
	}
	return fmt.Errorf("%w\n%s", err, output)
}

// sendPing needs no credentials: an error reply also shows that the server has bound its
// ports and is serving.
func (s *Server) sendPing() error {
	conn, err := net.Dial("unix", s.getPath(socketFile))
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.SetDeadline(time.Now().Add(testutil.WaitTimeout)); err != nil {
		return err
	}
	if _, err := io.WriteString(conn, "PING\r\n"); err != nil {
		return err
	}
	reply, err := bufio.NewReader(conn).ReadString('\n')
	if strings.HasPrefix(reply, "-LOADING") {
		return errors.New("the server is still loading its dataset")
	}
	return err
}
