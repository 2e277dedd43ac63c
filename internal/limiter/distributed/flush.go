package distributed

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/weir/weir/store"
)

// This file sends the write-back buffer to the store.

const (
	// A round takes up to maxRoundSize counters from the queue, and sends them in calls
	// of up to maxCallSize, flushWorkers at a time. These sizes keep the store's pipeline
	// full, and delay a decision that is queued behind them by a few milliseconds at most.
	maxRoundSize = 4096
	maxCallSize  = 128
	flushWorkers = 4
	// maxInlineOperations bounds the round trips that a decision spends on its counter's
	// buffered operations.
	maxInlineOperations = 8
	// maxFullRetries bounds the counters that a round resends to a store that is still
	// full, since each requires a separate call.
	maxFullRetries = 8
)

// startOperation marks the counter's first operation as sent, and returns its check.
// It reports false if none can be sent now. It requires the buffer's lock.
func (l *Limiter) startOperation(counter *pendingCounter, now int64) (c store.Check, ok bool) {
	if counter.flushed != nil || counter.incompleteCount > 0 {
		return c, false
	}
	for ; counter.head != nil; counter.head = counter.head.next {
		op := counter.head
		if c = op.toCheck(counter.rule, counter.key, now, l.buffer.getWriteTime(op.localID)); c.Cost != 0 || c.Mode == store.Clear {
			op.sent, counter.sentAt, counter.flushed = true, now, make(chan struct{})
			return c, true
		}
		if op.refundable { // op's charges have expired, which a later refund must detect
			l.buffer.setWriteTime(op.localID, writeTime{sentAt: now})
		}
	}
	return c, false
}

