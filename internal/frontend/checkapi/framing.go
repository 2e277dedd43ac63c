package checkapi

import (
	"bufio"
	"bytes"
	"fmt"
	"net"

	"github.com/valyala/fasthttp"

	"github.com/weir/weir/internal/transport/http1"
)

// hasAmbiguousFraming reports whether a downstream proxy could have found the end of
// the request at a different offset than fasthttp did: the header section fails
// [http1.CheckFraming], or the trailer section has a bare LF.
func hasAmbiguousFraming(c *fasthttp.RequestCtx) bool {
	hasTransferEncoding, ok := http1.CheckFraming(c.Request.Header.RawHeaders())
	if !ok {
		return true
	}
	if !hasTransferEncoding {
		return false
	}
	conn, ok := c.Conn().(*trailerScanningConn)
	return !ok || conn.state == foundBareLF
}

// normalizeRequest applies two fixes that fasthttp added after version 1.81. It returns
// false if the request target has a fragment, and it removes the trailers, which Peek would
// return as if they were header fields.
func normalizeRequest(h *fasthttp.RequestHeader) bool {
	if bytes.IndexByte(h.RequestURI(), '#') >= 0 {
		return false
	}
	if len(h.PeekTrailerKeys()) == 0 {
		return true
	}
	// Del cannot remove a trailer and keep a header field of the same name.
	head := fmt.Appendf(nil, "%s %s %s\r\n%s", h.Method(), h.RequestURI(), h.Protocol(), h.RawHeaders())
	return h.Read(bufio.NewReaderSize(bytes.NewReader(head), len(head))) == nil
}

// trailerScanningListener wraps each accepted connection in a trailerScanningConn.
type trailerScanningListener struct{ net.Listener }

func (l trailerScanningListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &trailerScanningConn{Conn: conn}, nil
}

// A trailerScanningConn scans for a bare LF between a last-chunk line ("0") and the next
// empty line. fasthttp does not keep those bytes for its handler. No formatted JSON has such
// a line, so the scan need not parse the chunk sizes.
type trailerScanningConn struct {
	net.Conn
	state scanState
	// lineLength and lastByte describe the scanned part of the current line while state is inTrailer.
	lineLength int
	lastByte   byte
}

type scanState uint8

const (
	atLineStart scanState = iota
	inLeadingZeros
	inNonZeroLine
	inTrailer
	foundBareLF // terminal state
)

func (c *trailerScanningConn) Read(p []byte) (int, error) {
	size, err := c.Conn.Read(p)
	for input := p[:size]; len(input) > 0 && c.state != foundBareLF; input = input[1:] {
		if c.state == inNonZeroLine {
			end := bytes.IndexByte(input, '\n')
			if end < 0 {
				break
			}
			input = input[end:]
		}
		c.scanByte(input[0])
	}
	return size, err
}

func (c *trailerScanningConn) scanByte(b byte) {
	switch {
	case c.state == inTrailer && b != '\n':
		c.lineLength, c.lastByte = c.lineLength+1, b
	case c.state == inTrailer && c.lastByte != '\r':
		c.state = foundBareLF
	case c.state == inTrailer && c.lineLength > len("\r"):
		c.lineLength, c.lastByte = 0, b
	case b == '\n':
		c.state = atLineStart
	case b == '0':
		c.state = inLeadingZeros
	case c.state == inLeadingZeros && (b == '\r' || b == ';' || b == ' ' || b == '\t'):
		c.state, c.lineLength, c.lastByte = inTrailer, len("0")+1, b
	default:
		c.state = inNonZeroLine
	}
}
