package gateway

import (
	"net/http"
	"slices"
	"sync"

	"github.com/weir/weir/internal/frontend/httpadapter"
	"github.com/weir/weir/internal/memorybudget"
	"github.com/weir/weir/internal/transport/bodycopy"
	"github.com/weir/weir/internal/transport/http1"
	"github.com/weir/weir/internal/transport/httpheader"
)

// A clientBody is a request body as its transport receives it.
type clientBody interface {
	bodycopy.Source
	// GetReceivedSize returns the number of unread bytes, if all have been received.
	GetReceivedSize() (size int, isComplete bool)
}

// maxSmallBodySize is the largest body that is sent together with its head.
const maxSmallBodySize = http1.BufferSize

var smallBodyPool = sync.Pool{New: func() any { return new([maxSmallBodySize]byte) }}

// requestBody is the body to forward: the bytes in buffered, and then the rest of source.
type requestBody struct {
	exchange *exchange
	source   clientBody
	buffered []byte
	// buffered is in smallBuffer or, if a limit has read it, counted in reservation.
	smallBuffer     *[maxSmallBodySize]byte
	reservation     memorybudget.Reservation
	expectsContinue bool // the client is waiting for 100 Continue
}

func (b *requestBody) IsReady() bool { return len(b.buffered) > 0 || b.source.IsReady() }

func (b *requestBody) Read(p []byte) (int, error) {
	defer b.exchange.armResponseTimeout()
	if len(b.buffered) == 0 {
		return b.readSource(p)
	}
	n := copy(p, b.buffered)
	if b.buffered = b.buffered[n:]; len(b.buffered) == 0 {
		b.releaseBuffer() // release early, because the response may stream for minutes
	}
	return n, nil
}

// readSource reads under the client's idle timeout.
func (b *requestBody) readSource(p []byte) (int, error) {
	b.exchange.armClientTimeout()
	return b.source.Read(p)
}

func (b *requestBody) Trailers() httpheader.List {
	return slices.DeleteFunc(slices.Clone(b.source.Trailers()), func(f httpheader.Field) bool { return !b.exchange.allowsTrailer(f.Name) })
}

func (b *requestBody) releaseBuffer() {
	if b.buffered = nil; b.smallBuffer != nil {
		smallBodyPool.Put(b.smallBuffer)
		b.smallBuffer = nil
	}
	b.reservation.Release()
}

// bufferIfReceived reports whether the whole body is in b.buffered, and small enough to send
// with the head. It first moves a small, fully received body from b.source to b.buffered.
func (b *requestBody) bufferIfReceived() bool {
	if b.exchange.contentLength == 0 && !b.exchange.isChunked {
		return true
	}
	size, isComplete := b.source.GetReceivedSize()
	if isComplete && 0 < size && size <= maxSmallBodySize && b.buffered == nil {
		b.smallBuffer = smallBodyPool.Get().(*[maxSmallBodySize]byte)
		n, _ := b.source.Read(b.smallBuffer[:size]) // does not block, and reads all or nothing
		b.buffered, size = b.smallBuffer[:n], size-n
	}
	return isComplete && size == 0 && len(b.buffered) <= maxSmallBodySize
}

// Body reads a body of at most maxBytes into memory, for a limit that inspects it.
func (x *exchange) Body(maxBytes int64) ([]byte, error) {
	x.client.setReadInterrupted(false)
	x.watchdog.resetTimer()
	defer x.watchdog.resetTimer()
	var err error
	x.body.buffered, err = httpadapter.ReadBody(readerFunc(func(p []byte) (int, error) {
		if err := x.sendContinue(); err != nil {
			return 0, err
		}
		return x.body.readSource(p)
	}), x.contentLength, maxBytes, &x.body.reservation)
	if err != nil {
		return nil, err
	}
	return x.body.buffered, nil
}

// sendContinue sends 100 Continue on behalf of the upstream, if the client expects it.
func (x *exchange) sendContinue() error {
	if !x.body.expectsContinue {
		return nil
	}
	x.body.expectsContinue = false
	x.header.Del("Expect")
	return x.client.sendInterim(http.StatusContinue, nil)
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

// uploadBody copies the request body to dst, and reports whether all of it was sent. A
// write error does not abort the exchange, because the upstream may have responded early.
func (x *exchange) uploadBody(dst bodycopy.Sink) bool {
	x.armResponseTimeout()
	_, readErr, writeErr := bodycopy.Copy(dst, &x.body, bodycopy.Options{Account: x.conn.account, SizeHint: x.contentLength})
	switch {
	case readErr == nil:
		x.admission.StartTiming()
	case isDeadlineExceeded(readErr): // the read was interrupted
	case isDisconnect(readErr):
		x.abortExchange(errClientDisconnected)
	default:
		x.abortExchange(errMalformedBody)
	}
	return readErr == nil && writeErr == nil
}
