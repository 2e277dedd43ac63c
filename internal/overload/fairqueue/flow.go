// Package fairqueue orders waiting requests by priority, and then shares among their keys.
//
// The requests of one priority and key are a flow. A flow exists only while it has entries,
// so memory is proportional to the number of entries, however many keys there are. Every
// operation takes logarithmic time. Nothing here is safe for concurrent use.
package fairqueue

import (
	"container/heap"
)

// PriorityCount is the number of priorities. 0 is served first.
const PriorityCount = 3

// An Entry is a waiting request. It is in at most one [Queue] or [Occupancy], and its
// exported fields must not change meanwhile.
type Entry[T any] struct {
	Value    T
	Key      string
	Priority int
	// Weight is the flow's share relative to other flows, and Cost the part of that share
	// that the request uses. Both are positive.
	Weight, Cost float64

	flow         *flow[T]
	older, newer *Entry[T]
}

// IsLinked reports whether e is in a Queue or an Occupancy.
func (e *Entry[T]) IsLinked() bool { return e.flow != nil }

type flow[T any] struct {
	oldest, newest *Entry[T]
	entryCount     int
	// rank orders a flowHeap, and sequence breaks its ties.
	rank      float64
	sequence  uint64
	heapIndex int

	// startTag is the virtual time from which the flow's next entry is accounted.
	startTag float64
	// isOverloaded is set once the flow has dropped an entry.
	isOverloaded bool
}

// A flowHeap holds the flows of one priority, with the lowest rank first.
type flowHeap[T any] struct {
	flows        []*flow[T]
	flowsByKey   map[string]*flow[T]
	lastSequence uint64
}

func (h *flowHeap[T]) Len() int { return len(h.flows) }

func (h *flowHeap[T]) Less(i, j int) bool {
	a, b := h.flows[i], h.flows[j]
	return a.rank < b.rank || a.rank == b.rank && a.sequence < b.sequence
}

func (h *flowHeap[T]) Swap(i, j int) {
	h.flows[i], h.flows[j] = h.flows[j], h.flows[i]
	h.flows[i].heapIndex, h.flows[j].heapIndex = i, j
}

func (h *flowHeap[T]) Push(f any) {
	f.(*flow[T]).heapIndex, h.flows = len(h.flows), append(h.flows, f.(*flow[T]))
}

func (h *flowHeap[T]) Pop() any {
	last := len(h.flows) - 1
	h.flows[last], h.flows = nil, h.flows[:last]
	return nil
}

// linkEntry adds e to its flow, as the newest entry or the oldest. The caller must then
// call setRank.
func (h *flowHeap[T]) linkEntry(e *Entry[T], asOldest bool) *flow[T] {
	f := h.flowsByKey[e.Key]
	switch {
	case f == nil:
		if h.flowsByKey == nil {
			h.flowsByKey = make(map[string]*flow[T])
		}
		h.lastSequence++
		f = &flow[T]{oldest: e, newest: e, sequence: h.lastSequence}
		h.flowsByKey[e.Key] = f
		h.Push(f)
	case asOldest:
		e.newer, f.oldest.older, f.oldest = f.oldest, e, e
	default:
		e.older, f.newest.newer, f.newest = f.newest, e, e
	}
	f.entryCount++
	e.flow = f
	return f
}

// unlinkEntry removes e. It returns e's flow, for which the caller must call setRank, or
// nil if that is now empty.
func (h *flowHeap[T]) unlinkEntry(e *Entry[T]) *flow[T] {
	f := e.flow
	if e.older != nil {
		e.older.newer = e.newer
	} else {
		f.oldest = e.newer
	}
	if e.newer != nil {
		e.newer.older = e.older
	} else {
		f.newest = e.older
	}
	e.flow, e.older, e.newer = nil, nil, nil
	if f.entryCount--; f.entryCount > 0 {
		return f
	}
	delete(h.flowsByKey, e.Key)
	heap.Remove(h, f.heapIndex)
	return nil
}

func (h *flowHeap[T]) setRank(f *flow[T], rank float64) {
	f.rank = rank
	heap.Fix(h, f.heapIndex)
}
