//go:build unix

package upstream

import (
	"errors"
	"net"
	"syscall"
)

// newLivenessProbe returns a function that reports, without blocking or allocating,
// whether socket is open and has no unread data. After a false result socket must be
// closed, because the probe may have consumed a byte.
func newLivenessProbe(socket net.Conn) func() bool {
	raw, rawErr := socket.(syscall.Conn).SyscallConn()
	var (
		buf     [1]byte
		isAlive bool
	)
	tryRead := func(fd uintptr) {
		_, err := syscall.Read(int(fd), buf[:])
		isAlive = errors.Is(err, syscall.EAGAIN)
	}
	return func() bool { return rawErr == nil && raw.Control(tryRead) == nil && isAlive }
}
