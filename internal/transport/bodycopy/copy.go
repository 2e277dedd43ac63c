// Package bodycopy streams a message body from one connection to another, in any protocol.
//
// A copy never delays data to fill its buffer, and does not allocate. Its buffer size
// adapts to the throughput, so that an idle stream holds almost no memory.
package bodycopy

import (
	"io"

	"github.com/weir/weir/internal/memorybudget"
	"github.com/weir/weir/internal/transport/httpheader"
)

// A Source is a body that is being received.
type Source interface {
	io.Reader
	// IsReady reports whether data, or the end of the body, has already been received.
	IsReady() bool
	// Trailers returns the trailer section. It is valid once Read has returned io.EOF.
	Trailers() httpheader.List
}

// A Sink is a message that is being sent. Its head may still be buffered.
type Sink interface {
	// SendBody sends the head, if it has not been sent, and data, which may be empty. If
	// isLast is set, it ends the message, with trailers if the protocol allows them.
	SendBody(data []byte, isLast bool, trailers httpheader.List) error
}

// An Observer receives each part of a body before it is sent.
type Observer interface {
	ObserveBody(data []byte)
	// ObserveEnd is called before the last bytes are sent.
	ObserveEnd(trailers httpheader.List)
}

// Options configure [Copy].
type Options struct {
	// Account is charged for any buffer above the smallest size.
	Account *memorybudget.Account
	// SizeHint is the expected length of the body, or at most 0 if that is unknown.
	SizeHint int64
	// Observer may be nil.
	Observer Observer
}

// Copy sends src to dst. readErr and writeErr are separate because they are attributed to
// different peers.
func Copy(dst Sink, src Source, opts Options) (bytesCopied int64, readErr, writeErr error) {
	buffer := adaptiveBuffer{account: opts.Account}
	defer buffer.release()
	if !src.IsReady() {
		writeErr = dst.SendBody(nil, false, nil)
	}
	for expectedSize := opts.SizeHint; readErr == nil && writeErr == nil; {
		buf := buffer.selectSize(expectedSize)
		var n int
		n, readErr = src.Read(buf)
		if bytesCopied, expectedSize = bytesCopied+int64(n), int64(n); n == len(buf) {
			expectedSize *= 4
		}
		isLast := readErr == io.EOF //nolint:errorlint // io.Reader never wraps io.EOF
		var trailers httpheader.List
		if isLast {
			trailers = src.Trailers()
		}
		if opts.Observer != nil {
			if opts.Observer.ObserveBody(buf[:n]); isLast {
				opts.Observer.ObserveEnd(trailers)
			}
		}
		if writeErr = dst.SendBody(buf[:n], isLast, trailers); isLast {
			return bytesCopied, nil, writeErr
		}
		// A body of unknown length may be idle for hours after a large message, so wait with the
		// small buffer.
		if opts.SizeHint <= 0 && n > smallSize && n < len(buf) && !src.IsReady() {
			expectedSize = 0
		}
	}
	return bytesCopied, readErr, writeErr
}
