package record

import (
	"hash/maphash"
	"log/slog"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"time"
	"unicode/utf8"
)

const (
	maxValueBytes = 8 << 10
	maxMissBytes  = 8 << 20
	// maxPendingCalls bounds the queued and running calls of each class.
	maxPendingCalls = 4096
	// maxRefreshWait is how long after a refresh starts the requests for an expired record
	// wait for it. A healthy service answers sooner, so a revoked key is not admitted.
	maxRefreshWait = 250 * time.Millisecond
	// After a failed call, the next is made after a quarter of the TTL, or at most this long.
	maxRefreshRetryDelay = 10 * time.Second
	maxUnknownRetryDelay = time.Second
	warningInterval      = 10 * time.Second
)

// A Cache looks up the records of one service. It is safe for concurrent use, and runs a
// goroutine only for each pending call.
type Cache struct {
	service   atomic.Pointer[Service]
	fetch     func(s *Service, value string) (Record, error)
	log       *slog.Logger
	startTime time.Time // the origin of every time in the package
	// callSlots has one element for each running call.
	callSlots [classCount]chan struct{}
	// misses has the values without a record: those that the service does not know, or failed on.
	records, misses table

	mu                                      sync.Mutex
	calls                                   map[string]*call // by value
	pendingCounts                           [classCount]int
	budget                                  *missBudget // allocated by the first call
	stats                                   Stats
	nextFailureWarning, nextThrottleWarning time.Duration
}

// Stats counts a cache's calls since it was created, and its current content.
type Stats struct {
	// Name is the attribute's name.
	Name                                string
	FoundCount, MissCount, FailureCount uint64
	// ThrottledCount counts the calls that were not made, for lack of budget or of a call slot.
	ThrottledCount uint64
	RecordCount    int
	RecordBytes    int64
}

// A Query is one request's lookup.
type Query struct {
	Value string
	// Client selects the miss budget. Its address and its port are zero if they are not known.
	Client netip.AddrPort
	// Prefetch starts any call that is needed, but does not wait for it.
	Prefetch bool
}

func newCache(log *slog.Logger) *Cache {
	c := &Cache{fetch: (*Service).fetchRecord, log: log, startTime: time.Now(), calls: make(map[string]*call)}
	for class := range c.callSlots {
		c.callSlots[class] = make(chan struct{}, maxConcurrentCalls)
	}
	return c
}

func (c *Cache) readClock() time.Duration { return time.Since(c.startTime) }

// FindRecord returns the record of q.Value, which is empty for a miss. ok is false if the
// service gave no answer and no earlier record is cached. It blocks for at most
// Service.Timeout, and does not retain q.Value.
func (c *Cache) FindRecord(q Query) (r Record, ok bool) {
	service, now := c.service.Load(), c.readClock()
	for {
		if e := c.records.findEntry(q.Value); e != nil {
			if r, ok = c.useRecord(e, service, now, q.Prefetch); ok {
				return r, true
			}
			continue
		}
		if e := c.findFreshMiss(q.Value, service, now); e != nil {
			return "", !e.hasFailed
		}
		// JSON cannot carry invalid UTF-8, so the service would receive a different value.
		if len(q.Value) > maxValueBytes || !utf8.ValidString(q.Value) {
			return "", true
		}
		switch pending, isCached := c.joinUnknownCall(q, service, now); {
		case isCached:
		case pending == nil || q.Prefetch || !pending.waitForResult(pending.createdAt+service.Timeout-now):
			return "", false
		default:
			return pending.record, pending.hasAnswer
		}
	}
}

// useRecord returns the record for a request that found e, and starts a refresh if one is
// due. It returns false if e has been replaced or evicted.
func (c *Cache) useRecord(e *entry, service *Service, now time.Duration, prefetch bool) (Record, bool) {
	age, refreshAge := now-e.updatedAt, service.TTL-service.TTL/4
	if e.hasFailed {
		refreshAge = min(service.TTL/4, maxRefreshRetryDelay)
	}
	if age < refreshAge {
		return e.record, true
	}
	refresh := e.refresh.Load()
	if refresh == nil {
		var isCurrent bool
		if refresh, isCurrent = c.joinRefresh(e, now); !isCurrent {
			return "", false
		}
	}
	if age >= service.TTL && refresh != nil && !prefetch &&
		refresh.waitForResult(refresh.createdAt+min(maxRefreshWait, service.Timeout)-now) && refresh.hasAnswer {
		return refresh.record, true
	}
	return e.record, true
}

func (c *Cache) findFreshMiss(value string, service *Service, now time.Duration) *entry {
	e := c.misses.findEntry(value)
	if e == nil || now-e.updatedAt >= service.TTL || e.hasFailed && now-e.updatedAt >= min(service.TTL/4, maxUnknownRetryDelay) {
		return nil
	}
	return e
}

// joinRefresh returns the call that refreshes e, or nil if the queue is full.
func (c *Cache) joinRefresh(e *entry, now time.Duration) (refresh *call, isCurrent bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.records.findEntry(e.value) != e:
		return nil, false
	case e.refresh.Load() != nil:
	case c.pendingCounts[classRefresh] == maxPendingCalls:
		c.stats.ThrottledCount++
	default:
		e.refresh.Store(c.startCall(e.value, netip.AddrPort{}, classRefresh, now))
	}
	return e.refresh.Load(), true
}

// joinUnknownCall returns the call for a value that has no record, or nil if it is
// throttled. isCached is set if a call has ended since the caller read the tables.
func (c *Cache) joinUnknownCall(q Query, service *Service, now time.Duration) (pending *call, isCached bool) {
	c.mu.Lock()
	if c.budget == nil {
		c.budget = &missBudget{seed: maphash.MakeSeed()}
	}
	pending, isCached = c.calls[q.Value], c.records.findEntry(q.Value) != nil || c.findFreshMiss(q.Value, service, now) != nil
	mustWarn := false
	if pending == nil && !isCached {
		if g, ok := c.budget.findGrant(q.Value, q.Client, now); ok && c.pendingCounts[g.class] < maxPendingCalls {
			pending = c.startCall(strings.Clone(q.Value), q.Client, g.class, now)
		} else if !q.Prefetch { // the lookup that follows a prefetch is not a retry
			c.budget.markThrottled(q.Value, q.Client, now)
			c.stats.ThrottledCount++
			mustWarn = claimWarning(&c.nextThrottleWarning, now)
		}
	}
	c.mu.Unlock()
	if mustWarn {
		c.log.Warn("too many values without a record; some are not looked up, and follow on_failure", "attribute", service.Name)
	}
	return pending, isCached
}

// claimWarning reports whether *nextWarning has passed, and if so advances it.
func claimWarning(nextWarning *time.Duration, now time.Duration) bool {
	if now < *nextWarning {
		return false
	}
	*nextWarning = now + warningInterval
	return true
}

func (c *Cache) readStats() Stats {
	c.mu.Lock()
	defer c.mu.Unlock()
	stats := c.stats
	stats.Name, stats.RecordCount, stats.RecordBytes = c.service.Load().Name, c.records.evictionQueue.Len(), c.records.usedBytes
	return stats
}
