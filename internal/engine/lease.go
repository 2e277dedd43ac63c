package engine

import (
	"sync"
	"time"

	"github.com/weir/weir/internal/limiter"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/store"
)

// leaseRenewInterval lets two consecutive renewals fail before a lease expires.
const leaseRenewInterval = policy.LeaseTTL / 4

// A leaseRenewer renews one request's concurrency slots while it is in flight. Slots
// are leases with a short TTL, so that they expire soon after a node crashes.
type leaseRenewer struct {
	limiter *limiter.Limiter

	mu     sync.Mutex
	leases []store.Check // nil after stopRenewals
	timer  *time.Timer
}

func startLeaseRenewer(lim *limiter.Limiter, leases []store.Check) *leaseRenewer {
	l := &leaseRenewer{limiter: lim, leases: leases}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.timer = time.AfterFunc(leaseRenewInterval, l.renewLeases)
	return l
}

// RenewLeases renews the request's concurrency slots immediately. A wall-clock timer
// also renews them, so only callers with a virtual clock need to call RenewLeases.
func (a *Admission) RenewLeases() {
	if a.renewer != nil {
		a.renewer.renewLeases()
	}
}

func (l *leaseRenewer) renewLeases() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.leases == nil {
		return
	}
	renewals := make([]store.Check, len(l.leases))
	for i := range l.leases {
		renewals[i] = l.leases[i].Renewal()
	}
	l.limiter.Adjust(renewals)
	for i, renewal := range renewals {
		if renewal.Charged { // a failed renewal does not change the lease's expiry
			l.leases[i] = renewal
		}
	}
	l.timer.Reset(leaseRenewInterval)
}

// stopRenewals stops the timer, and returns the leases that the caller must release.
func (l *leaseRenewer) stopRenewals() []store.Check {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.timer.Stop()
	leases := l.leases
	l.leases = nil
	return leases
}
