package http2

import (
	"slices"
	"time"

	frames "golang.org/x/net/http2"

	"github.com/weir/weir/internal/limiter/clock"
)

// resetDelay is how long a client has to end its upload after a complete response, before
// the server sends RST_STREAM(NO_ERROR) (RFC 9113, section 8.1). curl 7.88 discards the response
// if it reads that frame at the same time.
const resetDelay = 500 * time.Millisecond

type deferredReset struct {
	streamID uint32
	dueAt    time.Duration
}

// deferReset discards the rest of the stream's request, and resets it after resetDelay. It
// requires mu, as do the methods below.
func (c *Conn) deferReset(id uint32) {
	if len(c.deferredResets) >= MaxConcurrentStreams {
		c.writeReset(id, frames.ErrCodeNo)
		return
	}
	c.ignoreStream(id)
	c.deferredResets = append(c.deferredResets, deferredReset{id, c.timeouts.scheduleCheck(clock.GetUptime() + resetDelay)})
}

// cancelDeferredReset is called when the client has ended or reset a closed stream.
func (c *Conn) cancelDeferredReset(id uint32) {
	c.deferredResets = slices.DeleteFunc(c.deferredResets, func(r deferredReset) bool { return r.streamID == id })
}

// sendDueResets sends the resets for which isDue reports true, in order.
func (c *Conn) sendDueResets(isDue func(deadline time.Duration) bool) {
	for len(c.deferredResets) > 0 && isDue(c.deferredResets[0].dueAt) {
		c.writeReset(c.deferredResets[0].streamID, frames.ErrCodeNo)
		c.deferredResets = c.deferredResets[1:]
	}
}
