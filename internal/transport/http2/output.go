package http2

import (
	"runtime"
	"sync"

	frames "golang.org/x/net/http2"
)

const (
	// Frames are collected in a per-connection buffer of smallOutputSize, or in a pooled buffer
	// of largeOutputSize while they exceed it. A stream waits while the buffer is full; control
	// frames do not.
	smallOutputSize = 4 << 10
	largeOutputSize = 128 << 10
	// largeOutputHeadroom holds the frame headers and control frames beyond largeOutputSize.
	largeOutputHeadroom = 4 << 10
	// No frame is read while the buffer is more than maxOutputExcess over its size, which
	// bounds the control frames of a client that does not read.
	maxOutputExcess = largeOutputHeadroom / 2
	// smallFrameSize is the payload size above which a Framer's buffer is reserved.
	smallFrameSize = 1 << 10
)

type largeOutput = [largeOutputSize + largeOutputHeadroom]byte

var largeOutputPool = sync.Pool{New: func() any { return new(largeOutput) }}

// An output holds the frames that are not yet written. It is guarded by Conn.mu.
type output struct {
	framer  *frames.Framer // writes to pending, and so never fails
	pending []byte
	// large is the pooled array that pending was moved to, or nil.
	large *largeOutput
	// freeBuffer is a small buffer that is not in use.
	freeBuffer []byte
	// ready wakes the writing goroutine, and drained the streams that wait for space.
	ready, drained   sync.Cond
	writesLargeFrame bool
}

func (c *Conn) initOutput() {
	o := &c.output
	o.framer, o.ready.L, o.drained.L = frames.NewFramer(o, nil), &c.mu, &c.mu
}

func (o *output) Write(frame []byte) (int, error) {
	if len(o.pending) == 0 {
		o.ready.Signal()
	}
	o.pending = append(o.pending, frame...)
	return len(frame), nil
}

// getOutputSpace returns the free bytes in the output buffer, for a stream with size bytes to
// send. If the budget denies a large buffer, the connection keeps its small buffer.
func (c *Conn) getOutputSpace(size int) int {
	o := &c.output
	if o.large == nil && len(o.pending)+size > smallOutputSize && c.opts.Account.ReserveOptional(largeOutputSize) {
		o.large = largeOutputPool.Get().(*largeOutput)
		o.pending, o.freeBuffer = append(o.large[:0], o.pending...), o.pending
		o.ready.Signal() // the writer releases the buffer, even if it stays empty
	}
	if o.large != nil {
		return largeOutputSize - len(o.pending)
	}
	return smallOutputSize - len(o.pending)
}

// waitForOutputSpace blocks the reading goroutine until control frames fit in the buffer.
func (c *Conn) waitForOutputSpace() {
	for c.closeErr == nil && len(c.output.pending) > smallOutputSize+maxOutputExcess && c.getOutputSpace(0) < -maxOutputExcess {
		c.output.drained.Wait()
	}
}

// getMaxPayloadSize returns the size of the frames in which to send size bytes.
func (c *Conn) getMaxPayloadSize(size int) int {
	o := &c.output
	if size > smallFrameSize && !o.writesLargeFrame { // the Framer keeps its buffer
		o.writesLargeFrame = c.opts.Account.ReserveOptional(maxFrameSize)
	}
	if o.writesLargeFrame {
		return maxFrameSize
	}
	return smallFrameSize
}

// runWriter writes the pending frames until the connection has ended and pending is empty.
func (c *Conn) runWriter() {
	o := &c.output
	c.mu.Lock()
	defer c.mu.Unlock()
	for {
		for len(o.pending) == 0 && o.large == nil {
			if c.closeErr != nil {
				return
			}
			o.ready.Wait()
		}
		if len(c.streams) > 0 && len(o.pending) < largeOutputSize/2 {
			// Yield, so that runnable streams add their frames to the same system call.
			c.mu.Unlock()
			runtime.Gosched()
			c.mu.Lock()
		}
		if err := c.writePending(); err != nil {
			c.closeWithError(err)
			return
		}
	}
}

// writePending releases mu while it writes the pending frames.
func (c *Conn) writePending() (err error) {
	o := &c.output
	batch, large := o.pending, o.large
	o.pending, o.freeBuffer, o.large = o.freeBuffer[:0], nil, nil
	o.drained.Broadcast()
	c.mu.Unlock()
	if len(batch) > 0 {
		_, err = c.socket.Write(batch)
	}
	if large != nil {
		largeOutputPool.Put(large)
		c.opts.Account.Release(largeOutputSize)
	}
	c.mu.Lock()
	if large == nil && cap(batch) <= 2*smallOutputSize {
		o.freeBuffer = batch
	}
	return err
}
