package statefile

import (
	"cmp"
	"context"
	"os"
	"time"

	"github.com/weir/weir/internal/limiter/memstore"
)

const (
	// maintenanceInterval is how often the log is synced and considered for compaction.
	maintenanceInterval = time.Second
	// compactionRetryInterval prevents failing compactions from filling a nearly full disk every
	// second.
	compactionRetryInterval = 10 * time.Second
	// A log of at least minCompactionSize bytes is compacted when over a third of it is
	// superseded or expired, which bounds the restore time.
	minCompactionSize = 1 << 20
)

// A compaction writes a snapshot to a new log. During the compaction, changes are appended
// to both logs, so the old log stays current, and a shard's snapshot supersedes the changes
// before it.
type compaction struct {
	log          *recordLog
	counterCount int
	err          error // the first write error
}

func (c *compaction) appendRecords(records [][]byte, counterCount int) {
	if c.err == nil && len(records) > 0 {
		c.err = c.log.appendRecords(records)
		c.counterCount += counterCount
	}
}

// runMaintenanceLoop syncs and compacts the log, so that these slow operations never delay a
// flush.
func (f *File) runMaintenanceLoop(ctx context.Context) {
	reporter := errorReporter{
		log:             f.logger,
		errorMessage:    "cannot compact the state file; the compaction is retried",
		recoveryMessage: "compacted the state file",
	}
	var (
		syncedSize int64
		retryAt    time.Time
	)
	for ticks := time.Tick(maintenanceInterval); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		liveCount := f.counters.Len()
		f.mu.Lock()
		file, size := f.log.file, f.log.logSize
		needsCompaction := f.needsSnapshot || size >= minCompactionSize && (size > f.baseSize*3/2 || f.counterCount > liveCount*3/2)
		f.mu.Unlock()
		if size != syncedSize {
			syncedSize = size
			if file.Sync() != nil { // the kernel may have dropped the unwritten pages
				f.setNeedsSnapshot()
			}
		}
		if (needsCompaction || !isAtPath(file, f.log.path)) && !time.Now().Before(retryAt) {
			err := f.compactLog(ctx)
			if ctx.Err() != nil {
				return
			}
			if reporter.reportResult(err); err != nil {
				retryAt = time.Now().Add(compactionRetryInterval)
			}
		}
	}
}

func (f *File) setNeedsSnapshot() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.needsSnapshot = true
}

// compactLog replaces the log with one that has only the live state.
func (f *File) compactLog(ctx context.Context) error {
	next, err := f.log.createReplacement()
	if err != nil {
		return err
	}
	c := &compaction{log: next}
	f.mu.Lock()
	neededSnapshot := f.needsSnapshot
	f.compaction, f.needsSnapshot = c, false
	c.appendRecords(f.tables.encodeRecords(f.secret, true), 0)
	f.mu.Unlock()

	for i := 0; i < f.counters.ShardCount() && err == nil; i++ {
		var encoding memstore.Encoding
		f.mu.Lock()
		f.counters.EncodeSnapshot(&encoding, i)
		c.appendRecords(f.toRecords(&encoding), encoding.CounterCount)
		err = cmp.Or(c.err, ctx.Err())
		f.mu.Unlock()
	}
	if err == nil {
		err = next.file.Sync()
	}

	var previous *os.File
	f.mu.Lock()
	if err = cmp.Or(err, c.err); err == nil {
		previous, err = f.log.replaceWith(next)
	}
	if f.compaction = nil; err == nil {
		f.unwritten, f.counterCount, f.baseSize = nil, c.counterCount, f.log.logSize
	} else {
		f.needsSnapshot = f.needsSnapshot || neededSnapshot
	}
	f.mu.Unlock()

	if err != nil {
		_ = next.removeFile()
		return err
	}
	_ = previous.Close() // frees its blocks, which is slow for a large file
	f.log.syncDirectory()
	return nil
}
