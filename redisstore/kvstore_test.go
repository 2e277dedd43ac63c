package redisstore_test

import (
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	mathrand "math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/control/kvstore"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
)

const tableKey, tableLogKey = "weir:1:{mm}table", "weir:1:{mm}table:log"

func openKV(t *testing.T, url string) kvstore.Store {
	t.Helper()
	store := testutil.Must(redisstore.New(url, redisstore.Options{Timeout: time.Minute}))
	t.Cleanup(store.Close)
	return kvstore.Unwrap(store)
}

func newRecord(name string, revision int64, value string) kvstore.Record {
	return kvstore.Record{Name: name, Revision: revision, ExpiresAt: time.Now().Add(time.Hour), Value: []byte(value)}
}

func assertPut(t *testing.T, kv kvstore.Store, r kvstore.Record, expected bool) {
	t.Helper()
	if stored, err := kv.Put(t.Context(), "table", r); err != nil || stored != expected {
		t.Fatalf("put %s@%d: got %v, %v; expected %v", r.Name, r.Revision, stored, err, expected)
	}
}

func formatRecords(records map[string]kvstore.Record) string {
	var texts []string
	for _, r := range records {
		texts = append(texts, fmt.Sprintf("%s=%s@%d", r.Name, r.Value, r.Revision))
	}
	slices.Sort(texts)
	return strings.Join(texts, " ")
}

// assertChanges reads from reader. expected begins with "all: " for the whole table.
func assertChanges(t *testing.T, reader *kvstore.Reader, expected string) {
	t.Helper()
	records, isWholeTable, err := reader.ReadChanges(t.Context())
	actual := formatRecords(records)
	if isWholeTable {
		actual = "all: " + actual
	}
	if err != nil || actual != expected {
		t.Fatalf("read %q, %v; expected %q", actual, err, expected)
	}
}

// runReleasedScript runs the table script of the release that has no change log.
func runReleasedScript(server *redistest.Server, args ...string) string {
	source := string(testutil.Must(os.ReadFile("testdata/kvstore-format-1.lua")))
	result := server.Do(append([]string{"EVAL", source, "1", tableKey, fmt.Sprint(time.Now().UnixMilli())}, args...)...)
	fields, _ := result.AsStrSlice()
	return strings.Join(fields, "|")
}

func encodeStoredRecord(r kvstore.Record) string {
	return fmt.Sprintf("%016d%016d%s", r.Revision, r.ExpiresAt.UnixMilli(), r.Value)
}

// fillTable writes recordCount copies of r, named by their indexes, as released nodes would.
func fillTable(server *redistest.Server, recordCount int, r kvstore.Record) {
	const script = `for i = 1, tonumber(ARGV[1]) do redis.call('HSET', KEYS[1], i, ARGV[2]) end redis.call('HSET', KEYS[1], '', 'V')`
	server.Do("EVAL", script, "1", tableKey, fmt.Sprint(recordCount), encodeStoredRecord(r))
}

// assertKVContract tests every operation of kv, on a table that is empty.
func assertKVContract(t *testing.T, kv kvstore.Store) {
	t.Helper()
	const revision = 1_800_000_000_000_001 // more digits than Lua prints
	reader := kvstore.NewReader(kv, "table")
	assertRead := func(expected string) {
		t.Helper()
		if records, _, err := reader.ReadChanges(t.Context()); err != nil || formatRecords(records) != expected {
			t.Fatalf("read %q, %v; expected %q", formatRecords(records), err, expected)
		}
	}
	assertChanges(t, reader, "all: ")
	assertChanges(t, reader, "")
	assertPut(t, kv, newRecord("a", revision, "new"), true)
	assertPut(t, kv, newRecord("a", revision-1, "old"), false)
	assertPut(t, kv, kvstore.Record{Name: "b", Revision: 2, ExpiresAt: time.Now().Add(-time.Second)}, true)
	assertRead("a=new@1800000000000001")
	assertChanges(t, reader, "")
	assertPut(t, kv, newRecord("a", revision+1, ""), true)
	assertRead("a=@1800000000000002")
	assertPut(t, kv, newRecord("b", 1, "replaces an expired record"), true)
	assertChanges(t, kvstore.NewReader(kv, "table"), "all: a=@1800000000000002 b=replaces an expired record@1")
}

