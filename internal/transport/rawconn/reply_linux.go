//go:build amd64 || arm64

package rawconn

import (
	"net"
	"time"
)

// maxReplyWait bounds a wait for readability that no read has preceded. The poller reports
// only new input, so the wait misses any that arrived earlier, such as a half-close.
const maxReplyWait = 100 * time.Millisecond

// ExpectReply lets the next Write on c block until c is readable, for up to maxReplyWait. The
// Read of the reply then needs one system call, instead of one that fails with EAGAIN and a
// second one. No other goroutine may use c until that Write returns, except to close it.
func ExpectReply(c net.Conn) {
	if raw, ok := c.(*rawConn); ok {
		raw.expectsReply = true
	}
}

// writeAndWait writes a prefix of p and, if that is all of p, waits for input. It ignores
// errors, which recur in the next write or read.
func (c *rawConn) writeAndWait(p []byte) (written int) {
	c.readState.deadline.armWithin(maxReplyWait)
	c.writeState.buf, c.writtenCount = p, 0
	_ = c.readState.poll(c.writeCallback)
	c.writeState.buf = nil
	return c.writtenCount
}

// writeOnce is the callback of writeAndWait. Writing within the poll ensures that the
// reply's readiness event comes after the poll has discarded earlier events.
func (c *rawConn) writeOnce(fd uintptr) (done bool) {
	state := &c.writeState
	if c.writtenCount > 0 || !state.trySyscall(fd) || state.errno != 0 {
		return true
	}
	c.writtenCount = int(state.byteCount)
	return c.writtenCount < len(state.buf)
}
