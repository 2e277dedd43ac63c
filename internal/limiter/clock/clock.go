// Package clock returns the current time at half the cost of time.Now, and sleeps
// under a context.
//
// time.Now reads two system clocks, which is a large part of a decision in memory.
// A [Clock] reads the monotonic clock on each call and the wall clock once a second.
package clock

import (
	"context"
	"sync/atomic"
	"time"
)

// A Clock is the system clock or a custom one. It is safe for concurrent use.
type Clock struct {
	custom func() time.Time
	slews  bool

	start        time.Time
	wallStart    atomic.Int64 // start in Unix nanoseconds, by the last wall clock reading
	nextWallRead atomic.Int64 // nanoseconds since start at which wallStart is refreshed
}

// New returns a clock that calls custom or, if that is nil, the system clock.
func New(custom func() time.Time) Clock { return Clock{custom: custom, start: time.Now()} }

// maxSlew is the maximum backward adjustment of a slewing clock per read of the wall
// clock.
const maxSlew = int64(10 * time.Millisecond)

// NewSlewing is like New, but after a backward step of the system clock, the clock
// continues to advance and reduces its offset by about 1% of the elapsed time.
func NewSlewing(custom func() time.Time) Clock {
	return Clock{custom: custom, slews: true, start: time.Now()}
}

// Now returns the time in microseconds since the Unix epoch.
func (c *Clock) Now() int64 {
	if c.custom != nil {
		return c.custom().UnixMicro()
	}
	elapsed := int64(time.Since(c.start))
	if elapsed >= c.nextWallRead.Load() {
		t := time.Now()
		elapsed = int64(t.Sub(c.start))
		wallStart := t.UnixNano() - elapsed
		if c.slews {
			wallStart = max(wallStart, c.wallStart.Load()-maxSlew)
		}
		c.wallStart.Store(wallStart)
		c.nextWallRead.Store(elapsed + int64(time.Second))
	}
	return (c.wallStart.Load() + elapsed) / int64(time.Microsecond)
}

var processStart = time.Now().Add(-time.Nanosecond)

// GetUptime returns the process's uptime, which is never 0, at half the cost of time.Now.
func GetUptime() time.Duration { return time.Since(processStart) }

// SleepContext sleeps for duration. If ctx ends first, it returns ctx.Err().
func SleepContext(ctx context.Context, duration time.Duration) error {
	if duration <= 0 {
		return nil
	}
	select {
	case <-time.After(duration):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
