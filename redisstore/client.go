package redisstore

import (
	"context"
	"crypto/tls"
	"net"
	"sync/atomic"

	"github.com/redis/rueidis"

	"github.com/weir/weir/internal/transport/rawconn"
)

// A client is a rueidis client whose Close closes every connection. rueidis leaks a
// connection that is still in its handshake when the client is closed.
type client struct {
	rueidis.Client
	closeConns context.CancelFunc
	isSharded  bool // all keys of a script call must have one hash tag
	// loadedTags has, for each script variant, a bit for each hash tag whose server has run it.
	loadedTags [variantCount]atomic.Uint64
}

// newClient connects to Redis. If ctx ends first, it aborts the handshake.
func newClient(ctx context.Context, option rueidis.ClientOption) (*client, error) {
	connCtx, closeConns := context.WithCancel(context.Background())
	defer context.AfterFunc(ctx, closeConns)()
	dial := option.DialCtxFn
	option.DialCtxFn = func(ctx context.Context, address string, dialer *net.Dialer, config *tls.Config) (net.Conn, error) {
		conn, err := dial(ctx, address, dialer, config)
		if err != nil {
			return nil, err
		}
		return &trackedConn{rawconn.Wrap(conn), context.AfterFunc(connCtx, func() { conn.Close() }), isSentinelDialer(dialer)}, nil
	}
	inner, err := rueidis.NewClient(option)
	if err != nil {
		closeConns()
		return nil, err
	}
	return &client{Client: inner, closeConns: closeConns}, nil
}

// Do sends command on the connection for decisions. The embedded client uses a second one,
// the control connection: one concurrent or cancellable call switches a connection to
// pipelining permanently, which would slow a single caller by a tenth.
func (c *client) Do(ctx context.Context, command rueidis.Completed) rueidis.RedisResult {
	return c.Client.Do(ctx, command.ToPipe())
}

func (c *client) Close() {
	c.Client.Close()
	c.closeConns()
}

func (c *client) getBatcherCount() int {
	if c.isSharded {
		return tagCount
	}
	return 1
}

// A trackedConn is closed with its client, unless it was closed earlier.
type trackedConn struct {
	net.Conn
	untrack    func() bool
	isSentinel bool
}

func (c *trackedConn) RemoteAddr() net.Addr {
	if c.isSentinel {
		return sentinelAddr{c.Conn.RemoteAddr()}
	}
	return c.Conn.RemoteAddr()
}

func (c *trackedConn) Close() error {
	c.untrack()
	return c.Conn.Close()
}

func dialTCP(ctx context.Context, address string, dialer *net.Dialer, config *tls.Config) (net.Conn, error) {
	if config == nil {
		return dialer.DialContext(ctx, "tcp", address)
	}
	return (&tls.Dialer{NetDialer: dialer, Config: config}).DialContext(ctx, "tcp", address)
}