// sendOperations sends checks, which startOperation returned for counters, in one call.
func (l *Limiter) sendOperations(counters []*pendingCounter, checks []store.Check) error {
	err := l.backend.Decide(context.Background(), checks)
	if len(checks) > 1 && requiresSingleChecks(err) {
		for i := range checks {
			err = l.sendOperations(counters[i:i+1], checks[i:i+1])
		}
		return err
	}
	b := l.buffer
	finishOperations := func(outcome store.Outcome, results []store.Check) {
		for i, counter := range counters {
			op := counter.head
			if op.sent = false; outcome == store.OutcomeNotApplied {
				counter.mergeRefunds(l.fallback.now())
				continue
			}
			counter.head = op.next
			written := writeTime{sentAt: counter.sentAt, appliedAt: counter.sentAt, drainStart: op.drainStart}
			if outcome == store.OutcomeApplied {
				if written.appliedAt = results[i].Usage.At; counter.head == nil {
					l.recordResult(&results[i])
				}
			}
			if op.refundable {
				b.setWriteTime(op.localID, written)
			}
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case err == nil:
		finishOperations(store.OutcomeApplied, checks)
	case isNotApplied(err):
		finishOperations(store.OutcomeNotApplied, checks)
	default:
		// Update counters directly: checks cannot identify an imported counter that
		// findCounter has rekeyed during the call.
		for _, counter := range counters {
			counter.incompleteCount++
		}
		b.addIncompleteCall(checks, checks, err, func(outcome store.Outcome, results []store.Check) {
			for _, counter := range counters {
				counter.incompleteCount--
			}
			finishOperations(outcome, results)
		})
	}
	for _, counter := range counters {
		close(counter.flushed)
		counter.flushed, counter.rejectedAsFull = nil, errors.Is(err, store.ErrFull)
	}
	return err
}

// flushCounters writes back the buffered operations of the checks' counters, so that the
// store decides them with this node's usage. An error means that the checks should not
// be sent, and satisfies isNotApplied.
func (l *Limiter) flushCounters(checks []store.Check) error {
	for i := 0; i < len(checks) && l.buffer.size.Load() > 0; i++ {
		for range maxInlineOperations {
			hasMore, err := l.flushNextOperation(&checks[i])
			if checks[i].Mode == store.Clear && errors.Is(err, store.ErrFull) {
				l.discardUsage(checks[i : i+1]) // a full store accepts the Clear, which supersedes the buffered usage
				break
			}
			if err != nil {
				return toNotApplied(err)
			}
			if !hasMore {
				break
			}
		}
	}
	return nil
}

func (l *Limiter) discardUsage(checks []store.Check) {
	l.buffer.mu.Lock()
	defer l.buffer.mu.Unlock()
	for i := range checks {
		l.buffer.discardUsage(&checks[i])
	}
}

// toNotApplied converts the error of a write-back call to that of the decision that
// was waiting for it.
func toNotApplied(err error) error {
	if incomplete, ok := errors.AsType[*store.IncompleteError](err); ok {
		err = incomplete.Err
	}
	if isNotApplied(err) {
		return err
	}
	return fmt.Errorf("%w: %w", store.ErrNotApplied, err)
}

// flushNextOperation sends one operation of target's counter, or waits for the one in flight.
func (l *Limiter) flushNextOperation(target *store.Check) (hasMore bool, err error) {
	b := l.buffer
	b.mu.Lock()
	counter := b.findCounter(target)
	if counter == nil {
		b.mu.Unlock()
		return false, nil
	}
	if counter.flushed != nil {
		b.waitForCall(counter)
		b.mu.Unlock()
		return true, nil
	}
	if counter.incompleteCount > 0 && l.backend.Err() == nil {
		b.resolveCalls()
	}
	c, ok := l.startOperation(counter, l.fallback.now())
	b.mu.Unlock()
	if !ok {
		return false, nil
	}
	return true, l.sendOperations([]*pendingCounter{counter}, []store.Check{c})
}

// flushRound sends one operation of each counter at the front of the queue, and removes the
// counters that have no operations. It reports whether it made progress, and the errors of
// the calls. Of the counters that a full store has rejected, it sends at most maxRetries.
func (l *Limiter) flushRound(maxRetries int) (madeProgress bool, errs []error) {
	var (
		b        = l.buffer
		counters []*pendingCounter
		checks   []store.Check
	)
	defer l.lockRounds()()
	b.mu.Lock()
	b.resolveCalls()
	now := l.fallback.now()
	for range min(len(b.queue), maxRoundSize) {
		counter := b.queue[0]
		b.queue[0], b.queue = nil, b.queue[1:]
		if counter.isWaitingForMemory(now) {
			if maxRetries--; maxRetries < 0 {
				b.queue = append(b.queue, counter)
				continue
			}
		}
		if c, ok := l.startOperation(counter, now); ok {
			counters, checks = append(counters, counter), append(checks, c)
		} else if counter.head == nil && counter.incompleteCount == 0 {
			delete(b.counters, counter.getID())
			b.size.Add(-1)
			madeProgress = true
			continue
		}
		b.queue = append(b.queue, counter)
	}
	if len(b.queue) == 0 {
		b.counters, b.queue, b.hasImports = nil, nil, false // a map never shrinks
	}
	b.mu.Unlock()

	var (
		workers   sync.WaitGroup
		semaphore = make(chan struct{}, flushWorkers)
		resultsMu sync.Mutex
	)
	for _, group := range l.groupByPartition(checks) {
		for indexes := range slices.Chunk(group, maxCallSize) {
			semaphore <- struct{}{}
			workers.Go(func() {
				defer func() { <-semaphore }()
				err := l.sendOperations(selectItems(counters, indexes), selectItems(checks, indexes))
				resultsMu.Lock()
				defer resultsMu.Unlock()
				if err == nil {
					madeProgress = true
				} else {
					errs = append(errs, err)
				}
			})
		}
	}
	workers.Wait()
	return madeProgress, errs
}

func selectItems[T any](items []T, indexes []int) []T {
	selected := make([]T, len(indexes))
	for i, index := range indexes {
		selected[i] = items[index]
	}
	return selected
}