func TestKVContractInMemoryAndRedis(t *testing.T) {
	t.Parallel()
	assertKVContract(t, new(kvstore.Memory))

	server := redistest.Start(t)
	store := testutil.Must(redisstore.New(server.URL(), redisstore.Options{Timeout: time.Minute}))
	defer store.Close()
	assertKVContract(t, kvstore.Unwrap(store))
	keys := slices.Sorted(slices.Values(listKeys(server)))
	if !slices.Equal(keys, []string{tableKey, tableLogKey}) || min(queryInt(server, "TTL", tableKey), queryInt(server, "TTL", tableLogKey)) < 3000 {
		t.Errorf("got the keys %q, expected a hash and a log with TTLs", keys)
	}

	server.Kill()
	testutil.WaitUntil(t, "an idle store to detect the outage", func() bool {
		_, err := kvstore.Unwrap(store).Read(t.Context(), "table", "")
		return err != nil && store.Err() != nil
	})
}

func TestKVWorksOnFullRedis(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	n := newNode(t, server.URL(), redisstore.Options{})
	kv := kvstore.Unwrap(n.store)
	server.Do("CONFIG", "SET", "maxmemory", "1")
	n.mustDecide(newChecks("new counter", quotaRules...)...)
	testutil.WaitUntil(t, "the node to report the full Redis", func() bool { return n.store.Err() != nil || n.countLogMatches("is full") > 0 })
	if _, err := server.Try("SET", "key", "value"); err == nil || !strings.Contains(err.Error(), "OOM") {
		t.Fatalf("SET returned %v, expected OOM", err)
	}
	assertKVContract(t, kv)
	server.Do("DEL", tableLogKey)
	assertPut(t, kv, newRecord("b", 2, "without a log"), true)
	assertChanges(t, kvstore.NewReader(kv, "table"), "all: a=@1800000000000002 b=without a log@2")
}

func TestKVReadCostIsProportionalToChanges(t *testing.T) {
	t.Parallel()
	const recordCount, readerCount = 9900, 5
	server := redistest.Start(t)
	kv, value := openKV(t, server.URL()), strings.Repeat("v", 230)
	fillTable(server, recordCount, newRecord("", 1, value))

	if page := testutil.Must(kv.Read(t.Context(), "table", "")); !page.HasMore || len(page.Records) > 512 {
		t.Errorf("the first page has %d records, expected at most 512 and more pages", len(page.Records))
	}
	first := kvstore.NewReader(kv, "table")
	if records, _, err := first.ReadChanges(t.Context()); len(records) != recordCount {
		t.Fatalf("read %d records, %v; expected %d", len(records), err, recordCount)
	}
	server.Do("CONFIG", "RESETSTAT")
	assertPut(t, kv, newRecord("5000", 2, value), true)
	for range readerCount {
		reader := *first
		assertChanges(t, &reader, "5000="+value+"@2")
		assertChanges(t, &reader, "")
	}
	if byteCount := server.InfoInt("total_net_output_bytes"); byteCount > 4096 {
		t.Errorf("Redis sent %d bytes for one change, expected at most 4096", byteCount)
	}
	if commandCount := server.InfoInt("total_commands_processed"); commandCount > 100 || server.Info("cmdstat_hgetall") != "" {
		t.Errorf("Redis ran %d commands for one change, expected at most 100 and no HGETALL", commandCount)
	}
}

func TestKVInteroperatesWithReleasedNodes(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	kv := openKV(t, server.URL())
	reader, localRecord := kvstore.NewReader(kv, "table"), newRecord("a", 1, "local")
	assertPut(t, kv, localRecord, true)
	assertChanges(t, reader, "all: a=local@1")
	version, records, _ := strings.Cut(runReleasedScript(server, "?"), "|")
	if expected := "a|" + encodeStoredRecord(localRecord); records != expected {
		t.Errorf("a released node read %q, expected %q", records, expected)
	}
	assertPut(t, kv, newRecord("a", 2, "local"), true)
	if reply := runReleasedScript(server, version); !strings.Contains(reply, "|a|0000000000000002") {
		t.Errorf("a released node read %q, expected revision 2", reply)
	}
	assertChanges(t, reader, "a=local@2")

	runReleasedScript(server, rand.Text(), "b", encodeStoredRecord(newRecord("b", 1, "released")))
	assertChanges(t, reader, "all: a=local@2 b=released@1")
	// A write through kv must not hide a released node's preceding write, whether it
	// replaces a record or adds one.
	runReleasedScript(server, rand.Text(), "b", encodeStoredRecord(newRecord("b", 2, "released")))
	assertPut(t, kv, newRecord("a", 3, "local"), true)
	assertChanges(t, reader, "all: a=local@3 b=released@2")
	runReleasedScript(server, rand.Text(), "b", encodeStoredRecord(newRecord("b", 3, "released")))
	assertPut(t, kv, newRecord("c", 1, "local"), true)
	assertChanges(t, reader, "all: a=local@3 b=released@3 c=local@1")
	assertPut(t, kv, newRecord("c", 2, "local"), true)
	assertChanges(t, reader, "c=local@2")
}

