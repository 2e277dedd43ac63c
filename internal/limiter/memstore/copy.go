package memstore

import (
	"time"

	"github.com/weir/weir/internal/limiter/algorithm"
	"github.com/weir/weir/store"
)

// maxReordering is the maximum age, in microseconds relative to the stored state, of a
// reply that arrives out of order. A greater difference means that the other store's clock
// stepped back.
const maxReordering = int64(time.Second / time.Microsecond)

// CopyUsage sets c's counter to c.Usage, which another store returned, unless the
// counter already holds a later state.
func (m *Store) CopyUsage(c *store.Check) {
	isEmpty := c.Usage.Expires <= c.Usage.At
	if !isEmpty && !algorithm.UsesHistory(c.Rule) {
		if slot, score := m.tryLockSlot(c); slot != nil {
			copyToSlot(c, slot, score)
			return
		}
	}
	shard, id := m.getShard(c), getSlotID(c)
	shard.Lock()
	defer shard.Unlock()
	array := shard.array.Load()
	if i := array.findIndex(id); i >= 0 {
		if copyToSlot(c, &array.slots[i], array.slots[i].lock()) {
			delete(shard.histories, id)
		}
		if isEmpty {
			shard.removeIfEmpty(id)
		}
	} else if !isEmpty {
		shard.insert(c, &entry{score: computeScore(algorithm.ParamsAt(c.Rule, c.Now), c.Usage)})
		m.scheduleSweep()
	}
}

// copyToSlot unlocks s, and reports whether it stored c.Usage there.
func copyToSlot(c *store.Check, s *slot, score evictionScore) (stored bool) {
	age := s.usage.At - c.Usage.At
	// The charges of one batch have the same time, and arrive in any order.
	isOlder := age > 0 && age < maxReordering || age == 0 && c.Charged && c.Usage.Used < s.usage.Used
	if !isOlder {
		s.usage, score = c.Usage, computeScore(algorithm.ParamsAt(c.Rule, c.Now), c.Usage)
	}
	s.unlock(score)
	return !isOlder
}

// GetLastWriteTime returns the At of c's counter as stored, or 0 if there is none.
func (m *Store) GetLastWriteTime(c *store.Check) int64 {
	shard := m.getShard(c)
	shard.Lock()
	defer shard.Unlock()
	e := shard.lockEntry(c)
	if e.slot == nil {
		return 0
	}
	defer e.slot.unlock(e.score)
	return e.slot.usage.At
}
