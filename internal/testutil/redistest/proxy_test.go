package redistest

import (
	"bufio"
	"io"
	"net"
	"testing"
	"time"
)

func TestProxyDropsRepliesButNotCommands(t *testing.T) {
	t.Parallel()
	s := Start(t)
	p := StartProxy(t, s)
	p.DropReplies(true)
	conn := dialProxy(t, p)
	// The proxy closes the connection when the server does.
	if reply, err := sendInlineCommand(conn, "SET k v\r\nQUIT"); err == nil {
		t.Errorf("got reply %q", reply)
	}
	assertValue(t, s, "k", "v")

	p.DropReplies(false)
	assertOK(t, dialProxy(t, p), "SET k w")
}

func TestProxyDelaysReplies(t *testing.T) {
	t.Parallel()
	const latency = 50 * time.Millisecond
	p := StartProxy(t, Start(t))
	p.SetLatency(latency)
	start := time.Now()
	assertOK(t, dialProxy(t, p), "SET k v")
	if elapsed := time.Since(start); elapsed < latency {
		t.Errorf("elapsed %v, expected at least %v", elapsed, latency)
	}
}

func TestSetTargetAffectsOnlyNewConnections(t *testing.T) {
	t.Parallel()
	first, second := Start(t), Start(t)
	p := StartProxy(t, first)
	conn := dialProxy(t, p)
	assertOK(t, conn, "SET k opened")

	p.SetTarget(second)
	assertOK(t, conn, "SET k first")
	p.CloseConnections()
	if reply, err := sendInlineCommand(conn, "PING"); err == nil {
		t.Errorf("got reply %q on a closed connection", reply)
	}
	assertOK(t, dialProxy(t, p), "SET k second")
	assertValue(t, first, "k", "first")
	assertValue(t, second, "k", "second")
}

func dialProxy(t *testing.T, p *Proxy) net.Conn {
	t.Helper()
	conn, err := net.Dial("tcp", p.Addr)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	return conn
}

func sendInlineCommand(conn net.Conn, command string) (string, error) {
	if _, err := io.WriteString(conn, command+"\r\n"); err != nil {
		return "", err
	}
	return bufio.NewReader(conn).ReadString('\n')
}

func assertOK(t *testing.T, conn net.Conn, command string) {
	t.Helper()
	if reply, err := sendInlineCommand(conn, command); reply != "+OK\r\n" {
		t.Fatalf("%s: reply %q, error %v", command, reply, err)
	}
}
