package overrides

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/weir/weir/internal/control/kvstore"
)

const (
	// tableName is part of the stored format.
	tableName    = "controls"
	syncInterval = 250 * time.Millisecond
	// maxActiveRecords bounds the total of active key overrides and mode overrides.
	maxActiveRecords = 10_000
	// maxRetention is the store TTL of a record that does not expire.
	maxRetention = 20 * 365 * 24 * time.Hour
)

var (
	// ErrNotStored wraps the error of a write that the store did not confirm.
	ErrNotStored = errors.New("the change could not be stored")
	// ErrNotFound is returned by [Syncer.Apply] for a tombstone that matches no
	// active override.
	ErrNotFound = errors.New("there is nothing to clear")
)

// SyncerOptions configure a [Syncer]. All fields are required.
type SyncerOptions struct {
	KV  kvstore.Store
	Log *slog.Logger
	// StoreErr returns the cause of the current store outage, or nil if there is none.
	StoreErr func() error
	// OnChange receives all active overrides whenever a record is merged or expires.
	// It is called with a lock held, so it must not call the Syncer.
	OnChange func(active []Override)
}

// A Syncer replicates override records between the nodes that share a store. It is
// safe for concurrent use.
type Syncer struct {
	opts SyncerOptions

	// syncMu serializes store calls. It is separate from mu so that listing and
	// expiring records never wait for the store.
	syncMu              sync.Mutex
	reader              *kvstore.Reader
	missingRecords      []kvstore.Record // records that the store lost and syncTable must rewrite
	consecutiveFailures int

	mu          sync.Mutex
	replicas    map[string]*replica // keyed by record name
	activeCount int
	// nextExpiry is no later than any replica's getNextExpiry.
	nextExpiry time.Time
}

// A replica is the local copy of a stored record. It is retained until every record
// that it supersedes has expired, so that a node that reconnects after a network partition
// cannot restore a superseded record.
type replica struct {
	Record
	storedRecord kvstore.Record
	active       bool
	cache        compileCache
}

// getNextExpiry returns the time at which r is deactivated or, if it is inactive, deleted.
func (r *replica) getNextExpiry() time.Time {
	if r.active {
		return cmp.Or(r.ExpiresAt, r.CreatedAt.Add(maxRetention))
	}
	return r.storedRecord.ExpiresAt
}

// NewSyncer returns a Syncer that has loaded the current records, if the store is
// available.
func NewSyncer(ctx context.Context, opts SyncerOptions) *Syncer {
	s := &Syncer{opts: opts, reader: kvstore.NewReader(opts.KV, tableName), replicas: make(map[string]*replica)}
	s.pollStore(ctx)
	return s
}

// Run polls the store and expires records every 250 ms, until ctx is done.
func (s *Syncer) Run(ctx context.Context) {
	var loops sync.WaitGroup
	// Each task has its own goroutine, so that a blocked store call cannot delay expiry.
	for _, task := range []func(){func() { s.pollStore(ctx) }, s.expireRecords} {
		loops.Go(func() {
			for ticks := time.Tick(syncInterval); ; {
				select {
				case <-ticks:
					task()
				case <-ctx.Done():
					return
				}
			}
		})
	}
	loops.Wait()
}

// ListActive returns the active records, oldest first. The result is never nil.
func (s *Syncer) ListActive() []Record {
	s.mu.Lock()
	defer s.mu.Unlock()
	records := []Record{}
	for _, r := range s.replicas {
		if r.active {
			records = append(records, r.Record)
		}
	}
	slices.SortFunc(records, func(a, b Record) int {
		return cmp.Or(a.CreatedAt.Compare(b.CreatedAt), strings.Compare(a.formatName(), b.formatName()))
	})
	return records
}

// Apply writes record to the store, and then activates it on this node. It retries
// only if another node wrote a record of the same name concurrently.
func (s *Syncer) Apply(ctx context.Context, record Record) error {
	const maxAttempts = 3
	s.syncMu.Lock()
	defer s.syncMu.Unlock()
	for range maxAttempts {
		if err := s.syncTable(ctx); err != nil {
			return fmt.Errorf("%w: %w", ErrNotStored, err)
		}
		encoded, err := s.encodeRecord(&record)
		if err != nil {
			return err
		}
		isStored, err := s.opts.KV.Put(ctx, tableName, encoded)
		if err != nil {
			return fmt.Errorf("%w: %w", ErrNotStored, err)
		}
		if isStored {
			s.mergeRecords(map[string]kvstore.Record{encoded.Name: encoded})
			return nil
		}
	}
	return fmt.Errorf("%w: %d attempts conflicted with concurrent writes to the same override", ErrNotStored, maxAttempts)
}

// encodeRecord returns the stored form of record, with a higher revision and no
// earlier expiry than the record that it supersedes.
func (s *Syncer) encodeRecord(record *Record) (kvstore.Record, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	name := record.formatName()
	previous := cmp.Or(s.replicas[name], new(replica))
	switch {
	case record.Cleared && !previous.active:
		return kvstore.Record{}, ErrNotFound
	case !record.Cleared && !previous.active && s.activeCount >= maxActiveRecords:
		return kvstore.Record{}, fmt.Errorf("%d overrides are active and the maximum is %d; move permanent ones into a lookup in the policy", s.activeCount, maxActiveRecords)
	}
	retainUntil := record.ExpiresAt
	if maxExpiry := record.CreatedAt.Add(maxRetention); record.isActiveAt(maxExpiry) {
		retainUntil = maxExpiry
	}
	if previous.storedRecord.ExpiresAt.After(retainUntil) {
		retainUntil = previous.storedRecord.ExpiresAt
	}
	revision := max(record.CreatedAt.UnixMicro(), previous.storedRecord.Revision+1)
	value, err := json.Marshal(record)
	return kvstore.Record{Name: name, Revision: revision, ExpiresAt: retainUntil, Value: value}, err
}

