package http2

import (
	"net/http"
	"time"

	frames "golang.org/x/net/http2"

	"github.com/weir/weir/internal/limiter/clock"
	"github.com/weir/weir/internal/transport/httpheader"
)

// A Part is the next part of a response. Its non-zero fields are sent in declaration order.
type Part struct {
	// Status is 0 unless the part starts with a head, whose fields are Header.
	Status int
	Header httpheader.List
	Data   []byte
	// IsLast ends the response, with Trailers if there are any.
	IsLast   bool
	Trailers httpheader.List
}

// WritePart queues part for sending, and does not retain it. It blocks while a flow-control
// window or the output buffer is exhausted. An error means that the stream was aborted.
func (s *Stream) WritePart(part *Part) error {
	c := s.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	hasTrailers := part.IsLast && len(part.Trailers) > 0
	endsWithHead := part.IsLast && part.Status != 0 && len(part.Data) == 0 && !hasTrailers
	if part.Status != 0 {
		s.writeHeaders(part.Status, part.Header, endsWithHead)
		if part.Status >= http.StatusOK && s.isOpen {
			c.credit.recordResponse()
		}
	}
	if endsWithData := part.IsLast && !hasTrailers && !endsWithHead; endsWithData || len(part.Data) > 0 {
		s.writeData(part.Data, endsWithData)
	}
	if hasTrailers {
		s.writeHeaders(0, part.Trailers, true)
	}
	if !s.isOpen {
		return errStreamAborted
	}
	if part.IsLast {
		if !s.requestEnded {
			c.deferReset(s.id)
		}
		c.closeStream(s)
	}
	return nil
}

// writeHeaders sends a head or, if status is 0, trailers. It does nothing once s is closed.
func (s *Stream) writeHeaders(status int, fields httpheader.List, endsStream bool) {
	c, size := s.conn, 0
	for _, f := range fields {
		size += len(f.Name) + len(f.Value)
	}
	// A block is not split between batches, so a block larger than the buffer waits until the
	// buffer is empty.
	for s.isOpen && c.getOutputSpace(size) <= max(size-maxOutputExcess, 0) && len(c.output.pending) > 0 {
		c.output.drained.Wait()
	}
	if !s.isOpen {
		return
	}
	encoder := encoderPool.Get().(*headerEncoder)
	defer encoder.release()
	block := encoder.encodeSection(status, fields, !c.hasSentHeaders)
	c.hasSentHeaders = true
	payloadSize := c.getMaxPayloadSize(len(block))
	n := min(len(block), payloadSize)
	_ = c.output.framer.WriteHeaders(frames.HeadersFrameParam{StreamID: s.id, BlockFragment: block[:n], EndStream: endsStream, EndHeaders: n == len(block)})
	for block = block[n:]; len(block) > 0; block = block[n:] {
		n = min(len(block), payloadSize)
		_ = c.output.framer.WriteContinuation(s.id, n == len(block), block[:n])
	}
}

// writeData sends data in DATA frames, and stops early if s is closed.
func (s *Stream) writeData(data []byte, endsStream bool) {
	c := s.conn
	for s.isOpen {
		n := int(max(min(int64(len(data)), s.sendWindow, c.sendWindow), 0))
		if n == 0 && len(data) > 0 {
			s.waitForWindow()
			continue
		}
		space := c.getOutputSpace(n)
		if space <= 0 {
			c.output.drained.Wait()
			continue
		}
		n = min(n, space, c.getMaxPayloadSize(n))
		_ = c.output.framer.WriteData(s.id, endsStream && n == len(data), data[:n])
		s.sendWindow, c.sendWindow, s.stalledAt = s.sendWindow-int64(n), c.sendWindow-int64(n), 0
		c.credit.recordSentData(n)
		if data = data[n:]; len(data) == 0 {
			break
		}
	}
	c.wakeNextWriter()
}

func (c *Conn) wakeNextWriter() {
	if c.sendWindow > 0 {
		c.windowOpened.Signal()
	}
}

// waitForWindow waits for a change of the window that is exhausted. The stream is reset if
// that window stays closed for IdleTimeout.
func (s *Stream) waitForWindow() {
	c := s.conn
	if s.stalledAt == 0 {
		s.stalledAt = clock.GetUptime()
	}
	remaining := s.stalledAt + c.opts.IdleTimeout - clock.GetUptime()
	if s.stallTimer == nil {
		s.stallTimer = time.AfterFunc(remaining, s.resetIfStalled)
	} else {
		s.stallTimer.Reset(remaining)
	}
	defer s.stallTimer.Stop()
	if s.sendWindow > 0 {
		c.windowOpened.Wait()
		return
	}
	c.wakeNextWriter()
	s.changed.Wait()
}

func (s *Stream) resetIfStalled() {
	c := s.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if !s.isOpen || s.stalledAt == 0 {
		return
	}
	if s.sendWindow > 0 { // on a slow connection, s may be queued behind streams that make progress
		s.stalledAt = max(s.stalledAt, c.windowOpenedAt)
	}
	if remaining := s.stalledAt + c.opts.IdleTimeout - clock.GetUptime(); remaining > 0 {
		s.stallTimer.Reset(remaining)
	} else {
		c.resetStream(s.id, frames.ErrCodeCancel)
	}
}
