package upstream

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/weir/weir/internal/limiter/clock"
)

// minDisconnectFailureDelay is the minimum wait after which a client disconnect counts as a failure of
// the server.
const minDisconnectFailureDelay = 100 * time.Millisecond

// A Target is one upstream URL of a [Balancer]. Its exported fields never change, and
// may be read after [Balancer.TryTargets] has returned.
type Target struct {
	*Server
	Host     string // for the Host field: the URL's host as configured, or localhost for a Unix socket
	BasePath string // the URL's escaped path, without a trailing slash

	attempt attempt
}

// An attempt is the state of one request to one of several targets.
type attempt struct {
	isOutstanding bool
	isTrial       bool
	startTime     time.Duration // process uptime
	// The server's counters at startTime.
	ejectionCount, successCount uint64
}

func (t *Target) startAttempt(now time.Duration, isTrial bool) {
	t.outstandingCount.Add(1)
	t.attempt = attempt{
		isOutstanding: true, isTrial: isTrial, startTime: now,
		ejectionCount: t.ejectionCount.Load(), successCount: t.successCount.Load(),
	}
}

// finishAttempt records result, unless the attempt's outcome is already recorded.
func (t *Target) finishAttempt(result outcome) {
	if t.attempt.isOutstanding {
		t.attempt.isOutstanding = false
		t.recordOutcome(&t.attempt, result)
		t.outstandingCount.Add(-1)
	}
}

// RecordResponse records the status of the final response head, or 101. The request is
// then no longer outstanding, so a long-lived stream does not count as load. It must be
// called before the send function that received t returns.
func (t *Target) RecordResponse(status int) {
	switch status {
	case http.StatusInternalServerError, http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		t.finishAttempt(outcomeFailure)
	default:
		t.finishAttempt(outcomeSuccess)
	}
}

// classifyError returns the outcome of an attempt that ended with err before a response head.
func (t *Target) classifyError(ctx context.Context, err error) outcome {
	failure, isUpstreamFailure := errors.AsType[*Error](err)
	isTimeout := isUpstreamFailure && failure.Cause == CauseTimeout
	if isUpstreamFailure && !isTimeout && ctx.Err() == nil {
		if IsUnreachable(err) {
			return outcomeUnreachable
		}
		return outcomeFailure
	}
	// The server did not respond before Weir's timeout or the client's timeout. If it responded to
	// another request meanwhile, this request was slow and the server is not hung.
	if t.successCount.Load() == t.attempt.successCount && (isTimeout || clock.GetUptime()-t.attempt.startTime >= minDisconnectFailureDelay) {
		return outcomeFailure
	}
	return outcomeInconclusive
}
