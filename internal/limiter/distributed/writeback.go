package distributed

import (
	"cmp"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/limiter/memstore"
	"github.com/weir/weir/store"
)

// writeTimeTTL is how long after its write-back a local charge can be refunded exactly.
const writeTimeTTL = time.Hour

// A writeBackBuffer holds every write that the store has not applied: usage that the
// fallback admitted, refunds, settled costs, released slots and resets.
//
// Each counter has a queue of operations, which are sent one at a time and in order.
// While a call on the counter is incomplete, none is sent. The methods require mu.
type writeBackBuffer struct {
	mu          sync.Mutex
	counters    map[store.CounterID]*pendingCounter
	maxCounters int
	// queue holds each element of counters once, in flush order.
	queue []*pendingCounter
	calls []*incompleteCall
	// hasImports is set from an Import until the buffer is next empty.
	hasImports bool
	// lastLocalID starts at a random value, so that IDs from different nodes do not collide.
	lastLocalID uint64
	// writeTimes holds when the store applied each refundable usage operation, by its
	// localID. It has two generations; the older one is discarded every writeTimeTTL.
	writeTimes          [2]map[uint64]writeTime
	writeTimesRotatedAt int64

	// size counts the counters, incomplete calls and background tasks. It is readable without mu.
	size atomic.Int64
	// droppedCount counts the writes that were lost because the buffer was full, and
	// unknownCount the checks of calls whose outcome was never determined.
	droppedCount, unknownCount atomic.Uint64
}

// An incompleteCall is a store call whose outcome is still to be determined.
type incompleteCall struct {
	checks    []store.Check
	counters  []*pendingCounter
	resolve   func([]store.Check) store.Outcome
	onOutcome func(outcome store.Outcome, results []store.Check)
	// encodeReceipt may be nil. meterCharges are those that Export would lose if the call
	// was not applied.
	encodeReceipt func() string
	meterCharges  []store.Check
}

func newWriteBackBuffer(maxKeys int) *writeBackBuffer {
	var firstID [8]byte
	rand.Read(firstID[:6])
	return &writeBackBuffer{maxCounters: cmp.Or(max(maxKeys, 0), memstore.DefaultMaxKeys), lastLocalID: binary.LittleEndian.Uint64(firstID[:])}
}

func (b *writeBackBuffer) newLocalID() uint64 {
	b.lastLocalID++
	return b.lastLocalID
}

// findCounter returns c's pending counter, or nil. An imported counter, which has only
// its key's digest, is rekeyed with c.Key, so that all of a counter's operations stay in one queue.
func (b *writeBackBuffer) findCounter(c *store.Check) *pendingCounter {
	counter := b.counters[c.CounterID()]
	if counter != nil || !b.hasImports || c.Rule.KeyIsDigest {
		return counter
	}
	importedID := getImportedID(c)
	if counter = b.counters[importedID]; counter != nil {
		delete(b.counters, importedID)
		b.counters[c.CounterID()], counter.rule, counter.key = counter, c.Rule, strings.Clone(c.Key)
	}
	return counter
}

// getCounter returns c's pending counter. It adds one if fewer than maxCounters exist,
// and otherwise returns nil.
func (b *writeBackBuffer) getCounter(c *store.Check, maxCounters int) *pendingCounter {
	counter := b.findCounter(c)
	if counter == nil {
		if len(b.counters) >= maxCounters {
			return nil
		}
		if b.counters == nil {
			b.counters = make(map[store.CounterID]*pendingCounter)
		}
		counter = &pendingCounter{key: strings.Clone(c.Key)}
		b.counters[c.CounterID()], b.queue = counter, append(b.queue, counter)
		b.size.Add(1)
	}
	if counter.rule == nil || c.Cost > 0 { // the latest charge has the current parameters
		counter.rule = c.Rule
	}
	return counter
}

// addUsage buffers the charge that the fallback made for c, and returns its local ID.
func (b *writeBackBuffer) addUsage(c *store.Check) (localID uint64) {
	// The last 1/8 of maxCounters is reserved for adjustments, whose loss could leave a
	// client refused.
	maxCounters := b.maxCounters
	if c.Mode.IsConditional() {
		maxCounters -= maxCounters / 8
	}
	counter := b.getCounter(c, maxCounters)
	if counter == nil {
		b.droppedCount.Add(1)
		return droppedLocalID
	}
	op := counter.tail
	switch {
	case counter.head == nil || op.kind != usageOperation || op.sent:
		op = newUsageOperation(c, b.newLocalID())
		counter.appendOperation(op)
	case op.getAmount(c.Rule, c.Now) == 0:
		if op.refundable { // op's charges have expired, which a later refund must detect
			b.setWriteTime(op.localID, writeTime{sentAt: c.Now})
		}
		*op = *newUsageOperation(c, b.newLocalID())
	}
	op.addCharge(c)
	return op.localID
}

// droppedLocalID marks a local charge that was not buffered, and so is never written to the store.
const droppedLocalID = 1<<64 - 1

