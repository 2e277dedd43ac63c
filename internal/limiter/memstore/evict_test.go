package memstore

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/weir/weir/store"
)

func TestQuickselectMatchesSort(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	for range 2000 {
		values, distinctCount := make([]float64, 1+r.IntN(40)), 1+r.IntN(40)
		for i := range values {
			values[i] = float64(r.IntN(distinctCount))
		}
		sorted, n := slices.Sorted(slices.Values(values)), 1+r.IntN(len(values))
		if threshold, ties := selectKthSmallest(values, n); threshold != sorted[n-1] || ties != n-slices.Index(sorted, threshold) {
			t.Fatalf("the %d lowest of %v: up to %v, with %d ties", n, sorted, threshold, ties)
		}
	}
}

// newRule returns a rule of 1,000 units per hour.
func newRule(kind store.Kind) *store.Rule {
	return &store.Rule{ID: [2]uint64{uint64(kind), 1}, Params: store.Params{Kind: kind, Capacity: 1000, Period: time.Hour.Microseconds(), Resolution: 1}}
}

func getFixedTime() time.Time { return time.Unix(1_800_000_000, 0) }

// computeMeanProbeLength returns the mean number of slots that an insert skips.
func computeMeanProbeLength(array *slotArray) int {
	total := 0
	for start := range array.slots {
		for i := start; array.getTag(i) != 0; i = array.nextIndex(i) {
			total++
		}
	}
	return total / len(array.slots)
}

func TestEvictingTiesKeepsProbesShort(t *testing.T) {
	const maxKeys = 8000
	m, rule := New(Options{MaxKeys: maxKeys, Clock: getFixedTime}), newRule(store.FixedWindow)
	for i := range 10 * maxKeys {
		m.DecideValidated([]store.Check{{Rule: rule, Key: strconv.Itoa(i), Cost: 1}})
	}
	// Linear probing at the maximum load of 85% skips 22 slots on average.
	if length := computeMeanProbeLength(m.shards[0].array.Load()); length > 100 {
		t.Errorf("the mean probe length is %d, expected at most 100", length)
	}
	if count := m.Len(); count > maxKeys || count < maxKeys*15/16 {
		t.Errorf("the store has %d counters, expected within a sixteenth of %d", count, maxKeys)
	}
}
