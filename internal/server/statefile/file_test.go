package statefile

import (
	"bytes"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/store"
)

// TestRestoredStateEqualsLiveState applies random charges, refunds and resets, with
// evictions for odd seeds.
func TestRestoredStateEqualsLiveState(t *testing.T) {
	const keyCount = 200
	for seed := range uint64(4) {
		synctest.Test(t, func(t *testing.T) {
			x, r := newFixture(t), rand.New(rand.NewPCG(seed, 0))
			x.maxKeys = []int{20_000, 300}[seed%2]
			f := x.openFile()
			var charges []store.Check
			for step := 1; step <= 12_000; step++ {
				x.elapsed.Add(r.Int64N(int64(2 * time.Second)))
				// Half of the checks are on two keys, whose logs become long.
				c := store.Check{Rule: rules[r.IntN(len(rules))], Key: strconv.Itoa(r.IntN([]int{2, keyCount}[r.IntN(2)])), Cost: 2 + r.Int64N(3)}
				switch n := r.IntN(200); {
				case n == 0:
					applyCheck(f, store.Check{Rule: c.Rule, Key: c.Key, Mode: store.Clear})
				case n < 10 && len(charges) > 0:
					charge := charges[max(len(charges)-1-r.IntN(100), 0)]
					applyCheck(f, charge.Adjustment(-charge.Cost))
				case n < 40:
					f.counters.DecideValidated([]store.Check{{Rule: rules[0], Key: c.Key, Cost: 1}, {Rule: windowRule, Key: c.Key, Cost: 1}})
				default:
					charges = append(charges, applyCheck(f, c))
				}
				if r.IntN(50) == 0 {
					time.Sleep(flushInterval)
					synctest.Wait()
				}
				if r.IntN(3000) == 0 {
					testutil.AssertNoError(t, f.compactLog(t.Context()))
				}
				if step%2000 == 0 {
					testutil.AssertNoError(t, f.flushChanges(false))
					assertSameUsage(t, x.openAfterCrash(f), f, keyCount)
				}
				if step%5000 == 0 {
					testutil.AssertNoError(t, f.Close())
					previous := f
					f = x.openFile()
					assertSameUsage(t, f, previous, keyCount)
				}
			}
		})
	}
}

func TestConcurrentChargesSurviveCompaction(t *testing.T) {
	const keyCount = 5000
	x := newFixture(t)
	x.maxKeys = 32_000
	f := x.openFile()
	var workers, flusher sync.WaitGroup
	var isDone atomic.Bool
	for _, rule := range append(rules, windowRule) {
		workers.Go(func() {
			for range 10 {
				chargeKeys(f, rule, keyCount)
			}
		})
	}
	flusher.Go(func() {
		for !isDone.Load() {
			_ = f.flushChanges(false)
		}
	})
	f.stopLoops() // only one compaction may run at a time
	f.loops.Wait()
	for range 3 {
		testutil.AssertNoError(t, f.compactLog(t.Context()))
	}
	workers.Wait()
	isDone.Store(true)
	flusher.Wait()
	testutil.AssertNoError(t, f.flushChanges(false))
	assertSameUsage(t, x.openAfterCrash(f), f, keyCount)
}

func TestRestoreWithDifferentMaxKeys(t *testing.T) {
	x := newFixture(t)
	x.maxKeys = 1000
	f := x.openFile()
	chargeKeys(f, windowRule, 900)
	testutil.AssertNoError(t, f.Close())
	x.maxKeys = 1_000_000
	assertSameUsage(t, x.openAfterCrash(f), f, 900)
	x.maxKeys = 100
	if count := x.openFile().counters.Len(); count < 90 || count > 100 {
		t.Errorf("restored %d counters, expected 90 to 100", count)
	}
}

func TestUsageExpiresDuringDowntimeButNotOnClockStep(t *testing.T) {
	x := newFixture(t)
	f := x.openFile()
	for _, rule := range rules {
		applyCheck(f, store.Check{Rule: rule, Cost: 1000})
	}
	testutil.AssertNoError(t, f.Close())
	for elapsed, expected := range map[time.Duration][4]int64{-48 * time.Hour: {1000, 1000, 1000, 1000}, 30 * time.Minute: {500, 1000, 1000, 1000}, 2 * time.Hour: {}} {
		x.elapsed.Store(int64(elapsed))
		restored := x.openAfterCrash(f)
		for i, rule := range rules {
			testutil.AssertEqual(t, "usage after "+elapsed.String(), readUsage(restored, rule, "").Used, expected[i])
		}
	}
}