// addAdjustment buffers the unconditional check c, which has its local result.
func (b *writeBackBuffer) addAdjustment(c *store.Check) {
	if c.Mode != store.Clear && c.Cost >= 0 {
		if c.Cost > 0 {
			c.LocalID = b.addUsage(c)
		}
		return
	}
	if c.LocalID == droppedLocalID {
		return
	}
	counter := b.getCounter(c, b.maxCounters)
	switch {
	case counter == nil:
		b.droppedCount.Add(1)
	case c.Mode == store.Clear:
		counter.prependClear()
	case c.ChargedAt == store.CurrentWindow && c.LocalID == 0:
		counter.addUndatedRefund(c)
	default:
		for op := counter.head; op != nil && c.LocalID != 0; op = op.next {
			if op.kind == usageOperation && op.localID == c.LocalID && !op.sent {
				op.subtractRefund(c)
				return
			}
		}
		if tail := counter.tail; counter.head != nil && tail.kind == refundOperation && !tail.sent && tail.localID == c.LocalID && tail.chargedAt == c.ChargedAt {
			tail.amount = min(tail.amount-c.Cost, store.MaxUnits)
			return
		}
		counter.appendOperation(&operation{kind: refundOperation, localID: c.LocalID, amount: -c.Cost, chargedAt: c.ChargedAt})
	}
}

// discardUsage removes the unsent operations of a counter that is being cleared.
func (b *writeBackBuffer) discardUsage(c *store.Check) {
	switch counter := b.findCounter(c); {
	case counter == nil || counter.head == nil:
	case counter.head.sent:
		counter.head.next, counter.tail = nil, counter.head
	default:
		counter.head, counter.tail = nil, nil
	}
}

// refundUnsentUsage applies the refund c and sets its result, if the only operation on
// its counter is unsent usage. It reports whether it applied c.
func (b *writeBackBuffer) refundUnsentUsage(c *store.Check, now int64) bool {
	counter := b.findCounter(c)
	if c.Cost >= 0 || counter == nil {
		return false
	}
	for counter.flushed != nil {
		b.waitForCall(counter)
	}
	if counter.incompleteCount > 0 {
		return false
	}
	op := counter.head
	if op == nil || op.next != nil || op.kind != usageOperation || op.sent {
		return false
	}
	c.CheckResult = store.CheckResult{WithinLimit: true, Degraded: true, Now: now}
	op.subtractRefund(c)
	c.Usage = op.usage
	return true
}

// waitForCall releases mu until the call that is flushing counter has returned.
func (b *writeBackBuffer) waitForCall(counter *pendingCounter) {
	flushed := counter.flushed
	b.mu.Unlock()
	<-flushed
	b.mu.Lock()
}

// addIncompleteCall calls onOutcome, with mu held, once the outcome of a call that
// returned err is known. Until then the call's counters are not flushed. localResults has the
// checks as this node has decided them.
func (b *writeBackBuffer) addIncompleteCall(checks, localResults []store.Check, err error, onOutcome func(store.Outcome, []store.Check)) {
	call := &incompleteCall{checks: cloneChecks(checks), onOutcome: onOutcome}
	if incomplete, ok := errors.AsType[*store.IncompleteError](err); ok && len(b.calls) < b.maxCounters {
		call.resolve, call.encodeReceipt = incomplete.Resolve, incomplete.EncodeReceipt
	} else {
		call.resolve = resolveAsUnknown
	}
	if b.resolveCall(call) {
		return
	}
	for i := range checks {
		if counter := b.getCounter(&checks[i], b.maxCounters); counter != nil {
			counter.incompleteCount++
			call.counters = append(call.counters, counter)
		}
	}
	for _, c := range localResults {
		if c.Rule.Meter != nil && (c.Mode == store.Force || c.Charged) {
			call.meterCharges = append(call.meterCharges, c)
		}
	}
	b.calls = append(b.calls, call)
	b.size.Add(1)
}

func resolveAsUnknown([]store.Check) store.Outcome { return store.OutcomeUnknown }

// resolveCalls completes the incomplete calls whose outcome has become known.
func (b *writeBackBuffer) resolveCalls() {
	count := len(b.calls)
	b.calls = slices.DeleteFunc(b.calls, b.resolveCall)
	b.size.Add(int64(len(b.calls) - count))
}

func (b *writeBackBuffer) resolveCall(call *incompleteCall) (resolved bool) {
	outcome := call.resolve(call.checks)
	if outcome == store.OutcomePending {
		return false
	}
	if outcome == store.OutcomeUnknown {
		b.unknownCount.Add(uint64(len(call.checks)))
	}
	for _, counter := range call.counters {
		counter.incompleteCount--
	}
	call.onOutcome(outcome, call.checks)
	return true
}

// runInBackground runs task, which may use the buffer, on a new goroutine, and counts it in
// b.size until it returns.
func (b *writeBackBuffer) runInBackground(task func()) {
	b.size.Add(1)
	go func() {
		defer b.size.Add(-1)
		task()
	}()
}

func (b *writeBackBuffer) setWriteTime(localID uint64, t writeTime) {
	if b.writeTimes[0] == nil || len(b.writeTimes[0]) >= b.maxCounters/2 || t.sentAt-b.writeTimesRotatedAt > writeTimeTTL.Microseconds() {
		b.writeTimes, b.writeTimesRotatedAt = [2]map[uint64]writeTime{make(map[uint64]writeTime), b.writeTimes[0]}, t.sentAt
	}
	b.writeTimes[0][localID] = t
}

func (b *writeBackBuffer) getWriteTime(localID uint64) writeTime {
	return cmp.Or(b.writeTimes[0][localID], b.writeTimes[1][localID])
}

// cloneChecks returns a copy that does not alias the caller's keys.
func cloneChecks(checks []store.Check) []store.Check {
	clones := slices.Clone(checks)
	for i := range clones {
		clones[i].Key = strings.Clone(clones[i].Key)
	}
	return clones
}
