package memstore

import (
	"encoding/binary"
	"math/bits"
	"math/rand/v2"

	"github.com/weir/weir/internal/limiter/algorithm"
	"github.com/weir/weir/store"
)

// This file encodes the counters of a store from NewTracked. A batch is a
// sequence of counters, of which a later one replaces an earlier one with the same ID.
// The encoding is part of the state file's format:
//
//	ID       12 bytes: hi, lo (little-endian)
//	score     4 bytes; 0 for a removed counter, which has no further fields
//	usage    varints: At, Expires-At, Used, Extra
//	history  a varint length, 0 if there is none, and an algorithm.History
const (
	counterPrefixSize = 16
	// maxBatchSize is the size at which a batch ends. A corrupt batch is discarded whole.
	maxBatchSize = 16 << 10
	// minCheckpointEntries is the length from which a log is encoded incrementally. It
	// exceeds the length of a bucket's minima, which are rewritten in place.
	minCheckpointEntries = 128
)

// An Encoding holds encoded counters.
type Encoding struct {
	Batches, MeterBatches [][]byte
	// CounterCount includes the meters.
	CounterCount int

	historyBuffer []byte
}

// appendCounter adds a counter. history is nil or an encoded algorithm.History.
func (e *Encoding) appendCounter(id slotID, score evictionScore, usage store.State, history []byte) {
	batch := getOpenBatch(&e.Batches)
	b := binary.LittleEndian.AppendUint64(*batch, id.hi)
	b = binary.LittleEndian.AppendUint32(b, id.lo)
	b = binary.LittleEndian.AppendUint32(b, uint32(score&^dirtyFlag))
	if score != 0 {
		for _, value := range [...]int64{usage.At, usage.Expires - usage.At, usage.Used, usage.Extra, int64(len(history))} {
			b = binary.AppendVarint(b, value)
		}
		b = append(b, history...)
	}
	*batch = b
	e.CounterCount++
}

// getOpenBatch returns the last of batches, after appending an empty one if it is full.
func getOpenBatch(batches *[][]byte) *[]byte {
	if n := len(*batches); n == 0 || len((*batches)[n-1]) >= maxBatchSize {
		*batches = append(*batches, make([]byte, 0, maxBatchSize+256))
	}
	return &(*batches)[len(*batches)-1]
}

// encodeHistory returns the encoding of history since checkpoint, which is valid until
// the next call, or nil if history is nil.
func (e *Encoding) encodeHistory(history *algorithm.History, checkpoint algorithm.Checkpoint) []byte {
	if history == nil {
		return nil
	}
	e.historyBuffer = history.AppendSince(e.historyBuffer[:0], checkpoint)
	return e.historyBuffer
}

// ShardCount returns the number of shards, which are encoded one at a time.
func (m *Store) ShardCount() int { return len(m.shards) }

// EncodeChanges adds to e the counters of a shard that have changed or been removed since
// the last call. It omits usage that lasts under a second, unless includeTransient is
// set. It reports false if there were too many removals to record; the removals are then
// saved only by a snapshot that starts afterwards.
func (m *Store) EncodeChanges(e *Encoding, shardIndex int, includeTransient bool) (isComplete bool) {
	m.meters.shards[shardIndex].encodeChanges(e)
	t := &m.shards[shardIndex]
	t.Lock()
	defer t.Unlock()
	changes, array := t.changes, t.array.Load()
	for _, id := range changes.removedIDs {
		e.appendCounter(id, 0, store.State{}, nil)
	}
	isComplete, changes.removedIDs, changes.overflowed = !changes.overflowed, nil, false
	for _, i := range array.listSlots(includeTransient) {
		s := &array.slots[i]
		score := s.lock()
		usage := s.usage
		s.unlock(score &^ dirtyFlag)
		if score&dirtyFlag == 0 {
			continue
		}
		id, history := s.id(), t.histories[s.id()]
		e.appendCounter(id, score, usage, e.encodeHistory(history, changes.checkpoints[id]))
		if history != nil && score&decayNone != 0 { // a checkpoint is valid only for a log
			if checkpoint, ok := history.Checkpoint(minCheckpointEntries); ok {
				changes.checkpoints[id] = checkpoint
			} else {
				delete(changes.checkpoints, id)
			}
		}
	}
	return isComplete
}

// EncodeSnapshot adds to e the unexpired counters of a shard. It does not affect
// EncodeChanges, whose later output applies to the snapshot too.
func (m *Store) EncodeSnapshot(e *Encoding, shardIndex int) {
	m.meters.shards[shardIndex].encodeSnapshot(e)
	t := &m.shards[shardIndex]
	t.Lock()
	defer t.Unlock()
	array, now := t.array.Load(), m.clock.Now()
	for _, i := range array.listSlots(true) {
		s := &array.slots[i]
		score := s.lock()
		usage := s.usage
		s.unlock(score)
		if usage.Expires > now {
			e.appendCounter(s.id(), score, usage, e.encodeHistory(t.histories[s.id()], algorithm.Checkpoint{}))
		}
	}
}

// listSlots returns the indexes of all slots in use if includeUnmarked is set. Otherwise it
// returns those of the marked slots, and clears their marks. The order is random: restoring
// counters in hash order into a smaller array would take quadratic time.
func (array *slotArray) listSlots(includeUnmarked bool) (indexes []int32) {
	if array == nil {
		return nil
	}
	if includeUnmarked {
		indexes = make([]int32, 0, len(array.slots))
	}
	for wordIndex := range array.marks {
		var selected uint32
		if includeUnmarked {
			selected = ^selected
		} else if array.marks[wordIndex].Load() != 0 {
			selected = array.marks[wordIndex].Swap(0)
		}
		for ; selected != 0; selected &= selected - 1 {
			if i := wordIndex<<5 + bits.TrailingZeros32(selected); i < len(array.slots) && array.getTag(i) != 0 {
				indexes = append(indexes, int32(i))
			}
		}
	}
	rand.Shuffle(len(indexes), func(i, j int) { indexes[i], indexes[j] = indexes[j], indexes[i] })
	return indexes
}
