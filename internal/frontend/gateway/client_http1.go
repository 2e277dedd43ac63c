package gateway

import (
	"bytes"
	"io"
	"net/http"
	"time"

	"github.com/valyala/fasthttp"

	"github.com/weir/weir/internal/transport/http1"
	"github.com/weir/weir/internal/transport/httpheader"
	"github.com/weir/weir/internal/zerocopy"
)

const (
	// maxDiscardBytes is the largest unforwarded request body that is read and discarded to
	// keep its connection alive.
	maxDiscardBytes = 64 << 10
	// largeHeadCost is the memory of a head above http1.BufferSize: the reader's buffer, and
	// fasthttp's raw and parsed copies.
	largeHeadCost = 3 * http1.MaxHeadBytes
	// A parsed head of up to maxRetainedHeadSize keeps its buffers for the next request.
	maxRetainedHeadSize = 4 << 10
)

// http1Client is the [clientTransport] of an HTTP/1.x connection.
//
// It does not use fasthttp.Server, which writes a response only after the handler
// returns, sends 100 Continue before the handler runs, and does not expose the
// connection's reader. A proxy must relay interim responses, respond during an upload
// and detect a client disconnect.
type http1Client struct {
	exchange
	head      fasthttp.RequestHeader
	input     http1.Body
	writer    http1.Writer
	keepAlive bool
	// hasLargeHead is set while largeHeadCost is reserved, and isOutOfMemory if the reservation
	// failed.
	hasLargeHead, isOutOfMemory bool
}

func (c *clientConn) serveHTTP1() {
	h := &http1Client{writer: http1.Writer{Dst: c.stream}}
	h.init(c, h, &h.input, c.cancellation)
	defer h.watchdog.close()
	h.input.RequireCRLF, c.reader.AllowGrowth = true, h.reserveLargeHead
	h.head.DisableNormalizing()
	for {
		h.keepAlive = false
		err := c.reader.ReadHead(&h.head)
		if err == nil || !isDisconnect(err) {
			h.serveRequest(h.parseRequest(err))
		}
		if !h.keepAlive || h.ctx.Err() != nil || !h.discardBody() {
			c.lingerAndDiscard(maxUploadLinger)
			return
		}
		if h.shrinkBuffers(); !h.waitForRequest() {
			return
		}
	}
}

func (h *http1Client) reserveLargeHead() bool {
	h.hasLargeHead = h.hasLargeHead || h.conn.account.Reserve(largeHeadCost)
	h.isOutOfMemory = !h.hasLargeHead
	return h.hasLargeHead
}

// shrinkBuffers frees the buffers that were enlarged for the last request's head.
func (h *http1Client) shrinkBuffers() {
	if len(h.head.RawHeaders())+len(h.head.RequestURI()) > maxRetainedHeadSize {
		h.head, h.request = fasthttp.RequestHeader{}, request{peer: h.peer}
		h.head.DisableNormalizing()
	}
	if h.conn.reader.Resize(http1.BufferSize); h.hasLargeHead && h.conn.reader.Size() == http1.BufferSize {
		h.conn.account.Release(largeHeadCost)
		h.hasLargeHead = false
	}
}

// waitForRequest waits for the first byte of the next request. It returns false if the
// connection is closed or its idle timeout expires.
func (h *http1Client) waitForRequest() bool {
	reader := &h.conn.reader
	if reader.Buffered() == 0 {
		h.conn.state.Store(connIdle)
		h.conn.setReadTimeout(h.gateway.settings.IdleTimeout)
		if _, err := reader.Peek(1); err != nil || !h.conn.state.CompareAndSwap(connIdle, connActive) {
			return false
		}
	}
	// A head is usually received in one read, and then needs no header timeout.
	if !bytes.Contains(bytes.TrimLeft(reader.PeekBuffered(), "\r\n"), []byte("\r\n\r\n")) {
		h.conn.setReadTimeout(h.gateway.settings.HeaderTimeout)
	}
	return true
}

