package memstore

import (
	"hash/maphash"
	"math/rand/v2"
	"strconv"
	"testing"
	"time"

	"github.com/weir/weir/store"
)

var hashSeed = maphash.MakeSeed()

func newTrackedStore(maxKeys int, clock func() time.Time) *Store {
	return NewTracked(Options{MaxKeys: maxKeys, Clock: clock}, func(key string) (hi, lo uint64) {
		return maphash.String(hashSeed, key), maphash.String(hashSeed, key+" ")
	})
}

func encodeAllChanges(m *Store, includeTransient bool) (e Encoding, isComplete bool) {
	isComplete = true
	for i := range m.ShardCount() {
		isComplete = m.EncodeChanges(&e, i, includeTransient) && isComplete
	}
	return e, isComplete
}

func TestOnlyChangedLongLivedCountersAreEncoded(t *testing.T) {
	m, hourly, perSecond := newTrackedStore(0, getFixedTime), newRule(store.FixedWindow), newRule(store.FixedWindow)
	perSecond.ID[1], perSecond.Params.Period = 2, time.Second.Microseconds()
	for _, step := range []struct {
		name             string
		check            store.Check
		includeTransient bool
		expectedCount    int
	}{
		{"a new counter", store.Check{Rule: hourly, Cost: 1}, false, 1},
		{"a charge", store.Check{Rule: hourly, Cost: 999}, false, 1},
		{"a refusal", store.Check{Rule: hourly, Cost: 1}, false, 0},
		{"a transient counter", store.Check{Rule: perSecond, Cost: 1}, false, 0},
		{"a shutdown", store.Check{Rule: hourly, Mode: store.Peek}, true, 1},
		{"a reset", store.Check{Rule: hourly, Mode: store.Clear}, false, 1},
	} {
		m.DecideValidated([]store.Check{step.check})
		if e, _ := encodeAllChanges(m, step.includeTransient); e.CounterCount != step.expectedCount {
			t.Errorf("%s: encoded %d counters, expected %d", step.name, e.CounterCount, step.expectedCount)
		}
	}
}

func TestLongLogIsEncodedIncrementally(t *testing.T) {
	now := getFixedTime()
	m, rule := newTrackedStore(0, func() time.Time { return now }), newRule(store.SlidingLog)
	for i := range 1000 {
		now = now.Add(time.Second)
		m.DecideValidated([]store.Check{{Rule: rule, Cost: 1}})
		if e, _ := encodeAllChanges(m, false); i > 2*minCheckpointEntries && len(e.Batches[0]) > 100 {
			t.Fatalf("charge %d is encoded in %d bytes, expected at most 100", i, len(e.Batches[0]))
		}
	}
}

func TestRemovalsAreBounded(t *testing.T) {
	m, rule := newTrackedStore(100, getFixedTime), newRule(store.FixedWindow)
	for i := range 3 * minShardKeys {
		m.DecideValidated([]store.Check{{Rule: rule, Key: strconv.Itoa(i), Cost: 1}})
	}
	if e, isComplete := encodeAllChanges(m, false); isComplete || e.CounterCount > minShardKeys+100 {
		t.Errorf("encoded %d counters with isComplete %t, expected at most %d and false", e.CounterCount, isComplete, minShardKeys+100)
	}
}

func TestRestoreRejectsMalformedBatches(t *testing.T) {
	source, r := newTrackedStore(100, getFixedTime), rand.New(rand.NewPCG(1, 1))
	for i := range 20 {
		source.DecideValidated([]store.Check{{Rule: newRule(store.SlidingLog), Key: strconv.Itoa(i), Cost: 1}})
	}
	e, _ := encodeAllChanges(source, false)
	errorCount := 0
	for range 500 {
		batch := append([]byte(nil), e.Batches[0][:1+r.IntN(len(e.Batches[0]))]...)
		batch[r.IntN(len(batch))] = byte(r.Uint32())
		m := newTrackedStore(10, getFixedTime)
		restorer := NewRestorer(m)
		if _, err := restorer.AddBatch(batch); err != nil {
			errorCount++
		}
		if restorer.Finish(); m.Len() > 10 {
			t.Fatalf("restored %d counters, expected at most MaxKeys", m.Len())
		}
	}
	if errorCount < 400 {
		t.Errorf("%d of 500 truncated batches were rejected, expected at least 400", errorCount)
	}
}