func TestKVReaderDetectsDataLoss(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	kv := openKV(t, server.URL())
	reader := kvstore.NewReader(kv, "table")
	assertPut(t, kv, newRecord("a", 1, ""), true)
	server.Do("SAVE")
	assertPut(t, kv, newRecord("lost", 1, ""), true)
	assertChanges(t, reader, "all: a=@1 lost=@1")

	// As after a failover, another write takes the log position of the lost one.
	server.Restart()
	testutil.WaitUntilSuccess(t, "a write after the restart", func() error {
		_, err := kv.Put(t.Context(), "table", newRecord("b", 1, ""))
		return err
	})
	assertChanges(t, reader, "all: a=@1 b=@1")

	server.Do("SET", tableLogKey, "a value of another type")
	assertPut(t, kv, newRecord("c", 1, ""), true)
	assertChanges(t, reader, "all: a=@1 b=@1 c=@1")
	server.Do("FLUSHALL")
	assertChanges(t, reader, "all: ")
	assertChanges(t, reader, "")
}

func TestKVTableIsBounded(t *testing.T) {
	t.Parallel()
	server, memory := redistest.Start(t), new(kvstore.Memory)
	fillTable(server, kvstore.MaxRecords, newRecord("", 1, ""))
	for i := range kvstore.MaxRecords {
		assertPut(t, memory, newRecord(fmt.Sprint(i+1), 1, ""), true)
	}
	for _, kv := range []kvstore.Store{memory, openKV(t, server.URL())} {
		if _, err := kv.Put(t.Context(), "table", newRecord("new", 1, "")); !errors.Is(err, kvstore.ErrTableFull) {
			t.Fatalf("%T: a write to a full table returned %v, expected ErrTableFull", kv, err)
		}
		assertPut(t, kv, kvstore.Record{Name: "1", Revision: 2, ExpiresAt: time.Now().Add(-time.Second)}, true)
		testutil.WaitUntilSuccess(t, "an expired record to be deleted", func() error {
			for range 50 {
				if _, err := kv.Put(t.Context(), "table", newRecord("new", 1, "")); err == nil {
					return nil
				}
			}
			return kvstore.ErrTableFull
		})
	}
}

// Readers that lag by different numbers of writes must all reconstruct the table.
func TestKVReadersConvergeUnderRandomWrites(t *testing.T) {
	t.Parallel()
	const nameCount, writeCount = 600, 2000
	server := redistest.Start(t)
	kv, random := openKV(t, server.URL()), mathrand.New(mathrand.NewPCG(1, 2))
	type follower struct {
		reader  *kvstore.Reader
		records map[string]kvstore.Record
	}
	followers := make(map[int]*follower) // by the number of writes between reads
	for _, interval := range []int{20, 50, 200, 1000} {
		followers[interval] = &follower{kvstore.NewReader(kv, "table"), make(map[string]kvstore.Record)}
	}
	expected := make(map[string]kvstore.Record)
	for i := 1; i <= writeCount; i++ {
		r := newRecord(fmt.Sprint(random.IntN(nameCount)), int64(i), strings.Repeat("v", random.IntN(800)))
		if random.IntN(4) == 0 {
			r.Name, r.ExpiresAt = fmt.Sprint("expired ", i), time.Now().Add(-time.Second)
		} else {
			expected[r.Name] = r
		}
		assertPut(t, kv, r, true)
		for interval, f := range followers {
			if i%interval != 0 {
				continue
			}
			changes, isWholeTable, err := f.reader.ReadChanges(t.Context())
			if isWholeTable {
				clear(f.records)
			}
			maps.Copy(f.records, changes)
			if err != nil || !maps.EqualFunc(f.records, expected, func(a, b kvstore.Record) bool { return a.Revision == b.Revision }) {
				t.Fatalf("write %d, interval %d: got %d records, %v; expected %d", i, interval, len(f.records), err, len(expected))
			}
			if interval <= 50 && len(changes) > interval {
				t.Fatalf("write %d: read %d records for %d writes", i, len(changes), interval)
			}
		}
	}
	if logLength, fieldCount := queryInt(server, "LLEN", tableLogKey), queryInt(server, "HLEN", tableKey); max(logLength, fieldCount) > nameCount*4/3 {
		t.Errorf("the log has %d entries and the hash %d fields, for at most %d records", logLength, fieldCount, nameCount)
	}
}
