//go:build amd64 || arm64

package rawconn

import (
	"errors"
	"os"
	"sync"
	"time"
)

// A lazyDeadline resets the runtime timer only if the timer would otherwise fire too late.
// A busy connection extends its deadlines on every request, and never reaches them.
type lazyDeadline struct {
	armTimer func(time.Time) error

	mu               sync.Mutex
	requested, armed time.Time // zero means no deadline
	isArmedEarly     bool      // armWithin has bounded armed
}

func (d *lazyDeadline) setDeadline(t time.Time) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.requested = t; t.IsZero() || !d.armed.IsZero() && !t.Before(d.armed) {
		return nil
	}
	d.armed = t
	return d.armTimer(t)
}

// armWithin makes the timer fire after at most delay, which must be the same in every call.
// The deadline is unchanged, so the interrupted call is retried.
func (d *lazyDeadline) armWithin(delay time.Duration) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.isArmedEarly {
		return
	}
	d.isArmedEarly = true
	if t := time.Now().Add(delay); d.armed.IsZero() || t.Before(d.armed) {
		d.armed = t
		_ = d.armTimer(t) // on a closed socket, the call that follows returns the error
	}
}

// rearmIfExtended reports whether err is a timeout from a deadline that has since been
// extended or cleared. If so, it re-arms the timer, and the caller must retry the call.
func (d *lazyDeadline) rearmIfExtended(err error) bool {
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		return false
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.requested.IsZero() && time.Until(d.requested) <= 0 {
		return false
	}
	d.armed, d.isArmedEarly = d.requested, false
	_ = d.armTimer(d.armed) // on a closed socket, the retried call returns the error
	return true
}

func (c *rawConn) SetReadDeadline(t time.Time) error {
	return c.readState.deadline.setDeadline(t)
}

func (c *rawConn) SetWriteDeadline(t time.Time) error {
	return c.writeState.deadline.setDeadline(t)
}

func (c *rawConn) SetDeadline(t time.Time) error {
	return errors.Join(c.SetReadDeadline(t), c.SetWriteDeadline(t))
}
