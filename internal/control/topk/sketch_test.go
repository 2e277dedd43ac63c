package topk

import (
	"crypto/sha256"
	"encoding/base64"
	"math/rand/v2"
	"runtime"
	"strconv"
	"testing"
)

func makeKey(i int) string {
	sum := sha256.Sum256([]byte(strconv.Itoa(i)))
	return base64.RawURLEncoding.EncodeToString(sum[:16])
}

func measureHeapBytes() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestFindsHeavyHittersAmongMillionKeys(t *testing.T) {
	const heavyKeyCount, capacity = 10, 4096
	var (
		sketch      Sketch
		exactCounts [heavyKeyCount]uint64
	)
	initialHeapBytes := measureHeapBytes()
	addKey := func(i int) { sketch.Add(makeKey(i), capacity, func() string { return strconv.Itoa(i) }) }
	r := rand.New(rand.NewPCG(1, 1))
	for i := range 1_000_000 {
		addKey(heavyKeyCount + i)
		if h := r.IntN(heavyKeyCount); r.IntN(1000) < 10+3*(heavyKeyCount-h) && i > 100_000 { // 0.1% to 0.4% each, starting after the sketch is full
			addKey(h)
			exactCounts[h]++
		}
	}
	if usedBytes := measureHeapBytes() - initialHeapBytes; usedBytes > 256*capacity {
		t.Errorf("a sketch of %d keys uses %d bytes, expected at most 256 per key", capacity, usedBytes)
	}
	for i, actual := range sketch.TopN(heavyKeyCount) {
		if actual.Text != strconv.Itoa(i) || actual.Key != makeKey(i) || actual.Count > exactCounts[i] || actual.Count < exactCounts[i]*97/100 {
			t.Errorf("rank %d: %+v, expected key %d with %d", i+1, actual, i, exactCounts[i])
		}
	}
}

func TestCountsCoverTwoWindows(t *testing.T) {
	var sketch Sketch
	for window, expected := range []uint64{1, 3, 5} {
		for range window + 1 {
			sketch.Add(makeKey(1), 128, func() string { return "one" })
		}
		if actual := sketch.TopN(9); len(actual) != 1 || actual[0].Count != expected {
			t.Errorf("window %d: %+v, expected count %d", window, actual, expected)
		}
		sketch.Rotate()
	}
	if sketch.Rotate(); len(sketch.TopN(9)) != 0 {
		t.Error("expected an idle key to be removed after two rotations")
	}
}

func TestAddDoesNotAllocateForTrackedKey(t *testing.T) {
	var sketch Sketch
	key := makeKey(1)
	addKey := func() { sketch.Add(key, 128, func() string { return "one" }) }
	addKey()
	if allocations := testing.AllocsPerRun(100, addKey); allocations != 0 {
		t.Errorf("Add made %v allocations, expected 0", allocations)
	}
}

func BenchmarkAdd(b *testing.B) {
	for _, keyCount := range []int{100, 1_000_000} {
		keys := make([]string, keyCount)
		for i := range keys {
			keys[i] = makeKey(i)
		}
		b.Run(strconv.Itoa(keyCount), func(b *testing.B) {
			var sketch Sketch
			for i := 0; b.Loop(); i++ {
				sketch.Add(keys[i%keyCount], 4096, func() string { return "text" })
			}
		})
	}
}
