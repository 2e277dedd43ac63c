//go:build !linux || !(amd64 || arm64)

package rawconn

import "net"

// Wrap returns c unchanged. On this platform, system calls must go through libc or raw
// calls are untested.
func Wrap(c net.Conn) net.Conn { return c }

// ExpectReply does nothing on this platform.
func ExpectReply(net.Conn) {}
