package gateway

import (
	"context"
	"io"
	"net/http"
	"strconv"
	"time"

	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/frontend/grpcstatus"
	"github.com/weir/weir/internal/frontend/httpadapter"
	"github.com/weir/weir/internal/memorybudget"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/transport/bodycopy"
	"github.com/weir/weir/internal/transport/http1"
	"github.com/weir/weir/internal/transport/httpheader"
	"github.com/weir/weir/internal/transport/upstream"
	"github.com/weir/weir/internal/zerocopy"
)

// A clientTransport carries an exchange to and from its client: an HTTP/1.1 connection or
// an HTTP/2 stream. It is independent of limits and upstreams.
type clientTransport interface {
	// startResponse buffers the head of the final response until SendBody, and may add
	// connection-specific fields to header. hasKnownLength means that status and header
	// already delimit the body.
	startResponse(status int, reason string, header *httpheader.List, hasKnownLength bool)
	bodycopy.Sink
	// prepareBody is called before an admitted request is forwarded.
	prepareBody() error
	// sendInterim sends a 1xx response.
	sendInterim(status int, header httpheader.List) error
	// abortResponse signals to the client that the response is absent or truncated.
	abortResponse()
	// setReadInterrupted sets whether reads of the request fail instead of waiting. It may be
	// called from any goroutine.
	setReadInterrupted(interrupted bool)
	// watchDisconnect aborts the exchange if the client disconnects before reads are
	// interrupted. It returns immediately if the transport detects disconnects itself.
	watchDisconnect()
	// runTunnel relays a 101 response that selected protocol, and the bytes that follow it.
	runTunnel(upstreamConn *upstream.Conn, protocol string) error
}

// An exchange admits a request, forwards it, relays the response and settles the charges.
// Its transport populates request, and reuses the exchange for consecutive requests.
type exchange struct {
	request
	*cancellation
	gateway        *Gateway
	conn           *clientConn
	client         clientTransport
	protocol       string
	body           requestBody
	backgroundRead backgroundRead
	watchdog       watchdog // armed until the response head is received

	responseHeader httpheader.List // the header of the response being written
	upstreamWriter http1.Writer
	forwardedFor   []byte // holds the value of X-Forwarded-For
	lengthBuffer   []byte // holds the Content-Length value of a local response

	admission *engine.Admission
	observer  httpadapter.Observer // valid if admission is not nil
	tap       io.Writer            // receives the response body, if a limit reads it
	// unobservedLength is the number of response body bytes not yet passed to ObserveBody, or
	// negative if the body's length is unknown.
	unobservedLength int64
	target           *upstream.Target // the current or most recent attempt's target
	// forwarded is set once the request may have reached an upstream.
	forwarded bool
	startTime time.Time // set only for the access log
	status    int       // the status of the final response; 0 until its head is written
	bytesSent int64     // response body bytes
}

func (x *exchange) init(conn *clientConn, client clientTransport, body clientBody, cancellation *cancellation) {
	x.gateway, x.conn, x.client, x.cancellation, x.peer = conn.gateway, conn, client, cancellation, conn.peer
	x.body.exchange, x.body.source, x.body.reservation.Account = x, body, conn.account
	x.watchdog.onTimeout = func(cause error) {
		x.abortExchange(cause)
		client.setReadInterrupted(true)
	}
}

// MemoryAccount returns the account that is charged for the body bytes that the engine
// buffers.
func (x *exchange) MemoryAccount() *memorybudget.Account { return x.conn.account }

