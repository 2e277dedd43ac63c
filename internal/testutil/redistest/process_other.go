//go:build !linux

package redistest

import "syscall"

// newSysProcAttr returns nil. macOS has no parent-death signal, so servers keep running
// if the test binary is killed.
func newSysProcAttr() *syscall.SysProcAttr { return nil }
