package rawconn_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"testing"
	"time"

	"github.com/weir/weir/internal/transport/rawconn"
)

// newConnPair returns both ends of a loopback connection. The first is accepted through wrapListener.
func newConnPair(t *testing.T, wrapListener func(net.Listener) net.Listener) (net.Conn, *net.TCPConn) {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	peer, err := net.Dial("tcp", l.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	c, err := wrapListener(l).Accept()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { c.Close(); peer.Close() })
	return c, peer.(*net.TCPConn)
}

func TestWriteLargerThanSocketBufferIsComplete(t *testing.T) {
	c, peer := newConnPair(t, rawconn.WrapListener)
	sent := make([]byte, 32<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(sent)
	go func() {
		_, _ = io.Copy(peer, peer)
		peer.Close()
	}()
	go func() {
		if n, err := c.Write(sent); n != len(sent) || err != nil {
			t.Errorf("wrote %d bytes, expected %d: %v", n, len(sent), err)
		}
		_ = c.(interface{ CloseWrite() error }).CloseWrite()
	}()
	if actual, err := io.ReadAll(c); err != nil || !bytes.Equal(actual, sent) {
		t.Errorf("read %d bytes, expected the bytes sent: %v", len(actual), err)
	}
}

func TestErrorsMatchPackageNet(t *testing.T) {
	readBytes := func(c net.Conn) (int, error) { return c.Read(make([]byte, 8)) }
	writeBytes := func(c net.Conn) (int, error) { return c.Write([]byte("text")) }
	expiredDeadline := time.Unix(1, 0)
	resetConn := func(peer *net.TCPConn) { _ = peer.SetLinger(0); peer.Close() }
	for name, runOperation := range map[string]func(net.Conn, *net.TCPConn) (int, error){
		"read at EOF":         func(c net.Conn, peer *net.TCPConn) (int, error) { peer.Close(); return readBytes(c) },
		"zero-length read":    func(c net.Conn, _ *net.TCPConn) (int, error) { return c.Read(nil) },
		"read after a reset":  func(c net.Conn, peer *net.TCPConn) (int, error) { resetConn(peer); return readBytes(c) },
		"read during a close": func(c net.Conn, _ *net.TCPConn) (int, error) { go c.Close(); return readBytes(c) },
		"write after a close": func(c net.Conn, _ *net.TCPConn) (int, error) { c.Close(); return writeBytes(c) },
		"write after a reset": func(c net.Conn, peer *net.TCPConn) (int, error) {
			resetConn(peer)
			_, _ = readBytes(c)
			return writeBytes(c)
		},
		"write past deadline": func(c net.Conn, _ *net.TCPConn) (int, error) {
			_ = c.SetDeadline(expiredDeadline)
			return writeBytes(c)
		},
		"write past a deadline that was cleared": func(c net.Conn, _ *net.TCPConn) (int, error) {
			_, _ = c.SetDeadline(expiredDeadline), c.SetDeadline(time.Time{})
			return writeBytes(c)
		},
		"write past a deadline that was extended": func(c net.Conn, _ *net.TCPConn) (int, error) {
			_, _ = c.SetDeadline(expiredDeadline), c.SetDeadline(time.Now().Add(time.Hour))
			return writeBytes(c)
		},
		"read whose deadline is shortened": func(c net.Conn, _ *net.TCPConn) (int, error) {
			_ = c.SetDeadline(time.Now().Add(time.Hour))
			go func() { _ = c.SetReadDeadline(expiredDeadline) }()
			return readBytes(c)
		},
		"copy past a deadline that was cleared": func(c net.Conn, peer *net.TCPConn) (int, error) {
			_, _ = c.SetDeadline(expiredDeadline), c.SetDeadline(time.Time{})
			_, _ = writeBytes(peer)
			peer.Close()
			n, err := io.Copy(io.Discard, c)
			return int(n), err
		},
		"read up to a deadline that was extended": func(c net.Conn, _ *net.TCPConn) (int, error) {
			deadline := time.Now().Add(5 * time.Millisecond)
			_, _ = c.SetDeadline(deadline.Add(-4*time.Millisecond)), c.SetDeadline(deadline)
			if n, err := readBytes(c); !time.Now().Before(deadline) {
				return n, err
			}
			return 0, errors.New("returned before the deadline")
		},
		"read up to deadline": func(c net.Conn, _ *net.TCPConn) (int, error) {
			_ = c.SetDeadline(time.Now().Add(time.Millisecond))
			return readBytes(c)
		},
	} {
		describeResult := func(wrapListener func(net.Listener) net.Listener) string {
			n, err := runOperation(newConnPair(t, wrapListener))
			if op, ok := errors.AsType[*net.OpError](err); ok {
				return fmt.Sprintf("%d, %s %s: %T %v, timeout %t", n, op.Op, op.Net, op.Err, op.Err, op.Timeout())
			}
			return fmt.Sprint(n, err)
		}
		if actual, expected := describeResult(rawconn.WrapListener), describeResult(func(l net.Listener) net.Listener { return l }); actual != expected {
			t.Errorf("%s: %s, expected %s", name, actual, expected)
		}
	}
}

func TestExpectReplyLosesNoBytes(t *testing.T) {
	for name, test := range map[string]struct {
		requestSize  int
		repliesEarly bool
	}{
		"reply after the request":         {requestSize: 16},
		"reply before the request":        {requestSize: 16, repliesEarly: true},
		"request above the socket buffer": {requestSize: 32 << 20},
	} {
		t.Run(name, func(t *testing.T) {
			c, peer := newConnPair(t, rawconn.WrapListener)
			request, received := make([]byte, test.requestSize), make([]byte, test.requestSize)
			_, _ = rand.NewChaCha8([32]byte{}).Read(request)
			sendReply := func() {
				_, _ = io.WriteString(peer, "reply")
				_ = peer.CloseWrite()
			}
			if test.repliesEarly {
				sendReply()
			}
			peerErr := make(chan error, 1)
			go func() {
				_, err := io.ReadFull(peer, received)
				if !test.repliesEarly {
					sendReply()
				}
				peerErr <- err
			}()

			rawconn.ExpectReply(c)
			if n, err := c.Write(request); n != len(request) || err != nil {
				t.Fatalf("wrote %d bytes, expected %d: %v", n, len(request), err)
			}
			if reply, err := io.ReadAll(c); string(reply) != "reply" || err != nil {
				t.Errorf("read %q, expected \"reply\": %v", reply, err)
			}
			if err := <-peerErr; err != nil || !bytes.Equal(received, request) {
				t.Errorf("the peer did not receive the request: %v", err)
			}
		})
	}
}
