package distributed

import "github.com/weir/weir/store"

// A pendingCounter is a counter that has buffered operations or incomplete calls.
type pendingCounter struct {
	rule       *store.Rule
	key        string
	head, tail *operation
	// flushed is set while head is in flight, and closed when that call returns.
	flushed chan struct{}
	// sentAt is when head was last sent.
	sentAt          int64
	incompleteCount int
	// rejectedAsFull is set if the last call that flushed the counter returned store.ErrFull.
	rejectedAsFull bool
}

// isWaitingForMemory reports whether head is unexpired usage that a full store has rejected.
func (p *pendingCounter) isWaitingForMemory(now int64) bool {
	return p.rejectedAsFull && p.head != nil && p.head.kind == usageOperation && p.head.getAmount(p.rule, now) > 0
}

func (p *pendingCounter) getID() store.CounterID {
	return (&store.Check{Rule: p.rule, Key: p.key}).CounterID()
}

func (p *pendingCounter) appendOperation(op *operation) {
	if p.head == nil {
		p.head = op
	} else {
		p.tail.next = op
	}
	p.tail = op
}

// prependClear queues a Clear before the unsent operations, which were all buffered after
// the Clear, since discardUsage removed the earlier ones.
func (p *pendingCounter) prependClear() {
	link := &p.head
	if p.head != nil && p.head.sent {
		link = &p.head.next
	}
	*link = &operation{kind: clearOperation, next: *link}
	if (*link).next == nil {
		p.tail = *link
	}
}

// mergeRefunds subtracts from head, which the store has not applied, the refunds that were
// queued for it while it was in flight.
func (p *pendingCounter) mergeRefunds(now int64) {
	if p.head.kind != usageOperation {
		return
	}
	for p.tail = p.head; p.tail.next != nil; {
		if op := p.tail.next; op.kind == refundOperation && op.localID == p.head.localID {
			p.head.subtractRefund(&store.Check{Rule: p.rule, Cost: -op.amount, ChargedAt: op.chargedAt, Now: now})
			p.tail.next = op.next
		} else {
			p.tail = op
		}
	}
}

// addUndatedRefund queues a refund whose charge time is unknown. It first cancels the unsent
// usage at the tail, so that alternating charges and refunds do not grow the queue.
func (p *pendingCounter) addUndatedRefund(c *store.Check) {
	amount := -c.Cost
	if op := p.tail; p.head != nil && op.kind == usageOperation && !op.sent {
		amountBefore := op.getAmount(c.Rule, c.Now)
		op.subtractRefund(c)
		if amount -= amountBefore - op.getAmount(c.Rule, c.Now); amount == 0 {
			return
		}
	}
	for op := p.head; op != nil; op = op.next {
		if op.kind == refundOperation && op.chargedAt == store.CurrentWindow && op.localID == 0 && !op.sent {
			op.amount = min(op.amount+amount, store.MaxUnits)
			return
		}
	}
	p.appendOperation(&operation{kind: refundOperation, amount: amount, chargedAt: store.CurrentWindow})
}
