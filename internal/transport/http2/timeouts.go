package http2

import (
	"errors"
	"time"

	"github.com/weir/weir/internal/limiter/clock"
)

const (
	// pingTimeout is the time that an inactive client has to acknowledge a PING.
	pingTimeout = 15 * time.Second
	// idleWorkerTTL bounds how long a worker waits for another request.
	idleWorkerTTL = 5 * time.Second
)

var errTimeout = errors.New("http2: the client timed out")

// timeouts holds a connection's deadlines as process uptimes; 0 means no deadline. All
// deadlines share one timer, which a request does not reset.
type timeouts struct {
	timer   *time.Timer
	timerAt time.Duration
	// idleSince is when the last stream closed.
	idleSince time.Duration
	// hasReadFrame is cleared at each livenessCheckAt. If it is false at a check, a PING is sent;
	// if it is still false at the next check, the connection is closed.
	hasReadFrame, isPingPending bool
	livenessCheckAt             time.Duration

	headerDeadline, workersExpireAt time.Duration
}

func (c *Conn) initTimeouts() {
	c.mu.Lock()
	defer c.mu.Unlock()
	t, now := &c.timeouts, clock.GetUptime()
	t.idleSince, t.livenessCheckAt, t.timerAt = now, now+c.opts.IdleTimeout, now+c.opts.IdleTimeout
	t.timer = time.AfterFunc(c.opts.IdleTimeout, c.checkTimeouts)
}

// scheduleCheck makes the timer fire by deadline, which it returns.
func (t *timeouts) scheduleCheck(deadline time.Duration) time.Duration {
	if t.timerAt == 0 || deadline < t.timerAt {
		t.timerAt = deadline
		t.timer.Reset(deadline - clock.GetUptime())
	}
	return deadline
}

func (c *Conn) startHeaderTimeout() {
	c.timeouts.headerDeadline = c.timeouts.scheduleCheck(clock.GetUptime() + c.opts.HeaderTimeout)
}

func (c *Conn) scheduleWorkerExpiry() {
	if t := &c.timeouts; t.workersExpireAt == 0 {
		t.workersExpireAt = t.scheduleCheck(clock.GetUptime() + idleWorkerTTL)
	}
}

func (c *Conn) checkTimeouts() {
	c.mu.Lock()
	defer c.mu.Unlock()
	t, now := &c.timeouts, clock.GetUptime()
	if t.timerAt = 0; c.closeErr != nil {
		return
	}
	// isDue schedules a deadline that has not passed.
	isDue := func(deadline time.Duration) bool {
		if deadline > now {
			t.scheduleCheck(deadline)
		}
		return deadline != 0 && deadline <= now
	}
	c.sendDueResets(isDue)
	if isDue(t.workersExpireAt) {
		c.stopIdleWorkers()
		t.workersExpireAt = 0
	}
	if isDue(t.livenessCheckAt) {
		c.checkLiveness(now)
	}
	if len(c.streams) > 0 {
		t.scheduleCheck(now + c.opts.IdleTimeout)
	} else if isDue(t.idleSince + c.opts.IdleTimeout) {
		c.finishGoAway()
	}
	if c.goAway.stage == goAwayAnnounced && isDue(c.goAway.deadline) {
		c.finishGoAway()
	}
	if isDue(t.headerDeadline) {
		c.closeWithError(errTimeout)
	}
	if c.closeErr != nil {
		t.timer.Stop()
	}
}

// checkLiveness detects a client that has become unreachable while its streams are open.
func (c *Conn) checkLiveness(now time.Duration) {
	t, interval := &c.timeouts, c.opts.IdleTimeout
	switch {
	case t.hasReadFrame || len(c.streams) == 0:
		t.isPingPending = false
	case t.isPingPending:
		c.closeWithError(errTimeout)
	default:
		_ = c.output.framer.WritePing(false, [8]byte{})
		t.isPingPending, interval = true, max(interval, pingTimeout)
	}
	t.hasReadFrame, t.livenessCheckAt = false, t.scheduleCheck(now+interval)
}
