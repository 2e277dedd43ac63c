package upstream

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/limiter/clock"
)

const (
	// A server is ejected after maxConsecutiveFailures failures, or one connect or TLS failure.
	maxConsecutiveFailures = 5
	// An ejection lasts minEjection, doubled for each recent ejection up to maxEjection.
	minEjection = 2 * time.Second
	maxEjection = 30 * time.Second
)

// An outcome is the result of one attempt, for health tracking.
type outcome int

const (
	outcomeInconclusive outcome = iota
	outcomeSuccess
	outcomeFailure
	outcomeUnreachable
)

// health is the load and the ejection state of a server. Once its ejection has expired,
// a server receives one trial request, whose outcome restores it or ejects it again.
// A success on a server without failures takes no lock.
type health struct {
	outstandingCount atomic.Int64  // requests that await a response head
	successCount     atomic.Uint64 // wraps; only compared for equality

	// These fields are written with healthMu held.
	failureCount  atomic.Int32  // consecutive failures
	ejectionCount atomic.Uint64 // identifies the requests sent before the last ejection
	isEjected     atomic.Bool
	isUnreachable atomic.Bool  // the ejection is for a connect or TLS failure
	nextTrialAt   atomic.Int64 // process uptime in nanoseconds

	healthMu         sync.Mutex
	ejectionDuration time.Duration
	restoredAt       time.Duration // process uptime
}

// isAvailable reports whether h is not ejected, or is due for a trial.
func (h *health) isAvailable(now time.Duration) bool {
	return !h.isEjected.Load() || int64(now) >= h.nextTrialAt.Load()
}

// tryStartTrial reports whether the caller's request is the trial. A trial that never
// completes delays the next trial by maxEjection.
func (h *health) tryStartTrial(now time.Duration) bool {
	h.healthMu.Lock()
	defer h.healthMu.Unlock()
	isDue := h.isEjected.Load() && h.isAvailable(now)
	if isDue {
		h.nextTrialAt.Store(int64(now + maxEjection))
	}
	return isDue
}

// recordOutcome updates the ejection state with result, the outcome of attempt a.
func (s *Server) recordOutcome(a *attempt, result outcome) {
	if result == outcomeSuccess {
		if s.successCount.Add(1); s.failureCount.Load() == 0 && !s.isEjected.Load() {
			return
		}
	}
	s.healthMu.Lock()
	defer s.healthMu.Unlock()
	isEjected := s.isEjected.Load()
	switch {
	case a.ejectionCount != s.ejectionCount.Load(): // sent before the last ejection
	case result == outcomeSuccess:
		s.restoreLocked()
	case isEjected && !a.isTrial: // sent because every server is ejected
	case result == outcomeInconclusive:
		if isEjected {
			s.nextTrialAt.Store(int64(clock.GetUptime() + minEjection))
		}
	case isEjected, result == outcomeUnreachable, s.failureCount.Add(1) >= maxConsecutiveFailures:
		s.ejectLocked(result == outcomeUnreachable)
	}
}

func (s *Server) ejectLocked(isUnreachable bool) {
	now := clock.GetUptime()
	if !s.isEjected.Load() && now-s.restoredAt > maxEjection {
		s.ejectionDuration = 0
	}
	s.ejectionDuration = min(max(2*s.ejectionDuration, minEjection), maxEjection)
	s.nextTrialAt.Store(int64(now + s.ejectionDuration))
	s.ejectionCount.Add(1)
	s.isUnreachable.Store(isUnreachable)
	if !s.isEjected.Swap(true) {
		s.log.Warn("upstream ejected", "upstream", s.Name)
	}
}

func (s *Server) restoreLocked() {
	s.failureCount.Store(0)
	s.isUnreachable.Store(false)
	if s.isEjected.Swap(false) {
		s.restoredAt = clock.GetUptime()
		s.log.Info("upstream restored", "upstream", s.Name)
	}
}

// RecordConnected records that a connection to s was obtained. That ends only an ejection for a
// connect or TLS failure, since a hung server accepts connections too.
func (s *Server) RecordConnected() {
	if !s.isUnreachable.Load() {
		return
	}
	s.healthMu.Lock()
	defer s.healthMu.Unlock()
	if s.isUnreachable.Load() {
		s.restoreLocked()
	}
}
