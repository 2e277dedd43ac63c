package gateway

import (
	"context"
	"sync/atomic"

	"github.com/weir/weir/internal/transport/upstream"
)

// A cancellation aborts an exchange from any goroutine. An aborted exchange is never reused,
// so all of its requests share ctx, and a request allocates no context.
type cancellation struct {
	ctx          context.Context
	cancel       context.CancelCauseFunc
	upstreamConn atomic.Pointer[upstream.Conn] // in use by the current request
}

func newCancellation() *cancellation {
	c := new(cancellation)
	c.ctx, c.cancel = context.WithCancelCause(context.Background())
	return c
}

// abortExchange cancels ctx with cause, and closes the upstream connection. The client
// connection stays open for an error response.
func (c *cancellation) abortExchange(cause error) {
	c.cancel(cause)
	if upstreamConn := c.upstreamConn.Swap(nil); upstreamConn != nil {
		upstreamConn.Close()
	}
}

// attachUpstream registers upstreamConn to be closed by abortExchange.
func (c *cancellation) attachUpstream(upstreamConn *upstream.Conn) {
	c.upstreamConn.Store(upstreamConn)
	if c.ctx.Err() != nil {
		c.abortExchange(nil) // aborted before the Store; ctx keeps the first cause
	}
}

// detachUpstream reverses attachUpstream. It returns false if abortExchange has closed
// the upstream connection.
func (c *cancellation) detachUpstream() bool { return c.upstreamConn.Swap(nil) != nil }
