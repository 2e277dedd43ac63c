package body

import (
	"bytes"
	"errors"
	"io"
	"strings"

	"github.com/weir/weir/internal/memorybudget"
)

// maxDeferredSize is the compressed size up to which a body is buffered and decompressed
// at its end. A decompressor's window takes megabytes, which a slow stream would hold
// for its whole duration.
const maxDeferredSize = 256 << 10

// A Decoder removes a content coding from the bytes that are written to it. It must not
// be copied after the first Write.
type Decoder struct {
	output   io.Writer
	encoding string // empty for identity
	account  *memorybudget.Account

	deferred    []byte
	reservation memorybudget.Reservation // accounts for the capacity of deferred
	// A body over maxDeferredSize is written to compressedPipe, because decompressors need
	// an io.Reader.
	compressedPipe *io.PipeWriter
	decompressErr  chan error

	isEnded bool
	err     error
}

// NewDecoder returns a decoder that writes to output, possibly from another goroutine.
// The caller must call End, and only then read output's state.
func NewDecoder(output io.Writer, encoding string) Decoder { return newDecoder(output, encoding, nil) }

func newDecoder(output io.Writer, encoding string, account *memorybudget.Account) Decoder {
	if !IsEncoded(encoding) {
		return Decoder{output: output}
	}
	return Decoder{output: output, encoding: strings.Clone(encoding), account: account, reservation: memorybudget.Reservation{Account: account}}
}

// Write consumes the next encoded bytes. It never returns an error.
func (d *Decoder) Write(p []byte) (int, error) {
	switch {
	case d.isEnded:
	case d.encoding == "":
		_, _ = d.output.Write(p)
	case d.compressedPipe != nil:
		_, _ = d.compressedPipe.Write(p) // fails after the decompressor has stopped
	case len(d.deferred)+len(p) > maxDeferredSize:
		d.startDecompressor()
		_, _ = d.compressedPipe.Write(p)
	default:
		d.deferBytes(p)
	}
	return len(p), nil
}

func (d *Decoder) deferBytes(p []byte) {
	for len(d.deferred)+len(p) > cap(d.deferred) {
		if d.deferred, d.err = growBuffer(d.deferred, maxDeferredSize, &d.reservation); d.err != nil {
			d.isEnded = true
			d.releaseDeferred()
			return
		}
	}
	d.deferred = append(d.deferred, p...)
}

func (d *Decoder) releaseDeferred() {
	d.deferred = nil
	d.reservation.Release()
}

func (d *Decoder) startDecompressor() {
	r, w := io.Pipe()
	d.compressedPipe, d.decompressErr = w, make(chan error, 1)
	go func() {
		defer r.Close()
		d.decompressErr <- d.decompressStream(r, func() { w.CloseWithError(ErrMemoryBudgetExceeded) })
	}()
	_, _ = w.Write(d.deferred)
	d.releaseDeferred()
}

// decompressStream decompresses r to d.output, including the bytes that precede an error.
func (d *Decoder) decompressStream(r io.Reader, interrupt func()) error {
	reservation := memorybudget.Reservation{Account: d.account, Interrupt: interrupt}
	defer reservation.Release()
	decompressor, err := newDecompressor(r, d.encoding, &reservation)
	if err != nil {
		return err
	}
	defer decompressor.Close()
	if _, err = io.Copy(d.output, decompressor); err != nil && reservation.IsEvicted() {
		return ErrMemoryBudgetExceeded
	}
	return err
}

// End waits until all output has been written. It may be called more than once.
func (d *Decoder) End() {
	switch {
	case d.isEnded:
	case d.compressedPipe != nil:
		d.compressedPipe.Close()
		d.err = <-d.decompressErr
	case len(d.deferred) > 0:
		d.err = d.decompressStream(bytes.NewReader(d.deferred), nil)
		d.releaseDeferred()
	}
	d.isEnded = true
}

// isOutOfMemory reports whether the memory budget stopped the decoder. It is valid after End.
func (d *Decoder) isOutOfMemory() bool { return errors.Is(d.err, ErrMemoryBudgetExceeded) }
