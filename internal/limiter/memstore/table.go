package memstore

import (
	"cmp"
	"maps"
	"math"
	"sync/atomic"

	"github.com/weir/weir/internal/limiter/algorithm"
	"github.com/weir/weir/store"
)

// A table holds one shard's counters, with open addressing and linear probing. A map
// would take twice the memory and cannot shrink; a table that has just grown is
// over three quarters full.
//
// Its methods require the shard lock. Those that move slots lock each one, so the
// caller must hold no slot lock.
type table struct {
	array atomic.Pointer[slotArray] // nil while the table is empty
	_     [56]byte                  // keeps array, which every decision reads, on its own cache line

	keyCount, maxKeys int
	histories         map[slotID]*algorithm.History
	// earliestExpiry is a lower bound on the slots' expiry times, so that a sweep can
	// skip a table of long-lived counters.
	earliestExpiry int64
	changes        *changeSet // nil unless the store is from NewTracked
}

// A slotArray holds a table's slots. Probing reads the tags, which stay in the CPU cache.
type slotArray struct {
	tags  []atomic.Uint32 // a byte for each slot: 0 if it is free, else slotID.tag()
	slots []slot
	// marks has a bit for each slot, which is set if EncodeChanges must visit it. It is nil
	// unless the store is from NewTracked.
	marks []atomic.Uint32
}

const (
	minSlots = 16
	// An array of up to smallArraySlots slots is assumed to be in a CPU cache. It is
	// kept sparse, so that most counters have a cache line of their own.
	smallArraySlots = 1024
)

func (array *slotArray) getTag(i int) uint8 { return uint8(array.tags[i>>2].Load() >> (i & 3 * 8)) }

func (array *slotArray) setTag(i int, tag uint8) {
	word, shift := &array.tags[i>>2], i&3*8
	word.Store(word.Load()&^(math.MaxUint8<<shift) | uint32(tag)<<shift)
}

// startIndex returns the index at which probing for id starts.
func (array *slotArray) startIndex(id slotID) int {
	i := int(uint64(id.lo) * uint64(len(array.slots)) >> 32)
	if len(array.slots) <= smallArraySlots {
		return i &^ 3 // every fourth slot starts a cache line
	}
	return i
}

// growThreshold returns the key count at which the array should grow.
func (array *slotArray) growThreshold() int {
	if len(array.slots) < smallArraySlots {
		return len(array.slots) / 8
	}
	return len(array.slots) * 85 / 100
}

func (array *slotArray) nextIndex(i int) int {
	if i++; i == len(array.slots) {
		return 0
	}
	return i
}

// prefetchSlots starts loading the most likely slots of a probe that starts at index i.
func (array *slotArray) prefetchSlots(i int) {
	array.slots[i].latch.Load()
	array.slots[array.nextIndex(i)].latch.Load()
}

// tryLockSlot locks id's slot without the shard lock. It returns nil if there is no
// such slot, and may also do so if the slot is locked or slots are being moved.
func (array *slotArray) tryLockSlot(id slotID) (*slot, evictionScore) {
	if array == nil {
		return nil, 0
	}
	i := array.startIndex(id)
	if len(array.slots) > smallArraySlots {
		array.prefetchSlots(i) // locking would wait for the tags first, and then for each cache line
	}
	for tag := array.getTag(i); tag != 0; tag = array.getTag(i) {
		if s := &array.slots[i]; tag == id.tag() {
			if score := s.tryLock(); score != 0 && s.id() == id {
				return s, score
			} else if score != 0 {
				s.unlock(score)
			}
		}
		i = array.nextIndex(i)
	}
	return nil, 0
}

// findIndex returns the index of id's slot, or -1.
func (array *slotArray) findIndex(id slotID) int {
	if array == nil {
		return -1
	}
	for i := array.startIndex(id); array.getTag(i) != 0; i = array.nextIndex(i) {
		if array.getTag(i) == id.tag() && array.slots[i].id() == id {
			return i
		}
	}
	return -1
}

// insertSlot stores a counter in the first free slot of its probe sequence, and returns
// that slot's index.
func (array *slotArray) insertSlot(id slotID, usage store.State, score evictionScore) int {
	i := array.startIndex(id)
	for array.getTag(i) != 0 {
		i = array.nextIndex(i)
	}
	s := &array.slots[i]
	s.hi, s.lo, s.usage = id.hi, id.lo, usage
	array.setTag(i, id.tag())
	s.unlock(score)
	return i
}

// moveSlot inserts the counter of s, which is locked, and carries over its mark. A
// fast-path decision sets the mark after it unlocks s, so dirtyFlag is also treated as a mark.
func (array *slotArray) moveSlot(s *slot, score evictionScore, isMarked bool) {
	isMarked = isMarked || array.marks != nil && score&dirtyFlag != 0 && isLongLived(s.usage)
	if i := array.insertSlot(s.id(), s.usage, score); isMarked {
		array.setMark(i)
	}
}

