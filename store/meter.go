package store

import (
	"context"
	"errors"
)

const (
	// MeterKeyLength is the length of the part of a metered check's Key that identifies
	// its counter. The rest of the Key is the name under which the meter is listed.
	MeterKeyLength = 22
	// MaxMeterNameLength is the maximum length of that name, in bytes.
	MaxMeterNameLength = 1024
	// NoQuota is the [Meter.Quota] of an unlimited key.
	NoQuota = -1
)

// A Meter describes a rule whose counters record a limit's usage in one period, for
// billing. Such a rule is a fixed window that outlasts the period and refuses nothing.
// Its JSON encoding is a stored format.
type Meter struct {
	Limit string `json:"limit"`
	// The period is [Start, End), and the one after it is [End, NextEnd).
	Start   int64 `json:"start"`
	End     int64 `json:"end"`
	NextEnd int64 `json:"next_end"`
	// Quota is the limit's capacity in the period, or NoQuota. It does not identify the
	// counter: a store keeps that of the latest charge.
	Quota int64 `json:"quota"`
	// IsUnlisted is set for a meter that serves only a limit's thresholds. A store holds it as
	// an ordinary counter, which expires soon after its period.
	IsUnlisted bool `json:"unlisted,omitzero"`
}

// IsListed reports whether m is a meter that a store must index. m may be nil.
func (m *Meter) IsListed() bool { return m != nil && !m.IsUnlisted }

// CounterKey returns the part of c.Key that selects the counter and its partition.
func (c *Check) CounterKey() string {
	if c.Rule.Meter != nil {
		return c.Key[:MeterKeyLength]
	}
	return c.Key
}

// MeterName returns the rest of the Key of a check whose rule has a Meter.
func (c *Check) MeterName() string { return c.Key[MeterKeyLength:] }

// A MeterQuery selects meters of one limit.
type MeterQuery struct {
	Limit string
	// Key, unless it is empty, is the only [Check.CounterKey] to select.
	Key string
	// At selects each key's period that contains it or, if Previous is set, the period
	// before that one.
	At       int64
	Previous bool
	// Cursor is empty, or the NextCursor of a page for the same query.
	Cursor string
}

// Selects reports whether m's period is one that q selects.
func (q *MeterQuery) Selects(m *Meter) bool {
	if q.Previous {
		return m.End <= q.At && q.At < m.NextEnd
	}
	return m.Start <= q.At && q.At < m.End
}

// A MeterReading is one key's usage in one period.
type MeterReading struct {
	Meter
	Name string
	Used int64
}

// A MeterPage is a part of a listing, in no particular order.
type MeterPage struct {
	// Readings may be empty even if another page follows.
	Readings []MeterReading
	// NextCursor is empty on the last page.
	NextCursor string
}

// A MeterLister is a [Store] that indexes a meter in the atomic step that creates it.
type MeterLister interface {
	// ListMeters returns a page of the selected meters that have usage. The pages have each
	// meter at most once, and include every meter that existed before the first was read.
	ListMeters(ctx context.Context, query MeterQuery) (MeterPage, error)
}

// ErrInvalidCursor is returned for a [MeterQuery.Cursor] that the store cannot continue from.
var ErrInvalidCursor = errors.New("the cursor is malformed or has expired; start again without one")