// serveRequest responds to the request. rejectionStatus is 0 unless the transport has
// found the request invalid.
func (x *exchange) serveRequest(rejectionStatus int) {
	x.admission, x.target, x.forwarded, x.status, x.bytesSent = nil, nil, false, 0, 0
	if x.gateway.accessLog != nil {
		x.startTime = time.Now()
	}
	defer x.finishRequest()
	if rejectionStatus != 0 {
		x.sendLocalResponse(rejectionStatus, httpadapter.FormatStatusBody(rejectionStatus))
		return
	}
	x.admission = x.gateway.engine.DecideInput(engine.WithoutCancelIfActive(x.ctx), policy.Input{Request: x, ServesUsage: true})
	if x.admission.MustWait() {
		x.waitForAdmission()
	}
	x.observer = httpadapter.NewObserver(x.admission, &x.header)
	x.conn.setRefused(x.admission.RefusedBy != "")
	switch {
	case x.ctx.Err() != nil: // the client disconnected, or timed out while the engine read the body
		x.sendFailure(x.ctx.Err())
	case x.admission.Status != 0:
		x.sendLocalResponse(x.admission.Status, x.admission.Body)
	case x.admission.IsUsageRequest():
		x.sendUsage()
	case x.admission.Route == nil || len(x.admission.Route.Upstreams) == 0:
		x.sendLocalStatus(http.StatusNotFound)
	case !x.decrementMaxForwards():
		x.sendLocalStatus(x.getFinalRecipientStatus())
	default:
		if err := x.forwardRequest(); err != nil {
			x.sendFailure(err)
		}
	}
}

func (x *exchange) finishRequest() {
	x.logAccess()
	if x.admission != nil {
		x.observer.Finish()
	}
	x.tap = nil
	x.body.releaseBuffer()
	x.header, x.responseHeader = x.header.Reset(), x.responseHeader.Reset()
	if cap(x.forwardedFor) > http1.MinBufferSize {
		x.forwardedFor = nil
	}
}

