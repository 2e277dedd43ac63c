package memorybudget

import (
	"cmp"
	"net/netip"
	"slices"
	"time"
)

const (
	// A queue of n accounts is rebuilt after n/rebuildDivisor searches or after queueTTL,
	// so a search takes amortized O(log n) time whether or not it finds a victim.
	rebuildDivisor = 8
	queueTTL       = 100 * time.Millisecond
	// maxSkippedCandidates bounds the ineligible candidates that one search visits.
	maxSkippedCandidates = 64
)

// A rank orders the classes of accounts for eviction, lowest first.
type rank int

const (
	rankIdle rank = iota
	rankRefused
	rankStalled
	rankActive
)

// getRank requires the budget's lock, and an open account.
func (a *Account) getRank() rank {
	switch {
	case a.holder.IsIdle():
		return rankIdle
	case a.holder.IsRefused():
		return rankRefused
	case a.stalledCount.Load() > 0:
		return rankStalled
	}
	return rankActive
}

// A candidate is a snapshot of an account.
type candidate struct {
	account *Account
	rank    rank
	size    int64
	// clientWeight is the client's total weight after its earlier candidates are evicted. Sorting
	// by clientWeight alternates between clients of equal weight.
	clientWeight int64
}

// An evictionQueue is a snapshot of the accounts in eviction order. The budget's lock guards it.
type evictionQueue struct {
	candidates        []candidate
	clientWeights     map[netip.Prefix]int64
	remainingSearches int
	expiresAt         time.Time
}

// refreshIfStale counts one search, and rebuilds the queue if it is empty, has expired or has
// no remainingSearches. getWeight maps an account's size to its weight.
func (q *evictionQueue) refreshIfStale(accounts map[*Account]struct{}, getWeight func(size int64) int64) {
	if q.remainingSearches--; q.remainingSearches >= 0 && len(q.candidates) > 0 && time.Now().Before(q.expiresAt) {
		return
	}
	q.candidates, q.clientWeights = make([]candidate, 0, len(accounts)), make(map[netip.Prefix]int64)
	for a := range accounts {
		if size := a.getSize(); a.isUsable() && getWeight(size) > 0 {
			q.candidates = append(q.candidates, candidate{account: a, rank: a.getRank(), size: size})
		}
	}
	// Sort in the reverse of each client's eviction order, so that clientWeight is a running sum.
	slices.SortFunc(q.candidates, func(a, b candidate) int { return cmp.Or(cmp.Compare(b.rank, a.rank), cmp.Compare(a.size, b.size)) })
	for i := range q.candidates {
		c := &q.candidates[i]
		c.clientWeight = q.clientWeights[c.account.client] + getWeight(c.size)
		q.clientWeights[c.account.client] = c.clientWeight
	}
	slices.SortFunc(q.candidates, func(a, b candidate) int {
		return cmp.Or(cmp.Compare(a.rank, b.rank), cmp.Compare(b.clientWeight, a.clientWeight))
	})
	q.remainingSearches, q.expiresAt = len(q.candidates)/rebuildDivisor, time.Now().Add(queueTTL)
}

// popVictim removes and returns the first candidate for which isEligible is true, or nil.
// It drops the candidates that have become less evictable since the snapshot.
func (q *evictionQueue) popVictim(isEligible func(candidate) bool) *Account {
	for i := 0; i < min(len(q.candidates), maxSkippedCandidates); {
		c := q.candidates[i]
		isOutdated := !c.account.isUsable() || c.account.getRank() > c.rank || c.rank == rankActive && c.account.getSize() < c.size/2
		if !isOutdated && !isEligible(c) {
			i++
			continue
		}
		copy(q.candidates[1:], q.candidates[:i])
		if q.candidates = q.candidates[1:]; !isOutdated {
			return c.account
		}
	}
	return nil
}
