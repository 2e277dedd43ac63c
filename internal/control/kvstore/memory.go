package kvstore

import (
	"context"
	"crypto/rand"
	"strconv"
	"strings"
	"sync"
	"time"
)

// Memory is a [Store] for nodes in one process. The zero value is an empty store.
type Memory struct {
	mu     sync.Mutex
	tables map[string]*memoryTable
}

// A memoryTable's cursor is its id followed by its writeCount.
type memoryTable struct {
	id         string // random, so that the cursor of another Memory is not accepted
	writeCount int64
	byteCount  int
	records    map[string]memoryRecord
}

type memoryRecord struct {
	Record
	writeIndex int64
}

func (r *Record) getSize() int { return len(r.Name) + len(r.Value) }

// getTable returns the table with the given name, creating it if absent. The caller must hold m.mu.
func (m *Memory) getTable(name string) *memoryTable {
	if m.tables == nil {
		m.tables = make(map[string]*memoryTable)
	}
	if m.tables[name] == nil {
		m.tables[name] = &memoryTable{id: rand.Text(), records: make(map[string]memoryRecord)}
	}
	return m.tables[name]
}

// Put implements [Store].
func (m *Memory) Put(_ context.Context, table string, r Record) (bool, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	t := m.getTable(table)
	if previous := t.records[r.Name]; previous.Revision >= r.Revision && previous.ExpiresAt.After(time.Now()) {
		return false, nil
	}
	if !t.canStore(&r) {
		if t.deleteExpired(); !t.canStore(&r) {
			return false, ErrTableFull
		}
	}
	previous := t.records[r.Name]
	t.byteCount += r.getSize() - previous.getSize()
	t.writeCount++
	t.records[r.Name] = memoryRecord{r, t.writeCount}
	return true, nil
}

func (t *memoryTable) canStore(r *Record) bool {
	previous, exists := t.records[r.Name]
	return (exists || len(t.records) < MaxRecords) && t.byteCount+r.getSize()-previous.getSize() <= MaxBytes
}

func (t *memoryTable) deleteExpired() {
	now := time.Now()
	for name, r := range t.records {
		if !r.ExpiresAt.After(now) {
			t.byteCount -= r.getSize()
			delete(t.records, name)
		}
	}
}

// Read implements [Store]. It returns all changes in one page.
func (m *Memory) Read(_ context.Context, table, cursor string) (Page, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	t := m.getTable(table)
	page := Page{Cursor: t.id + strconv.FormatInt(t.writeCount, 10), Restarted: !strings.HasPrefix(cursor, t.id)}
	if page.Cursor == cursor {
		return page, nil
	}
	var readCount int64
	if !page.Restarted {
		readCount, _ = strconv.ParseInt(cursor[len(t.id):], 10, 64)
	}
	t.deleteExpired()
	for _, r := range t.records {
		if r.writeIndex > readCount {
			page.Records = append(page.Records, r.Record)
		}
	}
	return page, nil
}