// pollStore syncs the table. It logs one warning if syncing fails repeatedly while
// the store is otherwise healthy, such as when an ACL denies a command. The limiter
// logs store outages.
func (s *Syncer) pollStore(ctx context.Context) {
	const warnAfterFailures = 8
	s.syncMu.Lock()
	defer s.syncMu.Unlock()
	err := s.syncTable(ctx)
	if err == nil || s.opts.StoreErr() != nil {
		s.consecutiveFailures = 0
	} else if s.consecutiveFailures++; s.consecutiveFailures == warnAfterFailures {
		s.opts.Log.Warn("cannot read overrides and modes from the store; the cached ones stay active", "error", err)
	}
}

// syncTable merges newer records from the store, and rewrites those that the store
// has lost, such as after a Redis failover or a restart without persistence. The
// caller must hold s.syncMu.
func (s *Syncer) syncTable(ctx context.Context) error {
	records, isWholeTable, err := s.reader.ReadChanges(ctx)
	if err != nil {
		return err
	}
	s.mergeRecords(records)
	if isWholeTable {
		s.missingRecords = s.findMissingRecords(records)
	}
	for ; len(s.missingRecords) > 0; s.missingRecords = s.missingRecords[1:] {
		// A full table must not fail the sync, or no override could be cleared.
		if _, err := s.opts.KV.Put(ctx, tableName, s.missingRecords[0]); err != nil && !errors.Is(err, kvstore.ErrTableFull) {
			return err
		}
	}
	s.missingRecords = nil
	return nil
}

// findMissingRecords returns the unexpired local records that are absent from
// records, or have a lower revision there.
func (s *Syncer) findMissingRecords(records map[string]kvstore.Record) (missing []kvstore.Record) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	for name, r := range s.replicas {
		if r.storedRecord.Revision > records[name].Revision && r.storedRecord.ExpiresAt.After(now) {
			missing = append(missing, r.storedRecord)
		}
	}
	return missing
}

// mergeRecords applies each of records that has a higher revision than its local
// replica. It skips malformed records.
func (s *Syncer) mergeRecords(records map[string]kvstore.Record) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now, changed := time.Now(), false
	for _, storedRecord := range records {
		previous, next := cmp.Or(s.replicas[storedRecord.Name], new(replica)), &replica{storedRecord: storedRecord}
		if previous.storedRecord.Revision >= storedRecord.Revision || json.Unmarshal(storedRecord.Value, &next.Record) != nil {
			continue
		}
		s.replicas[storedRecord.Name], next.active, changed = next, next.isActiveAt(now), true
		s.scheduleExpiry(next)
		if next.active {
			s.logEvent("set", &next.Record)
		} else if previous.active {
			s.logEvent("cleared", &next.Record)
		}
	}
	if changed {
		s.notifyChange()
	}
}

// expireRecords deactivates expired records and deletes replicas whose retention has
// ended. It does not call the store.
func (s *Syncer) expireRecords() {
	s.mu.Lock()
	defer s.mu.Unlock()
	now, changed := time.Now(), false
	if now.Before(s.nextExpiry) {
		return
	}
	s.nextExpiry = now.Add(maxRetention)
	for name, r := range s.replicas {
		if r.active && !r.isActiveAt(now) {
			r.active, changed = false, true
			s.logEvent("expired", &r.Record)
		}
		if r.active || r.storedRecord.ExpiresAt.After(now) {
			s.scheduleExpiry(r)
		} else {
			delete(s.replicas, name)
		}
	}
	if changed {
		s.notifyChange()
	}
}

// scheduleExpiry lowers s.nextExpiry to r's next expiry, if that is earlier. The caller
// must hold s.mu.
func (s *Syncer) scheduleExpiry(r *replica) {
	if expiry := r.getNextExpiry(); expiry.Before(s.nextExpiry) {
		s.nextExpiry = expiry.Round(0) // records expire by the wall clock
	}
}

// notifyChange calls OnChange. The caller must hold s.mu, which orders the calls.
func (s *Syncer) notifyChange() {
	active := make([]Override, 0, s.activeCount+1)
	for _, r := range s.replicas {
		if r.active {
			active = append(active, r.Override)
			active[len(active)-1].cache = &r.cache
		}
	}
	s.activeCount = len(active)
	s.opts.OnChange(active)
}

func (s *Syncer) logEvent(event string, record *Record) {
	kind, attrs := "mode", []any{"limit", record.Limit}
	if record.Key != nil {
		kind, attrs = "override", append(attrs, "key", record.Key.Text)
	}
	if !record.Cleared {
		attrs = append(attrs, "to", record.Setting())
	}
	if !record.ExpiresAt.IsZero() {
		attrs = append(attrs, "until", record.ExpiresAt)
	}
	s.opts.Log.Info(kind+" "+event, append(attrs, "reason", record.Reason)...)
}
