package gateway

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"

	"github.com/weir/weir/internal/transport/upstream"
)

// statusClientClosed is logged, as in nginx, when a client disconnects before the response.
const statusClientClosed = 499

// The causes with which an exchange is aborted.
var (
	errClientDisconnected = errors.New("the client disconnected")
	errClientTimeout      = errors.New("the client timed out")
	errMalformedBody      = errors.New("malformed request body")
	errOutOfMemory        = errors.New("the memory budget is exhausted")
	errResponseTimeout    = &upstream.Error{Cause: upstream.CauseTimeout, Err: errors.New("no response within timeouts.response")}
)

// isDisconnect reports whether the read error err means that the peer disconnected, as
// opposed to a parse error or a timeout.
func isDisconnect(err error) bool {
	_, isNetworkError := errors.AsType[*net.OpError](err)
	return isNetworkError && !isDeadlineExceeded(err) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
}

// attributeError returns the cause of the forwarding error err: the exchange's abort cause,
// errClientDisconnected, errOutOfMemory or an *upstream.Error.
func (x *exchange) attributeError(err error) error {
	if err == nil {
		return nil
	}
	if x.ctx.Err() != nil {
		return context.Cause(x.ctx) // err is a consequence of the cancellation
	}
	if failure, ok := errors.AsType[*upstream.Error](err); ok {
		return failure
	}
	if errors.Is(err, errClientDisconnected) || errors.Is(err, errOutOfMemory) {
		return err
	}
	return &upstream.Error{Cause: upstream.CauseResponse, Err: err}
}

// classifyFailure returns the response status for the forwarding error err, and records
// an upstream failure. The client receives only the status, never the error text.
func (x *exchange) classifyFailure(err error) int {
	err = x.attributeError(err)
	failure, isUpstreamFailure := errors.AsType[*upstream.Error](err)
	switch {
	case errors.Is(err, errClientTimeout):
		return http.StatusRequestTimeout
	case errors.Is(err, errMalformedBody):
		return http.StatusBadRequest
	case errors.Is(err, errOutOfMemory):
		return http.StatusServiceUnavailable
	case !isUpstreamFailure:
		return statusClientClosed
	}
	if !upstream.IsUnreachable(err) { // the balancer has recorded connect and TLS failures
		x.gateway.recordFailure(x.target, failure)
	}
	if timeout, ok := errors.AsType[net.Error](err); failure.Cause == upstream.CauseTimeout || ok && timeout.Timeout() {
		return http.StatusGatewayTimeout
	}
	return http.StatusBadGateway
}

func (g *Gateway) recordFailure(target *upstream.Target, failure *upstream.Error) {
	g.failureCounts[failure.Cause].Add(1)
	// Parse errors quote the invalid input, which may contain a cookie.
	text, _, _ := strings.Cut(failure.Error(), `"`)
	g.log.Warn("upstream failed", "upstream", target.Name, "cause", failure.Cause.String(), "error", strings.TrimRight(text, ": "))
}
