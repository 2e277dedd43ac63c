package memstore

import (
	"time"

	"github.com/weir/weir/internal/limiter/algorithm"
	"github.com/weir/weir/store"
)

// This file records which counters have changed since they were last encoded.

// maxTransientLifetime is the maximum lifetime, in microseconds, of usage that is not
// marked. A crash loses such usage, which would have expired within that time.
const maxTransientLifetime = int64(time.Second / time.Microsecond)

// A KeyHash is a keyed 128-bit hash. It must not retain key.
type KeyHash func(key string) (hi, lo uint64)

// A changeSet holds the changes of a table that slot marks cannot represent.
type changeSet struct {
	// removedIDs are the freed counters whose last encoding may not have expired.
	removedIDs []slotID
	// overflowed is set if removedIDs was full.
	overflowed bool
	// checkpoints holds, for each long sliding log, the prefix that has been encoded.
	checkpoints map[slotID]algorithm.Checkpoint
}

// NewTracked returns an empty store whose counters can be encoded, and restored in a
// process that has the same hashKey. It cannot serve as a fallback: CopyUsage is not tracked.
func NewTracked(opts Options, hashKey KeyHash) *Store {
	m := New(opts)
	m.hashKey = hashKey
	for i := range m.shards {
		m.shards[i].changes = &changeSet{checkpoints: make(map[slotID]algorithm.Checkpoint)}
	}
	return m
}

func (m *Store) setCounterIDs(checks []store.Check) {
	var hi, lo uint64
	for i := range checks {
		c := &checks[i]
		if i == 0 || c.Key != checks[i-1].Key {
			hi, lo = m.hashKey(c.Key)
		}
		c.SetCounterID(slotID{hi ^ c.Rule.ID[0], uint32(lo ^ c.Rule.ID[1])}.toCounterID())
	}
}

// toCounterID derives the bits that select the shard from id, so that a counter can be
// restored into any number of shards.
func (id slotID) toCounterID() store.CounterID {
	return store.CounterID{Hi: id.hi, Lo: id.hi>>32<<32 | uint64(id.lo)}
}

func isLongLived(usage store.State) bool { return usage.Expires-usage.At > maxTransientLifetime }

// markCharges marks the long-lived counters that checks have charged. It needs no lock.
func (m *Store) markCharges(checks []store.Check) {
	for i := range checks {
		if c := &checks[i]; c.Charged && isLongLived(c.Usage) {
			m.getShard(c).array.Load().markChanged(getSlotID(c))
		}
	}
}

// markRefunds marks the counters whose usage checks have lowered, even if the remaining
// usage is transient, since their last encoding may expire later. It requires their shards'
// locks.
func (m *Store) markRefunds(checks []store.Check) {
	for i := range checks {
		c := &checks[i]
		if refund, _ := c.Amounts(); refund > 0 || c.Mode == store.Clear {
			m.getShard(c).array.Load().markChanged(getSlotID(c))
		}
	}
}

// markChanged marks id's slot, and any other of its cluster with the same tag. It reads
// only tags, so it needs no lock. If it misses a slot that is being moved, moveSlot marks it.
func (array *slotArray) markChanged(id slotID) {
	if array == nil {
		return
	}
	i := array.startIndex(id)
	for tag := array.getTag(i); tag != 0; tag = array.getTag(i) {
		if tag == id.tag() {
			array.setMark(i)
		}
		i = array.nextIndex(i)
	}
}

func (array *slotArray) setMark(i int) {
	if word, bit := &array.marks[i>>5], uint32(1)<<(i&31); word.Load()&bit == 0 { // a load leaves the cache line shared
		word.Or(bit)
	}
}

// takeMark clears the mark of slot i, and reports whether it was set.
func (array *slotArray) takeMark(i int) bool {
	bit := uint32(1) << (i & 31)
	if array.marks == nil || array.marks[i>>5].Load()&bit == 0 {
		return false
	}
	array.marks[i>>5].And(^bit)
	return true
}

// recordRemoval records that id's slot is being freed. mayBeLive is set if its last
// encoding may not have expired: the slot is evicted, or has a mark.
func (t *table) recordRemoval(id slotID, mayBeLive bool) {
	delete(t.changes.checkpoints, id)
	switch {
	case !mayBeLive:
	case len(t.changes.removedIDs) < max(t.maxKeys, minShardKeys):
		t.changes.removedIDs = append(t.changes.removedIDs, id)
	default:
		t.changes.overflowed = true
	}
}
