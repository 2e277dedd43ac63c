package http2

import (
	"math"
	"time"

	frames "golang.org/x/net/http2"

	"github.com/weir/weir/internal/limiter/clock"
)

// A graceful shutdown has two stages (RFC 9113, section 6.8), so that the requests that are
// in transit when it starts are served.
type goAwayStage uint8

const (
	goAwayNone goAwayStage = iota
	// goAwayAnnounced lasts until goAwayPing is acknowledged, or for goAwayTimeout.
	goAwayAnnounced
	// goAwayFinal accepts no stream after lastStreamID.
	goAwayFinal

	goAwayTimeout = time.Second
)

var goAwayPing = [8]byte{1}

type goAwayState struct {
	stage        goAwayStage
	deadline     time.Duration
	lastStreamID uint32
}

// Shutdown sends GOAWAY, so that the client opens no more streams. Serve returns when the
// open streams end.
func (c *Conn) Shutdown() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.startGoAway()
}

func (c *Conn) startGoAway() {
	if c.goAway.stage != goAwayNone || c.closeErr != nil {
		return
	}
	_ = c.output.framer.WriteGoAway(math.MaxInt32, frames.ErrCodeNo, nil)
	_ = c.output.framer.WritePing(false, goAwayPing)
	c.goAway = goAwayState{stage: goAwayAnnounced, deadline: c.timeouts.scheduleCheck(clock.GetUptime() + goAwayTimeout)}
}

func (c *Conn) finishGoAway() {
	if c.goAway.stage != goAwayFinal && c.closeErr == nil {
		c.goAway = goAwayState{stage: goAwayFinal, lastStreamID: c.maxStreamID}
		_ = c.output.framer.WriteGoAway(c.maxStreamID, frames.ErrCodeNo, nil)
		c.closeIfDrained()
	}
}

func (c *Conn) closeIfDrained() {
	if c.goAway.stage == goAwayFinal && len(c.streams) == 0 {
		c.closeWithError(errConnClosed)
	}
}

// getLastStreamID returns the highest ID of a stream that may have been processed.
func (c *Conn) getLastStreamID() uint32 {
	if c.goAway.stage == goAwayFinal {
		return c.goAway.lastStreamID
	}
	return c.maxStreamID
}
