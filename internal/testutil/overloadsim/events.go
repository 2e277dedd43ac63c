package overloadsim

import "time"

type event struct {
	at  time.Duration
	run func()
}

// An eventQueue is a binary heap. container/heap would allocate for each event, and double
// the time of a run.
type eventQueue []event

func (q *eventQueue) push(at time.Duration, run func()) {
	events := append(*q, event{at, run})
	for i := len(events) - 1; i > 0 && events[(i-1)/2].at > at; i = (i - 1) / 2 {
		events[i], events[(i-1)/2] = events[(i-1)/2], events[i]
	}
	*q = events
}

func (q *eventQueue) pop() event {
	events := *q
	first, last := events[0], len(events)-1
	events[0], events = events[last], events[:last]
	for i, child := 0, 1; child < last; i, child = child, 2*child+1 {
		if child+1 < last && events[child+1].at < events[child].at {
			child++
		}
		if events[i].at <= events[child].at {
			break
		}
		events[i], events[child] = events[child], events[i]
	}
	*q = events
	return first
}
