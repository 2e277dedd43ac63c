package redistest

import (
	"cmp"
	"os"
	"os/exec"
	"runtime"
	"testing"
)

const programVariable = "WEIR_TEST_REDIS_SERVER"

func findProgram(tb testing.TB) string {
	tb.Helper()
	path, err := exec.LookPath(cmp.Or(os.Getenv(programVariable), "redis-server"))
	if err != nil {
		tb.Fatalf("redistest: %v\nRun `make test`, which installs redis-server, or set %s to a server's path.", err, programVariable)
	}
	return path
}

type process struct {
	cmd  *exec.Cmd
	done chan struct{}
}

func startProcess(cmd *exec.Cmd) (*process, error) {
	cmd.SysProcAttr = newSysProcAttr()
	p := &process{cmd: cmd, done: make(chan struct{})}
	started := make(chan error)
	go func() {
		defer close(p.done)
		// Linux sends the parent-death signal when the forking thread exits, so that
		// thread must outlive the child: https://go.dev/issue/27505.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait() // The process normally exits by SIGKILL.
		}
	}()
	return p, <-started
}

func (p *process) hasExited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill() // Kill fails only if the process has already exited.
	<-p.done
}
