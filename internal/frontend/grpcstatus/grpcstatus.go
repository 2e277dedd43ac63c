// Package grpcstatus maps between HTTP statuses and gRPC status codes, so that the proxy,
// the middleware and the interceptors use the same mapping. It does not import gRPC, which
// users of the middleware must not have to compile.
package grpcstatus

import (
	"net/http"
	"strconv"
	"strings"
	"time"
)

// A Code is a gRPC status code, as numbered in google/rpc/code.proto.
type Code uint32

const (
	codeOK Code = iota
	codeCancelled
	codeUnknown
	codeInvalidArgument
	codeDeadlineExceeded
	codeNotFound
	codeAlreadyExists
	codePermissionDenied
	codeResourceExhausted
	codeFailedPrecondition
	codeAborted
	codeOutOfRange
	codeUnimplemented
	codeInternal
	codeUnavailable
	_ // DATA_LOSS
	codeUnauthenticated
)

var connectNames = [...]string{
	"ok", "canceled", "unknown", "invalid_argument", "deadline_exceeded", "not_found", "already_exists", "permission_denied",
	"resource_exhausted", "failed_precondition", "aborted", "out_of_range", "unimplemented", "internal", "unavailable",
	"data_loss", "unauthenticated",
}

// statusClientClosed is nginx's status for a request that the client cancelled.
const statusClientClosed = 499

// ConnectName returns the name of c in the Connect protocol.
func (c Code) ConnectName() string {
	if c > codeUnauthenticated {
		c = codeUnknown
	}
	return connectNames[c]
}

// ParseCode parses a grpc-status value. An invalid value is UNKNOWN.
func ParseCode(text string) Code {
	code, err := strconv.ParseUint(strings.TrimSpace(text), 10, 32)
	if err != nil {
		return codeUnknown
	}
	return Code(code)
}

var timeoutUnits = map[byte]string{'H': "h", 'M': "m", 'S': "s", 'm': "ms", 'u': "us", 'n': "ns"}

// ParseTimeout parses a grpc-timeout value, such as "100m" for 100 ms.
func ParseTimeout(text string) (timeout time.Duration, ok bool) {
	if text == "" {
		return 0, false
	}
	timeout, err := time.ParseDuration(text[:len(text)-1] + timeoutUnits[text[len(text)-1]])
	return timeout, err == nil
}

// FromHTTP returns the code and message for a response that Weir generates. refusedBy is the
// name of the limit that refused the call, or empty for an error, whose message is reason.
func FromHTTP(status int, refusedBy, reason string) (code Code, message string) {
	switch {
	case refusedBy != "":
		return codeResourceExhausted, "rate limit exceeded: " + refusedBy
	case status == http.StatusBadRequest:
		return codeInvalidArgument, reason
	case status == http.StatusNotFound, status == http.StatusUnsupportedMediaType:
		return codeUnimplemented, reason
	case status == statusClientClosed:
		return codeCancelled, reason
	case status == http.StatusGatewayTimeout, status == http.StatusRequestTimeout:
		return codeDeadlineExceeded, reason
	case status == http.StatusInternalServerError, status == http.StatusNotImplemented:
		return codeInternal, reason
	case status > http.StatusInternalServerError:
		return codeUnavailable, reason
	}
	return codeResourceExhausted, reason
}

// ToHTTP returns the HTTP status that google/rpc/code.proto specifies for code.
func ToHTTP(code Code) int {
	switch code {
	case codeOK:
		return http.StatusOK
	case codeCancelled:
		return statusClientClosed
	case codeInvalidArgument, codeFailedPrecondition, codeOutOfRange:
		return http.StatusBadRequest
	case codeUnauthenticated:
		return http.StatusUnauthorized
	case codePermissionDenied:
		return http.StatusForbidden
	case codeNotFound:
		return http.StatusNotFound
	case codeAlreadyExists, codeAborted:
		return http.StatusConflict
	case codeResourceExhausted:
		return http.StatusTooManyRequests
	case codeUnimplemented:
		return http.StatusNotImplemented
	case codeUnavailable:
		return http.StatusServiceUnavailable
	case codeDeadlineExceeded:
		return http.StatusGatewayTimeout
	}
	return http.StatusInternalServerError
}
