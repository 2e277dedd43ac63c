package gateway

import (
	"errors"
	"net"
	"os"
	"sync"
	"time"

	"github.com/weir/weir/internal/limiter/clock"
)

var (
	processStart    = time.Now()
	expiredDeadline = time.Unix(1, 0) // interrupts a blocked read or write
)

// computeDeadline is time.Now().Add(timeout) at half the cost. Only the result's monotonic
// reading is accurate, so use it only as a deadline.
func computeDeadline(timeout time.Duration) time.Time {
	return processStart.Add(time.Since(processStart) + timeout)
}

func isDeadlineExceeded(err error) bool { return errors.Is(err, os.ErrDeadlineExceeded) }

// idleTimeoutConn is a connection whose Write fails after timeout without progress,
// regardless of the write's total duration.
type idleTimeoutConn struct {
	net.Conn
	timeout     time.Duration
	hasDeadline bool
}

func (w *idleTimeoutConn) Write(p []byte) (int, error) {
	// The kernel wakes a writer only when much of the send buffer is free, so a slow reader's
	// progress is visible only on a retry. Write therefore fails after several attempts. The
	// first keeps the deadline of an earlier Write, which saves a clock read.
	const attemptsPerTimeout = 8
	for written, stallCount := 0, 0; ; {
		if !w.hasDeadline {
			_ = w.Conn.SetWriteDeadline(computeDeadline(w.timeout / attemptsPerTimeout)) // on a closed socket, Write fails too
		}
		n, err := w.Conn.Write(p[written:])
		if written += n; n > 0 {
			stallCount = 0
		} else if !w.hasDeadline {
			stallCount++
		}
		if w.hasDeadline = err == nil || !isDeadlineExceeded(err); w.hasDeadline || stallCount == attemptsPerTimeout {
			return written, err
		}
	}
}

// SetWriteDeadline does nothing: Write owns the deadline.
func (w *idleTimeoutConn) SetWriteDeadline(time.Time) error { return nil }

func (w *idleTimeoutConn) CloseWrite() error {
	closeWrite(w.Conn)
	return nil
}

// watchdog calls onTimeout when the client or upstream exceeds the armed timeout. Its
// methods may be called from any goroutine. Most requests do not reset its timer, which keeps
// running and is rescheduled if it fires before deadline.
type watchdog struct {
	onTimeout func(cause error) // never called after stopTimer has returned

	mu    sync.Mutex
	timer *time.Timer
	// deadline and timerAt are process uptimes. timerAt is 0 unless the timer is running.
	deadline, timerAt time.Duration
	cause             error // nil while disarmed
	stopped           bool
}

// armTimeout schedules onTimeout(cause) after timeout, replacing any earlier timeout.
func (w *watchdog) armTimeout(timeout time.Duration, cause error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.stopped {
		return
	}
	if w.deadline, w.cause = clock.GetUptime()+timeout, cause; w.timerAt != 0 && w.timerAt <= w.deadline {
		return
	}
	if w.timerAt = w.deadline; w.timer == nil {
		w.timer = time.AfterFunc(timeout, w.handleExpiry)
	} else {
		w.timer.Reset(timeout)
	}
}

// resetTimer disarms the watchdog, and re-enables armTimeout after stopTimer.
func (w *watchdog) resetTimer() { w.disarmTimer(false) }

// stopTimer disarms the watchdog, and disables armTimeout until resetTimer.
func (w *watchdog) stopTimer() { w.disarmTimer(true) }

func (w *watchdog) disarmTimer(stopped bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.cause, w.stopped = nil, stopped
}

// close stops the timer, which would otherwise keep the exchange in memory.
func (w *watchdog) close() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.cause, w.stopped = nil, true; w.timer != nil {
		w.timer.Stop()
	}
}

func (w *watchdog) handleExpiry() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.timerAt = 0
	switch remaining := w.deadline - clock.GetUptime(); {
	case w.cause == nil:
	case remaining > 0:
		w.timerAt = w.deadline
		w.timer.Reset(remaining)
	default:
		w.onTimeout(w.cause)
	}
}

// armResponseTimeout limits the wait for the upstream to read more of the request or
// to respond.
func (x *exchange) armResponseTimeout() {
	x.watchdog.armTimeout(x.gateway.settings.ResponseTimeout, errResponseTimeout)
}

// armClientTimeout limits the wait for more of the request body.
func (x *exchange) armClientTimeout() {
	x.watchdog.armTimeout(x.gateway.settings.IdleTimeout, errClientTimeout)
}
