package httpadapter

import (
	"encoding/base64"
	"encoding/binary"
	"io"
	"strings"

	"github.com/weir/weir/internal/policy/body"
	"github.com/weir/weir/internal/transport/httpheader"
)

// A gRPC-Web body is a sequence of frames: a flags byte, a 32-bit length and a payload.
const (
	framePrefixSize = 5
	flagCompressed  = 0x01
	flagTrailers    = 0x80
	// maxTrailerBytes bounds the part of a trailer frame that is searched for the status.
	maxTrailerBytes = 64 << 10
)

// A webStatusTap finds the status in the trailer frame of a gRPC-Web body. It buffers no message.
type webStatusTap struct {
	body.Decoder
	frames frameScanner
	// frameEncoding is the compression of a frame that has flagCompressed.
	frameEncoding string
}

func newWebStatusTap(h httpheader.Header, isText bool) *webStatusTap {
	t := &webStatusTap{frameEncoding: strings.Clone(h.Get("Grpc-Encoding"))}
	var output io.Writer = &t.frames
	if isText {
		output = &base64Decoder{output: output}
	}
	t.Decoder = body.NewDecoder(output, h.Get("Content-Encoding"))
	return t
}

// findStatus ends the tap, and returns the grpc-status of a complete trailer frame, or "".
func (t *webStatusTap) findStatus() string {
	t.End()
	if !t.frames.isInTrailers() || t.frames.remaining > 0 {
		return ""
	}
	trailers := t.frames.trailers
	if t.frames.prefix[0]&flagCompressed != 0 {
		var decompressed trailerBuffer
		decoder := body.NewDecoder(&decompressed, t.frameEncoding)
		_, _ = decoder.Write(trailers)
		decoder.End()
		trailers = decompressed
	}
	for line := range strings.Lines(string(trailers)) {
		isTruncated := len(trailers) == maxTrailerBytes && !strings.HasSuffix(line, "\n")
		if name, value, _ := strings.Cut(line, ":"); strings.EqualFold(name, grpcStatusField) && !isTruncated {
			return value
		}
	}
	return ""
}

// A trailerBuffer keeps the first maxTrailerBytes that are written to it.
type trailerBuffer []byte

func (b *trailerBuffer) Write(p []byte) (int, error) {
	n := min(len(p), maxTrailerBytes-len(*b))
	if *b = append(*b, p[:n]...); n < len(p) {
		return n, io.ErrShortWrite
	}
	return n, nil
}

// A frameScanner skips message frames, and keeps the first trailer frame.
type frameScanner struct {
	prefix       [framePrefixSize]byte
	prefixLength int
	remaining    int64 // unread payload bytes of the current frame
	trailers     trailerBuffer
}

func (s *frameScanner) isInTrailers() bool {
	return s.prefixLength == framePrefixSize && s.prefix[0]&flagTrailers != 0
}

func (s *frameScanner) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		if s.prefixLength < framePrefixSize {
			n := copy(s.prefix[s.prefixLength:], rest)
			s.prefixLength, rest = s.prefixLength+n, rest[n:]
			s.remaining = int64(binary.BigEndian.Uint32(s.prefix[1:]))
			continue
		}
		n := min(s.remaining, int64(len(rest)))
		if s.remaining -= n; s.isInTrailers() {
			_, _ = s.trailers.Write(rest[:n]) // bytes beyond maxTrailerBytes are dropped
			break
		}
		if rest = rest[n:]; s.remaining == 0 {
			s.prefixLength = 0
		}
	}
	return len(p), nil
}

// A base64Decoder decodes application/grpc-web-text. Servers pad each flush, and
// [base64.NewDecoder] rejects padding inside a stream.
type base64Decoder struct {
	output        io.Writer
	quantum       [4]byte
	quantumLength int
	decoded       [3]byte
	err           error // sticky, because the frame offset is unknown after an error
}

func (d *base64Decoder) Write(p []byte) (int, error) {
	for i := 0; i < len(p) && d.err == nil; i++ {
		if p[i] == '\r' || p[i] == '\n' {
			continue
		}
		d.quantum[d.quantumLength] = p[i]
		if d.quantumLength = (d.quantumLength + 1) % len(d.quantum); d.quantumLength == 0 {
			var n int
			n, d.err = base64.StdEncoding.Decode(d.decoded[:], d.quantum[:])
			_, _ = d.output.Write(d.decoded[:n]) // a frameScanner never fails
		}
	}
	return len(p), d.err
}
