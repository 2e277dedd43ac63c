package statefile

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"log/slog"
	"os"
	"slices"
	"sync"
	"time"
	"unsafe"

	"github.com/dchest/siphash"

	"github.com/weir/weir/internal/control/kvstore"
	"github.com/weir/weir/internal/limiter/memstore"
)

// A secretKey keys the hash of counter IDs and the encryption of overrides. Each record
// has a copy, so that a corrupt record does not make the others unreadable.
type secretKey [16]byte

// hashKey returns the SipHash-2-4-128 of key.
func (s *secretKey) hashKey(key string) (hi, lo uint64) {
	return siphash.Hash128(binary.LittleEndian.Uint64(s[:]), binary.LittleEndian.Uint64(s[8:]), unsafe.Slice(unsafe.StringData(key), len(key)))
}

func (s *secretKey) newRecord(kind recordKind, payload []byte) []byte {
	return slices.Concat([]byte{byte(kind)}, s[:], payload)
}

// Options configure [Open]. Log is required.
type Options struct {
	// MaxKeys and Clock are passed to [memstore.Options].
	MaxKeys int
	Clock   func() time.Time
	Log     *slog.Logger
}

// A File is a memory store and a key-value store that are saved in the background.
type File struct {
	logger   *slog.Logger
	secret   *secretKey
	counters *memstore.Store
	tables   *tableStore

	stopLoops context.CancelFunc
	loops     sync.WaitGroup

	// mu guards the fields below. Holding it from encoding to writing keeps the records of
	// a counter in order.
	mu  sync.Mutex
	log *recordLog
	// unwritten holds the encoded changes that a write error left out of log. Until they are
	// written, later changes are not encoded and stay marked as dirty in the memory store.
	unwritten [][]byte
	// counterCount is the number of counters in log, including superseded ones.
	counterCount int
	// baseSize is the size of log after the last compaction, or an estimate of it.
	baseSize int64
	// needsSnapshot is set while log has an error that only a compaction corrects.
	needsSnapshot bool
	compaction    *compaction // nil unless a compaction is running
}

// Open restores the state in the file at path, which it creates if necessary. If another
// process holds the file lock and is shutting down, Open waits for the lock. The caller must
// call Close.
func Open(path string, opts Options) (*File, error) {
	f := &File{logger: opts.Log, secret: new(secretKey), tables: newTableStore()}
	f.counters = memstore.NewTracked(memstore.Options{MaxKeys: opts.MaxKeys, Clock: opts.Clock}, f.secret.hashKey)
	var (
		restorer       = memstore.NewRestorer(f.counters)
		hasSavedWrites bool
		err            error
	)
	if info, err := os.Stat(path); err == nil {
		restorer.SizeHint = info.Size()
	}
	f.log, f.needsSnapshot, err = loadLog(path, opts.Log, func(record []byte) error {
		if kind := recordKind(record[0]); kind == writesRecord || kind == readingsRecord {
			hasSavedWrites = true
			return nil
		}
		return f.restoreRecord(record, restorer)
	})
	if err != nil {
		return nil, err
	}
	_ = os.Remove(f.log.getTemporaryPath()) // a crash may have left a temporary file
	if *f.secret == (secretKey{}) {
		_, _ = rand.Read(f.secret[:])
	}
	restorer.Finish()
	liveCount := f.counters.Len()
	f.baseSize = int64(float64(f.log.logSize) * float64(liveCount+1) / float64(f.counterCount+1))
	opts.Log.Info("opened the state file", "file", path, "counters", liveCount)
	if hasSavedWrites {
		opts.Log.Warn(ignoredWritesMessage, "file", path)
		f.needsSnapshot = true
	}

	var ctx context.Context
	ctx, f.stopLoops = context.WithCancel(context.Background())
	if f.needsSnapshot {
		_ = f.compactLog(ctx) // after an error, runMaintenanceLoop retries and reports it
	}
	f.loops.Go(func() { f.runFlushLoop(ctx) })
	f.loops.Go(func() { f.runMaintenanceLoop(ctx) })
	return f, nil
}

func (f *File) restoreRecord(record []byte, restorer *memstore.Restorer) error {
	if len(record) <= len(f.secret) {
		return errMalformedRecord
	}
	secret, payload := secretKey(record[1:]), record[1+len(f.secret):]
	if *f.secret == (secretKey{}) {
		*f.secret = secret
	}
	switch kind := recordKind(record[0]); {
	case secret == *f.secret && kind == countersRecord:
		counterCount, err := restorer.AddBatch(payload)
		f.counterCount += counterCount
		return err
	case secret == *f.secret && kind == metersRecord:
		meterCount, err := restorer.AddMeterBatch(payload)
		f.counterCount += meterCount
		return err
	case secret == *f.secret && kind == tableRecord:
		return f.tables.restoreRecord(f.secret, payload)
	}
	return errMalformedRecord
}

// Counters returns the store of usage counters.
func (f *File) Counters() *memstore.Store { return f.counters }

// KV returns the store of overrides, webhooks and heartbeats.
func (f *File) KV() kvstore.Store { return f.tables }

// AnnounceClose writes a deadline to the header, so that Open in another process waits up to
// timeout for Close.
func (f *File) AnnounceClose(timeout time.Duration) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.log.closeDeadline = time.Now().Add(timeout).UnixMilli()
	_ = f.log.appendRecords(nil) // after an error, the next append writes the header
}

// Close saves every change and releases the file. The stores remain usable in memory.
func (f *File) Close() error {
	f.stopLoops()
	f.loops.Wait()
	err := f.flushChanges(true)
	if err != nil || f.needsSnapshot || !isAtPath(f.log.file, f.log.path) {
		err = f.compactLog(context.Background())
	} else {
		err = f.log.appendRecords(nil)
	}
	err = errors.Join(err, f.log.file.Sync())
	f.log.syncDirectory()
	return errors.Join(err, f.log.file.Close())
}
