// Package memstore is the store that holds usage in this process's memory.
//
// Counters are in sharded hash tables, under a 96-bit part of their CounterID; no
// key is retained. Each slot has its own lock, so a decision on existing counters
// takes no shard lock. Shard locks are acquired in index order, before any slot lock.
// Meters are in a separate table, which retains their keys and evicts nothing.
//
// A store from [NewTracked] also marks the counters that change, so that another
// goroutine can save them. This package does no I/O.
package memstore

import (
	"context"
	"math/bits"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"
	"weak"

	"github.com/weir/weir/internal/limiter/algorithm"
	"github.com/weir/weir/internal/limiter/clock"
	"github.com/weir/weir/store"
)

// DefaultMaxKeys is the default of Options.MaxKeys: about 120 MiB without sliding logs.
const DefaultMaxKeys = 2_000_000

const (
	maxShards     = 64 // a set of shards is one uint64
	minShardKeys  = 4096
	sweepInterval = 5 * time.Second
)

// Options configure a [Store]. weir.MemoryOptions documents the fields.
type Options struct {
	MaxKeys int
	Clock   func() time.Time
	// IsCopy is set for a store that holds copies of another's usage. Its meters are
	// ordinary counters: they can be evicted, and cannot be listed.
	IsCopy bool
}

// A Store frees expired counters in the background, and does not need to be closed.
type Store struct {
	shards         []shard
	meters         *meterTable
	isCopy         bool
	hashKey        KeyHash // nil unless the store is from NewTracked
	clock          clock.Clock
	sweepScheduled atomic.Bool
}

// A shard is padded to whole cache lines, to prevent false sharing.
type shard struct {
	table
	sync.Mutex
	_ [128 - unsafe.Sizeof(sync.Mutex{}) - unsafe.Sizeof(table{})]byte
}

// New returns an empty store.
func New(opts Options) *Store {
	if opts.MaxKeys <= 0 {
		opts.MaxKeys = DefaultMaxKeys
	}
	shardCount := 1
	for shardCount < maxShards && opts.MaxKeys/(2*shardCount) >= minShardKeys {
		shardCount *= 2
	}
	m := &Store{shards: make([]shard, shardCount), clock: clock.NewSlewing(opts.Clock), meters: newMeterTable(shardCount, opts.MaxKeys), isCopy: opts.IsCopy}
	for i := range m.shards {
		m.shards[i].maxKeys = opts.MaxKeys / shardCount
	}
	return m
}

// Decide implements [store.Store]. It fails only for invalid checks.
func (m *Store) Decide(_ context.Context, checks []store.Check) error {
	if err := store.ValidateChecks(checks); err != nil {
		return err
	}
	m.DecideValidated(checks)
	return nil
}

// Partition implements [store.Store]. There is one partition.
func (*Store) Partition(string) int { return 0 }

// Err implements [store.Store]. It is always nil.
func (*Store) Err() error { return nil }

// Now implements [store.Store].
func (m *Store) Now() time.Time { return time.UnixMicro(m.clock.Now()) }

// Len returns the number of counters held, including meters.
func (m *Store) Len() int {
	n := int(m.meters.count.Load())
	for i := range m.shards {
		s := &m.shards[i]
		s.Lock()
		n += s.keyCount
		s.Unlock()
	}
	return n
}

func (m *Store) getShardIndex(c *store.Check) uint64 {
	return c.CounterID().Lo >> 32 & uint64(len(m.shards)-1)
}

func (m *Store) getShard(c *store.Check) *shard { return &m.shards[m.getShardIndex(c)] }

// DecideValidated is Decide for checks that are known to be valid.
func (m *Store) DecideValidated(checks []store.Check) {
	if hasMeter(checks) && !m.isCopy {
		m.decideWithMeters(checks)
	} else {
		m.decideCounters(checks)
	}
}

func (m *Store) decideCounters(checks []store.Check) {
	if len(checks) == 1 {
		m.DecideSingle((*[1]store.Check)(checks))
	} else {
		m.decideMultiple(checks)
	}
}

