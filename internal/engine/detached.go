package engine

import (
	"context"
	"crypto/rand"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/limiter"
	"github.com/weir/weir/internal/overload/adaptive"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/store"
)

// This file holds the adaptive slots of reservations, on the node that issued them. A node
// that settles or renews another node's slots writes a report to the store, and the issuing
// node polls for it.

const (
	// A node is in remote mode for remoteModeTTL after it has written or read a report. It then
	// polls slots pollsPerLatency times in their mean latency or their age, whichever is longer,
	// and otherwise at maxPollInterval.
	remoteModeTTL   = time.Minute
	pollsPerLatency = 8
	maxPollInterval = time.Second
	// These are the minimum intervals between scans of the registry, in each mode.
	remoteScanInterval = 2 * time.Millisecond
	localScanInterval  = 100 * time.Millisecond
	// The interval grows by these amounts, which bounds a node to 20,000 reads a second.
	scanIntervalPerEntry = 5 * time.Microsecond
	scanIntervalPerRead  = 50 * time.Microsecond
	maxReadsPerCall      = 128

	// A report is a charge to a log whose key is the slots' ID, so the log's expiry gives the
	// time of the last report. A settlement costs settlementCost × (1 + its outcome).
	renewalCost    = 1
	settlementCost = 1 << 24
)

var slotReportRule = func() *store.Rule {
	limit := weir.SlidingWindowLog(1<<30, policy.LeaseTTL).Named("\x00slots")
	limit.OnFailure = weir.FailLocal
	rule, _ := limit.Compile()
	return rule
}()

func encodeSettlement(outcome adaptive.Outcome) int64 { return settlementCost * (1 + int64(outcome)) }

// A slotRegistry holds adaptive slots by ID. They expire as a lease does.
type slotRegistry struct {
	limiter *limiter.Limiter

	mu              sync.Mutex
	entries         map[string]*slotEntry
	isScanScheduled bool
	remoteModeUntil time.Time
}

// A slotEntry has the slots of one reservation.
type slotEntry struct {
	claims                         []gateClaim
	meanLatency                    time.Duration
	createdAt, polledAt, expiresAt time.Time
}

// detachSlots moves the admission's adaptive slots to the engine, and returns their ID, or
// "" if it has none.
func (a *Admission) detachSlots() (id string) {
	var claims []gateClaim
	for i := range a.claims {
		if c := &a.claims[i]; c.Gate != nil {
			claims = append(claims, gateClaim{Permit: c.Permit, sample: c.sample, isTiming: c.isTiming})
			c.Gate, c.isTiming = nil, false
		}
	}
	if claims == nil {
		return ""
	}
	return a.engine.detachedSlots.addSlots(claims, a.requestClass, a.delay)
}

// addSlots returns the new entry's ID. If delay is positive, the caller of the check API sends
// the request after it, and the measurement starts then.
func (r *slotRegistry) addSlots(claims []gateClaim, requestClass uint32, delay time.Duration) string {
	id, now := rand.Text(), time.Now()
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.entries == nil {
		r.entries = make(map[string]*slotEntry)
	}
	r.entries[id] = &slotEntry{claims: claims, meanLatency: claims[0].MeanLatency, createdAt: now, polledAt: now, expiresAt: now.Add(policy.LeaseTTL)}
	if delay > 0 {
		time.AfterFunc(delay, func() {
			r.mu.Lock()
			defer r.mu.Unlock()
			startTiming(claims, requestClass) // released claims have no gate
		})
	}
	if !r.isScanScheduled {
		r.scheduleScanLocked(now, 0)
	}
	return id
}

// releaseSlots ends a request at finishedAt. It reports false if this node does not hold id.
func (r *slotRegistry) releaseSlots(id string, outcome adaptive.Outcome, finishedAt time.Time) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.releaseSlotsLocked(id, outcome, finishedAt)
}

func (r *slotRegistry) releaseSlotsLocked(id string, outcome adaptive.Outcome, finishedAt time.Time) bool {
	entry := r.entries[id]
	if entry != nil {
		delete(r.entries, id)
		releaseSlots(entry.claims, outcome, min(time.Since(finishedAt), time.Since(entry.createdAt)))
	}
	return entry != nil
}

// renewSlots reports false if this node does not hold id.
func (r *slotRegistry) renewSlots(id string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	entry := r.entries[id]
	if entry != nil {
		entry.expiresAt = time.Now().Add(policy.LeaseTTL)
	}
	return entry != nil
}

