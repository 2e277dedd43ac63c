package webhook

import (
	"hash/maphash"
	"sync"
	"sync/atomic"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/store"
)

const (
	maxQueueLength = 100_000
	// fingerprintCount is the size of the cache of queued levels. A miss costs one
	// background read of the store.
	fingerprintCount = 1 << 19
)

// A Reading is a meter whose thresholds have yet to be recorded. Its JSON encoding is a
// stored format.
type Reading struct {
	Meter store.Meter `json:"meter"`
	// Key is the Key of the meter's checks.
	Key []byte `json:"key"`
	// Used is the highest total that the store has reported.
	Used int64 `json:"used,omitzero"`
	// IsStale is set if the total must be read from the store.
	IsStale bool `json:"stale,omitzero"`
}

// A meterID identifies one key's meter in one period.
type meterID struct {
	limit      string
	key        [store.MeterKeyLength]byte
	start, end int64
	isUnlisted bool
}

func (r *Reading) getID() meterID {
	id := meterID{limit: r.Meter.Limit, start: r.Meter.Start, end: r.Meter.End, isUnlisted: r.Meter.IsUnlisted}
	copy(id.key[:], r.Key)
	return id
}

// A readingQueue holds one reading for each meter. It implements engine.UsageObserver.
type readingQueue struct {
	// fingerprints is a direct-mapped cache of the levels that were queued, so that a key
	// that stays above a threshold costs no lock and no store call. It is allocated on first use.
	fingerprints     *[fingerprintCount]atomic.Uint64
	fingerprintsOnce sync.Once

	mu           sync.Mutex
	readings     map[meterID]Reading
	droppedCount atomic.Uint64
}

var fingerprintSeed = maphash.MakeSeed()

// ObserveCharge queues the meter if its total is at a level that this node has not queued.
func (q *readingQueue) ObserveCharge(notify *policy.Notify, meter *store.Check) {
	if meter.Rule.Meter.Quota == store.NoQuota {
		return
	}
	if meter.Degraded { // the write-backs of several nodes may reach a share that no node has seen
		q.addReading(Reading{Meter: *meter.Rule.Meter, Key: []byte(meter.Key), IsStale: true})
	} else if shares := notify.ListReachedShares(meter.Usage.Used, meter.Rule.Meter.Quota); len(shares) > 0 {
		q.addLevel(notify, meter, len(shares))
	}
}

// ObserveRefusal queues a read of the meter, once. A refused key has no later charge that would
// detect a share that a crashed node has missed, or that a lower quota has reached.
func (q *readingQueue) ObserveRefusal(notify *policy.Notify, meter *store.Check) {
	q.addLevel(notify, meter, 0)
}

// addLevel queues meter unless it was queued with the same quota and shareCount. A
// shareCount of 0 means that the total is not known.
func (q *readingQueue) addLevel(notify *policy.Notify, meter *store.Check, shareCount int) {
	q.fingerprintsOnce.Do(func() { q.fingerprints = new([fingerprintCount]atomic.Uint64) })
	m := meter.Rule.Meter
	fingerprint := maphash.String(fingerprintSeed, meter.CounterKey()) ^ maphash.Comparable(fingerprintSeed, [...]uint64{
		meter.Rule.ID[0], meter.Rule.ID[1], uint64(m.Quota), uint64(shareCount),
	})
	for _, share := range notify.Shares { // a reload may change them
		fingerprint ^= maphash.Comparable(fingerprintSeed, share)
	}
	slot := &q.fingerprints[fingerprint%fingerprintCount]
	if slot.Load() == fingerprint {
		return
	}
	reading := Reading{Meter: *m, Key: []byte(meter.Key), IsStale: shareCount == 0}
	if !reading.IsStale {
		reading.Used = meter.Usage.Used
	}
	if q.addReading(reading) {
		slot.Store(fingerprint)
	}
}

// addReading merges r, which has the meter's latest quota, into the queue. It reports false if the queue is full.
func (q *readingQueue) addReading(r Reading) bool {
	id := r.getID()
	q.mu.Lock()
	defer q.mu.Unlock()
	if _, exists := q.readings[id]; !exists && len(q.readings) >= maxQueueLength {
		q.droppedCount.Add(1)
		return false
	}
	q.mergeReadingLocked(id, r)
	return true
}

func (q *readingQueue) mergeReadingLocked(id meterID, r Reading) {
	if q.readings == nil {
		q.readings = make(map[meterID]Reading)
	}
	queued := q.readings[id]
	r.Used, r.IsStale = max(r.Used, queued.Used), r.IsStale || queued.IsStale
	q.readings[id] = r
}

// takeReadings removes and returns up to maxCount readings. It omits the stale ones unless includesStale is set.
func (q *readingQueue) takeReadings(maxCount int, includesStale bool) (readings []Reading) {
	q.mu.Lock()
	defer q.mu.Unlock()
	scanCount := 0
	for id, r := range q.readings {
		if scanCount++; scanCount > maxCount {
			break
		}
		if includesStale || !r.IsStale {
			readings = append(readings, r)
			delete(q.readings, id)
		}
	}
	if len(q.readings) == 0 {
		q.readings = nil // a map never shrinks
	}
	return readings
}

// returnReadings undoes takeReadings. It may exceed maxQueueLength by that many, because the
// readings' fingerprints prevent them from being queued again.
func (q *readingQueue) returnReadings(readings []Reading) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, r := range readings {
		id := r.getID()
		if later, exists := q.readings[id]; exists {
			r.Meter = later.Meter
		}
		q.mergeReadingLocked(id, r)
	}
}

func (q *readingQueue) getLength() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.readings)
}
