package distributed

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/limiter/clock"
	"github.com/weir/weir/store"
)

const (
	// flushInterval is the pause after a round of the flush loop that made no progress.
	flushInterval = 25 * time.Millisecond
	// outageFlushInterval replaces flushInterval while the store is failing or full.
	outageFlushInterval = 100 * time.Millisecond
	warningInterval     = time.Minute
)

// recoveryState tracks an outage, and the loop that flushes the write-back buffer.
type recoveryState struct {
	inOutage atomic.Bool
	// failedSinceRound is set by each store failure, and cleared by each round of the loop.
	failedSinceRound atomic.Bool
	outageStart      atomic.Pointer[time.Time]
	loopRunning      atomic.Bool
	// roundLock has an element during a round of the loop. It is a channel because a wait
	// for a mutex would stop a synctest clock.
	roundLock chan struct{}
	// lastFullWarning and lastDropWarning are in Unix seconds.
	lastFullWarning, lastDropWarning atomic.Int64
	reportedDropCount                uint64 // accessed only by runFlushLoop
}

// reportStoreError begins an outage if err is a store failure, and starts the flush loop.
func (l *Limiter) reportStoreError(ctx context.Context, err error) {
	switch {
	case errors.Is(err, store.ErrFull):
		if isWarningDue(&l.recovery.lastFullWarning) {
			l.log.Warn("the rate limit store is full; new counters follow their failure policy", "error", err)
		}
	case isStoreFailure(ctx, err) && !errors.Is(err, store.ErrCrossSlot):
		l.beginOutage(err)
	}
	l.startFlushLoop()
}

func isWarningDue(lastWarning *atomic.Int64) bool {
	now, last := time.Now().Unix(), lastWarning.Load()
	return now-last >= int64(warningInterval.Seconds()) && lastWarning.CompareAndSwap(last, now)
}

// beginOutage logs the failure, unless an outage has already begun.
func (l *Limiter) beginOutage(cause error) {
	r := &l.recovery
	r.failedSinceRound.Store(true)
	if !r.inOutage.Load() {
		r.outageStart.Store(new(time.Now()))
	}
	if r.inOutage.CompareAndSwap(false, true) {
		l.log.Error("the rate limit store is failing; limits follow their failure policy",
			"on_failure", l.onFailure.String(), "error", cause)
	}
	l.startFlushLoop()
}

// lockRounds waits for the current flush round, and blocks the next until unlock is called.
func (l *Limiter) lockRounds() (unlock func()) {
	l.recovery.roundLock <- struct{}{}
	return func() { <-l.recovery.roundLock }
}

func (l *Limiter) hasRecoveryWork() bool {
	return l.buffer.size.Load() > 0 || l.recovery.inOutage.Load()
}

func (l *Limiter) startFlushLoop() {
	if l.hasRecoveryWork() && l.recovery.loopRunning.CompareAndSwap(false, true) {
		go l.runFlushLoop()
	}
}

// runFlushLoop flushes the buffer until it is empty and the outage, if any, has ended.
func (l *Limiter) runFlushLoop() {
	r := &l.recovery
	for pause, maxRetries := flushInterval, maxRoundSize; l.hasRecoveryWork(); {
		time.Sleep(pause)
		if errors.Is(l.backend.Err(), store.ErrClosed) {
			return
		}
		// Some partitions of a failing store may be healthy, so flushRound runs even during
		// an outage.
		progressed, errs := l.flushRound(maxRetries)
		isFull := len(errs) > 0 && !slices.ContainsFunc(errs, func(err error) bool { return !errors.Is(err, store.ErrFull) })
		if maxRetries = maxRoundSize; isFull {
			maxRetries = maxFullRetries
		}
		isHealthy := !r.failedSinceRound.Swap(false) && l.backend.Err() == nil
		if isHealthy && (isFull || l.buffer.size.Load() == 0 || !progressed && len(errs) == 0) && r.inOutage.CompareAndSwap(true, false) {
			l.log.Warn("the rate limit store is back; limits are shared again", "after", time.Since(*r.outageStart.Load()).Round(time.Millisecond).String())
		}
		l.warnOfDrops()
		switch {
		case progressed && len(errs) == 0 && l.buffer.size.Load() > 0:
			pause = 0
		case len(errs) > 0 || r.inOutage.Load():
			pause = outageFlushInterval
		default:
			pause = flushInterval
		}
	}
	r.loopRunning.Store(false)
	l.startFlushLoop() // work may have been added since the last hasRecoveryWork call
}

func (l *Limiter) warnOfDrops() {
	r := &l.recovery
	if count := l.buffer.droppedCount.Load(); count > r.reportedDropCount && isWarningDue(&r.lastDropWarning) {
		l.log.Warn("the write-back buffer is full, so usage was dropped; raise store.max_keys", "dropped", count-r.reportedDropCount)
		r.reportedDropCount = count
	}
}

// Flush waits until the write-back buffer is empty. It returns an error if ctx ends
// first, or the store is closed.
func (l *Limiter) Flush(ctx context.Context) error {
	for l.buffer.size.Load() > 0 {
		if err := l.backend.Err(); errors.Is(err, store.ErrClosed) {
			return err
		}
		if err := clock.SleepContext(ctx, flushInterval); err != nil {
			return err
		}
	}
	return nil
}

// WriteBackStats describes the write-back buffer.
type WriteBackStats struct {
	// Pending is the number of buffered counters and incomplete calls.
	Pending int64
	// Dropped counts the writes that were lost because the buffer was full.
	Dropped uint64
	// Unknown counts the checks of calls whose outcome was never determined.
	Unknown uint64
}

// Stats returns the state of the write-back buffer.
func (l *Limiter) Stats() WriteBackStats {
	return WriteBackStats{Pending: l.buffer.size.Load(), Dropped: l.buffer.droppedCount.Load(), Unknown: l.buffer.unknownCount.Load()}
}
