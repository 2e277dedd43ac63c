package http1

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http/httputil"
	"net/textproto"
	"strconv"
	"sync/atomic"

	"github.com/weir/weir/internal/transport/httpheader"
	"github.com/weir/weir/internal/zerocopy"
)

// The lengths that fasthttp reports for a message without Content-Length.
const (
	LengthChunked    = -1
	LengthUntilClose = -2
)

const (
	maxTrailers     = 128
	maxTrailerBytes = 16 << 10
	maxChunkRead    = 32 << 10
)

var errTooManyTrailers = fmt.Errorf("too many trailers; the maximum is %d", maxTrailers)

// A Body reads one message body from a connection.
// [Body.Reset] must be called before each message.
type Body struct {
	// RequireCRLF rejects a bare LF in the trailer section. Set it for requests: a
	// downstream proxy may otherwise have found the request's end at a different offset.
	RequireCRLF bool

	reader      *bufio.Reader
	remaining   int64 // bytes, LengthChunked or LengthUntilClose
	chunkReader io.Reader
	trailers    httpheader.List
	err         error // sticky, because the stream offset is unknown after an error
	complete    atomic.Bool
}

// Reset starts a body on reader. length is a byte count, [LengthChunked] or
// [LengthUntilClose].
func (b *Body) Reset(reader *bufio.Reader, length int64) {
	b.reader, b.remaining, b.chunkReader, b.trailers, b.err = reader, length, nil, nil, nil
	b.complete.Store(length == 0)
	switch length {
	case 0:
		b.err = io.EOF
	case LengthChunked:
		b.chunkReader = httputil.NewChunkedReader(reader)
	}
}

// Remaining returns the number of unread bytes, [LengthChunked] or [LengthUntilClose].
func (b *Body) Remaining() int64 { return b.remaining }

// Err returns the error that ended reading, which is io.EOF for a complete body.
func (b *Body) Err() error { return b.err }

// IsComplete reports whether the whole body has been read from the connection. It may
// be called concurrently with Read.
func (b *Body) IsComplete() bool { return b.complete.Load() }

// GetReceivedSize returns the number of unread bytes, if it is known and all of them are in
// the connection's buffer.
func (b *Body) GetReceivedSize() (size int, isComplete bool) {
	if b.IsComplete() {
		return 0, true
	}
	return int(b.remaining), b.remaining > 0 && b.remaining <= int64(b.reader.Buffered())
}

// IsReady reports whether data, or the end of the body, has already been received.
func (b *Body) IsReady() bool {
	if b.err != nil || b.remaining != LengthChunked {
		return b.err != nil || b.reader.Buffered() > 0
	}
	// Read blocks until a small chunk has been received in full.
	buffered, _ := b.reader.Peek(b.reader.Buffered())
	sizeLine, chunkData, _ := bytes.Cut(buffered, []byte("\r\n"))
	chunkSize, err := strconv.ParseUint(zerocopy.String(sizeLine), 16, 16)
	return err == nil && len(chunkData) > int(chunkSize)
}

// Trailers returns the trailer section. It is valid once Read has returned io.EOF.
func (b *Body) Trailers() httpheader.List { return b.trailers }

// Read returns io.EOF together with the last bytes whenever possible, so that a small
// message is forwarded in one write.
func (b *Body) Read(p []byte) (n int, err error) {
	switch {
	case b.err != nil:
		return 0, b.err
	case b.remaining == LengthUntilClose:
		n, err = b.reader.Read(p)
	case b.remaining == LengthChunked:
		// Within a chunk, chunkReader blocks until p is full. Capping p bounds the bytes
		// that a slow sender must deliver within one idle timeout.
		if n, err = b.chunkReader.Read(p[:min(len(p), maxChunkRead)]); errors.Is(err, io.EOF) {
			err = b.readTrailers()
		}
	default:
		n, err = b.reader.Read(p[:min(int64(len(p)), b.remaining)])
		if b.remaining -= int64(n); b.remaining == 0 {
			err = io.EOF
		} else {
			err = convertEOF(err)
		}
	}
	if b.err = err; err == io.EOF { //nolint:errorlint // io.Reader never wraps io.EOF
		b.complete.Store(true)
	}
	return n, err
}

// readTrailers returns io.EOF if the trailer section is valid. It drops the fields that are
// forbidden in trailers.
func (b *Body) readTrailers() error {
	if terminator, _ := b.reader.Peek(1); string(terminator) == "\r" {
		if terminator, _ = b.reader.Peek(2); string(terminator) == "\r\n" {
			_, _ = b.reader.Discard(len(terminator))
			return io.EOF
		}
	}
	section := fieldSection{remainingBytes: maxTrailerBytes, isStrict: b.RequireCRLF}
	if err := section.readFields(b.reader); err != nil {
		return err
	}
	if len(section.fields) > maxTrailers {
		return errTooManyTrailers
	}
	for _, f := range section.fields {
		switch name := zerocopy.String(section.getName(f)); {
		case isAllowedTrailer(name):
			b.trailers.Add(textproto.CanonicalMIMEHeaderKey(name), zerocopy.String(section.getValue(f)))
		case b.RequireCRLF && isAmbiguousTrailer(name):
			return errAmbiguousTrailer
		}
	}
	return io.EOF
}

// convertEOF maps io.EOF to io.ErrUnexpectedEOF, and returns any other err unchanged.
func convertEOF(err error) error {
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}