func TestFileSizeIsBoundedByLiveCounters(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		x := newFixture(t)
		f := x.openFile()
		for range 40 { // 7 MB of changes
			chargeKeys(f, windowRule, 4000)
			time.Sleep(flushInterval)
			synctest.Wait()
			if size := len(x.readFile()); size > 2*minCompactionSize {
				t.Fatalf("the file has %d bytes, expected at most %d", size, 2*minCompactionSize)
			}
		}
		chargeKeys(f, windowRule, 40_000)
		time.Sleep(2 * time.Second)
		x.elapsed.Store(int64(2 * time.Hour))
		time.Sleep(10 * time.Second)
		testutil.AssertEqual(t, "size after all counters expired", len(x.readFile()), headerSize)
	})
}

// A limitedDisk fails with ENOSPC for bytes at offsets of capacity and above.
type limitedDisk struct {
	io.WriterAt
	capacity atomic.Int64
}

func (d *limitedDisk) WriteAt(p []byte, offset int64) (int, error) {
	n, err := d.WriterAt.WriteAt(p[:max(min(int64(len(p)), d.capacity.Load()-offset), 0)], offset)
	if n < len(p) {
		err = syscall.ENOSPC
	}
	return n, err
}

func TestWritingResumesAfterFullDisk(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		x := newFixture(t)
		f := x.openFile()
		disk := &limitedDisk{WriterAt: f.log.file}
		disk.capacity.Store(1000)
		f.mu.Lock()
		f.log.output = disk
		f.mu.Unlock()
		for i := range 30 {
			chargeKeys(f, rules[i%len(rules)], 10+10*i)
			applyCheck(f, store.Check{Rule: rules[0], Key: "0", Mode: store.Clear})
			putRecord(t, f, overridesTable, "name", "value", int64(i+1))
			time.Sleep(time.Second)
		}
		testutil.AssertEqual(t, "error lines", strings.Count(x.log.String(), syscall.ENOSPC.Error()), 1)
		x.openAfterCrash(f)
		testutil.AssertEqual(t, "a partial write is logged as corruption", strings.Contains(x.log.String(), "is corrupt"), false)

		disk.capacity.Store(1 << 30)
		time.Sleep(time.Second)
		restored := x.openAfterCrash(f)
		assertSameUsage(t, restored, f, 300)
		testutil.AssertEqual(t, "revision", restored.tables.all[recordID{overridesTable, "name"}].Revision, 30)
		testutil.AssertEqual(t, "recovery lines", strings.Count(x.log.String(), "up to date again"), 1)
	})
}

func TestDeletedFileIsRecreated(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		x := newFixture(t)
		f := x.openFile()
		chargeKeys(f, windowRule, 10)
		time.Sleep(time.Second)
		testutil.AssertNoError(t, os.RemoveAll(filepath.Dir(x.path)))
		time.Sleep(2 * time.Second)
		assertSameUsage(t, x.openAfterCrash(f), f, 10)
	})
}

func TestFileIsPrivateAndHasNoPlaintextKey(t *testing.T) {
	x := newFixture(t)
	f := x.openFile()
	applyCheck(f, store.Check{Rule: logRule, Key: "203.0.113.7", Cost: 1})
	putRecord(t, f, overridesTable, "override 203.0.113.7", "203.0.113.7", 1)
	putRecord(t, f, "nodes", "heartbeat", "value", 1)
	testutil.AssertNoError(t, f.compactLog(t.Context()))
	testutil.AssertNoError(t, f.Close())
	testutil.AssertEqual(t, "the key is in the file", bytes.Contains(x.readFile(), []byte("203.0.113.7")), false)
	testutil.AssertEqual(t, "file mode", testutil.Must(os.Stat(x.path)).Mode(), 0o600)
	testutil.AssertEqual(t, "directory mode", testutil.Must(os.Stat(filepath.Dir(x.path))).Mode(), fs.ModeDir|0o700)
	testutil.AssertEqual(t, "restored records", len(x.openFile().tables.all), 1)
	testutil.AssertEqual(t, "another file has the same secret", *newFixture(t).openFile().secret == *f.secret, false)
}

func TestFileLockIsExclusive(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		x := newFixture(t)
		first := x.openFile()
		testutil.AssertNoError(t, first.compactLog(t.Context())) // the lock must move to the new file
		link := filepath.Join(t.TempDir(), "link")
		testutil.AssertNoError(t, os.Symlink(x.path, link))
		if _, err := x.tryOpen(link); err == nil || !strings.Contains(err.Error(), "in use by another process") {
			t.Fatalf("got error %v, expected that the file is in use", err)
		}

		first.AnnounceClose(time.Minute)
		go func() {
			time.Sleep(5 * time.Second)
			chargeKeys(first, windowRule, 10)
			_ = first.Close()
		}()
		second := x.openPath(link)
		testutil.AssertEqual(t, "counters charged during the drain", second.counters.Len(), 10)
		testutil.AssertNoError(t, second.compactLog(t.Context()))
		testutil.AssertEqual(t, "link target", testutil.Must(os.Readlink(link)), x.path)
	})
}
