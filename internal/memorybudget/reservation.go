package memorybudget

import (
	"net/netip"
	"time"
)

const (
	// exemptBytes is the size up to which a Reservation opens no temporary account.
	exemptBytes = 64 << 10
	// Grow polls for at most evictionTimeout while evicted accounts release their memory.
	evictionTimeout      = 2 * time.Second
	evictionPollInterval = 5 * time.Millisecond
)

// A Reservation is the part of an account that one buffer or decoder uses. The zero value
// is ready to use, and the caller must call Release. It is not safe for concurrent use.
type Reservation struct {
	// Account may be nil. A temporary account on the [Default] budget is then opened once
	// the size exceeds 64 KiB.
	Account *Account
	// Client is the address that a temporary account belongs to.
	Client netip.Addr
	// Interrupt, if not nil, is a temporary account's [Holder.Evict].
	Interrupt func()

	size          int64
	isTemporary   bool
	progressTimer *time.Timer
}

type temporaryHolder struct{ interrupt func() }

func (temporaryHolder) IsIdle() bool    { return false }
func (temporaryHolder) IsRefused() bool { return false }

func (h temporaryHolder) Evict() {
	if h.interrupt != nil {
		h.interrupt()
	}
}

// Grow reserves size more bytes, and reports whether it succeeded. Unlike [Account.Reserve],
// it waits up to 2 s for the accounts that it evicts to release their memory.
func (r *Reservation) Grow(size int64) bool {
	switch {
	case r.Account != nil:
		if !r.Account.reserveOrWait(size) {
			return false
		}
	case r.size+size > exemptBytes:
		account := Default().OpenAccount(r.Client, temporaryHolder{r.Interrupt})
		if !account.reserveOrWait(r.size + size) {
			account.Close()
			return false
		}
		r.Account, r.isTemporary = account, true
	}
	r.size += size
	return true
}

// getGrowthLimit returns singleAccountLimit if size is too large for the budget to serve
// reliably (at least limit/4 or 128 MiB), and the other accounts together hold no more than
// the margin. Otherwise it returns limit.
func (a *Account) getGrowthLimit(size int64) int64 {
	b := a.budget
	if size >= min(b.limit/4, 128<<20) && b.reserved.Load()-a.getSize() <= b.limit/marginDivisor {
		return b.singleAccountLimit
	}
	return b.limit
}

func (a *Account) reserveOrWait(size int64) bool {
	b := a.budget
	for elapsed := time.Duration(0); ; elapsed += evictionPollInterval {
		switch result := a.tryReserve(size, a.getGrowthLimit(size)); {
		case result == granted:
			return true
		case result == denied || elapsed >= evictionTimeout:
			b.denialCount.Add(1)
			return false
		}
		time.Sleep(evictionPollInterval)
	}
}

// Shrink releases size reserved bytes.
func (r *Reservation) Shrink(size int64) {
	if r.size -= size; r.Account != nil {
		r.Account.Release(size)
	}
}

// IsEvicted reports whether the reservation's account has been evicted.
func (r *Reservation) IsEvicted() bool {
	return r.Account != nil && r.Account.state.Load()&flagEvicted != 0
}

// SetProgressTimeout ranks the account as stalled once timeout has elapsed, until the next
// call or Release. A timeout of 0 only cancels the previous timeout.
func (r *Reservation) SetProgressTimeout(timeout time.Duration) {
	account := r.Account
	if r.progressTimer != nil && !r.progressTimer.Stop() {
		account.stalledCount.Add(-1)
	}
	if r.progressTimer = nil; timeout > 0 && account != nil {
		r.progressTimer = time.AfterFunc(timeout, func() { account.stalledCount.Add(1) })
	}
}

// Release returns all reserved bytes to the budget. The reservation can then be used again.
func (r *Reservation) Release() {
	r.SetProgressTimeout(0)
	if r.size > 0 {
		r.Shrink(r.size)
	}
	if r.isTemporary {
		r.Account.Close()
		r.Account, r.isTemporary = nil, false
	}
}
