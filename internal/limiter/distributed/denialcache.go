package distributed

import (
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/limiter/algorithm"
	"github.com/weir/weir/store"
)

const (
	// denialCacheTTL bounds how long a cached refusal is served after a reset on another node.
	denialCacheTTL = int64(100 * time.Millisecond / time.Microsecond)
	// Once an entry is refreshAfter old, one caller queries the store, so that concurrent
	// callers do not all query it when the entry expires.
	refreshAfter       = denialCacheTTL * 9 / 10
	cacheShardCount    = 64
	maxEntriesPerShard = 4096
)

// A denialCache refuses requests without calling the store. Other nodes can only
// increase a counter's usage, so a key that is refused until time T cannot be
// allowed before T. It caches every check of a refused decision, not only the one
// that refused, because the response describes them all.
//
// Times are on this process's clock, in microseconds.
type denialCache struct {
	shards [cacheShardCount]cacheShard
	// latestExpiry is the latest expiry of any entry. After it, lookups are skipped.
	latestExpiry atomic.Int64
	resetCount   atomic.Uint64
}

type cacheShard struct {
	sync.Mutex
	entries           map[store.CounterID]cacheEntry
	insertsUntilSweep int
}

// A cacheEntry is a result that the store produced between callStartedAt and
// callEndedAt.
type cacheEntry struct {
	params                     *algorithm.Params
	cost                       int64
	refreshing                 bool
	withinLimit                bool
	storeNow                   int64
	usage                      store.State
	callStartedAt, callEndedAt int64
	refusedUntil               int64 // 0 unless this check refused
	expiresAt                  int64 // at most the cache's latestExpiry
}

// A callStart records the time and the cache's resetCount before a store call.
type callStart struct {
	at         int64
	resetCount uint64
}

func newDenialCache() *denialCache {
	cache := new(denialCache)
	for i := range cache.shards {
		cache.shards[i].entries = make(map[store.CounterID]cacheEntry)
	}
	return cache
}

func (cache *denialCache) beginCall(now int64) callStart {
	return callStart{at: now, resetCount: cache.resetCount.Load()}
}

func (cache *denialCache) getShard(c *store.Check) *cacheShard {
	return &cache.shards[c.CounterID().Hi%cacheShardCount]
}

// lookupEntry returns c's entry, if it was cached under the same parameters.
func (cache *denialCache) lookupEntry(c *store.Check, now int64) (cacheEntry, bool) {
	shard := cache.getShard(c)
	shard.Lock()
	entry, ok := shard.entries[c.CounterID()]
	shard.Unlock()
	return entry, ok && now >= entry.callStartedAt && *entry.params == *algorithm.ParamsAt(c.Rule, now)
}

func (entry *cacheEntry) refusesCheck(c *store.Check, now int64) bool {
	return c.Mode == store.Enforce && c.Cost >= entry.cost && now < entry.refusedUntil
}

// getResult advances the entry to now by the minimum time that can have passed on
// the store's clock, so that RetryAfter is never too short.
func (entry *cacheEntry) getResult(cost, now int64) store.CheckResult {
	storeNow := entry.storeNow + max(now-entry.callEndedAt, 0)
	usage := entry.params.Advance(entry.usage, storeNow)
	return store.CheckResult{WithinLimit: entry.params.WithinLimit(usage, cost), Now: storeNow, Usage: usage}
}

// isValidForLog reports whether the entry still describes a sliding log. Its state
// holds the time of only one charge, which depends on the cost that it was read for.
func (entry *cacheEntry) isValidForLog(c *store.Check) bool {
	if entry.usage.Used > 0 && c.Now >= entry.usage.Extra+entry.params.Period {
		return false
	}
	if entry.withinLimit {
		return c.WithinLimit
	}
	return c.Cost == entry.cost
}

// lookupDenial reports whether the cache refuses the checks, and if so sets their results.
func (cache *denialCache) lookupDenial(checks []store.Check, now int64) bool {
	if now >= cache.latestExpiry.Load() {
		return false
	}
	refused := false
	for i := range checks {
		c := &checks[i]
		if !c.Mode.IsConditional() {
			return false
		}
		entry, ok := cache.lookupEntry(c, now)
		if !ok || now >= entry.expiresAt || now-entry.callStartedAt >= refreshAfter && !entry.refreshing && cache.claimRefresh(c) {
			return false
		}
		if c.CheckResult = entry.getResult(c.Cost, now); entry.params.Kind == store.SlidingLog && !entry.isValidForLog(c) {
			return false
		}
		refused = refused || !c.WithinLimit && entry.refusesCheck(c, now)
	}
	return refused
}

