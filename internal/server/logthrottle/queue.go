package logthrottle

import (
	"cmp"
	"errors"
	"io"
	"sync"
	"time"
)

const maxQueuedBytes = 4 << 20

var errQueueFull = errors.New("the log buffer is full because the consumer is too slow; lines are being dropped")

// A Queue is an asynchronous writer with a 4 MiB buffer, so that a stalled log consumer
// blocks no request. Each write is queued or dropped in full.
type Queue struct {
	out io.Writer

	mu      sync.Mutex
	pending []byte
	err     error         // first error from out that Write has not yet returned
	drained chan struct{} // closed when pending is fully written; nil while idle
}

// NewQueue returns a queue that writes to out.
func NewQueue(out io.Writer) *Queue { return &Queue{out: out} }

// Write queues p. It returns an error if p was dropped because the buffer is full, or
// if writing earlier data failed.
func (q *Queue) Write(p []byte) (n int, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.pending)+len(p) > maxQueuedBytes {
		return 0, errQueueFull
	}
	q.pending = append(q.pending, p...)
	if q.drained == nil {
		q.drained = make(chan struct{})
		go q.writePending()
	}
	err, q.err = q.err, nil
	return len(p), err
}

func (q *Queue) writePending() {
	var batch []byte
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(q.pending) > 0 {
		batch, q.pending = q.pending, batch[:0]
		q.mu.Unlock()
		_, err := q.out.Write(batch)
		q.mu.Lock()
		q.err = cmp.Or(q.err, err)
	}
	close(q.drained)
	q.drained = nil
}

// Flush waits until all queued data is written, or until timeout elapses.
func (q *Queue) Flush(timeout time.Duration) {
	q.mu.Lock()
	drained := q.drained
	q.mu.Unlock()
	if drained == nil {
		return
	}
	select {
	case <-drained:
	case <-time.After(timeout):
	}
}
