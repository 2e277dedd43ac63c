package weir_test

import (
	"context"
	"fmt"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/limiter/memstore"
	"github.com/weir/weir/store"
)

func getHeapInUse() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func TestExpiredKeysAreFreed(t *testing.T) {
	for name, algorithm := range algorithms {
		synctest.Test(t, func(t *testing.T) {
			initialHeapBytes, store := getHeapInUse(), memstore.New(memstore.Options{})
			lim := newLimiter(t, algorithm(1_000_000, minute), weir.WithStore(store))
			const keys = 100_000
			for i := range keys {
				mustAllow(t, lim, strconv.Itoa(i))
			}
			// A log's memory depends on its number of charges, not on its limit.
			maxBytes := map[bool]int64{false: 68, true: 200}[name == "log"]
			if bytesPerKey := (getHeapInUse() - initialHeapBytes) / keys; store.Len() != keys || bytesPerKey > maxBytes {
				t.Errorf("%s: %d keys of %d bytes, expected %d of at most %d", name, store.Len(), bytesPerKey, keys, maxBytes)
			}
			time.Sleep(2*minute + 10*second)
			if retainedBytes := getHeapInUse() - initialHeapBytes; store.Len() != 0 || retainedBytes > 100_000 {
				t.Errorf("%s: %d keys and %d bytes are retained after expiry, expected 0 and at most 100000", name, store.Len(), retainedBytes)
			}
		})
	}
}

func TestEvictionKeepsTheMostUsedCounters(t *testing.T) {
	for name, algorithm := range algorithms {
		for _, limit := range []int{1, 1000} {
			clock := new(virtualClock)
			store := memstore.New(memstore.Options{MaxKeys: 1000, Clock: clock.now})
			lim := newLimiter(t, algorithm(int64(limit), hour), weir.WithStore(store))
			countAdmitted(t, lim, "throttled", limit+1)
			heavyKeyUsage := limit / 100
			countAdmitted(t, lim, "heavy", heavyKeyUsage)
			for i := range 20_000 {
				clock.set(time.Duration(i) * time.Microsecond)
				if !mustAllow(t, lim, strconv.Itoa(i)).Allowed {
					t.Fatalf("%s: new key %d was refused", name, i)
				}
			}
			if store.Len() > 1000 {
				t.Errorf("%s: the store has %d keys, expected at most 1000", name, store.Len())
			}
			if mustAllow(t, lim, "throttled").Allowed {
				t.Errorf("%s of %d: the exhausted counter was evicted", name, limit)
			}
			if actual := countAdmitted(t, lim, "heavy", limit); actual != limit-heavyKeyUsage {
				t.Errorf("%s: a key with usage %d of %d was admitted %d more times, expected the difference", name, heavyKeyUsage, limit, actual)
			}
		}
	}
}

func TestStoreFullOfRefusedKeysAcceptsNewKeys(t *testing.T) {
	store := memstore.New(memstore.Options{MaxKeys: 1, Clock: new(virtualClock).now})
	lim := newLimiter(t, weir.SlidingWindowLog(1, hour), weir.WithStore(store))
	for i := range 100 {
		if actual := countAdmitted(t, lim, strconv.Itoa(i), 2); actual != 1 || store.Len() != 1 {
			t.Fatalf("key %d was admitted %d times and the store has %d keys, expected 1 and 1", i, actual, store.Len())
		}
	}
}

// Table growth, expiry sweeps and deletions move slots; every key must keep its own usage.
func TestUsageIsPreservedAcrossGrowthExpiryAndDeletion(t *testing.T) {
	r, clock := newRandom(1), new(virtualClock)
	lim := newLimiter(t, weir.FixedWindow(1000, minute), weir.WithStore(memstore.New(memstore.Options{MaxKeys: 8000, Clock: clock.now})))
	usageByKey := make(map[string]int64)
	for i := range 100_000 {
		if i%20_000 == 0 {
			clock.elapsed.Add(int64(minute))
			clear(usageByKey)
		}
		key := strconv.Itoa(i/10_000*500 + r.IntN(3000))
		if r.IntN(5) == 0 {
			delete(usageByKey, key)
			if err := lim.Reset(t.Context(), key); err != nil {
				t.Fatal(err)
			}
			continue
		}
		usageByKey[key]++
		if actual := mustAllow(t, lim, key).Remaining; actual != 1000-usageByKey[key] {
			t.Fatalf("step %d: key %s has %d remaining, expected %d", i, key, actual, 1000-usageByKey[key])
		}
	}
}

