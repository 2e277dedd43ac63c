package record

import (
	"hash/maphash"
	"net/netip"
	"time"
)

// A callClass is a group of calls with its own queue, concurrency limit and, except for
// classRefresh, miss budget. A flood in one class does not delay another.
type callClass int

const (
	// classRefresh is for a value that has a record.
	classRefresh callClass = iota
	// classNoRecentMiss is for a client that has caused no miss for recentMissPeriod.
	classNoRecentMiss
	classRecentMiss
	// classNewConnection is for a connection that has had no miss or throttled lookup for
	// recentMissPeriod, which distinguishes a client from a flood at the same address.
	classNewConnection
	// classRetry is for a value that was throttled before. A real client repeats its key,
	// which distinguishes it from a flood of unique keys even at the same address.
	classRetry
	classCount
)

const (
	// maxConcurrentCalls is for each class. It is below the bursts of clientRate and
	// classNoRecentMiss, so calls that find records are never throttled by each other.
	maxConcurrentCalls = 64
	recentMissPeriod   = time.Minute
)

// A rate is the refill interval and capacity of a token bucket.
type rate struct {
	interval time.Duration
	burst    int
}

var (
	classRates = [classCount]rate{
		classNoRecentMiss:  {time.Second / 100, 200},
		classRecentMiss:    {time.Second / 50, 100},
		classNewConnection: {time.Second / 50, 100},
		classRetry:         {time.Second / 50, 100},
	}
	clientRate = rate{time.Second / 20, 100}
	// clientReserveRate applies to classNewConnection and to classRetry, separately.
	clientReserveRate = rate{time.Second / 10, 64}
)

// A bucket is a token bucket, stored as the time at which it is full.
type bucket time.Duration

func (b *bucket) hasToken(r rate, now time.Duration) bool {
	return time.Duration(*b)-now <= time.Duration(r.burst-1)*r.interval
}

func (b *bucket) takeToken(r rate, now time.Duration) {
	*b = bucket(max(time.Duration(*b), now) + r.interval)
}

type clientState struct {
	firstAttempts, newConnections, retries bucket
	recentMissUntil                        time.Duration
}

// A missBudget limits the calls that find no record. A call takes tokens when it starts,
// and returns them if it finds one. The tables have a fixed size and a random seed, so
// a flood can neither grow them nor choose collisions. Its methods require Cache.mu.
type missBudget struct {
	seed    maphash.Seed
	classes [classCount]bucket
	clients [1 << 16]clientState // indexed by the hash of the address
	// connections has each connection's recentMissUntil, indexed by the hash of its address and port.
	connections [1 << 16]time.Duration
	// throttledValues has the fingerprints of recently throttled values.
	throttledValues [1 << 19]uint16
}

// A grant identifies the tokens for one call.
type grant struct {
	class callClass
	// client is nil for a request without an address, which only its class limits.
	client *clientState
	// connection is an element of missBudget.connections, or nil if the port is not known.
	connection *time.Duration
}

func (g grant) getClientBucket() (*bucket, rate) {
	switch g.class {
	case classNewConnection:
		return &g.client.newConnections, clientReserveRate
	case classRetry:
		return &g.client.retries, clientReserveRate
	}
	return &g.client.firstAttempts, clientRate
}

// findGrant returns the first class in which client has tokens for value, if there is one.
func (m *missBudget) findGrant(value string, client netip.AddrPort, now time.Duration) (grant, bool) {
	g := grant{connection: m.locateConnection(client)}
	if client.IsValid() {
		g.client = m.locateClient(client.Addr())
	}
	slot, fingerprint := m.locateFingerprint(value)
	for g.class = classNoRecentMiss; g.class < classCount; g.class++ {
		switch {
		case g.class == classNoRecentMiss && g.client != nil && now < g.client.recentMissUntil:
		case g.class == classNewConnection && (g.connection == nil || now < *g.connection):
		case g.class == classRetry && *slot != fingerprint:
		case !m.classes[g.class].hasToken(classRates[g.class], now):
		case g.client == nil:
			return g, true
		default:
			if b, r := g.getClientBucket(); b.hasToken(r, now) {
				return g, true
			}
		}
	}
	return grant{}, false
}

func (m *missBudget) takeTokens(g grant, now time.Duration) {
	if m.classes[g.class].takeToken(classRates[g.class], now); g.client != nil {
		b, r := g.getClientBucket()
		b.takeToken(r, now)
	}
}

// settleGrant returns the tokens of a call that found a record, and otherwise records a miss.
func (m *missBudget) settleGrant(g grant, hasRecord bool, now time.Duration) {
	if hasRecord {
		m.classes[g.class] -= bucket(classRates[g.class].interval)
	}
	switch {
	case g.client == nil:
	case hasRecord:
		b, r := g.getClientBucket()
		*b -= bucket(r.interval)
	default:
		if g.client.recentMissUntil = now + recentMissPeriod; g.connection != nil {
			*g.connection = g.client.recentMissUntil
		}
	}
}

// markThrottled makes value eligible for classRetry, and client ineligible for classNewConnection.
func (m *missBudget) markThrottled(value string, client netip.AddrPort, now time.Duration) {
	if connection := m.locateConnection(client); connection != nil {
		*connection = now + recentMissPeriod
	}
	slot, fingerprint := m.locateFingerprint(value)
	*slot = fingerprint
}

func (m *missBudget) locateClient(address netip.Addr) *clientState {
	return &m.clients[maphash.Comparable(m.seed, address.As16())%uint64(len(m.clients))]
}

func (m *missBudget) locateConnection(client netip.AddrPort) *time.Duration {
	if !client.IsValid() || client.Port() == 0 {
		return nil
	}
	// Adding the port gives each connection of one address its own element.
	return &m.connections[uint16(maphash.Comparable(m.seed, client.Addr().As16()))+client.Port()]
}

func (m *missBudget) locateFingerprint(value string) (slot *uint16, fingerprint uint16) {
	hash := maphash.String(m.seed, value)
	return &m.throttledValues[hash%uint64(len(m.throttledValues))], uint16(hash>>48) | 1 // 0 is an empty slot
}
