package weir

import (
	"errors"

	"github.com/weir/weir/store"
)

type (
	// A Decision is the result of a request. [store.Decision] documents its fields.
	Decision = store.Decision
	// A Check requests Cost units of a Rule for a Key, in [Limiter.Decide].
	Check = store.Check
	// A Rule is a [Limit] that has been validated and compiled for use in a [Check].
	Rule = store.Rule
	// A Store holds usage. [NewMemoryStore] and package redisstore provide one.
	Store = store.Store
	// FailurePolicy selects how a limit is decided while its store is failing.
	FailurePolicy = store.FailurePolicy
)

const (
	// FailLocal is the default. It enforces the limit within this process, and writes
	// the admitted usage to the store after the store recovers.
	FailLocal = store.FailLocal
	// FailOpen admits every request.
	FailOpen = store.FailOpen
	// FailClosed makes decisions fail with [ErrUnavailable].
	FailClosed = store.FailClosed
)

var (
	// ErrNever is returned by [Limiter.Wait] if the rate is 0 or the cost exceeds the
	// capacity.
	ErrNever = errors.New("weir: the cost exceeds the limit's capacity")
	// ErrUnavailable is returned for a [FailClosed] limit, and by [Limiter.Reset],
	// while the store is failing.
	ErrUnavailable = store.ErrUnavailable
	// ErrOverloaded is returned when the store is healthy and its queue is full.
	// Nothing was charged.
	ErrOverloaded = store.ErrOverloaded
	// ErrClosed is returned after the store has been closed.
	ErrClosed = store.ErrClosed
)
