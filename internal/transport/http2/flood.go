package http2

import (
	"time"

	"github.com/weir/weir/internal/limiter/clock"
)

// Frames that carry no request data are charged to two token buckets, which refill over time
// and as responses are sent. The buckets are separate so that frame tokens cannot be used for
// resets, each of which may waste a handler's work.
const (
	// Each PING, SETTINGS, PRIORITY, WINDOW_UPDATE, RST_STREAM, CONTINUATION, empty DATA or
	// unknown frame costs one frame token.
	frameBurst      = 4000
	framesPerSecond = 1000
	// Each response or DATA frame sent adds tokens for the client frames that it may cause.
	framesPerResponse  = 8
	framesPerDataFrame = 4

	// Each reset that the client sends or causes costs one reset token. A load balancer may
	// cancel all of its streams once a second.
	resetBurst        = 4 * MaxConcurrentStreams
	resetsPerSecond   = MaxConcurrentStreams
	resetsPerResponse = 2

	// minUnchargedIncrement is the minimum that an uncharged WINDOW_UPDATE subtracts from unreturnedBytes.
	minUnchargedIncrement = 16
)

type floodCredit struct {
	frames, resets tokenBucket
	// unreturnedBytes is the send window, of streams and of the connection, that DATA frames
	// have used and the client has not returned. A WINDOW_UPDATE that returns it costs no token:
	// a client may buffer far more data than frameBurst updates cover.
	unreturnedBytes int64
	// discardableBytes is the number of DATA bytes that may have been in transit when the server
	// last reset or ignored a stream. Discarding them costs no token.
	discardableBytes int
}

func newFloodCredit() floodCredit {
	now := clock.GetUptime()
	return floodCredit{
		frames: tokenBucket{balance: frameBurst, burst: frameBurst, interval: time.Second / framesPerSecond, refilledAt: now},
		resets: tokenBucket{balance: resetBurst, burst: resetBurst, interval: time.Second / resetsPerSecond, refilledAt: now},
	}
}

func (f *floodCredit) recordResponse() {
	f.frames.addCredit(framesPerResponse)
	f.resets.addCredit(resetsPerResponse)
}

func (f *floodCredit) recordSentData(length int) {
	f.frames.addCredit(framesPerDataFrame)
	f.unreturnedBytes += 2 * int64(length)
}

func (f *floodCredit) chargeWindowUpdate(increment uint32) error {
	if f.unreturnedBytes <= 0 {
		return f.frames.consumeCredit(1)
	}
	f.unreturnedBytes = max(f.unreturnedBytes-int64(max(increment, minUnchargedIncrement)), 0)
	return nil
}

func (f *floodCredit) chargeDiscardedData(length int) error {
	if length == 0 || length > f.discardableBytes {
		return f.frames.consumeCredit(1)
	}
	f.discardableBytes -= length
	return nil
}

// A tokenBucket reads the clock only when it is empty, so the first burst after a long
// pause may be twice as large.
type tokenBucket struct {
	balance, burst       int
	interval, refilledAt time.Duration
}

func (b *tokenBucket) addCredit(amount int) { b.balance = min(b.balance+amount, b.burst) }

// consumeCredit returns errExcessiveLoad if the balance does not cover cost.
func (b *tokenBucket) consumeCredit(cost int) error {
	if b.balance -= cost; b.balance >= 0 {
		return nil
	}
	intervalCount := (clock.GetUptime() - b.refilledAt) / b.interval
	b.refilledAt += intervalCount * b.interval
	if b.addCredit(int(intervalCount)); b.balance < 0 {
		return errExcessiveLoad
	}
	return nil
}
