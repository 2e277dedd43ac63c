// Package rawconn reduces the cost of a TCP connection's reads, writes and deadlines. A
// wrapped connection has the same deadline behaviour and errors as a [net.TCPConn].
//
// Package net notifies the scheduler of each system call, in case it blocks. A call on
// a non-blocking socket never blocks, and on an unsaturated server the notification wakes
// the runtime's sysmon thread, which then polls every 20 µs. read and write also pass
// through the kernel's file layer, which recv and send bypass. Without this package, one
// caller of the library makes 16% fewer decisions a second on Redis.
package rawconn

import "net"

// WrapListener returns a listener that applies [Wrap] to each connection that l accepts.
func WrapListener(l net.Listener) net.Listener { return listener{l} }

type listener struct{ net.Listener }

func (l listener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	return Wrap(c), err
}
