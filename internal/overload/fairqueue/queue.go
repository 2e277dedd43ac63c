package fairqueue

// A Queue serves the highest priority first, and shares each priority among its flows in
// proportion to their weights, by self-clocked fair queueing. The zero Queue is empty.
//
// A flow is served in arrival order until it drops an entry, and then newest first.
// Otherwise every request of an overloaded flow would wait for almost its whole timeout.
type Queue[T any] struct {
	priorities [PriorityCount]struct {
		flowHeap[T]
		virtualTime float64 // the rank of the last flow served
	}
	entryCount int
}

// Len returns the number of entries.
func (q *Queue[T]) Len() int { return q.entryCount }

// Push adds e.
func (q *Queue[T]) Push(e *Entry[T]) {
	p := &q.priorities[e.Priority]
	f := p.linkEntry(e, false)
	if q.entryCount++; f.entryCount == 1 {
		f.startTag = p.virtualTime
	}
	q.updateRank(f)
}

// Return reverses the Pop of e, for a request that must wait again.
func (q *Queue[T]) Return(e *Entry[T]) {
	p := &q.priorities[e.Priority]
	existing := p.flowsByKey[e.Key]
	f := p.linkEntry(e, existing == nil || !existing.isOverloaded)
	if q.entryCount++; existing == nil {
		f.startTag = p.virtualTime
	}
	f.startTag, f.sequence = f.startTag-e.Cost/e.Weight, 0
	q.updateRank(f)
}

// Refund reverses the charge of the Pop of e, for a request that was shed afterwards. e is
// not added again.
func (q *Queue[T]) Refund(e *Entry[T]) {
	if f := q.priorities[e.Priority].flowsByKey[e.Key]; f != nil {
		f.startTag, f.isOverloaded = f.startTag-e.Cost/e.Weight, true
		q.updateRank(f)
	}
}

// Peek returns the entry to serve next, or nil.
func (q *Queue[T]) Peek() *Entry[T] {
	for i := range q.priorities {
		if p := &q.priorities[i]; p.Len() > 0 {
			return p.flows[0].getNextEntry()
		}
	}
	return nil
}

// Pop removes and returns the entry to serve next, and charges its cost to its flow. q must
// not be empty.
func (q *Queue[T]) Pop() *Entry[T] {
	e := q.Peek()
	p, f := &q.priorities[e.Priority], e.flow
	p.lastSequence++
	p.virtualTime, f.startTag, f.sequence = max(p.virtualTime, f.rank), f.rank, p.lastSequence
	q.removeEntry(e)
	return e
}

// Drop removes e, which will not be served.
func (q *Queue[T]) Drop(e *Entry[T]) {
	e.flow.isOverloaded = true
	q.removeEntry(e)
}

func (q *Queue[T]) removeEntry(e *Entry[T]) {
	q.entryCount--
	p := &q.priorities[e.Priority]
	if f := p.unlinkEntry(e); f != nil {
		q.updateRank(f)
	} else if p.Len() == 0 {
		p.virtualTime = 0 // keeps the tags small enough for a float64 to resolve each cost
	}
}

func (q *Queue[T]) updateRank(f *flow[T]) {
	next := f.getNextEntry()
	q.priorities[next.Priority].setRank(f, f.startTag+next.Cost/next.Weight)
}

func (f *flow[T]) getNextEntry() *Entry[T] {
	if f.isOverloaded {
		return f.newest
	}
	return f.oldest
}
