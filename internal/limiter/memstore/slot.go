package memstore

import (
	"runtime"
	"sync/atomic"

	"github.com/weir/weir/store"
)

// A slot holds one counter in 48 bytes without pointers. It contains its own lock,
// so that a decision writes to no other shared cache line.
type slot struct {
	// latch holds the slot's evictionScore, or 0 while the slot is locked or free.
	latch atomic.Uint32
	// lo and hi are the slotID, as separate fields so that they pack with latch. They
	// change only under both the latch and the shard lock.
	lo    uint32
	hi    uint64
	usage store.State
}

// A slotID is the 96 bits of a CounterID that do not select the shard.
type slotID struct {
	hi uint64
	lo uint32
}

func getSlotID(c *store.Check) slotID {
	id := c.CounterID()
	return slotID{id.Hi, uint32(id.Lo)}
}

func (s *slot) id() slotID   { return slotID{s.hi, s.lo} }
func (id slotID) tag() uint8 { return max(uint8(id.hi), 1) }

// tryLock locks the slot and returns its score, or returns 0 if it is locked or free.
func (s *slot) tryLock() evictionScore { return evictionScore(s.latch.Swap(0)) }

// lock spins until it has locked a slot that is in use. The caller holds the shard
// lock, so the slot's holder is a fast-path decision, which never blocks.
func (s *slot) lock() evictionScore {
	const maxSpins = 100
	for attemptCount := 0; ; attemptCount++ {
		if score := s.tryLock(); score != 0 {
			return score
		}
		if attemptCount >= maxSpins {
			runtime.Gosched()
		}
	}
}

func (s *slot) unlock(score evictionScore) { s.latch.Store(uint32(score)) }
