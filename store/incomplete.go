package store

// An Outcome is the final state of a call that returned an [IncompleteError].
type Outcome uint8

const (
	// OutcomePending means that the outcome is not known yet.
	OutcomePending Outcome = iota
	// OutcomeApplied means that the store applied the checks.
	OutcomeApplied
	// OutcomeNotApplied means that the store did not apply the checks, and never will.
	OutcomeNotApplied
	// OutcomeUnknown means that the outcome cannot be determined.
	OutcomeUnknown
)

// An IncompleteError is returned by [Store.Decide] for a call that the store may
// have applied, or may still apply, and whose outcome it can report later.
type IncompleteError struct {
	// Err is the cause of the early return: a store failure, or the context's error.
	Err error
	// Resolve returns the call's outcome without blocking. checks must equal the checks
	// passed to Decide; for OutcomeApplied, Resolve sets their results. Once the store is
	// reachable or closed, the outcome does not stay OutcomePending.
	Resolve func(checks []Check) Outcome
	// EncodeReceipt, unless it is nil, returns the argument of [CallResumer.ResumeCall].
	EncodeReceipt func() string
}

// A CallResumer is a [Store] that can determine the outcome of an earlier process's call.
type CallResumer interface {
	// ResumeCall returns the error of the call that has receipt. Its Resolve sets no results.
	ResumeCall(receipt string) *IncompleteError
}

func (e *IncompleteError) Error() string { return e.Err.Error() }
func (e *IncompleteError) Unwrap() error { return e.Err }