// Fast-path decisions run without the shard lock while other goroutines move slots.
func TestCountsStayExactWhileSlotsMove(t *testing.T) {
	const storeCount, stableKeyCount, maxKeys, halfLimit = 8, 8, 1500, 1e9
	perKey, shared := compileLimit(t, weir.FixedWindow(2*halfLimit, hour).Named("per-key")), compileLimit(t, weir.TokenBucket(2*halfLimit, hour).Named("shared"))
	for range storeCount {
		lim := newLimiter(t, weir.WithStore(memstore.New(memstore.Options{MaxKeys: maxKeys, Clock: new(virtualClock).now})))
		// At 50% usage, these keys rank above all transient keys in eviction.
		for key := range stableKeyCount {
			mustDecide(t, lim, weir.Check{Rule: perKey, Key: strconv.Itoa(key), Cost: halfLimit})
		}
		mustDecide(t, lim, weir.Check{Rule: shared, Cost: halfLimit})

		var (
			group      sync.WaitGroup
			churnDone  atomic.Bool
			roundCount int64
		)
		group.Go(func() { // grows the table, frees slots, and evicts
			defer churnDone.Store(true)
			for i := range 2 * maxKeys {
				transient := weir.Check{Rule: perKey, Key: fmt.Sprint("transient ", i), Cost: 1}
				if mustDecide(t, lim, transient); i%3 == 0 {
					transient.Mode = store.Clear
					mustDecide(t, lim, transient)
				}
			}
		})
		for ; !churnDone.Load(); roundCount++ {
			for key := range stableKeyCount {
				checks := []weir.Check{{Rule: perKey, Key: strconv.Itoa(key), Cost: 1}, {Rule: shared, Cost: 1}}
				mustDecide(t, lim, checks[:1+key%2]...)
			}
		}
		group.Wait()
		for key := range stableKeyCount {
			if actual := getRemaining(t, lim, perKey, strconv.Itoa(key)); actual != halfLimit-roundCount {
				t.Fatalf("key %d has %d remaining after %d charges", key, actual, roundCount)
			}
		}
		if actual := getRemaining(t, lim, shared, ""); actual != halfLimit-roundCount*stableKeyCount/2 {
			t.Fatalf("the shared key has %d remaining after %d charges", actual, roundCount*stableKeyCount/2)
		}
	}
}

func TestMemoryDecisionDoesNotAllocate(t *testing.T) {
	for name, algorithm := range algorithms {
		clock := new(virtualClock)
		lim := newLimiter(t, algorithm(10, second), algorithm(1e6, minute).Named("long"), weir.WithStore(newMemoryStore(clock)))
		sendRequest := func() {
			clock.elapsed.Add(int64(70 * ms))
			mustAllow(t, lim, "key", weir.Cost(2))
		}
		for range 2000 {
			sendRequest()
		}
		if n := testing.AllocsPerRun(1000, sendRequest); n > 0 {
			t.Errorf("%s: %v allocations, expected 0", name, n)
		}
	}
}

func BenchmarkAllowInMemory(b *testing.B) {
	for _, count := range []int{1000, 1_000_000} {
		// Keys are contiguous and in order of use, so that reading one causes no cache miss.
		const width = 14
		var text []byte
		for _, i := range newRandom(1).Perm(count) {
			text = fmt.Appendf(text, "user-%09d", i)
		}
		keys := string(text)
		for name, algorithm := range algorithms {
			b.Run(name+"/"+strconv.Itoa(count), func(b *testing.B) {
				lim := newLimiter(b, algorithm(1e9/int64(count), day))
				for i := range count {
					mustAllow(b, lim, fmt.Sprintf("user-%09d", i))
				}
				for offset := 0; b.Loop(); offset += width {
					if offset == len(keys) {
						offset = 0
					}
					if _, err := lim.Allow(context.Background(), keys[offset:offset+width]); err != nil {
						b.Fatal(err)
					}
				}
			})
		}
	}
}

// BenchmarkNewKeys inserts twice as many keys as the store's MaxKeys.
func BenchmarkNewKeys(b *testing.B) {
	keys := make([]string, 1_000_000)
	for i := range keys {
		keys[i] = strconv.Itoa(i)
	}
	for b.Loop() {
		lim := newLimiter(b, weir.TokenBucket(100, day), weir.WithMaxKeys(len(keys)/2))
		for _, key := range keys {
			if _, err := lim.Allow(context.Background(), key); err != nil {
				b.Fatal(err)
			}
		}
	}
}