// DecideSingle is DecideValidated for one check that is not a meter's. If it can lock the slot
// directly, it takes a fast path with half the steps of applyChecks.
func (m *Store) DecideSingle(checks *[1]store.Check) {
	var (
		c     = &checks[0]
		now   int64
		slot  *slot
		score evictionScore
	)
	if m.hashKey != nil {
		m.setCounterIDs(checks[:])
	}
	if canUseFastPath(c) {
		now = m.clock.Now()
		slot, score = m.tryLockSlot(c)
	}
	if slot == nil {
		m.decideLocked(checks[:], make([]entry, 1))
		return
	}
	params := algorithm.ParamsAt(c.Rule, now)
	usage := params.Advance(slot.usage, now)
	withinLimit := params.WithinLimit(usage, c.Cost)
	switch {
	case withinLimit && c.Cost > 0:
		usage = params.Charge(usage, c.Cost)
		slot.usage, score = usage, computeScore(params, usage)
	case params.IsRealigned(slot.usage, usage):
		slot.usage, score = usage, computeScore(params, usage)
	case !withinLimit:
		score = score.withRefusal(params, slot.usage, usage, c.Cost)
	}
	c.WithinLimit, c.Charged, c.Degraded, c.Now, c.Usage = withinLimit, withinLimit && c.Cost > 0, false, now, usage
	slot.unlock(score)
	if m.hashKey != nil {
		m.markCharges(checks[:])
	}
}

func (m *Store) decideMultiple(checks []store.Check) {
	if m.hashKey != nil {
		m.setCounterIDs(checks)
	}
	entries := make([]entry, 4) // a constant size stays on the stack
	if len(checks) > len(entries) {
		entries = make([]entry, len(checks))
	}
	for i := range checks {
		if c, e := &checks[i], &entries[i]; canUseFastPath(c) {
			e.slot, e.score = m.tryLockSlot(c)
		}
		if entries[i].slot == nil {
			for _, e := range entries[:i] {
				e.slot.unlock(e.score)
			}
			m.decideLocked(checks, entries)
			return
		}
	}
	applyChecks(checks, entries, m.clock.Now())
	if m.hashKey != nil {
		m.markCharges(checks)
	}
}

// canUseFastPath reports whether c needs only its slot's lock: it cannot free the
// slot, and has no history.
func canUseFastPath(c *store.Check) bool {
	return c.Mode.IsConditional() && !algorithm.UsesHistory(c.Rule)
}

// tryLockSlot locks c's slot without the shard lock, or returns nil.
func (m *Store) tryLockSlot(c *store.Check) (*slot, evictionScore) {
	return m.getShard(c).array.Load().tryLockSlot(getSlotID(c))
}

// decideLocked decides the checks under their shards' locks. It reads the clock
// after locking, or a sweep could free usage that has not expired at that time.
func (m *Store) decideLocked(checks []store.Check, entries []entry) {
	var lockedShards uint64
	for i := range checks {
		lockedShards |= 1 << m.getShardIndex(&checks[i])
	}
	for pending := lockedShards; pending != 0; pending &= pending - 1 { // in index order, to avoid deadlock
		m.shards[bits.TrailingZeros64(pending)].Lock()
	}
	now := m.clock.Now()
	for i := range checks {
		entries[i] = m.getShard(&checks[i]).lockEntry(&checks[i])
	}
	applyChecks(checks, entries, now)
	if m.hashKey != nil {
		m.markRefunds(checks)
	}
	for i := range checks {
		if c := &checks[i]; entries[i].slot != nil && c.Usage.Expires <= c.Usage.At {
			m.getShard(c).removeIfEmpty(getSlotID(c))
		}
	}
	for i := range checks {
		if c := &checks[i]; entries[i].slot == nil && c.Charged {
			m.getShard(c).insert(c, &entries[i])
		}
	}
	if m.hashKey != nil {
		m.markCharges(checks)
	}
	for pending := lockedShards; pending != 0; pending &= pending - 1 {
		m.shards[bits.TrailingZeros64(pending)].Unlock()
	}
	if !m.sweepScheduled.Load() {
		m.scheduleSweep()
	}
}

// scheduleSweep starts the timer for the next sweep, unless it is running. The timer
// holds a weak pointer, so that an unreferenced store can be collected.
func (m *Store) scheduleSweep() {
	if !m.sweepScheduled.CompareAndSwap(false, true) {
		return
	}
	pointer := weak.Make(m)
	time.AfterFunc(sweepInterval, func() {
		if m := pointer.Value(); m != nil {
			m.sweep()
		}
	})
}

func (m *Store) sweep() {
	for i := range m.shards {
		s := &m.shards[i]
		s.Lock()
		s.sweep(m.clock.Now())
		s.Unlock()
	}
	m.meters.sweep(m.clock.Now())
	m.sweepScheduled.Store(false)
	if m.Len() > 0 {
		m.scheduleSweep()
	}
}
