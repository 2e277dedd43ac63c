package statefile

import (
	"bytes"
	"flag"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/limiter/distributed"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/store"
)

var (
	fixturePath = flag.String("write-fixture", "", "write a file of the current format to `path`")
	savedWrites = []distributed.SavedWrite{
		{RuleID: [2]uint64{1, 1 << 63}, KeyDigest: bytes.Repeat([]byte{7}, 32), Params: [7]int64{1, 5, 60e6, 0, 1}, Cost: 3, At: 10, Expires: 20, IsBan: true},
		{RuleID: [2]uint64{2, 2}, KeyDigest: bytes.Repeat([]byte{8}, 32), Clear: true},
	}
)

// writeSampleState writes every kind of record: counters of each algorithm, a removal, a
// log's suffix, a superseded override and saved writes.
func writeSampleState(x *fixture) *File {
	f := x.openFile()
	for i := range 50 {
		x.elapsed.Add(int64(time.Second))
		for _, rule := range rules {
			applyCheck(f, store.Check{Rule: rule, Key: "0", Cost: 3})
		}
		if i == 40 {
			chargeKeys(f, windowRule, 3)
			putRecord(x.t, f, overridesTable, "mode api", "shadow", 1)
			testutil.AssertNoError(x.t, f.flushChanges(false))
		}
	}
	applyCheck(f, store.Check{Rule: windowRule, Key: "1", Mode: store.Clear})
	putRecord(x.t, f, overridesTable, "mode api", "off", 2)
	testutil.AssertNoError(x.t, f.Close())
	testutil.AssertNoError(x.t, SaveWrites(x.path, "redis://host weir", savedWrites, x.newLogger()))
	return f
}

// Every later version must read testdata/format1.state, so it is never rewritten.
func TestFormat1IsReadable(t *testing.T) {
	x := newFixture(t)
	expected := writeSampleState(x)
	if *fixturePath != "" {
		testutil.AssertNoError(t, os.WriteFile(*fixturePath, x.readFile(), 0o600))
	}
	path := x.writeCopy(testutil.Must(os.ReadFile("testdata/format1.state")))
	if writes := testutil.Must(ConsumeWrites(path, "redis://host weir", x.newLogger())); !reflect.DeepEqual(writes, savedWrites) {
		t.Errorf("actual writes %+v, expected %+v", writes, savedWrites)
	}
	f := x.openPath(path)
	testutil.AssertEqual(t, "counters", f.counters.Len(), 5)
	testutil.AssertEqual(t, "window usage", readUsage(f, windowRule, "0").Used, 151)
	testutil.AssertEqual(t, "override", string(f.tables.all[recordID{overridesTable, "mode api"}].Value), "off")
	testutil.AssertEqual(t, "a warning or error is logged", strings.Contains(x.log.String(), "WARN") || strings.Contains(x.log.String(), "ERROR"), false)
	for _, elapsed := range []time.Duration{50 * time.Second, time.Hour + 20*time.Second, time.Hour + 45*time.Second} {
		x.elapsed.Store(int64(elapsed))
		assertSameUsage(t, f, expected, 3)
	}
}

func TestCorruptFileIsRenamed(t *testing.T) {
	const keyCount = 4000
	x, r := newFixture(t), rand.New(rand.NewPCG(1, 1))
	x.maxKeys = 8000
	f := x.openFile()
	chargeKeys(f, logRule, keyCount)
	testutil.AssertNoError(t, f.Close())
	original := x.readFile()
	// The reader drops the remainder of a corrupt block, and the records that extend into that block.
	maxLostCount := 2 * blockSize * keyCount / len(original)
	for round := range 30 {
		data, offset := slices.Clone(original), 1+r.IntN([]int{headerSize, len(original) - 1}[min(round%5, 1)])
		minCount := keyCount - maxLostCount
		switch round % 3 {
		case 0:
			data, minCount = data[:offset], offset*keyCount/len(original)-maxLostCount
		case 1:
			data[offset] ^= 1 << r.IntN(8)
		case 2:
			clear(data[max(offset-100, 0) : offset+1])
		}
		y := newFixture(t)
		y.path, y.maxKeys = x.writeCopy(data), x.maxKeys
		corruptFile := y.openFile()
		usedCount := 0
		for i := range keyCount {
			usedCount += int(readUsage(corruptFile, logRule, strconv.Itoa(i)).Used)
		}
		renamedPaths := testutil.Must(filepath.Glob(y.path + ".damaged-*"))
		if usedCount < minCount || usedCount != corruptFile.counters.Len() || len(renamedPaths) != 1 || !strings.Contains(y.log.String(), "is corrupt") {
			t.Fatalf("round %d, offset %d: restored %d counters, expected at least %d; renamed files %v; log:\n%s", round, offset, usedCount, minCount, renamedPaths, y.log.String())
		}
		testutil.AssertEqual(t, "the corrupt file is unchanged", bytes.Equal(testutil.Must(os.ReadFile(renamedPaths[0])), data), true)
		testutil.AssertEqual(t, "counters in the new file", y.openAfterCrash(corruptFile).counters.Len(), usedCount)
		testutil.AssertEqual(t, "corruption log lines", strings.Count(y.log.String(), "the state file is corrupt"), 1)
	}
}

func TestUnknownFileIsNotChanged(t *testing.T) {
	x := newFixture(t)
	for content, expected := range map[string]string{
		"x":                              "is not a Weir state file",
		strings.Repeat("a: 1\n", 20_000): "is not a Weir state file",
		string(encodePrefix(formatVersion+1)) + "records": "has format 2, from a newer version",
	} {
		path := x.writeCopy([]byte(content))
		_, openErr := x.tryOpen(path)
		_, takeErr := ConsumeWrites(path, "", x.newLogger())
		for _, err := range []error{openErr, takeErr, SaveWrites(path, "", savedWrites, x.newLogger())} {
			if err == nil || !strings.Contains(err.Error(), expected) {
				t.Errorf("got error %v, expected %q", err, expected)
			}
		}
		testutil.AssertEqual(t, "the file is unchanged", string(testutil.Must(os.ReadFile(path))) == content, true)
	}
	if _, err := x.tryOpen(t.TempDir()); err == nil || !strings.Contains(err.Error(), "not a regular file") {
		t.Errorf("got error %v for a directory, expected that it is not a regular file", err)
	}
}

func TestSavedWritesAreTakenOnce(t *testing.T) {
	x := newFixture(t)
	countTakenWrites := func(storeID string) int { return len(testutil.Must(ConsumeWrites(x.path, storeID, x.newLogger()))) }
	for range 2 {
		testutil.AssertNoError(t, SaveWrites(x.path, "a", slices.Repeat(savedWrites, 200), x.newLogger()))
	}
	testutil.AssertEqual(t, "writes", countTakenWrites("a"), 800)
	testutil.AssertEqual(t, "writes on the second start", countTakenWrites("a"), 0)
	testutil.AssertEqual(t, "remaining files", len(testutil.Must(os.ReadDir(filepath.Dir(x.path)))), 0)

	writeSampleState(x)
	testutil.AssertEqual(t, "writes for another store", countTakenWrites("b"), 0)
	testutil.AssertEqual(t, "warnings", strings.Count(x.log.String(), ignoredWritesMessage), 1)
	testutil.AssertEqual(t, "writes after they were ignored", countTakenWrites("redis://host weir"), 0)
	testutil.AssertEqual(t, "counters from a run without Redis", x.openFile().counters.Len(), 5)
}
