//go:build amd64 || arm64

package rawconn

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"unsafe"
)

// schedulerNotifyInterval is the number of consecutive reads without EAGAIN after which one
// read notifies the scheduler. That wakes sysmon, which must preempt a goroutine whose
// socket always has data.
const schedulerNotifyInterval = 64

// Wrap returns a connection with the behaviour of c, including deadlines and errors. c
// must have no deadline set, and must not be used directly afterwards.
func Wrap(c net.Conn) net.Conn {
	tcp, ok := c.(*net.TCPConn)
	if !ok {
		return c
	}
	raw, err := tcp.SyscallConn()
	if err != nil {
		return c
	}
	conn := &rawConn{tcpConn: tcp}
	conn.readState = ioState{op: "read", syscallNumber: syscall.SYS_RECVFROM, poll: raw.Read, callback: conn.readState.trySyscall, deadline: lazyDeadline{armTimer: tcp.SetReadDeadline}}
	conn.writeState = ioState{op: "write", syscallNumber: syscall.SYS_SENDTO, poll: raw.Write, callback: conn.writeState.trySyscall, deadline: lazyDeadline{armTimer: tcp.SetWriteDeadline}}
	conn.writeCallback = conn.writeOnce
	return conn
}

type rawConn struct {
	tcpConn
	readState, writeState ioState

	// These fields are for ExpectReply.
	expectsReply  bool
	writtenCount  int
	writeCallback func(fd uintptr) (done bool)
}

// tcpConn is a [net.TCPConn] without ReadFrom and WriteTo, which would bypass the lazy deadlines.
type tcpConn interface {
	net.Conn
	syscall.Conn
	CloseWrite() error
}

// ioState holds the arguments and results of a Read or a Write, so that neither allocates.
type ioState struct {
	op            string
	syscallNumber uintptr
	// poll calls callback until it returns true, and waits for socket readiness between calls.
	poll     func(callback func(fd uintptr) (done bool)) error
	callback func(fd uintptr) (done bool)
	deadline lazyDeadline

	mu               sync.Mutex
	buf              []byte
	byteCount        uintptr
	errno            syscall.Errno
	consecutiveCalls uint8 // system calls since the last EAGAIN
}

func (c *rawConn) Read(p []byte) (int, error) {
	if len(p) == 0 {
		return c.tcpConn.Read(p)
	}
	c.readState.mu.Lock()
	defer c.readState.mu.Unlock()
	n, err := c.transferBytes(&c.readState, p)
	if n == 0 && err == nil {
		return 0, io.EOF
	}
	return n, err
}

func (c *rawConn) Write(p []byte) (written int, err error) {
	c.writeState.mu.Lock()
	defer c.writeState.mu.Unlock()
	if c.expectsReply && len(p) > 0 {
		c.expectsReply, written = false, c.writeAndWait(p)
	}
	for written < len(p) && err == nil {
		var n int
		n, err = c.transferBytes(&c.writeState, p[written:])
		written += n
	}
	return written, err
}

// transferBytes reads or writes a prefix of p, which must not be empty.
func (c *rawConn) transferBytes(state *ioState, p []byte) (int, error) {
	state.buf = p
	err := state.poll(state.callback)
	for err != nil && state.deadline.rearmIfExtended(err) {
		err = state.poll(state.callback)
	}
	state.buf = nil
	switch {
	case err != nil:
		err = errors.Unwrap(err) // the deadline expired or the connection was closed
	case state.errno != 0:
		err = os.NewSyscallError(state.op, state.errno)
	default:
		return int(state.byteCount), nil
	}
	return 0, &net.OpError{Op: state.op, Net: "tcp", Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: err}
}

func (s *ioState) trySyscall(fd uintptr) (done bool) {
	for s.errno = syscall.EINTR; s.errno == syscall.EINTR; {
		if s.consecutiveCalls++; s.consecutiveCalls%schedulerNotifyInterval == 0 && s.syscallNumber == syscall.SYS_RECVFROM {
			s.byteCount, _, s.errno = syscall.Syscall6(s.syscallNumber, fd, uintptr(unsafe.Pointer(&s.buf[0])), uintptr(len(s.buf)), syscall.MSG_NOSIGNAL, 0, 0)
		} else {
			s.byteCount, _, s.errno = syscall.RawSyscall6(s.syscallNumber, fd, uintptr(unsafe.Pointer(&s.buf[0])), uintptr(len(s.buf)), syscall.MSG_NOSIGNAL, 0, 0)
		}
	}
	if s.errno == syscall.EAGAIN {
		s.consecutiveCalls = 0
		return false
	}
	return true
}
