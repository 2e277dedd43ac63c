package redisstore

import (
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/store"
)

const (
	// baseInFlight calls keep Redis busy while a reply is in transit and its callers
	// submit their next decisions.
	baseInFlight = 3
	// minEagerBatchCost is the sum of weight (work in Redis) and caller count (work in
	// this process) at which a batch costs more than the overhead of a call.
	minEagerBatchCost = 128
	// A batch that is full or one tick old is sent beyond baseInFlight, up to
	// maxInFlight calls and maxInFlightWeight, which is about 10 ms of work for Redis.
	maxInFlight       = 16
	maxInFlightWeight = 10 * maxWeight
	// On a Cluster, batches are smaller, so that baseInFlight calls from every batcher
	// stay within maxInFlightWeight. Excess load then queues in this process, where it
	// is reported as overload, and not in Redis, where it would cause timeouts.
	maxClusterWeight = maxInFlightWeight / (baseInFlight * tagCount)
)

// A batcher batches the decisions that can share a script call: all of them on a single
// Redis, and those of one hash tag on a Cluster. Each batcher has its own health state.
type batcher struct {
	store *Store
	tag   uint8
	// failure is the error of the last probe. While it is set, no decision is sent.
	failure atomic.Pointer[error]

	mu             sync.Mutex
	queue          []*call // all but the last are closed to new decisions
	inFlight       []*call
	pendingSenders int // senders that have been started and have not dequeued a call
	probing        bool
	lastBatchSize  int
	lastCompleted  *call
	rtt            rttEstimator
	receiptSlots   receiptSlots
	unresolved     []*call // completed calls whose outcome is pending
	resolving      bool    // runResolveLoop is running
	draining       bool    // Close has been called
}

// A call is a batch that is queued, in flight or completed.
type call struct {
	*batch
	startTick int64 // the tick at which the call was queued or, once it is in flight, sent
	isProbe   bool
	// waiterCount is the number of callers that have not read their results. It is
	// valid once the call is dequeued.
	waiterCount atomic.Int32
	// outcome is a store.Outcome. It is set once, under the batcher's mutex, after any reply is parsed.
	outcome       atomic.Uint32
	healthyRounds int32 // consecutive rounds of runResolveLoop in which the batcher was healthy
}

func (b *batcher) isFull(c *call) bool {
	return c.singleKey || c.callerCount == math.MaxUint16 ||
		c.weight >= maxWeight || c.weight >= maxClusterWeight && b.store.batcherCount.Load() > 1
}

// submitDecision adds a decision to the next batch and waits for its results.
func (b *batcher) submitDecision(ctx context.Context, checks []store.Check, counters []counter, singleKey bool) error {
	if err := ctx.Err(); err != nil {
		return wrapNotApplied(err)
	}
	c, index, err := b.enqueueDecision(checks, counters, singleKey)
	if err != nil {
		return err
	}
	if index.position == hotKeyThreshold {
		b.store.hotKey.setKey(checks[0].CounterKey())
	}
	if cancelled := ctx.Done(); cancelled == nil {
		<-c.done
	} else {
		select {
		case <-c.done:
		case <-cancelled:
			return b.cancelDecision(c, index, ctx.Err())
		}
	}
	if err = c.err; err == nil {
		err = c.readResults(index, checks)
	}
	b.releaseWaiter(c)
	return c.wrapIncomplete(index, err)
}

// cancelDecision returns the error of a decision whose caller stops waiting for c. A
// decision cannot be removed from a batch, but a queued batch is dropped with its last caller.
func (b *batcher) cancelDecision(c *call, index resultIndex, cause error) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	waiterCount := c.waiterCount.Add(-1)
	if i := slices.Index(b.queue, c); i >= 0 && int(-waiterCount) == c.callerCount {
		b.rejectCall(b.dequeueCall(i), wrapNotApplied(cause))
	}
	b.startSenders()
	if c.getOutcome() == store.OutcomeNotApplied {
		return wrapNotApplied(cause)
	}
	return c.newIncompleteError(index, cause)
}

func (b *batcher) releaseWaiter(c *call) {
	if c.waiterCount.Add(-1) == 0 {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.startSenders()
	}
}

