package http1

import (
	"bufio"
	"io"
	"strconv"
	"sync"

	"github.com/weir/weir/internal/transport/httpheader"
)

var writerPool = sync.Pool{New: func() any { return bufio.NewWriterSize(nil, BufferSize) }}

// A Writer sends messages to Dst. It holds a pooled buffer from the time a head is
// buffered until the next SendBody: a buffer per connection would miss the CPU cache on
// every use, and be held by idle streams.
type Writer struct {
	Dst       io.Writer
	buffer    *bufio.Writer
	isChunked bool
}

func (w *Writer) getBuffer() *bufio.Writer {
	if w.buffer == nil {
		w.buffer = writerPool.Get().(*bufio.Writer)
		w.buffer.Reset(w.Dst)
	}
	return w.buffer
}

// BufferResponseHead starts a response. If isChunked is set, it adds Transfer-Encoding.
func (w *Writer) BufferResponseHead(status int, reason string, header httpheader.List, isChunked bool) {
	buf := append(w.getBuffer().AvailableBuffer(), "HTTP/1.1 "...)
	buf = strconv.AppendInt(buf, int64(status), 10)
	buf = append(buf, ' ')
	buf = append(buf, reason...)
	w.bufferHead(append(buf, "\r\n"...), header, isChunked)
}

// A RequestLine holds the method and target of a request. The target is BasePath, Path
// and QuerySuffix, which are separate so that the caller need not allocate to join them.
type RequestLine struct {
	Method, BasePath, Path string
	QuerySuffix            string // empty, or "?" and the query
}

// BufferRequestHead is BufferResponseHead for a request. It validates nothing.
func (w *Writer) BufferRequestHead(line RequestLine, host string, header httpheader.List, isChunked bool) {
	buf := w.getBuffer().AvailableBuffer()
	for _, part := range [...]string{line.Method, " ", line.BasePath, line.Path, line.QuerySuffix, " HTTP/1.1\r\nHost: ", host, "\r\n"} {
		buf = append(buf, part...)
	}
	w.bufferHead(buf, header, isChunked)
}

func (w *Writer) bufferHead(buf []byte, header httpheader.List, isChunked bool) {
	if w.isChunked = isChunked; isChunked {
		buf = append(buf, "Transfer-Encoding: chunked\r\n"...)
	}
	_, _ = w.buffer.Write(appendFields(buf, header)) // Flush returns the error
}

// CanSendAtOnce reports whether SendBody would end the message with a single write to Dst,
// if it were given size bytes. A head must have been buffered.
func (w *Writer) CanSendAtOnce(size int) bool {
	return !w.isChunked && w.buffer.Buffered() > 0 && size <= w.buffer.Available()
}

// SendBody sends the buffered head, if any, and data. If isLast is set, it ends the message.
// Only a chunked message has trailers.
func (w *Writer) SendBody(data []byte, isLast bool, trailers httpheader.List) error {
	buffer := w.getBuffer()
	// Flush returns the first error of these writes.
	if w.isChunked && len(data) > 0 {
		_, _ = buffer.Write(append(strconv.AppendInt(buffer.AvailableBuffer(), int64(len(data)), 16), "\r\n"...))
		_, _ = buffer.Write(data)
		_, _ = buffer.WriteString("\r\n")
	} else {
		_, _ = buffer.Write(data)
	}
	if w.isChunked && isLast {
		_, _ = buffer.Write(appendFields(append(buffer.AvailableBuffer(), "0\r\n"...), trailers))
	}
	err := buffer.Flush()
	buffer.Reset(nil)
	writerPool.Put(buffer)
	w.buffer = nil
	return err
}

// appendFields appends a header or trailer section, and its terminating empty line, to buf.
func appendFields(buf []byte, fields httpheader.List) []byte {
	for _, field := range fields {
		buf = append(buf, field.Name...)
		buf = append(buf, ": "...)
		buf = append(buf, field.Value...)
		buf = append(buf, "\r\n"...)
	}
	return append(buf, "\r\n"...)
}
