package memstore

import (
	"context"
	"fmt"
	"hash/maphash"
	"maps"
	"math"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/weir/weir/internal/limiter/metering"
	"github.com/weir/weir/store"
)

// A meterTable holds a store's meters. They are apart from the other counters because
// they have names, are listed, and are never evicted: a full table drops the charges that
// would create one.
type meterTable struct {
	shards []meterShard
	seed   maphash.Seed
	// epoch identifies the table in cursors, since a restart changes the order of meters.
	epoch    uint64
	maxCount int64

	count        atomic.Int64
	droppedCount atomic.Uint64
}

type meterShard struct {
	sync.Mutex
	indexes map[metering.IndexID]*meterIndex
	// earliestExpiry is a lower bound on the indexes' expiry times.
	earliestExpiry int64
	// changed holds the meters whose isChanged is set.
	changed []*meter
	// scratch presents a meter to the code that decides other counters.
	scratch slot
}

// A meterIndex is freed when all of its meters have expired.
type meterIndex struct {
	meters  []*meter          // append-only, so that an offset is a stable cursor
	byKey   map[string]*meter // the latest meter of each counter key
	expires int64
}

type meter struct {
	store.Meter
	key     string // the checks' Key
	used    int64
	earlier *meter // the previous meter of the same key in the index
	// isChanged is set, in a store from NewTracked, until the meter is next encoded.
	isChanged bool
}

func newMeterTable(shardCount, maxCount int) *meterTable {
	return &meterTable{shards: make([]meterShard, shardCount), seed: maphash.MakeSeed(), epoch: rand.Uint64(), maxCount: int64(maxCount)}
}

func (t *meterTable) getShard(counterKey string) *meterShard {
	return &t.shards[maphash.String(t.seed, counterKey)%uint64(len(t.shards))]
}

// findMeter returns c's meter, or nil.
func (s *meterShard) findMeter(c *store.Check) *meter {
	index := s.indexes[metering.GetIndexID(c.Rule)]
	if index == nil {
		return nil
	}
	found := index.byKey[c.CounterKey()]
	for found != nil && (found.Start != c.Rule.Meter.Start || found.End != c.Rule.Meter.End) {
		found = found.earlier
	}
	return found
}

// addMeter adds c's meter, with no usage.
func (s *meterShard) addMeter(c *store.Check) *meter {
	id := metering.GetIndexID(c.Rule)
	index := s.indexes[id]
	if index == nil {
		if s.indexes == nil {
			s.indexes = make(map[metering.IndexID]*meterIndex)
		}
		index = &meterIndex{byKey: make(map[string]*meter)}
		s.indexes[id] = index
	}
	added := &meter{Meter: *c.Rule.Meter, key: strings.Clone(c.Key), earlier: index.byKey[c.CounterKey()]}
	index.meters, index.byKey[added.key[:store.MeterKeyLength]] = append(index.meters, added), added
	index.expires = max(index.expires, metering.GetExpiry(added.End))
	s.earliestExpiry = min(s.earliestExpiry, index.expires)
	return added
}

func hasMeter(checks []store.Check) bool {
	for i := range checks {
		if checks[i].Rule.Meter.IsListed() {
			return true
		}
	}
	return false
}

// decideWithMeters decides the other checks first, since a meter refuses nothing.
func (m *Store) decideWithMeters(checks []store.Check) {
	others := make([]store.Check, 0, 4) // a constant capacity stays on the stack
	for i := range checks {
		if !checks[i].Rule.Meter.IsListed() {
			others = append(others, checks[i])
		}
	}
	if len(others) > 0 {
		m.decideCounters(others)
	}
	allowed, now := store.AllAllowed(others), m.clock.Now()
	for i := range checks {
		if c := &checks[i]; c.Rule.Meter.IsListed() {
			m.decideMeter(c, allowed, now)
		} else {
			c.CheckResult, others = others[0].CheckResult, others[1:]
		}
	}
}

