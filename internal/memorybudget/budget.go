// Package memorybudget bounds the memory that clients can cause a node to allocate.
//
// Each client connection has an [Account], from which its streams, headers and bodies
// reserve their memory. When a reservation would exceed the [Budget], other accounts are
// evicted: idle accounts first, then accounts of refused clients, then accounts with a
// stalled upload, and then the largest account of the client with the most reserved bytes.
// The reserved total never exceeds the limit by more than an eighth, which is the margin for
// evicted accounts that are not yet closed. The exception is a single large buffer; see
// [Default].
package memorybudget

import (
	"net/netip"
	"sync"
	"sync/atomic"
)

// A Holder is the owner of an account. Its methods are called from any goroutine with
// the budget's lock held, so they must not block or use the budget. None is called after
// the account's Close has returned.
type Holder interface {
	// IsIdle reports whether evicting the holder would interrupt no request.
	IsIdle() bool
	// IsRefused reports whether the holder's last request was refused.
	IsRefused() bool
	// Evict starts to abort the holder's work, after which it closes its account.
	Evict()
}

// A Budget is safe for concurrent use.
type Budget struct {
	limit int64
	// singleAccountLimit replaces limit for one very large buffer; see getGrowthLimit.
	singleAccountLimit int64
	reserved           atomic.Int64
	// evictedBytes is the part of reserved that evicted accounts hold.
	evictedBytes atomic.Int64
	// evictionCount counts evicted accounts, and denialCount failed reservations.
	evictionCount, denialCount atomic.Uint64

	mu                      sync.Mutex
	accounts                map[*Account]struct{}
	memoryQueue, countQueue evictionQueue
}

// New returns a budget of limit bytes.
func New(limit int64) *Budget {
	return &Budget{limit: limit, singleAccountLimit: limit, accounts: make(map[*Account]struct{})}
}

// Stats is a snapshot of a budget.
type Stats struct {
	Limit, Reserved int64
	// Evictions counts evicted accounts, and Denials failed reservations.
	Evictions, Denials uint64
}

// Stats returns the budget's state.
func (b *Budget) Stats() Stats {
	return Stats{Limit: b.limit, Reserved: b.reserved.Load(), Evictions: b.evictionCount.Load(), Denials: b.denialCount.Load()}
}

// tryAdd adds size to the reserved total unless that would exceed limit. A failed attempt
// never changes the total, because a transient excess could make another goroutine evict.
func (b *Budget) tryAdd(size, limit int64) bool {
	for {
		total := b.reserved.Load()
		if size > limit-total {
			return false
		}
		if b.reserved.CompareAndSwap(total, total+size) {
			return true
		}
	}
}

// An account's flags and size share one word, so that each byte is returned to the budget
// exactly once if Release, Close and an eviction race.
const (
	flagClosed  = 1 << 62
	flagEvicted = 1 << 61
	sizeMask    = flagEvicted - 1
)

// An Account holds the reservations of one holder. It is safe for concurrent use.
type Account struct {
	budget *Budget
	holder Holder
	client netip.Prefix
	state  atomic.Int64
	// stalledCount counts the reservations that have exceeded their progress timeout.
	stalledCount atomic.Int32
}

// OpenAccount returns an empty account of the client at addr. The caller must close it.
func (b *Budget) OpenAccount(addr netip.Addr, holder Holder) *Account {
	a := &Account{budget: b, holder: holder, client: getClientPrefix(addr)}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.accounts[a] = struct{}{}
	return a
}

// getClientPrefix groups IPv6 addresses by their /64, all of which one host can use.
func getClientPrefix(addr netip.Addr) netip.Prefix {
	addr = addr.Unmap() // all IPv4-mapped addresses are in one /64
	prefix, _ := addr.Prefix(min(addr.BitLen(), 64))
	return prefix
}

func (a *Account) getSize() int64 { return a.state.Load() & sizeMask }

// isUsable reports whether the account is neither evicted nor closed.
func (a *Account) isUsable() bool { return a.state.Load()&^sizeMask == 0 }

// Reserve adds size bytes to the account, and reports whether it succeeded. It never waits.
// It may evict other accounts, so the caller must hold no lock that a Holder's methods take.
func (a *Account) Reserve(size int64) bool {
	if a.tryReserve(size, a.budget.limit) == granted {
		return true
	}
	a.budget.denialCount.Add(1)
	return false
}

// ReserveOptional is Reserve for a buffer that only improves throughput. It evicts no
// account, and fails if the reserved total would exceed 3/4 of the limit.
func (a *Account) ReserveOptional(size int64) bool {
	return a.isUsable() && a.budget.tryAdd(size, a.budget.limit/4*3) && a.addReservedBytes(size) == granted
}

type reserveResult int

const (
	granted reserveResult = iota
	denied
	// evictionPending means that the bytes will be available once evicted accounts release their
	// memory.
	evictionPending
)

func (a *Account) tryReserve(size, limit int64) reserveResult {
	b := a.budget
	if !a.isUsable() {
		return denied
	}
	if !b.tryAdd(size, limit) {
		if result := b.reclaimMemory(a, size); result != granted {
			return result
		}
	}
	return a.addReservedBytes(size)
}

// addReservedBytes assigns to the account size bytes that its budget already counts.
func (a *Account) addReservedBytes(size int64) reserveResult {
	for {
		state := a.state.Load()
		if state&^sizeMask != 0 {
			a.budget.reserved.Add(-size)
			return denied
		}
		if a.state.CompareAndSwap(state, state+size) {
			return granted
		}
	}
}

// Release returns size reserved bytes to the budget. After Close it does nothing.
func (a *Account) Release(size int64) {
	for {
		state := a.state.Load()
		if state&flagClosed != 0 {
			return
		}
		if size > state&sizeMask {
			panic("memorybudget: Release of more bytes than the account has reserved")
		}
		if a.state.CompareAndSwap(state, state-size) {
			a.budget.subtractBytes(size, state)
			return
		}
	}
}

func (b *Budget) subtractBytes(size, accountState int64) {
	// Decrease reserved before evictedBytes, so that a concurrent reclaimMemory cannot
	// overestimate the excess.
	b.reserved.Add(-size)
	if accountState&flagEvicted != 0 {
		b.evictedBytes.Add(-size)
	}
}

// Close releases all of the account's bytes. Afterwards Reserve fails, and Release and
// Close do nothing, so a stream may outlive its connection.
func (a *Account) Close() {
	b := a.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.accounts, a)
	state := a.state.Swap(flagClosed)
	b.subtractBytes(state&sizeMask, state)
	a.holder = nil // an evictionQueue may still refer to the account
}
