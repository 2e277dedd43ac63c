package httplimit

import (
	"context"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"
)

// probeInterval is the time between probe requests, and the default reset time.
const probeInterval = time.Second

// A pacer tracks one of a server's quotas, and keeps the requests in flight within
// the last reported remaining count. When inFlight reaches remaining, it permits one
// probe request at nextProbeAt.
type pacer struct {
	refCount atomic.Int64

	mu       sync.Mutex
	inFlight int64
	// remaining is the minimum that overlapping requests reported, since responses may
	// arrive in any order. Only the response to a request sent after the last
	// update can increase remaining.
	remaining       int64
	version         uint64 // incremented when remaining is set
	hasLimitHeaders bool   // true once any response has had rate limit headers
	nextProbeAt     time.Time
	changed         chan struct{} // closed when a request finishes, if a caller is waiting
}

// A permit allows one request to be sent.
type permit struct {
	version uint64
	probe   bool
	info    rateLimitInfo
}

// acquirePermit blocks until a request may be sent. The permit must be released.
func (p *pacer) acquirePermit(ctx context.Context, canWait func(time.Duration) bool) (permit, error) {
	for {
		p.mu.Lock()
		delay, probe := time.Until(p.nextProbeAt), p.inFlight >= p.remaining
		if !probe || delay <= 0 {
			if p.inFlight++; probe {
				p.nextProbeAt = time.Now().Add(probeInterval)
			}
			t := permit{version: p.version, probe: probe}
			p.mu.Unlock()
			return t, nil
		}
		if p.changed == nil {
			p.changed = make(chan struct{})
		}
		changed, isFinal := p.changed, p.inFlight == 0 // a request in flight may end the wait early
		p.mu.Unlock()

		if isFinal && !canWait(delay) {
			return permit{}, fmt.Errorf("%w: %v", ErrWaitTooLong, delay.Round(time.Millisecond))
		}
		select {
		case <-changed:
		case <-time.After(delay):
		case <-ctx.Done():
			return permit{}, ctx.Err()
		}
	}
}

func (p *pacer) releasePermit(t *permit) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.inFlight--
	switch a, current := t.info, t.version == p.version; {
	case a.hasQuota && (current || a.remaining <= p.remaining):
		if readyTime := time.Now().Add(max(a.resetAfter, a.retryDelay)); current || p.remaining > 0 || readyTime.After(p.nextProbeAt) {
			p.nextProbeAt = readyTime
		}
		p.remaining, p.hasLimitHeaders = a.remaining, true
		p.version++
	case !current:
	case a.responded && !p.hasLimitHeaders:
		p.remaining = math.MaxInt64
	case a.responded && (t.probe || p.remaining > 0): // the limit may still apply, so raise the concurrency by one
		p.remaining++
	case t.probe:
		p.nextProbeAt = time.Time{}
	}
	if p.changed != nil {
		close(p.changed)
		p.changed = nil
	}
}

// isIdle reports whether the pacer is unused and has no retry delay in effect.
func (p *pacer) isIdle() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.refCount.Load() == 0 && (p.remaining > 0 || time.Now().After(p.nextProbeAt))
}
