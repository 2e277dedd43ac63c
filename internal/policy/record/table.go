package record

import (
	"container/list"
	"sync"
	"sync/atomic"
	"time"
)

// entryOverheadBytes estimates the memory of an entry, its list element and its map node.
const entryOverheadBytes = 256

// An entry is the result of the last call for a value. A later call replaces the entry.
type entry struct {
	value  string
	record Record
	// updatedAt is when the call ended. If hasFailed is set, record is from an earlier call.
	updatedAt time.Duration
	hasFailed bool

	refresh      atomic.Pointer[call] // the call that will replace the entry, if one has started
	isReferenced atomic.Bool
	element      *list.Element
}

func (e *entry) estimateBytes() int64 {
	return int64(entryOverheadBytes + len(e.value) + len(e.record))
}

// A table is a map of entries with second-chance (CLOCK) eviction. findEntry takes no
// lock; the other methods require Cache.mu.
type table struct {
	entries       sync.Map // from string to *entry
	evictionQueue list.List
	usedBytes     int64
}

func (t *table) findEntry(value string) *entry {
	found, ok := t.entries.Load(value)
	if !ok {
		return nil
	}
	e := found.(*entry)
	if !e.isReferenced.Load() { // an unconditional store would make readers contend for the cache line
		e.isReferenced.Store(true)
	}
	return e
}

// storeEntry adds or replaces e, and then evicts other entries until the table fits in maxBytes.
func (t *table) storeEntry(e *entry, maxBytes int64) {
	if previous, replaced := t.entries.Swap(e.value, e); replaced {
		t.unlinkEntry(previous.(*entry))
		e.isReferenced.Store(true)
	}
	t.usedBytes += e.estimateBytes()
	// secondChances ends the loop even if readers keep referencing every entry.
	for secondChances := t.evictionQueue.Len(); t.usedBytes > maxBytes && t.evictionQueue.Len() > 0; secondChances-- {
		if oldest := t.evictionQueue.Front().Value.(*entry); oldest.isReferenced.Swap(false) && secondChances > 0 {
			t.evictionQueue.MoveToBack(oldest.element)
		} else {
			t.deleteEntry(oldest.value)
		}
	}
	e.element = t.evictionQueue.PushBack(e)
}

func (t *table) deleteEntry(value string) {
	if previous, found := t.entries.LoadAndDelete(value); found {
		t.unlinkEntry(previous.(*entry))
	}
}

func (t *table) unlinkEntry(e *entry) {
	t.evictionQueue.Remove(e.element)
	t.usedBytes -= e.estimateBytes()
}