// enqueueDecision adds a decision to the last queued call, or to a new one.
func (b *batcher) enqueueDecision(checks []store.Check, counters []counter, singleKey bool) (*call, resultIndex, error) {
	s := b.store
	b.mu.Lock()
	defer b.mu.Unlock()
	// The tags are compared after failure is read, since recovery may change the topology.
	switch failure := b.failure.Load(); {
	case s.batcherCount.Load() > 1 && slices.ContainsFunc(counters, func(c counter) bool { return c.tag != b.tag }):
		return nil, resultIndex{}, errCrossSlot
	case b.draining:
		return nil, resultIndex{}, wrapNotApplied(store.ErrClosed)
	case failure != nil:
		return nil, resultIndex{}, *failure
	case s.queuedCount.Load() >= int64(s.opts.MaxQueue):
		return nil, resultIndex{}, errOverloaded
	}
	s.queuedCount.Add(1)
	if singleKey || len(b.queue) == 0 || b.isFull(b.queue[len(b.queue)-1]) {
		b.queue = append(b.queue, &call{batch: newBatch(b.lastBatchSize+1, s.clock.Now()), startTick: s.tickCount.Load()})
	}
	c := b.queue[len(b.queue)-1]
	index := c.addDecision(checks, counters)
	c.singleKey = singleKey
	b.startSenders()
	return c, index, nil
}

// startSenders starts a sender for each queued call that is ready.
func (b *batcher) startSenders() {
	for b.isReady() {
		b.pendingSenders++
		select {
		case b.store.senderRequests <- b:
		default:
			go b.store.runSender(b)
		}
	}
}

// isReady reports whether the first queued call without a sender may be sent.
func (b *batcher) isReady() bool {
	if b.pendingSenders >= len(b.queue) {
		return false
	}
	inFlightCount, c := len(b.inFlight)+b.pendingSenders, b.queue[b.pendingSenders]
	mustFlush := b.isFull(c) || c.startTick != b.store.tickCount.Load()
	if inFlightCount >= baseInFlight && b.store.inFlightWeight.Load() >= maxInFlightWeight {
		return false
	}
	if mustFlush {
		return inFlightCount < maxInFlight
	}
	// Callers of the last completed call that are still runnable will soon submit more
	// decisions, so a small batch waits for them.
	return inFlightCount < b.rtt.getInFlightLimit() &&
		(c.weight+c.callerCount >= minEagerBatchCost || b.lastCompleted == nil || b.lastCompleted.waiterCount.Load() == 0)
}

// runSender sends the ready calls of b, and then waits for another batcher unless
// maxInFlight senders are idle. Senders are reused because growing a new goroutine's
// stack is a sixth of the cost of a single-decision call.
func (s *Store) runSender(b *batcher) {
	for b != nil {
		b.sendReadyCalls()
		if b = nil; s.idleSenderCount.Add(1) <= maxInFlight {
			select {
			case b = <-s.senderRequests:
			case <-s.closing.Done():
			}
		}
		s.idleSenderCount.Add(-1)
	}
}

func (b *batcher) sendReadyCalls() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for {
		if b.lastBatchSize > 1 {
			// Under load, yield so that runnable callers can add to the batch first.
			b.mu.Unlock()
			runtime.Gosched()
			b.mu.Lock()
		}
		b.pendingSenders--
		// Other senders may have reached the in-flight limit since this one was started.
		if len(b.queue) == 0 || len(b.inFlight) >= baseInFlight && b.store.inFlightWeight.Load() >= maxInFlightWeight {
			return
		}
		c := b.dequeueCall(0)
		b.lastBatchSize = max(len(c.groups), min(c.callerCount, 2))
		if b.assignReceipt(c) {
			b.markSent(c)
			b.mu.Unlock()
			b.sendCall(c)
			b.mu.Lock()
		} else {
			b.rejectCall(c, errOverloaded)
		}
		if !b.isReady() {
			return
		}
		b.pendingSenders++
	}
}

// assignReceipt reports false if c needs a receipt and no slot is free.
func (b *batcher) assignReceipt(c *call) bool {
	if !c.needsReceipt || c.singleKey { // a migrating slot would reject the second key
		return true
	}
	c.receipt = b.acquireReceipt()
	return c.receipt != nil
}

func (b *batcher) dequeueCall(index int) *call {
	c := b.queue[index]
	b.queue = slices.Delete(b.queue, index, index+1)
	b.store.queuedCount.Add(-int64(c.callerCount))
	c.waiterCount.Add(int32(c.callerCount))
	return c
}

func (b *batcher) markSent(c *call) {
	c.startTick = b.store.tickCount.Load()
	b.inFlight = append(b.inFlight, c)
	b.store.inFlightWeight.Add(int64(c.weight))
}

