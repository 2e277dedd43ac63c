package statefile

import (
	"log/slog"
	"os"
	"path/filepath"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/control/kvstore"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/store"
)

var (
	startTime = time.Date(2027, 1, 1, 0, 0, 0, 0, time.UTC)
	rules     = []*store.Rule{
		testutil.Must(weir.TokenBucket(1000, time.Hour).Compile()),
		testutil.Must(weir.FixedWindow(1000, time.Hour).Compile()),
		testutil.Must(weir.SlidingWindowCounter(1000, time.Hour).Compile()),
		testutil.Must(weir.SlidingWindowLog(1000, time.Hour).Compile()),
	}
	windowRule, logRule = rules[1], rules[3]
)

// A fixture is a state file's path, and the options with which to open it.
type fixture struct {
	t       *testing.T
	path    string
	maxKeys int
	elapsed atomic.Int64 // the time.Duration since startTime
	log     testutil.SyncBuffer
}

func newFixture(t *testing.T) *fixture {
	return &fixture{t: t, path: filepath.Join(t.TempDir(), "weir", "state")}
}

func (x *fixture) newLogger() *slog.Logger { return slog.New(slog.NewTextHandler(&x.log, nil)) }

func (x *fixture) tryOpen(path string) (*File, error) {
	return Open(path, Options{MaxKeys: x.maxKeys, Log: x.newLogger(), Clock: func() time.Time { return startTime.Add(time.Duration(x.elapsed.Load())) }})
}

// openFile opens the file, which is closed when the test ends.
func (x *fixture) openFile() *File { return x.openPath(x.path) }

func (x *fixture) openPath(path string) *File {
	x.t.Helper()
	f, err := x.tryOpen(path)
	testutil.AssertNoError(x.t, err)
	x.t.Cleanup(func() { f.stopLoops(); f.loops.Wait(); _ = f.log.file.Close() })
	return f
}

func (x *fixture) readFile() []byte { return testutil.Must(os.ReadFile(x.path)) }

// writeCopy returns the path of a new file that contains data.
func (x *fixture) writeCopy(data []byte) string {
	path := filepath.Join(x.t.TempDir(), "state")
	testutil.AssertNoError(x.t, os.WriteFile(path, data, 0o600))
	return path
}

// openAfterCrash opens a copy of the file without flushing f, to simulate a crash.
func (x *fixture) openAfterCrash(f *File) *File {
	f.mu.Lock()
	defer f.mu.Unlock()
	return x.openPath(x.writeCopy(x.readFile()))
}

func applyCheck(f *File, c store.Check) store.Check {
	checks := []store.Check{c}
	f.counters.DecideValidated(checks)
	return checks[0]
}

func chargeKeys(f *File, rule *store.Rule, keyCount int) {
	for i := range keyCount {
		applyCheck(f, store.Check{Rule: rule, Key: strconv.Itoa(i), Cost: 1})
	}
}

func readUsage(f *File, rule *store.Rule, key string) store.State {
	return applyCheck(f, store.Check{Rule: rule, Key: key, Mode: store.Peek, Cost: 900}).Usage
}

func assertSameUsage(t *testing.T, actual, expected *File, keyCount int) {
	t.Helper()
	for _, rule := range rules {
		for i := range keyCount {
			if a, e := readUsage(actual, rule, strconv.Itoa(i)), readUsage(expected, rule, strconv.Itoa(i)); a != e {
				t.Fatalf("key %d of algorithm %d: actual %+v, expected %+v", i, rule.Params.Kind, a, e)
			}
		}
	}
}

func putRecord(t *testing.T, f *File, table, name, value string, revision int64) {
	t.Helper()
	_, err := f.KV().Put(t.Context(), table, kvstore.Record{Name: name, Revision: revision, ExpiresAt: startTime.AddDate(200, 0, 0), Value: []byte(value)})
	testutil.AssertNoError(t, err)
}
