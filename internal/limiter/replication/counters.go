package replication

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/control/kvstore"
	"github.com/weir/weir/store"
)

// This file replicates the states of banned and reset counters.

const (
	// counterTable is part of the stored format. A record's name is a fingerprint in
	// unpadded base64url, and its value a store.State as four big-endian integers.
	counterTable = "replicated"

	// maxRecordsPerKind bounds the bans and the resets separately, so that neither
	// displaces the other. States beyond the bound are not published.
	maxRecordsPerKind = 10_000
	// resetTTL is the lifetime of a reset record, within which a node must poll to apply
	// it. Once there are maxRecordsPerKind/2 reset records, new ones use shortResetTTL so
	// that they do not exhaust the bound.
	resetTTL      = 24 * time.Hour
	shortResetTTL = time.Minute
	// resetGenerationSize is the minimum number of recent resets that a node retains.
	resetGenerationSize = 50_000
	// publishBatchSize bounds the writes between two polls.
	publishBatchSize = 64
)

// A fingerprint is the SHA-256 of a rule ID and a key, truncated to 128 bits.
type fingerprint [16]byte

func computeFingerprint(c *store.Check) fingerprint {
	input := make([]byte, 0, 128)
	input = binary.BigEndian.AppendUint64(input, c.Rule.ID[0])
	input = binary.BigEndian.AppendUint64(input, c.Rule.ID[1])
	sum := sha256.Sum256(append(input, c.Key...))
	return fingerprint(sum[:])
}

// A counterRecord is a decoded record of counterTable.
type counterRecord struct {
	usage     store.State
	revision  int64
	expiresAt int64 // in Unix ms on the system clock, like kvstore.Record.ExpiresAt
}

type recordKind int

const (
	banKind recordKind = iota
	resetKind
)

func (r *counterRecord) getKind() recordKind {
	if r.usage.Expires <= r.usage.At {
		return resetKind
	}
	return banKind
}

func encodeCounterRecord(id fingerprint, r counterRecord) kvstore.Record {
	value, _ := binary.Append(nil, binary.BigEndian, [...]int64{r.usage.At, r.usage.Expires, r.usage.Used, r.usage.Extra})
	return kvstore.Record{Name: base64.RawURLEncoding.EncodeToString(id[:]), Revision: r.revision, ExpiresAt: time.UnixMilli(r.expiresAt), Value: value}
}

func decodeCounterRecord(stored kvstore.Record) (id fingerprint, r counterRecord, isValid bool) {
	var fields [4]int64
	name, err := base64.RawURLEncoding.DecodeString(stored.Name)
	if err != nil || len(name) != len(id) {
		return id, r, false
	}
	if _, err := binary.Decode(stored.Value, binary.BigEndian, fields[:]); err != nil || min(fields[0], fields[1], fields[2], fields[3]) < 0 {
		return id, r, false
	}
	usage := store.State{At: fields[0], Expires: fields[1], Used: fields[2], Extra: fields[3]}
	return fingerprint(name), counterRecord{usage, stored.Revision, stored.ExpiresAt.UnixMilli()}, true
}

// A counterReplica is this node's copy of counterTable.
type counterReplica struct {
	kv     kvstore.Store
	reader *kvstore.Reader // used only by the worker's goroutine
	// hasStates lets a lookup in an empty replica skip the hash and the lock.
	hasStates    atomic.Bool
	droppedCount atomic.Int64

	mu          sync.Mutex
	records     map[fingerprint]counterRecord
	kindCounts  [2]int // number of records, indexed by recordKind
	unpublished map[fingerprint]struct{}
	nextExpiry  int64 // no later than any expiresAt
	// resetTimes and oldResetTimes hold each reset's At after its record has expired,
	// because the fallback may hold older usage for as long as a limit's period. When
	// resetTimes is full, it replaces oldResetTimes.
	resetTimes, oldResetTimes map[fingerprint]int64
}

func newCounterReplica(kv kvstore.Store) *counterReplica {
	return &counterReplica{
		kv: kv, reader: kvstore.NewReader(kv, counterTable),
		records: make(map[fingerprint]counterRecord), unpublished: make(map[fingerprint]struct{}), resetTimes: make(map[fingerprint]int64),
	}
}

func (r *counterReplica) lookupState(c *store.Check) (usage store.State, found bool) {
	if !r.hasStates.Load() {
		return usage, false
	}
	id := computeFingerprint(c)
	r.mu.Lock()
	defer r.mu.Unlock()
	record, found := r.getRecordLocked(id)
	return record.usage, found
}

