package upstream

import "errors"

// A Cause classifies an upstream failure.
type Cause int

// The causes of an [Error].
const (
	CauseConnect  Cause = iota // the TCP or Unix connection failed
	CauseTLS                   // the TLS handshake failed
	CauseTimeout               // the response timeout expired
	CauseResponse              // the response head is missing or malformed
	CauseBody                  // the response body is truncated or malformed

	CauseCount // the number of causes
)

var causeNames = [CauseCount]string{"connect", "tls", "timeout", "response", "body"}

// String returns the label of c in metrics and logs.
func (c Cause) String() string { return causeNames[c] }

// An Error is a failure attributed to an upstream server.
type Error struct {
	Cause Cause
	Err   error
}

func (e *Error) Error() string { return e.Err.Error() }
func (e *Error) Unwrap() error { return e.Err }

// IsUnreachable reports whether err is a connect or TLS failure, in which case no byte
// of the request was sent.
func IsUnreachable(err error) bool {
	failure, ok := errors.AsType[*Error](err)
	return ok && (failure.Cause == CauseConnect || failure.Cause == CauseTLS)
}
