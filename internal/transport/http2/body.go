package http2

import (
	"io"
	"os"
	"slices"
	"sync"

	frames "golang.org/x/net/http2"

	"github.com/weir/weir/internal/transport/httpheader"
)

// This file receives request bodies, and returns their flow-control credit as they are read.

// A receiveWindow is the flow-control window of a stream or a connection.
type receiveWindow struct {
	// available is the number of bytes that the client may still send. consumed is the number of
	// bytes read or discarded, and not yet returned by WINDOW_UPDATE.
	available, consumed int
}

// tryReserve reports whether the client was allowed to send length bytes.
func (w *receiveWindow) tryReserve(length int) bool {
	w.available -= length
	return w.available >= 0
}

// releaseBytes records that length bytes were read or discarded, and returns the increment of the
// WINDOW_UPDATE to send, or 0 if no update is due.
func (w *receiveWindow) releaseBytes(length int) (increment uint32) {
	const minIncrement = streamReceiveWindow / 4
	if w.consumed += length; w.consumed < minIncrement && w.consumed < w.available {
		return 0
	}
	increment, w.available, w.consumed = uint32(w.consumed), w.available+w.consumed, 0
	return increment
}

func (c *Conn) returnConnWindow(length int) {
	if increment := c.receiveWindow.releaseBytes(length); increment > 0 {
		_ = c.output.framer.WriteWindowUpdate(0, increment)
	}
}

func (s *Stream) returnWindow(length int) {
	s.conn.returnConnWindow(length)
	if increment := s.receiveWindow.releaseBytes(length); increment > 0 && s.isOpen && !s.requestEnded {
		_ = s.conn.output.framer.WriteWindowUpdate(s.id, increment)
	}
}

const chunkSize = 8 << 10

var chunkPool = sync.Pool{New: func() any { return new([chunkSize]byte) }}

// A bodyBuffer is a queue of bytes in pooled chunks.
type bodyBuffer struct {
	chunks []*[chunkSize]byte
	// offset is the index of the first unread byte in chunks[0].
	offset, length int
}

// countMissingChunks returns the number of chunks that write must add for length bytes.
func (b *bodyBuffer) countMissingChunks(length int) int {
	return (b.offset+b.length+length+chunkSize-1)/chunkSize - len(b.chunks)
}

func (b *bodyBuffer) write(data []byte) {
	for len(data) > 0 {
		end := b.offset + b.length
		if end == len(b.chunks)*chunkSize {
			b.chunks = append(b.chunks, chunkPool.Get().(*[chunkSize]byte))
		}
		n := copy(b.chunks[end/chunkSize][end%chunkSize:], data)
		data, b.length = data[n:], b.length+n
	}
}

// peek copies bytes to p without removing them.
func (b *bodyBuffer) peek(p []byte) (n int) {
	for p = p[:min(len(p), b.length)]; n < len(p); {
		start := b.offset + n
		n += copy(p[n:], b.chunks[start/chunkSize][start%chunkSize:])
	}
	return n
}

// discard removes length bytes, and returns the number of chunks that this frees.
func (b *bodyBuffer) discard(length int) (freedCount int) {
	b.offset, b.length = b.offset+length, b.length-length
	if freedCount, b.offset = b.offset/chunkSize, b.offset%chunkSize; b.length == 0 {
		freedCount, b.offset = len(b.chunks), 0
	}
	for _, chunk := range b.chunks[:freedCount] {
		chunkPool.Put(chunk)
	}
	b.chunks = slices.Delete(b.chunks, 0, freedCount)
	return freedCount
}

// receiveData buffers the data of a frame of frameLength bytes, or returns a stream error.
func (s *Stream) receiveData(data []byte, frameLength int, endsStream bool) error {
	s.receivedLength += int64(len(data))
	switch missingBytes := int64(s.body.countMissingChunks(len(data))) * chunkSize; {
	case !s.receiveWindow.tryReserve(frameLength):
		return newStreamError(s.id, frames.ErrCodeFlowControl)
	case s.violatesContentLength(endsStream):
		return newStreamError(s.id, frames.ErrCodeProtocol)
	case missingBytes > 0 && !s.conn.opts.Account.Reserve(missingBytes):
		return newStreamError(s.id, frames.ErrCodeEnhanceYourCalm)
	}
	s.body.write(data)
	s.requestEnded = endsStream
	s.changed.Broadcast()
	return nil
}

func (s *Stream) violatesContentLength(endsStream bool) bool {
	return s.ContentLength >= 0 && (s.receivedLength > s.ContentLength || endsStream && s.receivedLength < s.ContentLength)
}

func (s *Stream) receiveTrailers(d *headerDecoder) error {
	switch {
	case s.requestEnded:
		return newStreamError(s.id, frames.ErrCodeStreamClosed)
	case !d.block.endsStream || d.block.hasSelfDependency || d.isMalformed || d.request.IsTooLarge || d.pseudoMask != 0 || s.violatesContentLength(true):
		return newStreamError(s.id, frames.ErrCodeProtocol)
	case !s.conn.opts.Account.Reserve(int64(d.size)):
		return newStreamError(s.id, frames.ErrCodeEnhanceYourCalm)
	}
	s.headerBytes += int64(d.size)
	s.trailers, s.requestEnded = slices.Clone(d.request.Header), true
	s.changed.Broadcast()
	return nil
}

func (s *Stream) consumeBody(length int) {
	if freedCount := s.body.discard(length); freedCount > 0 {
		s.conn.opts.Account.Release(int64(freedCount) * chunkSize)
	}
	s.returnWindow(length)
}

func (s *Stream) discardBody() {
	if s.body.length > 0 {
		s.consumeBody(s.body.length)
	}
}

// Read reads the request body. It returns io.EOF together with the last bytes, and
// os.ErrDeadlineExceeded if it is interrupted or the response has ended.
func (s *Stream) Read(p []byte) (int, error) {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	for !s.isReadable() && s.isOpen && !s.isReadInterrupted {
		s.changed.Wait()
	}
	switch {
	case s.isAborted:
		return 0, errStreamAborted
	case !s.isReadable():
		return 0, os.ErrDeadlineExceeded
	}
	n := s.body.peek(p)
	if s.consumeBody(n); s.requestEnded && s.body.length == 0 {
		return n, io.EOF
	}
	return n, nil
}

func (s *Stream) isReadable() bool { return s.body.length > 0 || s.requestEnded }

// IsReady reports whether data, or the end of the body, has been received.
func (s *Stream) IsReady() bool {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	return s.isReadable()
}

// GetReceivedSize returns the number of unread bytes, if the whole body has been received.
func (s *Stream) GetReceivedSize() (size int, isComplete bool) {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	return s.body.length, s.requestEnded && !s.isAborted
}

// WaitForBody waits until the whole body has been received, the stream has closed or
// reading is interrupted. The body must fit in the stream's window.
func (s *Stream) WaitForBody() {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	for !s.requestEnded && s.isOpen && !s.isReadInterrupted {
		s.changed.Wait()
	}
}

// Trailers returns the trailer section. It is valid once Read has returned io.EOF.
func (s *Stream) Trailers() httpheader.List { return s.trailers }

// SetReadInterrupted sets whether Read returns an error instead of waiting.
func (s *Stream) SetReadInterrupted(interrupted bool) {
	s.conn.mu.Lock()
	defer s.conn.mu.Unlock()
	s.isReadInterrupted = interrupted
	s.changed.Broadcast()
}