// getRecordLocked returns the record of id or, if that has expired, its last reset.
func (r *counterReplica) getRecordLocked(id fingerprint) (record counterRecord, found bool) {
	if record, found = r.records[id]; found {
		return record, true
	}
	at := max(r.resetTimes[id], r.oldResetTimes[id])
	return counterRecord{usage: store.State{At: at, Expires: at}, revision: at}, at != 0
}

func (r *counterReplica) setRecordLocked(id fingerprint, record counterRecord) {
	if previous, exists := r.records[id]; exists {
		r.kindCounts[previous.getKind()]--
	}
	r.records[id] = record
	r.kindCounts[record.getKind()]++
	r.nextExpiry = min(r.nextExpiry, record.expiresAt)
	if record.getKind() == resetKind {
		if len(r.resetTimes) >= resetGenerationSize {
			r.oldResetTimes, r.resetTimes = r.resetTimes, make(map[fingerprint]int64)
		}
		r.resetTimes[id] = record.usage.At
	}
	r.hasStates.Store(true)
}

// addLocalState records c.Usage, and reports whether it is a change to publish.
func (r *counterReplica) addLocalState(c *store.Check) bool {
	id, record := computeFingerprint(c), counterRecord{usage: c.Usage, revision: c.Usage.At}
	kind := record.getKind()
	r.mu.Lock()
	defer r.mu.Unlock()
	previous, found := r.getRecordLocked(id)
	if found && (c.Usage.At < previous.usage.At || kind == previous.getKind() && c.Usage.Expires == previous.usage.Expires) {
		return false
	}
	// The reset of a ban is always published: it adds no record.
	if _, exists := r.records[id]; !exists && r.kindCounts[kind] >= maxRecordsPerKind {
		r.droppedCount.Add(1)
		return false
	}
	ttl := time.Duration(c.Usage.Expires-c.Usage.At) * time.Microsecond
	if kind == resetKind {
		record.revision++ // supersedes an unreplicated ban with the same timestamp
		if ttl = resetTTL; r.kindCounts[resetKind] >= maxRecordsPerKind/2 {
			ttl = shortResetTTL
		}
	}
	record.revision = max(record.revision, previous.revision+1)
	// The record must not expire before previous, which other nodes may still hold.
	record.expiresAt = max(time.Now().Add(ttl).UnixMilli()+1, previous.expiresAt)
	r.setRecordLocked(id, record)
	r.unpublished[id] = struct{}{}
	return true
}

func (r *counterReplica) hasUnpublished() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.unpublished) > 0
}

// publishBatch writes up to publishBatchSize records. A record whose write fails stays in
// r.unpublished.
func (r *counterReplica) publishBatch(ctx context.Context) error {
	for range publishBatchSize {
		id, record, found := r.findUnpublished()
		if !found {
			break
		}
		if _, err := r.kv.Put(ctx, counterTable, encodeCounterRecord(id, record)); errors.Is(err, kvstore.ErrTableFull) {
			r.droppedCount.Add(1)
		} else if err != nil {
			return err
		}
		r.mu.Lock()
		if r.records[id] == record {
			delete(r.unpublished, id)
		}
		r.mu.Unlock()
	}
	return nil
}

func (r *counterReplica) findUnpublished() (id fingerprint, record counterRecord, found bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for id := range r.unpublished {
		return id, r.records[id], true
	}
	return id, record, false
}

// readChanges merges the records that other nodes have written. It skips malformed ones.
func (r *counterReplica) readChanges(ctx context.Context) error {
	changes, _, err := r.reader.ReadChanges(ctx)
	for _, stored := range changes {
		if id, record, isValid := decodeCounterRecord(stored); isValid {
			r.mergeRecord(id, record)
		}
	}
	return err
}

func (r *counterReplica) mergeRecord(id fingerprint, record counterRecord) {
	r.mu.Lock()
	defer r.mu.Unlock()
	// The replica reaches kvstore.MaxRecords before the table only if the store loses
	// unexpired records repeatedly.
	_, exists := r.records[id]
	if previous, _ := r.getRecordLocked(id); record.revision > previous.revision && (exists || len(r.records) < kvstore.MaxRecords) {
		r.setRecordLocked(id, record)
		delete(r.unpublished, id)
	}
}

func (r *counterReplica) deleteExpired(now time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	nowMilli := now.UnixMilli()
	if nowMilli < r.nextExpiry {
		return
	}
	r.nextExpiry = nowMilli + resetTTL.Milliseconds()
	for id, record := range r.records {
		if record.expiresAt > nowMilli {
			r.nextExpiry = min(r.nextExpiry, record.expiresAt)
			continue
		}
		r.kindCounts[record.getKind()]--
		delete(r.records, id)
		delete(r.unpublished, id)
	}
	r.hasStates.Store(len(r.records)+len(r.resetTimes) > 0)
}
