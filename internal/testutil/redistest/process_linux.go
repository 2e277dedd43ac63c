package redistest

import "syscall"

// newSysProcAttr sets a parent-death signal, which kills the server if the test binary
// is killed or times out and so runs no cleanup.
func newSysProcAttr() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
}
