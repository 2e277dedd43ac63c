package memorybudget

import (
	"net/netip"
	"testing"
)

type idleHolder struct{ evictionCount int }

func (*idleHolder) IsIdle() bool    { return true }
func (*idleHolder) IsRefused() bool { return false }
func (h *idleHolder) Evict()        { h.evictionCount++ }

func TestOptionalReservationEvictsNoAccount(t *testing.T) {
	budget, holder := New(1000), new(idleHolder)
	other, account := budget.OpenAccount(netip.Addr{}, holder), budget.OpenAccount(netip.Addr{}, new(idleHolder))
	if !other.Reserve(700) || !account.ReserveOptional(50) || account.ReserveOptional(1) || account.ReserveOptional(500) {
		t.Error("expected optional reservations to succeed up to 750 of 1000 bytes")
	}
	if reserved := budget.Stats().Reserved; reserved != 750 || holder.evictionCount != 0 {
		t.Errorf("%d bytes are reserved after %d evictions, expected 750 and 0", reserved, holder.evictionCount)
	}
}
