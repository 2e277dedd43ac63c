package gateway

import (
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/weir/weir/internal/transport/http1"
	"github.com/weir/weir/internal/transport/httpheader"
	"github.com/weir/weir/internal/transport/rawconn"
	"github.com/weir/weir/internal/transport/upstream"
	"github.com/weir/weir/internal/zerocopy"
)

// This file forwards an exchange over a pooled HTTP/1.1 connection.

// maxInterimResponses bounds the 1xx responses that may precede the final response.
const maxInterimResponses = 32

var (
	errNoResponse              = errors.New("the connection was closed without a response")
	errMalformedHead           = errors.New("malformed response head")
	errTooManyInterimResponses = errors.New("too many interim responses")
	errUnrequestedUpgrade      = errors.New("switched to a protocol that the request's Upgrade field does not list")
)

// sendOverPool forwards the request to x.target. If a pooled connection closes without a
// response, it retries once on a new connection, provided that the method is safe and the
// body is in memory.
func (x *exchange) sendOverPool() error {
	isBodyInMemory := x.body.bufferIfReceived()
	retryable := isBodyInMemory && x.isSafeMethod()
	if upstreamConn := x.target.GetIdleConn(retryable); upstreamConn != nil {
		// The server may close an idle connection concurrently with its reuse.
		err := x.roundTrip(upstreamConn, isBodyInMemory)
		if !retryable || !errors.Is(err, errNoResponse) || x.ctx.Err() != nil {
			return err
		}
	}
	upstreamConn, err := x.target.DialConn(x.ctx)
	if err != nil {
		return err
	}
	return x.roundTrip(upstreamConn, isBodyInMemory)
}

// roundTrip sends the request and relays the response over upstreamConn, and then pools
// or closes it. If isBodyInMemory is set, the body is sent with the head; otherwise it is
// streamed while the response is read.
func (x *exchange) roundTrip(upstreamConn *upstream.Conn, isBodyInMemory bool) error {
	x.forwarded, upstreamConn.RequestSent, upstreamConn.ResponseReceived = true, false, false
	x.target.RecordConnected()
	x.watchdog.resetTimer()
	x.attachUpstream(upstreamConn)
	defer x.finishRoundTrip(upstreamConn, isBodyInMemory)

	if x.bufferRequestHead(upstreamConn); isBodyInMemory {
		x.armResponseTimeout()
		x.startDisconnectWatch(disconnectWatchDelay)
		var trailers httpheader.List
		if x.isChunked {
			trailers = x.body.Trailers()
		} else if x.upstreamWriter.CanSendAtOnce(len(x.body.buffered)) {
			rawconn.ExpectReply(upstreamConn.Stream)
		}
		// A write failure is reported by the read of the response.
		upstreamConn.RequestSent = x.upstreamWriter.SendBody(x.body.buffered, true, trailers) == nil
	} else {
		x.admission.StopTiming() // until the client has sent the body
		x.startBackgroundRead(0, func(x *exchange) {
			upstreamConn.RequestSent = x.uploadBody(&x.upstreamWriter)
			x.client.watchDisconnect()
		})
	}

	status, options, err := x.readFinalHead(upstreamConn)
	if err != nil {
		return err
	}
	if isBodyInMemory {
		x.body.releaseBuffer()
	}
	switch {
	case status == http.StatusSwitchingProtocols && !options.listsUpgrade:
		return errUnrequestedUpgrade
	case status == http.StatusSwitchingProtocols:
		return x.client.runTunnel(upstreamConn, options.upgrade)
	case status == http.StatusUpgradeRequired && options.upgrade != "" && !x.isHTTP2: // RFC 9110, section 15.5.22
		x.responseHeader.Add("Connection", "Upgrade")
		x.responseHeader.Add("Upgrade", options.upgrade)
	}
	length := upstreamConn.Body.Remaining()
	response := upstreamResponse{status: status, reason: zerocopy.String(upstreamConn.Head.StatusMessage()), body: &upstreamConn.Body, hasKnownLength: length >= 0, sizeHint: length}
	if length < 0 {
		response.sizeHint = int64(upstreamConn.Reader.Buffered())
	}
	err = x.relayResponse(response, x.client)
	upstreamConn.ResponseReceived = err == nil
	return err
}

func (x *exchange) finishRoundTrip(upstreamConn *upstream.Conn, isBodyInMemory bool) {
	if isBodyInMemory {
		x.abortBackgroundRead()
	} else {
		_ = upstreamConn.Socket.SetWriteDeadline(expiredDeadline)
		x.abortBackgroundRead()
		_ = upstreamConn.Socket.SetWriteDeadline(time.Time{})
	}
	x.watchdog.stopTimer()
	if x.upstreamWriter.Dst = nil; x.detachUpstream() && upstreamConn.IsReusable() {
		x.target.PutIdleConn(upstreamConn)
	} else {
		upstreamConn.Close()
	}
}

func (x *exchange) bufferRequestHead(upstreamConn *upstream.Conn) {
	header := x.header // x.header keeps its length, because the request may be retried
	if x.hopOptions.upgrade != "" {
		header.Add("Connection", "Upgrade")
		header.Add("Upgrade", x.hopOptions.upgrade)
	}
	basePath, path := x.getUpstreamPath()
	line := http1.RequestLine{Method: x.method, BasePath: basePath, Path: path, QuerySuffix: x.querySuffix}
	x.upstreamWriter.Dst = upstreamConn.Stream
	x.upstreamWriter.BufferRequestHead(line, x.getUpstreamHost(), header, x.isChunked)
}

// readFinalHead relays interim responses. It stores the final response's
// header in x.responseHeader, and prepares upstreamConn.Body to read its body.
func (x *exchange) readFinalHead(upstreamConn *upstream.Conn) (status int, options hopOptions, err error) {
	defer x.watchdog.stopTimer()
	if _, err := upstreamConn.Reader.Peek(1); err != nil {
		return 0, hopOptions{}, fmt.Errorf("%w: %w", errNoResponse, err)
	}
	for range maxInterimResponses {
		if err := upstreamConn.Reader.ReadHead(&upstreamConn.Head); err != nil {
			return 0, hopOptions{}, err
		}
		x.responseHeader = x.responseHeader[:0]
		for name, value := range upstreamConn.Head.All() {
			if http1.IsValidFieldName(zerocopy.String(name)) {
				x.responseHeader.Add(zerocopy.String(name), zerocopy.String(value))
			}
		}
		status = upstreamConn.Head.StatusCode()
		options, ok := x.removeHopByHop(&x.responseHeader)
		switch {
		case !ok || status < http.StatusContinue:
			return 0, hopOptions{}, errMalformedHead
		case status >= http.StatusOK || status == http.StatusSwitchingProtocols:
			x.target.RecordResponse(status)
			length := int64(upstreamConn.Head.ContentLength())
			if upstreamConn.NeedsProbe = !x.hasResponseBody(status); upstreamConn.NeedsProbe {
				length = 0
			}
			upstreamConn.Body.Reset(upstreamConn.Reader.Reader, length)
			return status, options, nil
		}
		if err := x.client.sendInterim(status, x.responseHeader); err != nil {
			return 0, hopOptions{}, err
		}
	}
	return 0, hopOptions{}, errTooManyInterimResponses
}
