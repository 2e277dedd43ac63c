package upstream

import (
	"errors"
	"io"
	"net"
	"testing"
	"testing/synctest"
	"time"
)

func TestCloseExpiredConnsKeepsRecentConns(t *testing.T) {
	expiredSocket, _ := net.Pipe()
	recentSocket, _ := net.Pipe()
	expired, recent := &Conn{Socket: expiredSocket, expiresAt: computeConnExpiry()}, &Conn{Socket: recentSocket, expiresAt: computeConnExpiry()}
	var p pool
	p.PutIdleConn(expired)
	p.PutIdleConn(recent)
	expired.idleSince -= 2 * IdleConnTimeout
	p.CloseExpiredConns()
	if len(p.idleConns) != 1 || p.idleConns[0] != recent {
		t.Errorf("idleConns = %v, expected only %p", p.idleConns, recent)
	}
	if err := expiredSocket.SetDeadline(time.Time{}); !errors.Is(err, io.ErrClosedPipe) {
		t.Errorf("SetDeadline on the expired connection returned %v, expected %v", err, io.ErrClosedPipe)
	}
}

func TestBusyConnExpiresAtMaximumAge(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		distinctAges := make(map[time.Duration]bool)
		for range 20 {
			socket, _ := net.Pipe()
			var p pool
			startTime := time.Now()
			conn := &Conn{Socket: socket, expiresAt: computeConnExpiry(), isAlive: func() bool { return true }}
			for ; conn != nil && time.Since(startTime) < time.Hour; conn = p.GetIdleConn(true) {
				p.PutIdleConn(conn)
				time.Sleep(time.Second)
			}
			age := time.Since(startTime)
			if distinctAges[age] = true; age < maxConnAge/2 || age > maxConnAge || socket.SetDeadline(time.Time{}) == nil {
				t.Errorf("reuse ended at %v, expected a closed connection between %v and %v", age, maxConnAge/2, maxConnAge)
			}
		}
		if len(distinctAges) == 1 {
			t.Errorf("all connections expired at %v, expected jitter", distinctAges)
		}
	})
}
