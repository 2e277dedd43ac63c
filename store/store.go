// Package store is the contract between a limiter and the store that holds its
// usage. Only a program that implements or wraps a store needs to import it.
//
// A store holds one [State] for each pair of a [Rule] ID and a key, which is called
// a counter. It stores usage and never limits, so a changed rule applies immediately.
// Times are microseconds since the Unix epoch, on the store's clock, and the time
// of a counter never decreases.
package store

import (
	"context"
	"errors"
	"time"
)

// A Store holds usage. Its methods are safe for concurrent use.
type Store interface {
	// Decide applies the checks atomically, each according to its Mode, and sets
	// their CheckResults. The checks are on distinct counters of one partition.
	// Decide must not retain a Key after it returns.
	//
	// Any error other than ctx's, ErrOverloaded and ErrCrossSlot is a store failure.
	// An error wraps ErrNotApplied if no check can have been applied, and is an
	// [*IncompleteError] if the store can report the outcome later. After any other error
	// the limiter assumes that the checks were applied.
	Decide(ctx context.Context, checks []Check) error
	// Partition returns the ID of the partition that holds key, a [Check.CounterKey].
	Partition(key string) int
	// Err returns the error of a failing partition, or nil if all are healthy.
	Err() error
	// Now returns this process's estimate of the store's time.
	Now() time.Time
}

var (
	// ErrUnavailable is returned for a [FailClosed] rule, and for a reset, while
	// the store is failing.
	ErrUnavailable = errors.New("weir: the store is unavailable")
	// ErrOverloaded is returned when the store is healthy and its queue is full.
	// Nothing was charged.
	ErrOverloaded = errors.New("weir: too many decisions are waiting for the store")
	// ErrClosed is returned by a store that has been closed.
	ErrClosed = errors.New("weir: the store is closed")
	// ErrNotApplied is wrapped by a store failure that applied no check.
	ErrNotApplied = errors.New("not applied")
	// ErrFull is returned when a check would create a counter and the store has no
	// memory for one. Nothing was charged, and existing counters are still served.
	ErrFull = errors.New("weir: the store is out of memory")
	// ErrCrossSlot is returned when the checks cannot be applied in one atomic step,
	// as during a slot migration, and must be sent one at a time. Nothing was charged.
	ErrCrossSlot = errors.New("weir: the counters are not in one hash slot")
)
