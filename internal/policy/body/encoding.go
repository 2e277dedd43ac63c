package body

import (
	"bufio"
	"errors"
	"io"
	"strings"

	"github.com/klauspost/compress/flate"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zlib"
	"github.com/klauspost/compress/zstd"
	brrr "github.com/molecule-man/go-brrr"

	"github.com/weir/weir/internal/memorybudget"
)

// ErrUnknownEncoding is returned for an unsupported Content-Encoding.
var ErrUnknownEncoding = errors.New("the body's Content-Encoding is not one of gzip, deflate, br and zstd")

const (
	// maxZstdWindow is the maximum window size of the zstd content coding (RFC 9659).
	maxZstdWindow = 8 << 20

	// These are upper bounds on a decompressor's memory. Any frame of a zstd stream may
	// have the maximum window. brotliStateSize covers the Huffman tables, not the window.
	deflateMemorySize = 160 << 10
	zstdMemorySize    = maxZstdWindow + 4<<20
	brotliStateSize   = 3 << 20
)

// IsEncoded reports whether encoding is a Content-Encoding other than identity.
func IsEncoded(encoding string) bool {
	return encoding != "" && !strings.EqualFold(encoding, "identity")
}

// newDecompressor adds the decompressor's memory to reservation before it is allocated.
func newDecompressor(source io.Reader, encoding string, reservation *memorybudget.Reservation) (io.ReadCloser, error) {
	r := bufio.NewReader(source)
	header, _ := r.Peek(2) // the decompressor reports a truncated stream
	memorySize := int64(deflateMemorySize)
	var openReader func() (io.ReadCloser, error)
	switch strings.ToLower(encoding) {
	case "gzip", "x-gzip":
		openReader = func() (io.ReadCloser, error) { return gzip.NewReader(r) }
	case "deflate":
		// "deflate" specifies the zlib format, but many senders use raw DEFLATE.
		openReader = func() (io.ReadCloser, error) { return flate.NewReader(r), nil }
		if len(header) == 2 && header[0]&0x0f == 8 && (uint(header[0])<<8|uint(header[1]))%31 == 0 {
			openReader = func() (io.ReadCloser, error) { return zlib.NewReader(r) }
		}
	case "br":
		// The ring buffer is copied each time that it doubles.
		memorySize = brotliStateSize + 2*parseBrotliWindowSize(header)
		openReader = func() (io.ReadCloser, error) { return brrr.NewReader(r), nil }
	case "zstd":
		memorySize = zstdMemorySize
		openReader = func() (io.ReadCloser, error) { return newZstdReader(r) }
	default:
		return nil, ErrUnknownEncoding
	}
	if !reservation.Grow(memorySize) {
		return nil, ErrMemoryBudgetExceeded
	}
	return openReader()
}

func newZstdReader(r io.Reader) (io.ReadCloser, error) {
	decompressor, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow))
	if err != nil {
		return nil, err
	}
	return decompressor.IOReadCloser(), nil
}

// parseBrotliWindowSize decodes WBITS (RFC 7932, section 9.1). It rounds a window of under
// 128 KiB up to that size.
func parseBrotliWindowSize(header []byte) int64 {
	if len(header) == 0 || header[0]&1 == 0 {
		return 1 << 17
	}
	return 1 << (17 + header[0]>>1&7)
}