// sendCall runs the script for c. It has no timeout: the watchdog completes an overdue
// call, and sendCall returns when the late reply arrives or the connection is closed.
func (b *batcher) sendCall(c *call) {
	s, start := b.store, time.Now()
	reply, err := c.runScript(context.Background(), s.client.Load(), s.opts.Prefix, s.getScriptTime())
	elapsed := time.Since(start)
	if s.opts.Observe != nil && !c.isProbe {
		s.opts.Observe(c.callerCount, elapsed)
	}

	b.mu.Lock()
	isPending := slices.Contains(b.inFlight, c)
	err = b.recordReply(c, reply, err)
	if isPending {
		b.completeCall(c, err)
		if err == nil {
			b.rtt.addSample(elapsed)
		} else if isCrossSlot(err) { // the server is now sharded, which only a new client detects
			b.markFailed(err)
		}
	}
	corruptCount := c.corruptCount
	b.mu.Unlock()

	if corruptCount > 0 {
		s.logCorruptValue()
	}
	if isPending && err != nil && !c.isProbe && !isTryAgain(err) && !errors.Is(err, store.ErrFull) {
		s.probeAllBatchers()
	}
}

// completeCall removes c from the calls in flight and wakes its callers with err.
func (b *batcher) completeCall(c *call, err error) {
	b.inFlight = slices.DeleteFunc(b.inFlight, func(other *call) bool { return other == c })
	b.store.inFlightWeight.Add(-int64(c.weight))
	if c.isProbe {
		if b.probing = false; err != nil && !errors.Is(err, store.ErrFull) {
			b.markFailed(err)
		}
	} else if c.getOutcome() == store.OutcomePending {
		b.addUnresolved(c)
	}
	b.lastCompleted = c
	c.wakeCallers(err)
}

// rejectCall ends a call that was never sent. err must wrap store.ErrNotApplied.
func (b *batcher) rejectCall(c *call, err error) {
	b.setOutcome(c, store.OutcomeNotApplied)
	c.wakeCallers(err)
}

func (c *call) wakeCallers(err error) {
	c.err = err
	close(c.done)
}

// markFailed fails the queued calls, and all new decisions until the batcher recovers.
func (b *batcher) markFailed(cause error) {
	err := wrapNotApplied(cause)
	b.failure.Store(&err)
	for len(b.queue) > 0 {
		b.rejectCall(b.dequeueCall(0), err)
	}
}

// drain rejects new decisions, and reports whether every earlier one has an outcome.
func (b *batcher) drain() (isDrained bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.draining = true
	return len(b.queue) == 0 && len(b.unresolved) == 0 && !slices.ContainsFunc(b.inFlight, func(c *call) bool { return !c.isProbe })
}

// close fails all pending and future decisions with store.ErrClosed.
func (b *batcher) close() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.markFailed(store.ErrClosed)
	for len(b.inFlight) > 0 {
		b.completeCall(b.inFlight[0], store.ErrClosed)
	}
	for len(b.unresolved) > 0 {
		b.setOutcome(b.unresolved[0], store.OutcomeUnknown)
	}
}

// startProbe checks asynchronously whether the batcher's Redis is failing. One failed
// call is not conclusive: the next may use a new connection or a new primary.
func (b *batcher) startProbe() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.probing || b.failure.Load() != nil {
		return
	}
	b.probing = true
	c := &call{batch: newProbe(b.tag), isProbe: true}
	b.markSent(c)
	go b.sendCall(c)
}

// handleTick fails the calls that have been queued for the timeout and sends those that
// are ready. It returns the age in ticks of the oldest call in flight.
func (b *batcher) handleTick(now int64) int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	for len(b.queue) > 0 && now-b.queue[0].startTick >= ticksPerTimeout && !b.probing {
		b.rejectCall(b.dequeueCall(0), errOverloaded)
	}
	b.startSenders()
	if len(b.inFlight) == 0 {
		return 0
	}
	return now - b.inFlight[0].startTick
}

// timeOutCalls fails the calls that were sent at or before maxSentTick. If one is a
// probe, it fails all calls, since a decision may already have waited for the timeout
// in another batcher.
func (b *batcher) timeOutCalls(maxSentTick int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for len(b.inFlight) > 0 && (b.inFlight[0].startTick <= maxSentTick || b.failure.Load() != nil) {
		b.completeCall(b.inFlight[0], fmt.Errorf("no reply from Redis within %v", b.store.opts.Timeout))
	}
}
