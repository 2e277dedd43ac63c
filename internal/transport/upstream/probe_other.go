//go:build !unix

package upstream

import (
	"errors"
	"net"
	"os"
	"time"
)

// newLivenessProbe returns a function that reports whether socket is open and has no
// unread data. After a false result socket must be closed, because the probe may have
// consumed a byte. There is no portable non-blocking read, so it blocks for up to 1 ms.
func newLivenessProbe(socket net.Conn) func() bool {
	return func() bool {
		_ = socket.SetReadDeadline(time.Now().Add(time.Millisecond))
		_, err := socket.Read(make([]byte, 1))
		return errors.Is(err, os.ErrDeadlineExceeded) && socket.SetReadDeadline(time.Time{}) == nil
	}
}
