package engine

import (
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/record"
	"github.com/weir/weir/internal/transport/httpheader"
)

// ListRecordCacheStats returns the statistics of each attribute that has a lookup_url.
func (e *Engine) ListRecordCacheStats() []record.Stats {
	return e.current.Load().recordCaches.ListStats()
}

// IsLookupUnavailable reports whether the admission's error is [policy.ErrLookupUnavailable].
func (a *Admission) IsLookupUnavailable() bool {
	return a.outcome == Unavailable && a.Reason == policy.ErrLookupUnavailable.Message
}

// RequestHeaders returns the fields that replace the client's copies in the upstream's
// request; one whose value is empty is only removed. They are valid until Finish, and may
// be secrets, so there are none for a refusal or a dry run.
func (a *Admission) RequestHeaders() httpheader.List {
	if a.Status != 0 || a.dryRun {
		return nil
	}
	return a.evaluation.RequestHeaders
}