func (m *Store) decideMeter(c *store.Check, allowed bool, now int64) {
	s := m.meters.getShard(c.CounterKey())
	s.Lock()
	defer s.Unlock()
	stored, e := s.findMeter(c), entry{}
	if stored != nil && stored.used > 0 {
		e.slot, s.scratch.usage = &s.scratch, store.State{Used: stored.used, Expires: c.Rule.Params.WindowOffset + c.Rule.Params.Period}
	}
	e.readUsage(c, now)
	e.writeUsage(c, allowed)
	if stored == nil && c.Charged {
		if m.meters.count.Add(1) > m.meters.maxCount {
			m.meters.count.Add(-1)
			m.meters.droppedCount.Add(1)
			return
		}
		stored = s.addMeter(c)
		m.scheduleSweep()
	}
	if stored == nil || stored.used == c.Usage.Used {
		return
	}
	if stored.used = c.Usage.Used; c.Charged {
		stored.Meter = *c.Rule.Meter
	}
	if m.hashKey != nil && !stored.isChanged {
		stored.isChanged, s.changed = true, append(s.changed, stored)
	}
}

// sweep frees the indexes that have expired at now.
func (t *meterTable) sweep(now int64) {
	for i := range t.shards {
		s := &t.shards[i]
		s.Lock()
		if now >= s.earliestExpiry {
			s.earliestExpiry = math.MaxInt64
			maps.DeleteFunc(s.indexes, func(_ metering.IndexID, index *meterIndex) bool {
				if index.expires <= now {
					t.count.Add(-int64(len(index.meters)))
				} else {
					s.earliestExpiry = min(s.earliestExpiry, index.expires)
				}
				return index.expires <= now
			})
		}
		s.Unlock()
	}
}

// MeterStats returns the number of meters held, and the number of charges that were dropped
// because it had reached Options.MaxKeys.
func (m *Store) MeterStats() (count int64, droppedCount uint64) {
	return m.meters.count.Load(), m.meters.droppedCount.Load()
}

// A meterCursor locates the next meter of a listing. position enumerates the pairs of a
// shard and an index.
type meterCursor struct {
	epoch            uint64
	position, offset uint
}

const meterCursorFormat = "%x.%d.%d"

// ListMeters implements [store.MeterLister].
func (m *Store) ListMeters(_ context.Context, query store.MeterQuery) (page store.MeterPage, err error) {
	t, ids, now := m.meters, metering.ListIndexIDs(&query), m.clock.Now()
	addIfSelected := func(stored *meter) {
		if stored.used > 0 && query.Selects(&stored.Meter) && now < metering.GetExpiry(stored.End) {
			page.Readings = append(page.Readings, store.MeterReading{Meter: stored.Meter, Name: stored.key[store.MeterKeyLength:], Used: stored.used})
		}
	}
	if query.Key != "" {
		s := t.getShard(query.Key)
		s.Lock()
		defer s.Unlock()
		for _, id := range ids {
			if index := s.indexes[id]; index != nil {
				for stored := index.byKey[query.Key]; stored != nil; stored = stored.earlier {
					addIfSelected(stored)
				}
			}
		}
		return page, nil
	}

	c := meterCursor{epoch: t.epoch}
	if query.Cursor != "" {
		if _, err := fmt.Sscanf(query.Cursor, meterCursorFormat, &c.epoch, &c.position, &c.offset); err != nil || c.epoch != t.epoch {
			return page, store.ErrInvalidCursor
		}
	}
	idCount, scanCount := uint(len(ids)), 0
	for ; c.position < uint(len(t.shards))*idCount && page.NextCursor == ""; c.position, c.offset = c.position+1, 0 {
		s := &t.shards[c.position/idCount]
		s.Lock()
		for index := s.indexes[ids[c.position%idCount]]; index != nil && c.offset < uint(len(index.meters)); c.offset++ {
			if scanCount++; scanCount > metering.MaxScanCount || len(page.Readings) == metering.PageSize {
				page.NextCursor = fmt.Sprintf(meterCursorFormat, c.epoch, c.position, c.offset)
				break
			}
			addIfSelected(index.meters[c.offset])
		}
		s.Unlock()
	}
	return page, nil
}
