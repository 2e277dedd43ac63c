// Package http1 reads and writes HTTP/1.1 messages, for both clients and servers. fasthttp
// parses request heads (the start line and header section), and net/http parses chunks.
//
// A [Body] never reads past the end of its message. A [Writer] generates new framing, so
// malformed framing that one parser tolerates never reaches the next hop. Neither allocates
// for a body of known length.
package http1

import (
	"bufio"
	"errors"
	"io"
	"sync"

	"github.com/valyala/fasthttp"
)

// The sizes of a [Reader]'s buffer, in bytes.
const (
	// MinBufferSize is for a connection on which no input is expected for a long time.
	MinBufferSize = 256
	// BufferSize is the initial size, and the size of a [Writer]'s buffer.
	BufferSize = 8 << 10
	// MaxHeadBytes limits a head to 64 KiB of fields plus 4 KiB for the start line.
	MaxHeadBytes = 68 << 10
)

var readerPools = map[int]*sync.Pool{MinBufferSize: {}, BufferSize: {}, MaxHeadBytes: {}}

// A Reader is a connection's buffered input. A head must fit in its buffer, which
// grows from [BufferSize] to [MaxHeadBytes] only if a head requires it.
type Reader struct {
	*bufio.Reader
	// AllowGrowth, if set, reports whether the buffer may grow to MaxHeadBytes.
	AllowGrowth func() bool
	src         *prefixedReader
}

// A prefixedReader yields prefix, and then reads from Reader.
type prefixedReader struct {
	io.Reader
	prefix []byte
}

func (r *prefixedReader) Read(p []byte) (int, error) {
	if r.prefix == nil {
		return r.Reader.Read(p)
	}
	n := copy(p, r.prefix) // Resize has checked that prefix fits in p
	r.prefix = nil
	return n, nil
}

// NewReader returns a Reader that buffers src.
func NewReader(src io.Reader) Reader {
	// One allocation holds both, since every read uses both.
	state := &struct {
		buffered bufio.Reader
		prefixed prefixedReader
	}{prefixed: prefixedReader{Reader: src}}
	state.buffered = *bufio.NewReaderSize(&state.prefixed, BufferSize)
	return Reader{Reader: &state.buffered, src: &state.prefixed}
}

// Resize replaces the buffer with a pooled buffer of size bytes: MinBufferSize, BufferSize or
// MaxHeadBytes. It does nothing if more than size bytes are buffered. r.Reader keeps its
// address.
func (r *Reader) Resize(size int) {
	if r.Size() == size || r.Buffered() > size {
		return
	}
	other, ok := readerPools[size].Get().(*bufio.Reader)
	if !ok {
		other = bufio.NewReaderSize(nil, size)
	}
	if other.Reset(r.src); r.Buffered() > 0 {
		r.src.prefix = r.PeekBuffered()
		_, _ = other.Peek(r.Buffered())
	}
	*r.Reader, *other = *other, *r.Reader
	other.Reset(nil)
	readerPools[other.Size()].Put(other)
}

// PeekBuffered returns the bytes that have been received and not yet read.
func (r *Reader) PeekBuffered() []byte {
	buffered, _ := r.Peek(r.Buffered())
	return buffered
}

// ReadHead parses the next head into head, a [fasthttp.RequestHeader] or a
// [ResponseHead]. The buffer keeps its size afterwards, until Resize is called.
func (r *Reader) ReadHead(head interface{ Read(*bufio.Reader) error }) error {
	err := head.Read(r.Reader)
	if err == nil || !IsHeadTooLarge(err) || r.Size() == MaxHeadBytes || r.AllowGrowth != nil && !r.AllowGrowth() {
		return err
	}
	r.Resize(MaxHeadBytes)
	return head.Read(r.Reader)
}

// IsHeadTooLarge reports whether err, from [Reader.ReadHead], means that the head
// exceeds [MaxHeadBytes].
func IsHeadTooLarge(err error) bool {
	_, ok := errors.AsType[*fasthttp.ErrSmallBuffer](err)
	return ok
}
