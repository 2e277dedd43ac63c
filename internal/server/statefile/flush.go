package statefile

import (
	"context"
	"log/slog"
	"time"

	"github.com/weir/weir/internal/limiter/memstore"
)

const (
	flushInterval = 250 * time.Millisecond
	// maxBatchesPerWrite bounds the memory of a flush, to about 256 KiB and one shard's changes.
	maxBatchesPerWrite = 16
	// errorLogInterval is the minimum time between two log records of one task's errors.
	errorLogInterval = time.Minute
)

// An errorReporter logs the errors of a repeated task, and its recovery.
type errorReporter struct {
	log                           *slog.Logger
	errorMessage, recoveryMessage string

	nextLogAt time.Time
	isLogged  bool // an error has been logged, and no recovery since
}

func (r *errorReporter) reportResult(err error) {
	switch {
	case err != nil && !time.Now().Before(r.nextLogAt):
		r.log.Error(r.errorMessage, "error", err.Error())
		r.nextLogAt, r.isLogged = time.Now().Add(errorLogInterval), true
	case err == nil && r.isLogged:
		r.log.Info(r.recoveryMessage)
		r.isLogged = false
	}
}

func (f *File) runFlushLoop(ctx context.Context) {
	reporter := errorReporter{
		log:             f.logger,
		errorMessage:    "cannot write the state file; limits are still enforced, and the write is retried",
		recoveryMessage: "the state file is up to date again",
	}
	for ticks := time.Tick(flushInterval); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
			reporter.reportResult(f.flushChanges(false))
		}
	}
}

// flushChanges appends the overrides and counters that have changed. includeTransient is
// passed to [memstore.Store.EncodeChanges].
func (f *File) flushChanges(includeTransient bool) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.appendChanges(nil, 0); err != nil { // retries f.unwritten
		return err
	}
	if err := f.appendChanges(f.tables.encodeRecords(f.secret, false), 0); err != nil {
		return err
	}
	var encoding memstore.Encoding
	for i := range f.counters.ShardCount() {
		if !f.counters.EncodeChanges(&encoding, i, includeTransient) {
			f.needsSnapshot = true
		}
		if len(encoding.Batches)+len(encoding.MeterBatches) >= maxBatchesPerWrite || i == f.counters.ShardCount()-1 {
			if err := f.appendChanges(f.toRecords(&encoding), encoding.CounterCount); err != nil {
				return err
			}
			encoding = memstore.Encoding{}
		}
	}
	return nil
}

func (f *File) toRecords(encoding *memstore.Encoding) (records [][]byte) {
	for _, batch := range encoding.Batches {
		records = append(records, f.secret.newRecord(countersRecord, batch))
	}
	for _, batch := range encoding.MeterBatches {
		records = append(records, f.secret.newRecord(metersRecord, batch))
	}
	return records
}

// appendChanges appends records, which have counterCount counters, to the log and to a
// running compaction. It requires f.mu.
func (f *File) appendChanges(records [][]byte, counterCount int) error {
	if f.compaction != nil {
		f.compaction.appendRecords(records, counterCount)
	}
	f.counterCount += counterCount
	if f.unwritten = append(f.unwritten, records...); len(f.unwritten) == 0 {
		return nil
	}
	err := f.log.appendRecords(f.unwritten)
	if err == nil {
		f.unwritten = nil
	}
	return err
}
