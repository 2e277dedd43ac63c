package memorybudget

import (
	"math"
	"math/rand/v2"
	"net/netip"
	"runtime/debug"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

// A testHolder counts the calls from the budget, whose lock guards it.
type testHolder struct {
	*Account
	rank                     rank
	rankCount, evictionCount int
}

func (h *testHolder) IsIdle() bool    { h.rankCount++; return h.rank == rankIdle }
func (h *testHolder) IsRefused() bool { return h.rank == rankRefused }
func (h *testHolder) Evict()          { h.evictionCount++ }

func getAddress(client int) netip.Addr {
	return netip.AddrFrom4([4]byte{10, 0, byte(client >> 8), byte(client)})
}

func openHolder(b *Budget, client int, r rank) *testHolder {
	h := &testHolder{rank: r}
	h.Account = b.OpenAccount(getAddress(client), h)
	return h
}

func addHolder(t *testing.T, b *Budget, client int, r rank, size int64) *testHolder {
	t.Helper()
	h := openHolder(b, client, r)
	if !h.Reserve(size) {
		t.Fatalf("client %d cannot reserve %d bytes: %+v", client, size, b.Stats())
	}
	return h
}

func TestEvictionOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := New(100 * mib)
		stalled := addHolder(t, b, 3, rankActive, 0)
		reservation := Reservation{Account: stalled.Account}
		reservation.Grow(3 * mib)
		reservation.SetProgressTimeout(time.Second)
		expectedOrder := []*testHolder{addHolder(t, b, 1, rankIdle, mib), addHolder(t, b, 2, rankRefused, 2*mib), stalled, addHolder(t, b, 4, rankActive, 35*mib)}
		addHolder(t, b, 4, rankActive, 19*mib)
		addHolder(t, b, 5, rankActive, 40*mib) // the largest account, but not of the largest client
		time.Sleep(2 * time.Second)
		for i, victim := range expectedOrder {
			size := victim.getSize()
			addHolder(t, b, 10+i, rankActive, min(size, 3*mib))
			if victim.evictionCount != 1 || b.Stats().Evictions != uint64(i+1) || victim.Reserve(1) {
				t.Fatalf("victim %d was evicted %d times: %+v", i, victim.evictionCount, b.Stats())
			}
			victim.Close()
		}
	})
}

func TestActiveAccountIsEvictedOnlyForASmallerOne(t *testing.T) {
	for name, c := range map[string]struct {
		client   int
		rank     rank
		size     int64
		expected bool
	}{
		"equal, same client":    {0, rankActive, 6 * mib, false},
		"equal, other client":   {99, rankActive, 6 * mib, false},
		"smaller, same client":  {0, rankActive, 4 * mib, true},
		"smaller, other client": {99, rankActive, 4 * mib, true},
		"smaller, refused":      {99, rankRefused, 4 * mib, false},
		"small, refused":        {99, rankRefused, 4 * kib, true},
		"small, idle":           {0, rankIdle, 4 * kib, true},
		"over the limit":        {99, rankActive, math.MaxInt64, false},
	} {
		b := New(100 * mib)
		for client := range 10 {
			addHolder(t, b, client, rankActive, 10*mib)
		}
		actual := openHolder(b, c.client, c.rank).Reserve(c.size)
		if stats := b.Stats(); actual != c.expected || (stats.Evictions == 1) != c.expected || stats.Evictions+stats.Denials != 1 {
			t.Errorf("%s: Reserve is %t with %+v, expected %t", name, actual, stats, c.expected)
		}
	}
}

func TestClientsConvergeToEqualShares(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := New(120 * mib)
		var holders []*testHolder
		for range 120 {
			holders = append(holders, addHolder(t, b, 0, rankActive, mib))
		}
		for i := range 600 {
			h := openHolder(b, i%3, rankActive)
			if holders = append(holders, h); !h.Reserve(mib) {
				h.Close()
			}
			for _, h := range holders {
				if h.evictionCount > 0 {
					h.Close()
				}
			}
		}
		shares := make(map[netip.Prefix]int64)
		for _, h := range holders {
			shares[h.client] += h.getSize() / mib
		}
		for client, share := range shares {
			if share < 36 || share > 44 {
				t.Errorf("%s holds %d MiB, expected about 40", client, share)
			}
		}
	})
}

func TestGrowWaitsForEvictedAccounts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := New(100 * mib)
		victim, requester := addHolder(t, b, 1, rankRefused, 100*mib), openHolder(b, 2, rankActive)
		reservation := Reservation{Account: requester.Account}
		if requester.Reserve(20*mib) || reservation.Grow(20*mib) || victim.evictionCount != 1 {
			t.Fatalf("the margin was exceeded, or the victim was not evicted once: %+v", b.Stats())
		}
		time.AfterFunc(time.Second, func() { victim.Release(100 * mib) })
		if !reservation.Grow(20*mib) || b.evictedBytes.Load() != 0 {
			t.Errorf("after the victim's Release: %+v with %d evicted bytes", b.Stats(), b.evictedBytes.Load())
		}
	})
}

