package upstream

import (
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/internal/limiter/clock"
)

const (
	// MaxIdleConns is the pool size per server. If it is below the number of clients,
	// each pause in traffic closes connections that the next burst must dial again.
	MaxIdleConns = 8192
	// IdleConnTimeout is the idle time after which a pooled connection expires.
	IdleConnTimeout = time.Minute
	// probeAfterIdle is the idle time after which a connection is always probed. Under
	// load a connection is reused sooner, which saves the probe's system call.
	probeAfterIdle = 10 * time.Millisecond
	// maxConnAge bounds the reuse of a connection, so that a DNS change takes effect.
	maxConnAge = 2 * time.Minute
)

// computeConnExpiry returns the process uptime at which a new connection expires. Its age is
// then between maxConnAge/2 and maxConnAge, so that connections dialed together expire at
// different times.
func computeConnExpiry() time.Duration {
	return clock.GetUptime() + maxConnAge - rand.N(maxConnAge/2)
}

// pool holds the idle connections of one server.
type pool struct {
	mu        sync.Mutex
	idleConns []*Conn // a LIFO stack, so that excess connections expire
	closed    bool
}

// GetIdleConn removes an idle connection from the pool, or returns nil if there is
// none. Unless the request is retryable, the connection is always probed first.
func (p *pool) GetIdleConn(retryable bool) *Conn {
	for {
		conn := p.popConn()
		if conn == nil {
			return nil
		}
		now := clock.GetUptime()
		if now < conn.expiresAt && (retryable && !conn.NeedsProbe && now-conn.idleSince < probeAfterIdle || conn.isAlive()) {
			return conn
		}
		conn.Close()
	}
}

func (p *pool) popConn() *Conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	lastIndex := len(p.idleConns) - 1
	if lastIndex < 0 {
		return nil
	}
	conn := p.idleConns[lastIndex]
	p.idleConns[lastIndex], p.idleConns = nil, p.idleConns[:lastIndex]
	return conn
}

// PutIdleConn adds conn, which must satisfy [Conn.IsReusable], to the pool. It closes
// conn instead if the pool is full or closed.
func (p *pool) PutIdleConn(conn *Conn) {
	conn.idleSince = clock.GetUptime()
	conn.Head.Shrink()
	if conn.Body.Trailers() != nil {
		conn.Body.Reset(nil, 0)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed || len(p.idleConns) == MaxIdleConns {
		conn.Close()
		return
	}
	p.idleConns = append(p.idleConns, conn)
}

// IdleConnCount returns the number of pooled connections.
func (p *pool) IdleConnCount() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.idleConns)
}

// CloseExpiredConns closes the connections that have reached their maximum age, or have
// been idle for over [IdleConnTimeout].
func (p *pool) CloseExpiredConns() {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := clock.GetUptime()
	p.idleConns = slices.DeleteFunc(p.idleConns, func(conn *Conn) bool {
		expired := now >= conn.expiresAt || now-conn.idleSince > IdleConnTimeout
		if expired {
			conn.Close()
		}
		return expired
	})
}

// ClosePool closes the idle connections, and disables pooling. A connection in use is
// closed when it is passed to PutIdleConn.
func (p *pool) ClosePool() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, conn := range p.idleConns {
		conn.Close()
	}
	p.idleConns, p.closed = nil, true
}