// parseRequest populates h.request from h.head; readErr is the result of reading that
// head. It returns 0, or the status to send before closing the connection.
func (h *http1Client) parseRequest(readErr error) int {
	h.method, h.host, h.path, h.querySuffix, h.protocol = "", "", "", "", ""
	switch {
	case readErr == nil:
	case h.isOutOfMemory:
		return http.StatusServiceUnavailable
	case http1.IsHeadTooLarge(readErr):
		return http.StatusRequestHeaderFieldsTooLarge
	case isDeadlineExceeded(readErr):
		return http.StatusRequestTimeout
	default:
		return http.StatusBadRequest
	}
	h.method, h.host, h.protocol = zerocopy.String(h.head.Method()), zerocopy.String(h.head.Host()), zerocopy.String(h.head.Protocol())
	if h.contentLength = int64(h.head.ContentLength()); h.contentLength == http1.LengthUntilClose {
		h.contentLength = 0 // a request without framing fields has no body
	}
	h.isChunked = h.contentLength == http1.LengthChunked
	switch {
	case !h.head.IsHTTP11() && h.protocol != "HTTP/1.0":
		return http.StatusHTTPVersionNotSupported
	case !h.collectHeader():
		return http.StatusBadRequest
	case h.conn.overLimit:
		return http.StatusServiceUnavailable
	}
	h.input.Reset(h.conn.reader.Reader, h.contentLength)
	h.body.expectsContinue = h.head.IsHTTP11() && h.hasExpectContinue()
	status := h.validateRequest(zerocopy.String(h.head.RequestURI()))
	if h.keepAlive = status == 0 && !h.head.ConnectionClose(); !h.head.IsHTTP11() {
		h.hopOptions.upgrade = ""
	}
	return status
}

// collectHeader copies the fields, except Host, to h.header in their original order and
// case; fasthttp's other accessors merge some fields and rewrite cookies. It reports
// whether all names are valid and the framing is unambiguous.
func (h *http1Client) collectHeader() bool {
	hasTransferEncoding, ok := http1.CheckFraming(h.head.RawHeaders())
	if !ok || hasTransferEncoding && h.contentLength != http1.LengthChunked {
		return false
	}
	for name, value := range h.head.AllInOrder() {
		f := httpheader.Field{Name: zerocopy.String(name), Value: zerocopy.String(value)}
		if !http1.IsValidFieldName(f.Name) {
			return false
		}
		if !f.Is("Host") {
			h.header = append(h.header, f)
		}
	}
	return true
}

// canDiscardBody reports whether at most maxDiscardBytes of the body are unread. It may
// be called during a background read.
func (h *http1Client) canDiscardBody() bool {
	if h.input.IsComplete() {
		// fasthttp is lenient about where a trailer section ends.
		return len(h.input.Trailers()) == 0
	}
	return !h.isChunked && h.contentLength <= maxDiscardBytes && !h.body.expectsContinue
}

// discardBody consumes the unread request body, so that it is not parsed as the next request.
func (h *http1Client) discardBody() bool {
	if h.input.IsComplete() {
		return true
	}
	h.conn.setReadTimeout(h.gateway.settings.HeaderTimeout)
	_, err := io.CopyN(io.Discard, h.conn.reader, h.input.Remaining())
	return err == nil
}

func (h *http1Client) startResponse(status int, reason string, header *httpheader.List, hasKnownLength bool) {
	isChunked := !hasKnownLength && h.head.IsHTTP11()
	h.keepAlive = h.keepAlive && (hasKnownLength || isChunked) && h.canDiscardBody() && h.ctx.Err() == nil && !h.gateway.draining.Load()
	switch {
	case !h.keepAlive:
		header.Add("Connection", "close")
	case !h.head.IsHTTP11():
		header.Add("Connection", "keep-alive")
	}
	h.writer.BufferResponseHead(status, reason, *header, isChunked)
}

func (h *http1Client) SendBody(data []byte, isLast bool, trailers httpheader.List) error {
	return h.writer.SendBody(data, isLast, trailers)
}

func (h *http1Client) sendInterim(status int, header httpheader.List) error {
	if !h.head.IsHTTP11() {
		return nil
	}
	h.writer.BufferResponseHead(status, http.StatusText(status), header, false)
	if h.writer.SendBody(nil, true, nil) != nil {
		return errClientDisconnected
	}
	return nil
}

// prepareBody does nothing: an HTTP/1.1 upstream sends 100 Continue itself.
func (*http1Client) prepareBody() error { return nil }

func (h *http1Client) abortResponse() { h.keepAlive = false }

func (h *http1Client) setReadInterrupted(interrupted bool) {
	var deadline time.Time
	if interrupted {
		deadline = expiredDeadline
	}
	_ = h.conn.socket.SetReadDeadline(deadline)
}

// watchDisconnect only peeks, so it returns once pipelined input fills the read buffer.
// The wait may be long, so it shrinks the buffer to http1.MinBufferSize while the input fits.
func (h *http1Client) watchDisconnect() {
	reader := &h.conn.reader
	defer reader.Resize(http1.BufferSize)
	for reader.Resize(http1.MinBufferSize); reader.Buffered() < http1.BufferSize; {
		if reader.Buffered() == reader.Size() {
			reader.Resize(http1.BufferSize)
		}
		if _, err := reader.Peek(reader.Buffered() + 1); err != nil {
			if !isDeadlineExceeded(err) {
				h.abortExchange(errClientDisconnected)
			}
			return
		}
	}
}