// claimRefresh sets the refreshing flag of c's entry. It reports false if the entry is
// absent or the flag was already set.
func (cache *denialCache) claimRefresh(c *store.Check) bool {
	shard := cache.getShard(c)
	shard.Lock()
	defer shard.Unlock()
	entry, ok := shard.entries[c.CounterID()]
	if !ok || entry.refreshing {
		return false
	}
	entry.refreshing = true
	shard.entries[c.CounterID()] = entry
	return true
}

// storeResults caches the results of a refused decision. For an allowed decision it
// only updates existing entries, so that they include this node's own charges.
func (cache *denialCache) storeResults(checks []store.Check, call callStart, backend store.Store) {
	for i := range checks {
		if checks[i].Mode == store.Clear {
			cache.resetCount.Add(1)
			break
		}
	}
	refused := !store.AllAllowed(checks)
	if !refused && call.at >= cache.latestExpiry.Load() {
		return
	}
	for i := range checks {
		c := &checks[i]
		if c.Degraded && c.Mode.IsConditional() {
			continue
		}
		shard := cache.getShard(c)
		shard.Lock()
		oldEntry, found := shard.entries[c.CounterID()]
		switch {
		case !c.Mode.IsConditional():
			if c.Mode != store.Peek {
				delete(shard.entries, c.CounterID())
			}
		case cache.resetCount.Load() != call.resetCount: // the result may predate a reset
		case refused:
			if entry := newCacheEntry(c, call, backend.Now()); found || shard.evictIfFull(&entry) {
				shard.entries[c.CounterID()] = entry
				cache.raiseLatestExpiry(entry.expiresAt)
			}
		case found && call.at >= oldEntry.expiresAt:
			delete(shard.entries, c.CounterID())
		case found && (oldEntry.refusedUntil == 0 || oldEntry.callEndedAt <= call.at): // do not replace a cached refusal that may be newer
			entry := newCacheEntry(c, call, backend.Now())
			entry.expiresAt = oldEntry.expiresAt
			shard.entries[c.CounterID()] = entry
		}
		shard.Unlock()
	}
}

func newCacheEntry(c *store.Check, call callStart, now time.Time) cacheEntry {
	entry := cacheEntry{
		params: algorithm.ParamsAt(c.Rule, c.Now), cost: c.Cost, withinLimit: c.WithinLimit,
		storeNow: c.Now, usage: c.Usage, callStartedAt: call.at, callEndedAt: now.UnixMicro(),
		expiresAt: call.at + denialCacheTTL,
	}
	if !c.WithinLimit && c.Mode == store.Enforce {
		entry.refusedUntil = call.at + denialCacheTTL
		if d := algorithm.Interpret(c); !d.Never {
			entry.refusedUntil = call.at + d.RetryAfter.Microseconds()
		}
	}
	return entry
}

func (cache *denialCache) raiseLatestExpiry(t int64) {
	for last := cache.latestExpiry.Load(); last < t && !cache.latestExpiry.CompareAndSwap(last, t); {
		last = cache.latestExpiry.Load()
	}
}

// evictIfFull reports whether the shard has capacity for entry. If the shard is full
// and entry is a refusal, it evicts an arbitrary entry.
func (shard *cacheShard) evictIfFull(entry *cacheEntry) bool {
	if shard.insertsUntilSweep--; shard.insertsUntilSweep < 0 {
		maps.DeleteFunc(shard.entries, func(_ store.CounterID, oldEntry cacheEntry) bool { return oldEntry.expiresAt <= entry.callEndedAt })
		shard.insertsUntilSweep = len(shard.entries) + 16
	}
	if len(shard.entries) >= maxEntriesPerShard && entry.refusedUntil > 0 {
		for other := range shard.entries {
			delete(shard.entries, other)
			break
		}
	}
	return len(shard.entries) < maxEntriesPerShard
}
