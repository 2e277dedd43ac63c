package main

import (
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/weir/weir"
)

// A workload describes the load and the limits of a scenario. Every limit is per key and
// per limitPeriod, which is long enough that nothing refills or expires during a run.
type workload struct {
	store     storeKind
	algorithm weir.Algorithm // applies to Weir only; each peer has a fixed algorithm
	keyCount  int
	// zipf draws keys from a Zipf distribution, so that the most frequent keys exceed the
	// limit.
	zipf bool
	// callerCount is the number of goroutines, connections or HTTP/2 streams.
	callerCount int
	// limit is the number of requests per key; 0 selects computeUnreachableLimit.
	limit int64
	// flood exhausts every key's limit during the warm-up.
	flood bool
	// offeredRate is the requests per second of the latency phase; 0 skips that phase.
	offeredRate int

	// pipelined enables automatic pipelining for the peers that use go-redis.
	pipelined bool
	// limitCount is the number of limits per library call; 0 means 1.
	limitCount int
	// ruleCount is the number of routes, each with its own limit; 0 means no routes.
	ruleCount int
	feature   feature
	// h2load is set if h2load generates the load, over HTTP/2.
	h2load *h2loadConfig
	// upstream is the protocol of a proxy's upstream.
	upstream upstreamKind
	// logLineCount is the number of access log lines to replay.
	logLineCount int
	// overload is the only field that the overload suite reads.
	overload overloadWorkload
}

const limitPeriod = 24 * time.Hour

type storeKind string

const (
	storeMemory  storeKind = "memory"
	storeRedis   storeKind = "redis"
	storeCluster storeKind = "cluster"
	// storeDelayedRedis is Redis behind a proxy that delays each reply by 1 ms.
	storeDelayedRedis storeKind = "far-redis"
)

// computeUnreachableLimit returns a limit that no key can reach within duration. It is no
// larger than necessary, because a bucket that refills immediately stores no state.
func (w workload) computeUnreachableLimit(duration time.Duration) int64 {
	maxDecisionsPerSecond := 10e6
	if w.store == storeMemory {
		maxDecisionsPerSecond = 50e6
	}
	return max(1000, int64(maxDecisionsPerSecond*(duration.Seconds()+1))/int64(w.keyCount))
}

// A keyList is fixed-width keys, concatenated in order of use. Sequential reads cause no
// cache misses, and a string has no pointers for the garbage collector to scan.
type keyList string

const (
	keyPrefix       = "user-"
	keyNumberOffset = 100_000_000 // makes every key number 9 digits long
	keyWidth        = len(keyPrefix) + 9
)

func (l keyList) len() int        { return len(l) / keyWidth }
func (l keyList) at(i int) string { return string(l[i*keyWidth : (i+1)*keyWidth]) }

func appendKey(b []byte, number int) []byte {
	return strconv.AppendInt(append(b, keyPrefix...), int64(keyNumberOffset+number), 10)
}

func formatKey(number int) string { return string(appendKey(nil, number)) }

func parseKeyNumber(key string) int {
	n, _ := strconv.Atoi(key[len(keyPrefix):]) // Every key comes from appendKey, so it parses.
	return n - keyNumberOffset
}

// newKeyList returns the same keys for every implementation: Zipf samples if w.zipf is
// set, and otherwise consecutive random permutations of all keys.
func (w workload) newKeyList() keyList {
	const minKeyCount = 1 << 16
	random := rand.New(rand.NewPCG(1, 2))
	zipf := rand.NewZipf(random, 1.1, 1, uint64(w.keyCount-1))
	list := make([]byte, 0, max(w.keyCount, minKeyCount)*keyWidth)
	for len(list) < minKeyCount*keyWidth {
		for _, number := range random.Perm(w.keyCount) {
			if w.zipf {
				number = int(zipf.Uint64())
			}
			list = appendKey(list, number)
		}
	}
	return keyList(list)
}
