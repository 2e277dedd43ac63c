package gateway

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"sync"

	"github.com/weir/weir/internal/transport/http1"
	"github.com/weir/weir/internal/transport/httpheader"
	"github.com/weir/weir/internal/transport/upstream"
)

// This file forwards an exchange through net/http, to an upstream that may use HTTP/2.

const (
	// upstreamWindow is the number of response bytes that net/http buffers while the client does
	// not read.
	upstreamWindow = 512 << 10
	// netHTTPStreamCost estimates net/http's memory for a request: a stack and a body buffer.
	netHTTPStreamCost = 24 << 10
)

type netHTTPTransports struct {
	negotiated *upstream.RotatingTransport // TLS, with HTTP/2 if ALPN selects it
	h2c        *upstream.RotatingTransport
}

func newNetHTTPTransports(dialer *upstream.Dialer) netHTTPTransports {
	newTransport := func(protocols *http.Protocols) *upstream.RotatingTransport {
		return upstream.NewRotatingTransport((&http.Transport{
			DialContext: func(ctx context.Context, _, addr string) (net.Conn, error) { return dialer.DialTCP(ctx, addr) },
			DialTLSContext: func(ctx context.Context, _, addr string) (net.Conn, error) {
				c, err := dialer.DialTLS(ctx, addr, "h2", "http/1.1")
				if err != nil {
					return nil, err
				}
				return c, nil
			},
			Protocols:              protocols,
			HTTP2:                  &http.HTTP2Config{MaxReceiveBufferPerStream: upstreamWindow},
			DisableCompression:     true,
			MaxIdleConnsPerHost:    upstream.MaxIdleConns,
			MaxResponseHeaderBytes: http1.MaxHeadBytes,
		}).Clone)
	}
	var alpnProtocols, h2c http.Protocols
	alpnProtocols.SetHTTP1(true)
	alpnProtocols.SetHTTP2(true)
	h2c.SetUnencryptedHTTP2(true)
	return netHTTPTransports{newTransport(&alpnProtocols), newTransport(&h2c)}
}

func (t netHTTPTransports) closeIdleConns() {
	t.negotiated.CloseIdleConnections()
	t.h2c.CloseIdleConnections()
}

// sendOverNetHTTP forwards the request to x.target, and relays the response.
func (x *exchange) sendOverNetHTTP() error {
	if !x.conn.account.Reserve(netHTTPStreamCost) {
		return errOutOfMemory
	}
	defer x.conn.account.Release(netHTTPStreamCost)
	if err := x.sendContinue(); err != nil {
		return err
	}
	if x.watchdog.resetTimer(); x.isGRPC() {
		x.watchdog.stopTimer() // a gRPC call may be idle for hours, and has its own deadline
	}
	defer x.watchdog.stopTimer()
	defer x.abortBackgroundRead()

	req := x.buildNetHTTPRequest()
	if x.body.bufferIfReceived() {
		if req.ContentLength != 0 {
			req.Body = io.NopCloser(bytes.NewReader(bytes.Clone(x.body.buffered)))
			setTrailerValues(req.Trailer, x.body.Trailers())
		}
		x.startDisconnectWatch(disconnectWatchDelay)
	} else {
		body, bodyWriter := io.Pipe()
		defer body.Close()
		req.Body = body
		trailer := req.Trailer
		x.admission.StopTiming() // until the client has sent the body
		x.startBackgroundRead(0, func(x *exchange) {
			x.pipeBody(pipeSink{bodyWriter, trailer})
			x.client.watchDisconnect()
		})
	}

	res, err := x.sendNetHTTPRequest(req)
	if x.forwarded = x.forwarded || !upstream.IsUnreachable(err); err != nil {
		return err
	}
	defer res.Body.Close()
	x.watchdog.stopTimer()
	x.target.RecordResponse(res.StatusCode)
	return x.relayNetHTTPResponse(res)
}

