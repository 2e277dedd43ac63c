package record

import (
	"errors"
	"net/netip"
	"time"
)

// errThrottled is the result of a call that was not sent.
var errThrottled = errors.New("the call was throttled")

// A call is one request to the service, which every lookup of its value shares.
type call struct {
	value     string
	client    netip.AddrPort
	class     callClass
	createdAt time.Duration

	// record and hasAnswer are valid once done is closed.
	done      chan struct{}
	record    Record
	hasAnswer bool
}

// waitForResult reports whether the call ends within timeout.
func (k *call) waitForResult(timeout time.Duration) bool {
	if timeout <= 0 {
		return false
	}
	select {
	case <-k.done:
		return true
	case <-time.After(timeout):
		return false
	}
}

// startCall requires c.mu. The call outlives the requests that wait for it, so that a
// late answer is still cached.
func (c *Cache) startCall(value string, client netip.AddrPort, class callClass, now time.Duration) *call {
	k := &call{value: value, client: client, class: class, createdAt: now, done: make(chan struct{})}
	c.calls[value] = k
	c.pendingCounts[class]++
	go func() {
		service := c.service.Load()
		r, err := c.sendCall(k, service)
		if mustWarn := c.completeCall(k, r, err); mustWarn {
			c.log.Warn("the lookup service failed; cached records stay in use", "attribute", service.Name, "error", err)
		}
	}()
	return k
}

// sendCall waits for a call slot, and fetches the record if the miss budget allows it.
func (c *Cache) sendCall(k *call, service *Service) (Record, error) {
	select {
	case c.callSlots[k.class] <- struct{}{}:
		defer func() { <-c.callSlots[k.class] }()
	case <-time.After(service.Timeout):
		return "", errThrottled
	}
	if k.class == classRefresh {
		return c.fetch(service, k.value)
	}
	// Tokens are taken only now, so that a queue of real accounts does not exhaust them.
	c.mu.Lock()
	now := c.readClock()
	g, ok := c.budget.findGrant(k.value, k.client, now)
	if ok {
		c.budget.takeTokens(g, now)
	}
	c.mu.Unlock()
	if !ok {
		return "", errThrottled
	}
	r, err := c.fetch(service, k.value)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.budget.settleGrant(g, r != "", c.readClock())
	return r, err
}

// completeCall caches the result of k, and passes it to the requests that wait.
func (c *Cache) completeCall(k *call, r Record, err error) (mustWarn bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	isThrottled := errors.Is(err, errThrottled)
	e := &entry{value: k.value, record: r, updatedAt: c.readClock(), hasFailed: err != nil}
	switch {
	case isThrottled:
		c.stats.ThrottledCount++
	case err != nil:
		c.stats.FailureCount++
		mustWarn = claimWarning(&c.nextFailureWarning, e.updatedAt)
	case r == "":
		c.stats.MissCount++
	default:
		c.stats.FoundCount++
	}
	if previous := c.records.findEntry(k.value); previous != nil && err != nil {
		e.record = previous.record
	}
	switch {
	case e.record != "":
		c.records.storeEntry(e, c.service.Load().MaxCacheBytes)
		c.misses.deleteEntry(k.value)
	case isThrottled:
		c.budget.markThrottled(k.value, k.client, e.updatedAt)
	default:
		c.misses.storeEntry(e, maxMissBytes)
		c.records.deleteEntry(k.value)
	}
	delete(c.calls, k.value)
	c.pendingCounts[k.class]--
	k.record, k.hasAnswer = r, err == nil
	close(k.done)
	return mustWarn
}