// newRemoteReport returns the check that reports cost to the node that holds id. It starts
// remote mode, since the same callers probably settle this node's slots on other nodes.
func (r *slotRegistry) newRemoteReport(id string, cost int64) store.Check {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.remoteModeUntil = time.Now().Add(remoteModeTTL)
	return store.Check{Rule: slotReportRule, Key: id, Cost: cost, Mode: store.Force}
}

func (r *slotRegistry) scheduleScanLocked(now time.Time, readCount int) {
	if r.isScanScheduled = len(r.entries) > 0; !r.isScanScheduled {
		return
	}
	interval := localScanInterval
	if now.Before(r.remoteModeUntil) {
		interval = remoteScanInterval
	}
	time.AfterFunc(max(interval, time.Duration(len(r.entries))*scanIntervalPerEntry, time.Duration(readCount)*scanIntervalPerRead), r.scanEntries)
}

// scanEntries reads the reports of the entries that are due, and releases those that have
// been settled or have expired.
func (r *slotRegistry) scanEntries() {
	reads := r.listDueReads(time.Now())
	r.readReports(reads)
	r.mu.Lock()
	defer r.mu.Unlock()
	for i := range reads {
		r.applyReportLocked(&reads[i])
	}
	r.scheduleScanLocked(time.Now(), len(reads))
}

// A reportRead is the poll of one entry.
type reportRead struct {
	store.Check
	// receivedAt is the local time of Check.Now. It is zero if the call failed.
	receivedAt time.Time
}

func (r *slotRegistry) listDueReads(now time.Time) (reads []reportRead) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for id, entry := range r.entries {
		interval := maxPollInterval
		if now.Before(r.remoteModeUntil) {
			interval = min(max(entry.meanLatency, now.Sub(entry.createdAt))/pollsPerLatency, interval)
		}
		if now.Sub(entry.polledAt) >= interval || !now.Before(entry.expiresAt) {
			entry.polledAt = now
			reads = append(reads, reportRead{Rule: slotReportRule, Key: id, Mode: store.Peek})
		}
	}
	return reads
}

// readReports sets the results of reads. It calls the store's partitions concurrently.
func (r *slotRegistry) readReports(reads []reportRead) {
	partitions := make(map[int][]*reportRead)
	for i := range reads {
		partition := 0
		if remote := r.limiter.Distributed(); remote != nil {
			partition = remote.Backend().Partition(reads[i].Key)
		}
		partitions[partition] = append(partitions[partition], &reads[i])
	}
	var group sync.WaitGroup
	for _, partitionReads := range partitions {
		group.Go(func() {
			for chunk := range slices.Chunk(partitionReads, maxReadsPerCall) {
				checks := make([]store.Check, len(chunk))
				for i, read := range chunk {
					checks[i] = read.Check
				}
				if _, err := r.limiter.Decide(context.Background(), checks); err != nil {
					return
				}
				now := time.Now()
				for i, read := range chunk {
					read.CheckResult, read.receivedAt = checks[i].CheckResult, now
				}
			}
		})
	}
	group.Wait()
}

func (r *slotRegistry) applyReportLocked(read *reportRead) {
	entry, now := r.entries[read.Key], time.Now()
	switch {
	case entry == nil:
		return
	case read.Degraded || read.receivedAt.IsZero():
		// No report can arrive in an outage, so to wait for one would refuse requests to an idle backend.
		if read.Degraded && now.Before(r.remoteModeUntil) || !now.Before(entry.expiresAt) {
			r.releaseSlotsLocked(read.Key, adaptive.Ignored, now)
		}
		return
	case read.Usage.Used > 0:
		r.remoteModeUntil = now.Add(remoteModeTTL)
		expiresAt := read.receivedAt.Add(time.Duration(read.Usage.Expires-read.Now) * time.Microsecond)
		if read.Usage.Used >= settlementCost {
			r.releaseSlotsLocked(read.Key, adaptive.Outcome(read.Usage.Used/settlementCost-1), expiresAt.Add(-policy.LeaseTTL))
			return
		}
		if expiresAt.After(entry.expiresAt) {
			entry.expiresAt = expiresAt
		}
	}
	if !entry.polledAt.Before(entry.expiresAt) {
		r.releaseSlotsLocked(read.Key, adaptive.Abandoned, now)
	}
}
