package statefile

import (
	"cmp"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/sha256"
	"encoding/json"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/internal/control/kvstore"
	"github.com/weir/weir/internal/control/webhook"
)

// overridesTable and the webhook outbox are the only tables that are saved. Heartbeats describe
// a running process.
const overridesTable = "controls"

type recordID struct{ table, name string }

// A storedRecord is a kvstore.Record. Its JSON is part of the file's format.
type storedRecord struct {
	// Table is empty for overridesTable.
	Table     string    `json:"table,omitzero"`
	Name      string    `json:"name"`
	Revision  int64     `json:"revision"`
	ExpiresAt time.Time `json:"expires"`
	Value     []byte    `json:"value"`
}

// An tableStore is a kvstore.Store that keeps a copy of the saved tables for the file.
type tableStore struct {
	kvstore.Store

	mu sync.Mutex
	// changed holds the records of all that are not yet encoded.
	all, changed map[recordID]storedRecord
}

func newTableStore() *tableStore {
	return &tableStore{Store: new(kvstore.Memory), all: make(map[recordID]storedRecord), changed: make(map[recordID]storedRecord)}
}

// Put implements [kvstore.Store].
func (s *tableStore) Put(ctx context.Context, table string, r kvstore.Record) (bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	stored, err := s.Store.Put(ctx, table, r)
	if stored && (table == overridesTable || table == webhook.OutboxTable) {
		id, record := recordID{table, r.Name}, storedRecord{table, r.Name, r.Revision, r.ExpiresAt, r.Value}
		if table == overridesTable {
			record.Table = ""
		}
		s.all[id], s.changed[id] = record, record
	}
	return stored, err
}

// newCipher returns AES-256-GCM under a key derived from secret. An override contains the
// unredacted parts of its key, such as an IP address, which must not be on disk in
// plaintext.
func newCipher(secret *secretKey) cipher.AEAD {
	key := sha256.Sum256(slices.Concat([]byte("weir overrides"), secret[:]))
	block, _ := aes.NewCipher(key[:]) // fails only for an invalid key size
	aead, _ := cipher.NewGCMWithRandomNonce(block)
	return aead
}

// encodeRecords returns the records that have changed or, for a snapshot, of all
// unexpired ones.
func (s *tableStore) encodeRecords(secret *secretKey, isSnapshot bool) (records [][]byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	selected := s.changed
	if now := time.Now(); isSnapshot {
		maps.DeleteFunc(s.all, func(_ recordID, o storedRecord) bool { return !o.ExpiresAt.After(now) })
		selected = s.all
	} else {
		defer clear(s.changed)
	}
	for _, record := range selected {
		plaintext, _ := json.Marshal(record) // fails only for a year above 9999
		records = append(records, secret.newRecord(tableRecord, newCipher(secret).Seal(nil, nil, plaintext, nil)))
	}
	return records
}

// restoreRecord applies the payload of a tableRecord.
func (s *tableStore) restoreRecord(secret *secretKey, payload []byte) error {
	var o storedRecord
	if plaintext, err := newCipher(secret).Open(nil, nil, payload, nil); err != nil || json.Unmarshal(plaintext, &o) != nil {
		return errMalformedRecord
	}
	table := cmp.Or(o.Table, overridesTable)
	_, err := s.Put(context.Background(), table, kvstore.Record{Name: o.Name, Revision: o.Revision, ExpiresAt: o.ExpiresAt, Value: o.Value})
	delete(s.changed, recordID{table, o.Name})
	return err
}
