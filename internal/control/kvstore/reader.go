package kvstore

import (
	"context"
	"fmt"
)

// maxPages bounds one read, which could otherwise restart indefinitely. A full table has
// fewer than 1,000 pages.
const maxPages = 4096

// A Reader reads the changes to one table incrementally. It is not safe for concurrent use.
type Reader struct {
	store  Store
	table  string
	cursor string
}

// NewReader returns a Reader of table with an empty cursor.
func NewReader(store Store, table string) *Reader { return &Reader{store: store, table: table} }

// ReadChanges returns, by name, the records written since the last call that succeeded.
// If isWholeTable is set, they are all the table's records: on the first call, and
// whenever the store cannot list the changes or may have lost records.
func (r *Reader) ReadChanges(ctx context.Context) (records map[string]Record, isWholeTable bool, err error) {
	cursor := r.cursor
	for range maxPages {
		page, err := r.store.Read(ctx, r.table, cursor)
		if err != nil {
			return nil, false, err
		}
		if page.Restarted {
			records, isWholeTable = nil, true
		}
		if records == nil && len(page.Records) > 0 {
			records = make(map[string]Record, len(page.Records))
		}
		for _, record := range page.Records {
			records[record.Name] = record
		}
		if cursor = page.Cursor; !page.HasMore {
			r.cursor = cursor
			return records, isWholeTable, nil
		}
	}
	return nil, false, fmt.Errorf("the table %q changes faster than it can be read: the read was incomplete after %d pages", r.table, maxPages)
}

// ReadAll returns all records of table, by name.
func ReadAll(ctx context.Context, store Store, table string) (map[string]Record, error) {
	records, _, err := NewReader(store, table).ReadChanges(ctx)
	return records, err
}
