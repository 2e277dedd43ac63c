// Package kvstore defines the key-value tables through which nodes share overrides, bans
// and heartbeats. Writes are last-writer-wins by revision, each record has an expiry on
// the nodes' system clocks, and a table's size is bounded. A read's cost is proportional
// to the changes since the previous read, and no rate-limit decision waits for a table.
package kvstore

import (
	"context"
	"fmt"
	"time"
)

// The bounds of one table. They apply even to a Redis that is out of memory.
const (
	MaxRecords = 30_000
	// MaxBytes bounds the total length of the names and values.
	MaxBytes = 64 << 20
)

// ErrTableFull is returned by [Store.Put] for a record that would exceed a bound.
var ErrTableFull = fmt.Errorf("the table is full; the maximum is %d records and %d MiB", MaxRecords, MaxBytes>>20)

// A Record is a named value. Of two records with the same Name, the one with the
// higher Revision wins.
type Record struct {
	// Name is not empty.
	Name string
	// Revision is from 1 to 2⁵³.
	Revision int64
	// ExpiresAt is the time from which the table treats the record as absent.
	ExpiresAt time.Time
	Value     []byte
}

// A Page is the result of one [Store.Read].
type Page struct {
	// Records are unexpired, and current as of the read.
	Records []Record
	// Cursor is the cursor argument of the next Store.Read.
	Cursor string
	// Restarted reports that the page is the first of the whole table, because the
	// cursor was "", was too old, or is from writes that the store has lost.
	Restarted bool
	// HasMore reports that the changes, or the whole table, continue on the next page.
	HasMore bool
}

// A Store holds tables of records. [Memory] and the Redis store implement it.
type Store interface {
	// Put writes r to table, unless the record named r.Name has a revision >= r.Revision.
	Put(ctx context.Context, table string, r Record) (stored bool, err error)
	// Read returns a page of the records written to table since the read that returned
	// cursor. A [Reader] calls it.
	Read(ctx context.Context, table, cursor string) (Page, error)
}