// sendNetHTTPRequest returns the final response to req, after relaying interim responses.
func (x *exchange) sendNetHTTPRequest(req *http.Request) (*http.Response, error) {
	// net/http calls the hooks from its own goroutines, and a hook may still be running when a
	// cancelled round trip returns.
	var state struct {
		sync.Mutex
		hasReturned bool
	}
	defer func() {
		state.Lock()
		defer state.Unlock()
		state.hasReturned = true
	}()
	ctx := httptrace.WithClientTrace(x.ctx, &httptrace.ClientTrace{
		GotConn: func(httptrace.GotConnInfo) {
			x.target.RecordConnected()
			x.armResponseTimeout()
		},
		Got1xxResponse: func(status int, header textproto.MIMEHeader) error {
			state.Lock()
			defer state.Unlock()
			fields := appendHeader(nil, http.Header(header))
			if _, ok := x.removeHopByHop(&fields); !ok || state.hasReturned {
				return errMalformedHead
			}
			return x.client.sendInterim(status, fields)
		},
	})
	if x.target.Scheme == "https" {
		return x.gateway.transports.negotiated.RoundTrip(req.WithContext(ctx))
	}
	return x.gateway.transports.h2c.RoundTrip(req.WithContext(ctx))
}

func (x *exchange) relayNetHTTPResponse(res *http.Response) error {
	if res.StatusCode < http.StatusOK {
		return errUnrequestedUpgrade
	}
	x.responseHeader = appendHeader(x.responseHeader[:0], res.Header)
	if _, ok := x.removeHopByHop(&x.responseHeader); !ok {
		return errMalformedHead
	}
	body := &netHTTPBody{response: res, isEmpty: !x.hasResponseBody(res.StatusCode)}
	response := upstreamResponse{status: res.StatusCode, reason: http.StatusText(res.StatusCode), body: body, hasKnownLength: true, sizeHint: res.ContentLength}
	if !body.isEmpty && (len(res.Trailer) > 0 || res.ContentLength < 0 || x.responseHeader.Get("Content-Length") == "") {
		response.hasKnownLength = false // trailers require chunked encoding
		x.responseHeader.Del("Content-Length")
	}
	for name := range res.Trailer {
		x.responseHeader.Add("Trailer", name)
	}
	if res.ProtoMajor == 2 {
		return x.relayResponse(response, windowReservingSink{x})
	}
	return x.relayResponse(response, x.client)
}

func appendHeader(fields httpheader.List, header http.Header) httpheader.List {
	for name, values := range header {
		for _, value := range values {
			fields.Add(name, value)
		}
	}
	return fields
}

// A pipeSink passes a request body to net/http.
type pipeSink struct {
	*io.PipeWriter
	declaredTrailers http.Header
}

func (s pipeSink) SendBody(data []byte, isLast bool, trailers httpheader.List) error {
	err := writerSink{s.PipeWriter}.SendBody(data, isLast, nil)
	if err == nil && isLast {
		setTrailerValues(s.declaredTrailers, trailers)
		err = s.Close()
	}
	return err
}

func (x *exchange) pipeBody(sink pipeSink) {
	// An empty write blocks until the first read. Until then the dial may fail, and the
	// body must remain unread for the next upstream.
	if _, err := sink.Write(nil); err == nil && !x.uploadBody(sink) {
		sink.CloseWithError(errClientDisconnected)
	}
}

// A windowReservingSink sends a response to the client. While SendBody blocks, net/http may
// buffer upstreamWindow bytes.
type windowReservingSink struct{ exchange *exchange }

func (s windowReservingSink) SendBody(data []byte, isLast bool, trailers httpheader.List) error {
	if account := s.exchange.conn.account; !isLast {
		if !account.Reserve(upstreamWindow) {
			return errOutOfMemory
		}
		defer account.Release(upstreamWindow)
	}
	return s.exchange.client.SendBody(data, isLast, trailers)
}

// netHTTPBody adapts the body of a net/http response.
type netHTTPBody struct {
	response *http.Response
	// isEmpty is set if the status has no body. Go's HTTP/2 client would treat a
	// Content-Length in a 304 response as a truncated body.
	isEmpty bool
}

func (b *netHTTPBody) IsReady() bool             { return b.isEmpty || b.response.ContentLength == 0 }
func (b *netHTTPBody) Trailers() httpheader.List { return appendHeader(nil, b.response.Trailer) }

func (b *netHTTPBody) Read(p []byte) (int, error) {
	if b.isEmpty {
		return 0, io.EOF
	}
	return b.response.Body.Read(p)
}
