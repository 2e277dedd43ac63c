package redisstore_test

import (
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
	"github.com/weir/weir/store"
)

// encodeState returns the value of a string key.
func encodeState(numbers ...float64) string {
	return string(testutil.Must(binary.Append(nil, binary.LittleEndian, numbers)))
}

// encodeEntry returns a 13-byte log entry: the timestamp at in 7 bytes, then total in 6
// bytes, both little-endian.
func encodeEntry(at, total uint64) string {
	return string(binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(nil, at)[:7], total)[:13])
}

// newCorruptingCommands returns commands, without the key argument, that store invalid values.
func newCorruptingCommands(now time.Time) [][]string {
	at, nan, inf := float64(now.UnixMicro()), math.NaN(), math.Inf(1)
	commands := [][]string{
		{"SET", ""}, {"SET", "17"}, {"SET", strings.Repeat("x", 40)}, {"SET", strings.Repeat("\xff", 40)}, {"SET", strings.Repeat("x", 1<<16)},
		{"HSET", "field", "value"}, {"SADD", "member"}, {"ZADD", "1", "member"}, {"XADD", "*", "field", "value"}, {"PFADD", "member"},
		{"RPUSH", "one"}, {"RPUSH", "", ""}, {"RPUSH", "a", "b", "c", "d", "e"}, {"RPUSH", encodeEntry(0, 0)},
	}
	for field := range 5 {
		for _, invalid := range []float64{nan, inf, -inf, -1, 0.5, 1 << 47, 1<<52 - 1, 1e300} {
			numbers := []float64{at, at + 1e9, 3, 1, at + 2e9}
			numbers[field] = invalid
			commands = append(commands, []string{"SET", encodeState(numbers...)})
		}
	}
	const length = 9
	for index := range length {
		for _, invalid := range []string{"short", strings.Repeat("\xff", 13), encodeEntry(0, 0), encodeEntry(1<<52-1, 5), encodeEntry(uint64(at), 1<<48-1)} {
			log := []string{"RPUSH", encodeEntry(0, 0)}
			for i := uint64(1); i < length; i++ {
				log = append(log, encodeEntry(uint64(at)-length+i, i))
			}
			log[1+index] = invalid
			commands = append(commands, log)
		}
	}
	random := rand.New(rand.NewPCG(1, 2))
	for range 20 {
		log := []string{"RPUSH"}
		for range 2 + random.IntN(length) {
			log = append(log, encodeEntry(uint64(at)-random.Uint64N(length), random.Uint64N(1<<random.IntN(49))))
		}
		commands = append(commands, log)
	}
	return commands
}

// A corruptionFixture has one counter of each algorithm, whose values are overwritten.
type corruptionFixture struct {
	*node
	server     *redistest.Server
	clock      *fakeClock
	limits     []*weir.Rule
	keys       []string
	operations []weir.Check
}

func newCorruptionFixture(t *testing.T) *corruptionFixture {
	t.Helper()
	server := redistest.Start(t)
	fixture := &corruptionFixture{server: server, clock: new(fakeClock), limits: compileAllAlgorithms(10)}
	fixture.node = newNode(t, server.URL(), redisstore.Options{Clock: fixture.clock.now})
	fixture.mustDecide(newChecks("corrupted", fixture.limits...)...)
	fixture.keys = listKeys(server)
	fixture.operations = []weir.Check{
		{Cost: 1, Mode: store.Reserve},
		{Cost: 7, Mode: store.Reserve},
		{Cost: -1, Mode: store.Force, ChargedAt: fixture.clock.now().UnixMicro() - 4},
		{Cost: 3, Mode: store.ChargeAvailable},
		{Mode: store.Clear},
	}
	return fixture
}

// decideAfterCorruption runs command on the counters before each of the operations, which
// share their batch with checks on two intact keys.
func (fixture *corruptionFixture) decideAfterCorruption(command []string) {
	fixture.t.Helper()
	newIntactChecks := func(key string) []weir.Check { // charged even if the corrupted key is refused
		checks := newChecks(key, countingRules...)
		for i := range checks {
			checks[i].Mode = store.Force
		}
		return checks
	}
	for _, operation := range fixture.operations {
		const overwriteScript = `for _, key in ipairs(KEYS) do redis.call('DEL', key) redis.call(ARGV[1], key, unpack(ARGV, 2)) end`
		fixture.server.Do(slices.Concat([]string{"EVAL", overwriteScript, fmt.Sprint(len(fixture.keys))}, fixture.keys, command)...)
		// A single decision is always a single batch.
		checks := newIntactChecks("intact-1")
		for _, rule := range fixture.limits {
			operation.Rule, operation.Key = rule, "corrupted"
			checks = append(checks, operation)
		}
		checks = append(checks, newIntactChecks("intact-2")...)
		if fixture.mustDecide(checks...).Degraded {
			fixture.t.Fatalf("%.200q failed the batch", command)
		}
	}
}

func FuzzStoredValue(f *testing.F) {
	const entrySize, maxEntries = 13, 100
	at := new(fakeClock).now().UnixMicro()
	f.Add([]byte(encodeState(float64(at), float64(at)+1e9, 3, 1, float64(at)+2e9)))
	f.Add([]byte(encodeEntry(0, 0) + encodeEntry(uint64(at)-9, 2) + encodeEntry(uint64(at)-4, 5) + encodeEntry(uint64(at)-1, 8) + encodeEntry(uint64(at), 9)))
	f.Fuzz(func(t *testing.T, value []byte) {
		fixture, log := newCorruptionFixture(t), []string{"RPUSH"}
		fixture.decideAfterCorruption([]string{"SET", string(value)})
		for element := range slices.Chunk(value[:min(len(value), maxEntries*entrySize)], entrySize) {
			log = append(log, string(element))
		}
		if len(value) > 0 {
			fixture.decideAfterCorruption(log)
		}
	})
}

func TestCorruptValueDoesNotAffectOtherKeys(t *testing.T) {
	t.Parallel()
	fixture := newCorruptionFixture(t)
	for _, command := range newCorruptingCommands(fixture.clock.now()) {
		fixture.decideAfterCorruption(command)
	}

	expected := int64(len(newCorruptingCommands(fixture.clock.now())) * len(fixture.operations))
	for _, rule := range countingRules {
		if first, last := fixture.getUsage("intact-1", rule), fixture.getUsage("intact-2", rule); first != expected || last != expected {
			t.Errorf("the intact keys were charged %d and %d, expected %d", first, last, expected)
		}
	}
	if fixture.countLogMatches("corrupt or foreign value") == 0 {
		t.Error("expected a warning about the corrupt values")
	}
}

func TestForeignValueIsReset(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	for _, foreign := range [][]string{{"SET", "17"}, {"RPUSH", "a", "b"}, {"HSET", "field", "value"}} {
		server.Do("FLUSHALL")
		nodes := newNodeGroup(t, server.URL(), redisstore.Options{})
		nodes.sendRequests("client", 1)
		for _, key := range listKeys(server) {
			server.Do("DEL", key)
			server.Do(append([]string{foreign[0], key}, foreign[1:]...)...)
		}
		nodes.assertSharedQuota("client", quota)
		assertMaxTTL(t, server, day+day/16) // a log's TTL is rounded up by at most 1/16 of the period
	}
}
