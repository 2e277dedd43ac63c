package memorybudget

import "net/netip"

const (
	// marginDivisor sets the margin, limit/marginDivisor, for evicted accounts that are not yet
	// closed.
	marginDivisor = 8
	// smallAccountSize is the size below which an account is never denied in favour of other
	// accounts of the same client. Behind a load balancer, all accounts belong to one client.
	smallAccountSize = 128 << 10
)

func (b *Budget) evictAccount(a *Account) {
	b.evictedBytes.Add(a.state.Or(flagEvicted) & sizeMask)
	b.evictionCount.Add(1)
	a.holder.Evict()
}

// reclaimMemory evicts accounts until size bytes fit, and adds them to the reserved total.
func (b *Budget) reclaimMemory(requester *Account, size int64) reserveResult {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !requester.isUsable() || size > b.limit-requester.getSize() {
		return denied
	}
	hasExcess := func() bool {
		evictedBytes := b.evictedBytes.Load() // load before b.reserved; see subtractBytes
		return b.reserved.Load()-evictedBytes+size > b.limit
	}
	if hasExcess() {
		b.memoryQueue.refreshIfStale(b.accounts, func(size int64) int64 { return size })
		isEligible := b.newVictimFilter(requester, size)
		for hasExcess() {
			victim := b.memoryQueue.popVictim(isEligible)
			if victim == nil {
				return denied
			}
			b.evictAccount(victim)
		}
	}
	if !b.tryAdd(size, b.limit+b.limit/marginDivisor) {
		return evictionPending
	}
	return granted
}

// newVictimFilter returns the predicate for the candidates that requester may evict to
// reserve size bytes. An active account is evicted only for a significantly smaller one,
// because accounts of equal size would evict each other repeatedly and no request would complete.
func (b *Budget) newVictimFilter(requester *Account, size int64) func(candidate) bool {
	accountSize := requester.getSize() + size
	clientSize := max(b.memoryQueue.clientWeights[requester.client]+size, accountSize)
	requesterRank := requester.getRank()
	return func(c candidate) bool {
		isSameClient := c.account.client == requester.client
		switch {
		case c.account == requester:
			return false
		case c.rank != rankActive:
			return true
		case accountSize < smallAccountSize:
			return isSameClient || c.clientWeight > clientSize
		case requesterRank == rankRefused || requesterRank == rankStalled:
			return false
		case isSameClient:
			return c.size > 2*accountSize
		}
		return c.clientWeight > clientSize+min(clientSize, c.size)
	}
}

// EvictForNewAccount evicts one account, so that the client at addr can open an account
// without increasing the account count. It reports false if no account is idle, and no client
// has at least two more accounts than the client at addr.
func (b *Budget) EvictForNewAccount(addr netip.Addr) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	queue, client := &b.countQueue, getClientPrefix(addr)
	queue.refreshIfStale(b.accounts, func(int64) int64 { return 1 })
	victim := queue.popVictim(func(c candidate) bool {
		return c.rank == rankIdle || queue.clientWeights[c.account.client] > queue.clientWeights[client]+1
	})
	if victim == nil {
		return false
	}
	queue.clientWeights[victim.client]--
	queue.clientWeights[client]++
	b.evictAccount(victim)
	return true
}