// lockEntry returns c's entry, with its slot locked if it has one.
func (t *table) lockEntry(c *store.Check) (e entry) {
	array, id := t.array.Load(), getSlotID(c)
	if i := array.findIndex(id); i >= 0 {
		e.slot, e.score = &array.slots[i], array.slots[i].lock()
		if algorithm.UsesHistory(c.Rule) {
			if t.histories[id] == nil { // CopyUsage stored only the state
				t.setHistory(id, algorithm.EstimateHistory(algorithm.ParamsAt(c.Rule, e.slot.usage.At), e.slot.usage))
			}
			e.history = t.histories[id]
		}
	}
	return e
}

// insert adds a slot for the usage that c charged to e.
func (t *table) insert(c *store.Check, e *entry) {
	for t.keyCount >= t.maxKeys {
		t.evictSlots(c.Now)
	}
	if array := t.array.Load(); array == nil || t.keyCount >= array.growThreshold() {
		t.removeExpired(c.Now)
		t.resize()
	}
	t.keyCount++
	t.earliestExpiry = 0
	id := getSlotID(c)
	if e.history != nil {
		t.setHistory(id, e.history)
	}
	t.array.Load().insertSlot(id, c.Usage, e.score)
}

func (t *table) setHistory(id slotID, history *algorithm.History) {
	if t.histories == nil {
		t.histories = make(map[slotID]*algorithm.History)
	}
	t.histories[id] = history
}

// removeIfEmpty frees id's slot if it has no usage.
func (t *table) removeIfEmpty(id slotID) {
	array := t.array.Load()
	t.removeInCluster(array, array.findIndex(id), func(s *slot, _ evictionScore) bool { return s.id() == id && s.usage.Expires <= s.usage.At })
}

// removeIf frees each slot for which shouldRemove returns true, in one pass.
func (t *table) removeIf(shouldRemove func(*slot, evictionScore) bool) {
	if t.keyCount == 0 {
		return
	}
	array, start := t.array.Load(), 0
	for array.getTag(start) != 0 { // a cluster of slots never spans a free one
		start++
	}
	for i := array.nextIndex(start); i != start; {
		if i = t.removeInCluster(array, i, shouldRemove); i != start {
			i = array.nextIndex(i)
		}
	}
}

// removeInCluster is removeIf from index i to the next free slot, whose index it
// returns. It reinserts the slots after a gap, so that probing still finds them.
func (t *table) removeInCluster(array *slotArray, i int, shouldRemove func(*slot, evictionScore) bool) int {
	for hasGap := false; array.getTag(i) != 0; i = array.nextIndex(i) {
		s := &array.slots[i]
		switch score := s.lock(); {
		case shouldRemove(s, score):
			if t.changes != nil {
				t.recordRemoval(s.id(), array.takeMark(i))
			}
			delete(t.histories, s.id())
			t.keyCount--
			array.setTag(i, 0)
			hasGap = true
		case hasGap:
			array.setTag(i, 0)
			array.moveSlot(s, score, array.takeMark(i))
		default:
			s.unlock(score)
		}
	}
	return i
}

func (t *table) removeExpired(now int64) {
	t.earliestExpiry = math.MaxInt64
	t.removeIf(func(s *slot, _ evictionScore) bool {
		if s.usage.Expires > now {
			t.earliestExpiry = min(t.earliestExpiry, s.usage.Expires)
		}
		return s.usage.Expires <= now
	})
}

// sweep frees expired counters, and shrinks the table.
func (t *table) sweep(now int64) {
	if now < t.earliestExpiry {
		return
	}
	t.removeExpired(now)
	switch {
	case t.keyCount == 0:
		t.array.Store(nil)
		t.histories = nil
	case t.keyCount < t.array.Load().growThreshold()/4:
		t.resize()
	}
}

// resize reallocates the array for the current key count.
func (t *table) resize() {
	if oldArray, size := t.array.Load(), computeArraySize(t.keyCount); oldArray == nil || size > len(oldArray.slots) || size <= len(oldArray.slots)/2 {
		t.reallocate(size)
	}
}

func computeArraySize(keyCount int) int {
	return max(keyCount*100/78, min(keyCount*16, smallArraySlots), minSlots)
}

// reallocate moves the counters to a new array of size slots.
func (t *table) reallocate(size int) {
	oldArray := cmp.Or(t.array.Load(), new(slotArray))
	array := &slotArray{tags: make([]atomic.Uint32, (size+3)/4), slots: make([]slot, size)}
	if t.changes != nil {
		array.marks = make([]atomic.Uint32, (size+31)/32)
	}
	for i := range oldArray.slots {
		if s := &oldArray.slots[i]; oldArray.getTag(i) != 0 {
			score := s.lock() // never unlocked: a decision may still hold a pointer to the old array
			array.moveSlot(s, score, oldArray.takeMark(i))
		}
	}
	t.array.Store(array)
	if size <= len(oldArray.slots)/2 && t.histories != nil { // a map never shrinks
		histories := make(map[slotID]*algorithm.History, len(t.histories))
		maps.Copy(histories, t.histories)
		t.histories = histories
	}
}
