package memstore

import (
	"bytes"
	"encoding/binary"
	"errors"
	"runtime"
	"sync"

	"github.com/weir/weir/internal/limiter/algorithm"
	"github.com/weir/weir/store"
)

// maxQueuedBytes bounds the batches that a Restorer holds before it applies them.
const maxQueuedBytes = 8 << 20

var errMalformedBatch = errors.New("the batch of counters is malformed")

// A Restorer loads batches into a store from NewTracked, before any other use of it.
// Cache misses dominate the load time, so it groups the counters by shard, and applies
// the shards in parallel.
type Restorer struct {
	store       *Store
	queues      [][]decodedCounter // by shard index
	queuedBytes int
	// SizeHint, if set, is the approximate size in bytes of all batches.
	SizeHint int64
}

type decodedCounter struct {
	id      slotID
	score   evictionScore
	usage   store.State
	history []byte
}

// NewRestorer returns a restorer of m. The caller must call [Restorer.Finish].
func NewRestorer(m *Store) *Restorer {
	return &Restorer{store: m, queues: make([][]decodedCounter, len(m.shards))}
}

// forEachShard calls task once for each shard, on all processors.
func (r *Restorer) forEachShard(task func(shardIndex int)) {
	var workers sync.WaitGroup
	workerCount := min(runtime.GOMAXPROCS(0), len(r.queues))
	for first := range workerCount {
		workers.Go(func() {
			for i := first; i < len(r.queues); i += workerCount {
				task(i)
			}
		})
	}
	workers.Wait()
}

// reserveCapacity sizes an empty shard for all batches, extrapolated from its first queue.
func (r *Restorer) reserveCapacity(shardIndex int) {
	t, queue := &r.store.shards[shardIndex], r.queues[shardIndex]
	if t.array.Load() != nil || len(queue) == 0 {
		return
	}
	extrapolate := func(count int) int { return int(min(int64(count)*max(r.SizeHint/maxQueuedBytes, 1), int64(t.maxKeys))) }
	historyCount := 0
	for i := range queue {
		historyCount += min(len(queue[i].history), 1)
	}
	t.reallocate(computeArraySize(extrapolate(len(queue))))
	if historyCount > 0 {
		t.histories = make(map[slotID]*algorithm.History, extrapolate(historyCount))
	}
}

func (r *Restorer) applyQueue(shardIndex int) {
	now := r.store.clock.Now()
	for _, c := range r.queues[shardIndex] {
		r.store.shards[shardIndex].restoreCounter(c.id, c.score, c.usage, c.history, now)
	}
	r.queues[shardIndex] = r.queues[shardIndex][:0]
}

// AddBatch adds the next batch, which it does not retain, and returns the number of
// counters in it.
func (r *Restorer) AddBatch(batch []byte) (counterCount int, err error) {
	if r.queuedBytes += len(batch); r.queuedBytes > maxQueuedBytes {
		r.forEachShard(func(i int) {
			r.reserveCapacity(i)
			r.applyQueue(i)
		})
		r.queuedBytes = len(batch)
	}
	for batch = bytes.Clone(batch); len(batch) > 0; counterCount++ {
		if len(batch) < counterPrefixSize {
			return counterCount, errMalformedBatch
		}
		id := slotID{binary.LittleEndian.Uint64(batch), binary.LittleEndian.Uint32(batch[8:])}
		score := evictionScore(binary.LittleEndian.Uint32(batch[12:]))
		batch = batch[counterPrefixSize:]
		var fields [5]int64
		if score != 0 {
			if batch, err = readVarints(batch, fields[:]); err != nil {
				return counterCount, err
			}
		}
		usage, historySize := store.State{At: fields[0], Expires: fields[0] + fields[1], Used: fields[2], Extra: fields[3]}, fields[4]
		if historySize < 0 || historySize > int64(len(batch)) || score != 0 && score&(decayLinear|decayNone) == 0 {
			return counterCount, errMalformedBatch
		}
		var c store.Check
		c.SetCounterID(id.toCounterID())
		queue := &r.queues[r.store.getShardIndex(&c)]
		*queue = append(*queue, decodedCounter{id, score, usage, batch[:historySize]})
		batch = batch[historySize:]
	}
	return counterCount, nil
}

// readVarints fills values from the start of batch, and returns the rest of batch.
func readVarints(batch []byte, values []int64) ([]byte, error) {
	for i := range values {
		value, size := binary.Varint(batch)
		if size <= 0 {
			return nil, errMalformedBatch
		}
		values[i], batch = value, batch[size:]
	}
	return batch, nil
}

// restoreCounter sets id's counter. A removed counter keeps its slot, with no usage, until
// the table next grows. An expired counter with a history is retained, since a later batch
// may hold a suffix of that history.
func (t *table) restoreCounter(id slotID, score evictionScore, usage store.State, encodedHistory []byte, now int64) {
	if usage.Expires <= now && len(encodedHistory) == 0 {
		usage, score = store.State{}, decayNone
	}
	var history *algorithm.History
	array := t.array.Load()
	if i := array.findIndex(id); i >= 0 {
		history = t.histories[id]
		array.slots[i].usage = usage
		array.slots[i].unlock(score)
	} else if usage.Expires != 0 {
		t.reserveSlot(now)
		t.keyCount++
		t.array.Load().insertSlot(id, usage, score)
	} else {
		return
	}
	if history == nil && len(encodedHistory) > 0 {
		history = new(algorithm.History)
		t.setHistory(id, history)
	}
	// If the earlier part of a history was corrupt, lockEntry estimates it from the usage.
	if history != nil && history.UnmarshalBinary(encodedHistory) != nil {
		delete(t.histories, id)
	}
}

// reserveSlot frees or allocates a slot during a restore. It doubles the array, since
// insert's smaller growth factor would move each counter about 12 times.
func (t *table) reserveSlot(now int64) {
	// Removed and expired counters hold slots too, so the table may exceed its cap by a
	// margin, which amortizes the pass that frees them.
	maxSlotsInUse := t.maxKeys + t.maxKeys/8 + 1
	if t.keyCount >= maxSlotsInUse {
		t.enforceMaxKeys(now)
	}
	if array := t.array.Load(); array == nil || t.keyCount >= array.growThreshold() {
		t.removeExpired(0)
		t.reallocate(computeArraySize(min(2*t.keyCount, maxSlotsInUse)))
	}
}

// enforceMaxKeys frees the expired counters, and evicts unexpired ones only while keyCount
// exceeds maxKeys.
func (t *table) enforceMaxKeys(now int64) {
	for t.removeExpired(now); t.keyCount > t.maxKeys; {
		t.evictSlots(now)
	}
}

// Finish applies the remaining batches, and frees the expired counters and the arrays'
// unused capacity.
func (r *Restorer) Finish() {
	m := r.store
	r.forEachShard(func(i int) {
		r.applyQueue(i)
		t := &m.shards[i]
		t.enforceMaxKeys(m.clock.Now())
		// A later batch may have restored an evicted counter, so the evictions are saved by
		// a snapshot, not as removals.
		t.changes.overflowed, t.changes.removedIDs = len(t.changes.removedIDs) > 0, nil
		if array, size := t.array.Load(), computeArraySize(t.keyCount); array != nil && size < len(array.slots)*7/8 {
			t.reallocate(size)
		}
	})
	m.scheduleSweep()
}