// waitForAdmission returns when the request has left its queue or delay, or its client has
// disconnected.
func (x *exchange) waitForAdmission() {
	ctx := x.ctx
	if timeout, ok := grpcstatus.ParseTimeout(x.header.Get("Grpc-Timeout")); ok {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	x.startDisconnectWatch(0)
	defer x.abortBackgroundRead()
	x.admission.Wait(ctx)
}

// sendUsage answers an admitted request for the policy's usage_path.
func (x *exchange) sendUsage() {
	x.admission.StopTiming()
	x.admission.ReportUsage(x.ctx)
	x.sendLocalResponse(x.admission.Status, x.admission.Body)
}

// forwardRequest sends an admitted request to each of the route's upstreams until one is
// reachable, and relays its response.
func (x *exchange) forwardRequest() error {
	if err := x.client.prepareBody(); err != nil {
		return err
	}
	x.prepareUpstreamHeader()
	return x.gateway.balancers.getBalancer(x.admission.Route).TryTargets(x.ctx, func(target *upstream.Target) (err error) {
		if x.target = target; x.usesNetHTTP() {
			err = x.sendOverNetHTTP()
		} else {
			err = x.sendOverPool()
		}
		return x.attributeError(err)
	})
}

// usesNetHTTP reports whether the upstream connection is HTTP/2, or may negotiate it.
func (x *exchange) usesNetHTTP() bool {
	return x.target.Scheme == "h2c" || x.isHTTP2 && (x.target.Scheme == "https" || x.isGRPC())
}

func (x *exchange) getLocalRequest() httpadapter.LocalRequest {
	return httpadapter.LocalRequest{Method: x.method, Query: x.Query(), Header: &x.header, IsHTTP2: x.isHTTP2}
}

func (x *exchange) isGRPC() bool { return x.getLocalRequest().IsGRPC() }

// getUpstreamHost returns the Host value to send to x.target.
func (x *exchange) getUpstreamHost() string {
	if x.admission.Route.RewriteHost || x.host == "" {
		return x.target.Host
	}
	return x.host
}

// getUpstreamPath returns the path to send to x.target, in two parts to avoid an allocation.
func (x *exchange) getUpstreamPath() (basePath, path string) {
	return x.target.BasePath, x.admission.Route.ForwardPath(x.path)
}

// An upstreamResponse is a final response whose header is in exchange.responseHeader.
type upstreamResponse struct {
	status int
	reason string
	body   bodycopy.Source
	// hasKnownLength means that status and the header delimit the body.
	hasKnownLength bool
	// sizeHint is the body's length if hasKnownLength is set, and otherwise an estimate.
	sizeHint int64
}

// relayResponse sends res to sink, which is the client or wraps it, and settles the
// admission before the last bytes.
func (x *exchange) relayResponse(res upstreamResponse, sink bodycopy.Sink) error {
	x.tap = x.observer.ObserveHead(res.status, &x.responseHeader)
	x.admission.WriteHeadersNoCopy(&x.responseHeader)
	if !x.hasResponseBody(res.status) && (res.status == http.StatusNoContent || x.isHTTP2 && x.method != http.MethodHead) {
		x.responseHeader.Del("Content-Length") // an HTTP/2 client may treat it as a truncated body
	}
	x.startResponse(res.status, res.reason, res.hasKnownLength)
	if x.unobservedLength = -1; res.hasKnownLength {
		x.unobservedLength = res.sizeHint
	}
	var readErr, writeErr error
	x.bytesSent, readErr, writeErr = bodycopy.Copy(sink, res.body, bodycopy.Options{Account: x.conn.account, SizeHint: res.sizeHint, Observer: x})
	switch {
	case writeErr != nil:
		return errClientDisconnected
	case readErr != nil:
		return &upstream.Error{Cause: upstream.CauseBody, Err: readErr}
	}
	return nil
}

// ObserveBody implements [bodycopy.Observer].
func (x *exchange) ObserveBody(data []byte) {
	if x.tap != nil {
		_, _ = x.tap.Write(data) // a tap never fails
	}
	// Settle at the last body byte: the client can then send its next request, even if an HTTP/2
	// upstream ends its stream later.
	if x.unobservedLength -= int64(len(data)); x.unobservedLength == 0 && !x.observer.AwaitsStatus() {
		x.tap = nil
		x.observer.Settle(nil)
	}
}

// ObserveEnd implements [bodycopy.Observer].
func (x *exchange) ObserveEnd(trailers httpheader.List) {
	if x.observer.AwaitsStatus() {
		x.observer.Settle(new(trailers))
	} else {
		x.observer.Settle(nil)
	}
}

func (x *exchange) startResponse(status int, reason string, hasKnownLength bool) {
	if x.status = status; x.responseHeader.Get("Date") == "" {
		x.responseHeader.Add("Date", http1.FormatDate())
	}
	x.client.startResponse(status, reason, &x.responseHeader, hasKnownLength)
}

// sendLocalResponse sends a response that the gateway generated.
func (x *exchange) sendLocalResponse(status int, body []byte) {
	x.responseHeader = x.responseHeader[:0]
	if x.admission != nil {
		x.admission.WriteHeadersNoCopy(&x.responseHeader)
	}
	local := httpadapter.LocalResponse{Status: status, Body: body, Admission: x.admission, Policy: x.gateway.engine.Policy()}
	wireStatus, body := local.Format(x.getLocalRequest(), &x.responseHeader)
	if wireStatus != http.StatusNoContent && !x.isGRPC() {
		x.lengthBuffer = strconv.AppendInt(x.lengthBuffer[:0], int64(len(body)), 10)
		x.responseHeader.Set("Content-Length", zerocopy.String(x.lengthBuffer))
	}
	if !x.hasResponseBody(wireStatus) {
		body = nil
	}
	x.startResponse(wireStatus, http.StatusText(wireStatus), true)
	x.status, x.bytesSent = status, int64(len(body)) // the access log has the HTTP status of an RPC error
	if x.client.SendBody(body, true, nil) != nil {
		x.client.abortResponse()
	}
}

// sendLocalStatus settles an admitted request that has no upstream response, and responds.
func (x *exchange) sendLocalStatus(status int) {
	x.settleFailure(status)
	x.sendLocalResponse(status, httpadapter.FormatStatusBody(status))
}

func (x *exchange) sendFailure(err error) {
	switch status := x.classifyFailure(err); {
	case x.status != 0:
		x.client.abortResponse()
	case status == statusClientClosed:
		x.settleFailure(status)
		x.status = status
		x.client.abortResponse()
	default:
		x.sendLocalStatus(status)
	}
}

// settleFailure reports to the admission that the gateway generated status instead of
// an upstream. A status that the client can cause is reported as 0, so that a limit's "count"
// does not evaluate it; otherwise a client could obtain a refund by aborting its request.
func (x *exchange) settleFailure(status int) {
	if status != http.StatusNotFound && status < http.StatusBadGateway {
		status = 0
	}
	x.admission.ObserveFailure(status, x.forwarded)
}

// PeerPort returns the connection's remote port; see [policy.Request].
func (x *exchange) PeerPort() uint16 { return x.conn.peerPort }
