// Package topk finds the most frequent keys of a stream in bounded memory.
//
// It implements the Misra-Gries heavy-hitters sketch, in shards. When a shard is full,
// an untracked key decrements every entry's weight, and entries that reach 0 are
// evicted. In a shard of k entries, a key with more than 1/k of the shard's events is
// therefore always tracked, regardless of the number of distinct keys.
package topk

import (
	"cmp"
	"slices"
	"sort"
	"sync"
)

const (
	shardCount = 4
	// retainedKeysPerShard is the number of a shard's most frequent keys that Rotate
	// carries into the next window.
	retainedKeysPerShard = 64
)

// A Sketch counts keys over the current window and the previous one. The zero value is
// an empty sketch. It is safe for concurrent use.
type Sketch struct {
	shards [shardCount]shard
}

type shard struct {
	mu        sync.Mutex
	saturated bool // decrementWeights has run in this window
	current   entrySet
	previous  entrySet // top keys of the previous window; an entry is emptied when it moves to current
}

// An Entry is a key with its display text and its count since it was last inserted.
// Count never exceeds the exact count, and is close to it for a frequent key.
type Entry struct {
	Key, Text string
	Count     uint64
}

// Add counts one occurrence of key, a 22-byte digest, in a sketch of about capacity
// entries. It calls formatKey once per inserted key to get its display text: on
// insertion, or on the second occurrence if the shard is saturated.
func (t *Sketch) Add(key string, capacity int, formatKey func() string) {
	var d digest
	s := t.selectShard(key, &d)
	s.mu.Lock()
	defer s.mu.Unlock()
	e := s.current.findEntry(&d)
	tracked := e != nil
	if !tracked {
		if len(s.current.entries) >= capacity/shardCount {
			s.decrementWeights()
			return
		}
		e = s.current.addEntry(&d)
		if previous := s.previous.findEntry(&d); previous != nil {
			*e, *previous = *previous, *e
		}
	}
	e.weight, e.count = min(e.weight+1, 1<<30), e.count+1
	if e.text == "" && (tracked || !s.saturated) {
		e.text = formatKey()
	}
}

func (t *Sketch) selectShard(key string, d *digest) *shard {
	copy(d[:], key)
	return &t.shards[(d[0]^d[1])%shardCount]
}

// decrementWeights subtracts 1 from every weight, and evicts the entries that reach 0.
// Each decrement cancels an increment by Add, so the amortized cost per Add is O(1).
func (s *shard) decrementWeights() {
	s.saturated = true
	entries := s.current.entries
	retainedEntries := entries[:0]
	for i := range entries {
		if entries[i].weight--; entries[i].weight > 0 {
			retainedEntries = append(retainedEntries, entries[i])
		}
	}
	if len(retainedEntries) < len(entries) {
		s.current.replaceEntries(retainedEntries)
	}
}

// Rotate discards the previous window, and starts a new one.
func (t *Sketch) Rotate() {
	for i := range t.shards {
		s := &t.shards[i]
		s.mu.Lock()
		var top ranking
		for _, e := range s.current.entries {
			top.insertEntry(&entry{key: e.key, previousCount: e.count, text: e.text}, retainedKeysPerShard)
		}
		s.current, s.previous, s.saturated = entrySet{}, entrySet{}, false
		s.previous.replaceEntries(top)
		s.mu.Unlock()
	}
}

// Count returns the count of key over both windows, or 0 if key is not tracked.
func (t *Sketch) Count(key string) uint64 {
	var d digest
	s := t.selectShard(key, &d)
	s.mu.Lock()
	defer s.mu.Unlock()
	if e := cmp.Or(s.current.findEntry(&d), s.previous.findEntry(&d)); e != nil {
		return e.totalCount()
	}
	return 0
}

// TopN returns the n most frequent keys, in descending order of count.
func (t *Sketch) TopN(n int) []Entry {
	var top ranking
	for i := range t.shards {
		s := &t.shards[i]
		s.mu.Lock()
		for _, entries := range [...][]entry{s.current.entries, s.previous.entries} {
			for i := range entries {
				top.insertEntry(&entries[i], n)
			}
		}
		s.mu.Unlock()
	}
	result := make([]Entry, len(top))
	for i, e := range top {
		result[i] = Entry{string(e.key[:]), e.text, e.totalCount()}
	}
	return result
}

// A ranking holds entries in descending order of total count.
type ranking []entry

// insertEntry adds a copy of e if it has display text and is among the n highest counts.
func (r *ranking) insertEntry(e *entry, n int) {
	if e.text == "" || len(*r) == n && e.totalCount() <= (*r)[n-1].totalCount() {
		return
	}
	retainedEntries := (*r)[:min(len(*r), n-1)]
	index := sort.Search(len(retainedEntries), func(i int) bool { return retainedEntries[i].totalCount() < e.totalCount() })
	*r = slices.Insert(retainedEntries, index, *e)
}
