package memstore

import (
	"sync"

	"github.com/weir/weir/store"
)

const copyQueueSize = 32

// A CopyQueue batches calls of [Store.CopyUsage]. Most of a copy's time is one cache miss,
// and those of a batch overlap. It is safe for concurrent use.
type CopyQueue struct {
	Store *Store

	mu     sync.Mutex
	checks []store.Check
}

// Add copies c.Usage, at the latest in the next call of Flush.
func (q *CopyQueue) Add(c *store.Check) {
	c.CounterID() // cached in c, whose Key may alias a buffer that is about to be reused
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.checks = append(q.checks, *c); len(q.checks) == copyQueueSize {
		q.copyAll()
	}
}

// Flush copies all queued usage. It must precede any other use of the Store.
func (q *CopyQueue) Flush() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.copyAll()
}

func (q *CopyQueue) copyAll() {
	for i := range q.checks {
		if array := q.Store.getShard(&q.checks[i]).array.Load(); array != nil {
			index := array.startIndex(getSlotID(&q.checks[i]))
			array.prefetchSlots(index)
			array.getTag(index)
		}
	}
	for i := range q.checks {
		q.Store.CopyUsage(&q.checks[i])
	}
	clear(q.checks)
	q.checks = q.checks[:0]
}
