package fairqueue

import "slices"

// An Occupancy finds the flow from which to evict an entry: in the lowest priority, the one
// with the highest ratio of entries to weight. The zero Occupancy is empty.
type Occupancy[T any] struct {
	priorities [PriorityCount]flowHeap[T]
	entryCount int
}

// Len returns the number of entries.
func (o *Occupancy[T]) Len() int { return o.entryCount }

// Add adds e.
func (o *Occupancy[T]) Add(e *Entry[T]) {
	o.entryCount++
	o.updateRank(o.priorities[e.Priority].linkEntry(e, false))
}

// Remove removes e.
func (o *Occupancy[T]) Remove(e *Entry[T]) {
	o.entryCount--
	if f := o.priorities[e.Priority].unlinkEntry(e); f != nil {
		o.updateRank(f)
	}
}

func (o *Occupancy[T]) updateRank(f *flow[T]) {
	o.priorities[f.newest.Priority].setRank(f, -float64(f.entryCount)/f.newest.Weight)
}

// FindLargestFlow returns the oldest and the newest entry of that flow. A tie selects the
// flow of added, which must be in o.
func (o *Occupancy[T]) FindLargestFlow(added *Entry[T]) (oldest, newest *Entry[T]) {
	f := added.flow
	for priority, h := range slices.Backward(o.priorities[:]) {
		if h.Len() > 0 {
			if priority != added.Priority || h.flows[0].rank < f.rank {
				f = h.flows[0]
			}
			break
		}
	}
	return f.oldest, f.newest
}
