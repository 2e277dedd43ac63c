package gateway

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/weir/weir/internal/transport/rawconn"
)

const (
	// Up to maxOverLimitConns connections over max_connections stay open for
	// overLimitLifetime, to receive a 503 response. Further connections are closed immediately.
	maxOverLimitConns   = 256
	overLimitLifetime   = 2 * time.Second
	overLimitBudgetSize = 16 << 20
	// maxEvictedConns bounds the connections accepted above max_connections while the evicted
	// connections that they replace are still open.
	maxEvictedConns = 256

	acceptRetryDelay  = 50 * time.Millisecond
	drainPollInterval = 10 * time.Millisecond
	// drainGracePeriod is how long Shutdown waits for a new connection's first request,
	// and for an aborted exchange to finish its admission.
	drainGracePeriod = time.Second
)

// Serve accepts connections on l, and closes it. It returns nil once Shutdown
// has been called, without waiting for the connections to drain.
func (g *Gateway) Serve(l net.Listener) error {
	defer l.Close()
	if !g.addListener(l) {
		return nil
	}
	for {
		socket, err := l.Accept()
		var temporary interface{ Temporary() bool }
		switch {
		case err == nil:
			g.acceptConn(rawconn.Wrap(socket))
		case g.draining.Load():
			return nil
		case errors.As(err, &temporary) && temporary.Temporary(): // such as EMFILE
			g.log.Warn("cannot accept a connection", "error", err)
			time.Sleep(acceptRetryDelay)
		default:
			return fmt.Errorf("gateway: %w", err)
		}
	}
}

func (g *Gateway) addListener(l net.Listener) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.draining.Load() {
		return false
	}
	g.listeners[l] = struct{}{}
	g.startOnce.Do(func() {
		var ctx context.Context
		ctx, g.stopBackground = context.WithCancel(context.Background())
		g.background.Go(func() { g.balancers.runIdleSweeper(ctx) })
	})
	return true
}

func (g *Gateway) acceptConn(socket net.Conn) {
	c := newClientConn(g, socket)
	if c.overLimit = !g.admitOrEvictConn(c.peer) || !c.openAccount(g.budget); c.overLimit {
		g.refusedCount.Add(1)
		g.log.Warn("refusing connections: max_connections or the memory budget is reached", "max_connections", g.settings.MaxConnections)
	}
	if c.overLimit && !c.openAccount(g.overLimitBudget) || !g.addConn(c) {
		c.release()
		return
	}
	go func() {
		defer g.removeConn(c)
		defer c.release()
		c.serve()
	}()
}

// admitOrEvictConn reports whether the client at peer may open a connection. At
// max_connections, it evicts an idle connection, or one of a client that has more
// connections.
func (g *Gateway) admitOrEvictConn(peer netip.Addr) bool {
	g.mu.Lock()
	excessCount := len(g.conns) - g.overLimitCount - g.settings.MaxConnections
	g.mu.Unlock()
	return excessCount < 0 || excessCount < maxEvictedConns && g.budget.EvictForNewAccount(peer)
}

// addConn registers c, unless it must be closed without a response.
func (g *Gateway) addConn(c *clientConn) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.draining.Load() || c.overLimit && g.overLimitCount >= maxOverLimitConns {
		return false
	}
	if g.conns[c] = struct{}{}; c.overLimit {
		g.overLimitCount++
	}
	return true
}

func (g *Gateway) removeConn(c *clientConn) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.conns, c)
	if c.overLimit {
		g.overLimitCount--
	}
}

// Shutdown stops accepting, closes idle connections and waits for requests in
// flight, streams and tunnels included. If ctx is done first, it also closes the active
// connections, and returns ctx's error.
func (g *Gateway) Shutdown(ctx context.Context) error {
	g.mu.Lock()
	g.draining.Store(true)
	for l := range g.listeners {
		_ = l.Close()
	}
	stop := g.stopBackground
	g.mu.Unlock()
	if stop == nil {
		return nil // Serve was never called
	}

	start := time.Now()
	err := g.drainConns(ctx, func(c *clientConn) { c.startDrain(time.Since(start) > drainGracePeriod) })
	if err != nil {
		graceCtx, cancel := context.WithTimeout(context.WithoutCancel(ctx), drainGracePeriod)
		defer cancel()
		_ = g.drainConns(graceCtx, (*clientConn).forceClose)
	}
	stop()
	g.background.Wait()
	g.transports.closeIdleConns()
	return err
}

// drainConns calls closeConn on every connection each drainPollInterval, until no
// connection remains or ctx is done.
func (g *Gateway) drainConns(ctx context.Context, closeConn func(*clientConn)) error {
	ticker := time.NewTicker(drainPollInterval)
	defer ticker.Stop()
	for {
		g.mu.Lock()
		openCount := len(g.conns)
		for c := range g.conns {
			closeConn(c)
		}
		g.mu.Unlock()
		if openCount == 0 {
			return nil
		}
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
