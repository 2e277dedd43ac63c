package policy

import (
	"errors"

	"github.com/weir/weir/internal/memorybudget"
	"github.com/weir/weir/internal/policy/body"
)

// errBodyDeferred is the error of a body attribute under [Input.DefersLargeBody].
var errBodyDeferred = errors.New("the body has not been read")

// MemoryAccount returns the result of the request's own MemoryAccount method, or nil if
// it has none.
func (e *Evaluation) MemoryAccount() *memorybudget.Account {
	if r, ok := e.input.Request.(interface{ MemoryAccount() *memorybudget.Account }); ok {
		return r.MemoryAccount()
	}
	return nil
}

// reserveBodyFields reserves memory for the copied body fields until Reset, because one
// field can be as large as the body.
func (e *Evaluation) reserveBodyFields() error {
	var size int64
	for _, field := range e.body.fields {
		size += int64(len(field.Text))
	}
	if e.body.reservation.Account = e.MemoryAccount(); e.body.reservation.Account != nil && !e.body.reservation.Grow(size) {
		e.body.fields = nil
		return body.ErrMemoryBudgetExceeded
	}
	return nil
}
