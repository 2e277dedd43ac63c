package gateway

import (
	"net/http"
	"strconv"

	"github.com/weir/weir/internal/transport/http2"
	"github.com/weir/weir/internal/transport/httpheader"
	"github.com/weir/weir/internal/transport/upstream"
)

// http2Client is the [clientTransport] of an HTTP/2 stream, and its [http2.Handler].
type http2Client struct {
	exchange
	stream *http2.Stream
	// pendingHead is the response head until SendBody sends it.
	pendingHead http2.Part
}

func (c *clientConn) serveHTTP2() {
	conn := http2.NewConn(c.stream, c.reader.Reader, http2.Options{
		IdleTimeout: c.gateway.settings.IdleTimeout, HeaderTimeout: c.gateway.settings.HeaderTimeout, Account: c.account,
		NewHandler: func(stream *http2.Stream) http2.Handler {
			h := &http2Client{stream: stream}
			h.init(c, h, stream, newCancellation())
			h.protocol, h.isHTTP2 = "HTTP/2.0", true
			return h
		},
	})
	c.http2.Store(conn)
	conn.Serve()
	c.lingerAndDiscard(lingerTimeout)
}

func (h *http2Client) ServeStream() (reusable bool) {
	defer func() { h.gateway.logPanic(recover()) }()
	if h.ctx.Err() == nil { // skip the decision if the stream was reset before its handler ran
		h.serveRequest(h.parseRequest())
	}
	return h.ctx.Err() == nil
}

func (h *http2Client) Abort() { h.abortExchange(errClientDisconnected) }
func (h *http2Client) Close() { h.watchdog.close() }

// parseRequest populates h.request from the stream. It returns 0, or the status to send.
func (h *http2Client) parseRequest() int {
	r := &h.stream.Request
	h.method, h.host, h.path, h.querySuffix, h.contentLength = r.Method, r.Authority, "", "", r.ContentLength
	h.header = append(h.header, r.Header...)
	switch {
	case r.IsTooLarge:
		return http.StatusRequestHeaderFieldsTooLarge
	case h.conn.overLimit:
		h.conn.http2.Load().Shutdown()
		return http.StatusServiceUnavailable
	}
	// Over HTTP/1.1, only a chunked body has trailers.
	h.isChunked = h.contentLength < 0 || h.contentLength > 0 && h.header.Get("Trailer") != ""
	if !h.isChunked && (r.HasContentLength || h.method == http.MethodPost || h.method == http.MethodPut || h.method == http.MethodPatch) {
		h.header.Add("Content-Length", strconv.FormatInt(h.contentLength, 10))
	}
	h.body.expectsContinue = h.hasExpectContinue()
	return h.validateRequest(r.Target)
}

// prepareBody sends 100 Continue if the client expects it, and waits for a body of up to
// maxSmallBodySize, which often arrives just after its head. The body's length is then
// verified, and the request is sent upstream in one write.
func (h *http2Client) prepareBody() error {
	if err := h.sendContinue(); err != nil || h.isChunked || h.contentLength == 0 || h.contentLength > maxSmallBodySize {
		return err
	}
	h.watchdog.resetTimer()
	h.armClientTimeout()
	defer h.watchdog.resetTimer()
	h.stream.SetReadInterrupted(false)
	h.admission.StopTiming()
	h.stream.WaitForBody()
	h.admission.StartTiming()
	return h.ctx.Err()
}

func (h *http2Client) startResponse(status int, _ string, header *httpheader.List, _ bool) {
	h.pendingHead = http2.Part{Status: status, Header: *header}
}

func (h *http2Client) SendBody(data []byte, isLast bool, trailers httpheader.List) error {
	part := h.pendingHead
	h.pendingHead, part.Data, part.IsLast, part.Trailers = http2.Part{}, data, isLast, trailers
	return h.stream.WritePart(&part)
}

func (h *http2Client) sendInterim(status int, header httpheader.List) error {
	if h.stream.WritePart(&http2.Part{Status: status, Header: header}) != nil {
		return errClientDisconnected
	}
	return nil
}

// abortResponse does nothing, since a stream that is still open is reset when its handler returns.
func (*http2Client) abortResponse() {}

func (h *http2Client) setReadInterrupted(interrupted bool) { h.stream.SetReadInterrupted(interrupted) }

func (*http2Client) watchDisconnect() {}

func (*http2Client) runTunnel(*upstream.Conn, string) error { return errUnrequestedUpgrade }