func TestOneLargeBufferMayExceedAnIdleBudget(t *testing.T) {
	b := New(100 * mib)
	b.singleAccountLimit = 140 * mib
	reservation, other := Reservation{Account: openHolder(b, 1, rankActive).Account}, addHolder(t, b, 2, rankActive, 20*mib)
	if reservation.Grow(110 * mib) {
		t.Error("exceeded the budget while another account held more than the margin")
	}
	other.Release(19 * mib)
	if !reservation.Grow(110*mib) || reservation.Grow(mib) || reservation.Grow(30*mib) {
		t.Errorf("expected only the first buffer to fit: %+v", b.Stats())
	}
}

func TestEvictForNewAccount(t *testing.T) {
	b := New(mib)
	idle, single := openHolder(b, 1, rankIdle), openHolder(b, 2, rankActive)
	for range 3 {
		openHolder(b, 3, rankActive)
	}
	for i, c := range []struct {
		client   int
		expected bool
	}{{3, true}, {3, false}, {2, true}, {2, false}, {4, true}, {5, false}} {
		if actual := b.EvictForNewAccount(getAddress(c.client)); actual != c.expected || idle.evictionCount != 1 || single.evictionCount != 0 {
			t.Fatalf("call %d for client %d is %t, expected %t", i, c.client, actual, c.expected)
		}
	}
}

func TestSearchCostIsAmortized(t *testing.T) {
	const accountCount = 10_000
	for name, runSearch := range map[string]func(b *Budget, i int) (isExpected bool){
		"evictions":           func(b *Budget, i int) bool { return openHolder(b, i, rankActive).Reserve(100 * kib) },
		"denials":             func(b *Budget, i int) bool { return !openHolder(b, i, rankActive).Reserve(mib) },
		"refused connections": func(b *Budget, i int) bool { return !b.EvictForNewAccount(getAddress(i)) },
	} {
		synctest.Test(t, func(t *testing.T) {
			const searchCount = 2000
			b, holders := New(accountCount*200*kib), make([]*testHolder, accountCount)
			for i := range holders {
				holders[i] = addHolder(t, b, i, rankActive, 200*kib)
			}
			for i := range searchCount {
				if !runSearch(b, accountCount+i) {
					t.Fatalf("%s: search %d had an unexpected result: %+v", name, i, b.Stats())
				}
			}
			visitCount := 0
			for _, h := range holders {
				visitCount += h.rankCount
			}
			if visitCount > 100*searchCount {
				t.Errorf("%s: %d accounts visited per search, expected at most 100", name, visitCount/searchCount)
			}
		})
	}
}

func TestConcurrentUseKeepsTheBound(t *testing.T) {
	const limit = 4 * mib
	b := New(limit)
	var workers sync.WaitGroup
	for worker := range 8 {
		workers.Go(func() {
			random := rand.New(rand.NewPCG(1, uint64(worker)))
			for range 200 {
				h, size := openHolder(b, worker%3, rank(random.IntN(4))), random.Int64N(mib)
				h.Reserve(size)
				var streams sync.WaitGroup
				for range 3 { // Reserve and Release race with Close
					streams.Go(func() {
						if h.Reserve(size) {
							defer h.Release(size)
						}
						if reserved := b.Stats().Reserved; reserved < 0 || reserved > limit+limit/marginDivisor {
							t.Errorf("%d bytes are reserved of %d", reserved, limit)
						}
					})
				}
				streams.Go(h.Close)
				streams.Wait()
			}
		})
	}
	workers.Wait()
	if b.Stats().Reserved != 0 || b.evictedBytes.Load() != 0 || len(b.accounts) != 0 {
		t.Errorf("after all accounts were closed: %+v with %d evicted bytes", b.Stats(), b.evictedBytes.Load())
	}
}

func TestClientPrefix(t *testing.T) {
	for address, expected := range map[string]string{"192.0.2.1": "192.0.2.1/32", "::ffff:192.0.2.1": "192.0.2.1/32", "2001:db8::1%eth0": "2001:db8::/64"} {
		if actual := getClientPrefix(netip.MustParseAddr(address)).String(); actual != expected {
			t.Errorf("%s is in %s, expected %s", address, actual, expected)
		}
	}
}

func TestComputeLimit(t *testing.T) {
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(-1))
	for memoryLimit, expected := range map[int64]int64{512 * mib: 320 * mib, math.MaxInt64: 1280 * mib} {
		if debug.SetMemoryLimit(memoryLimit); ComputeLimit() != expected {
			t.Errorf("the budget under a limit of %d is %d, expected %d", memoryLimit, ComputeLimit(), expected)
		}
	}
}
