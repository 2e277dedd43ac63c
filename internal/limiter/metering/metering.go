// Package metering defines the rules of meters, and the indexes in which stores list them.
//
// A meter is an ordinary fixed-window counter, so it is batched, buffered and written back
// as all usage is. Rule IDs and index IDs are part of the stored format.
package metering

import (
	"crypto/sha256"
	"encoding/binary"
	"math/bits"
	"time"

	"github.com/weir/weir/internal/limiter/algorithm"
	"github.com/weir/weir/store"
)

const (
	// RetentionMonths is how long a meter is kept after its period ends.
	RetentionMonths = 13
	// UnlistedRetention replaces it for an unlisted meter, which only late settlements need.
	UnlistedRetention = time.Hour
	// MinPeriod is the shortest period of a meter.
	MinPeriod = time.Second
	// MinRecommendedPeriod is the shortest period whose meters are unlikely to fill a store.
	MinRecommendedPeriod = time.Hour

	// PageSize is the number of readings at which a page ends.
	PageSize = 1000
	// MaxScanCount is the number of index entries at which a page ends, even if it is empty.
	MaxScanCount = 10 * PageSize

	// windowLead starts a meter's window before its period, because the node that selects
	// the period may be ahead of the store's clock.
	windowLead = int64(366 * 24 * time.Hour / time.Microsecond)
)

// GetExpiry returns the time at which the meters of a period that ends at periodEnd expire.
func GetExpiry(periodEnd int64) int64 {
	return time.UnixMicro(periodEnd).UTC().AddDate(0, RetentionMonths, 0).UnixMicro()
}

func hashLimitName(name string) [2]uint64 {
	sum := sha256.Sum256([]byte("meter " + name))
	return [2]uint64{binary.BigEndian.Uint64(sum[:]), binary.BigEndian.Uint64(sum[8:])}
}

func xorID(id [2]uint64, first, second int64) [2]uint64 {
	return [2]uint64{id[0] ^ uint64(first), id[1] ^ uint64(second)}
}

// NewRule returns the rule of meter. It is FailLocal under every failure policy, so that
// whatever a node admits during an outage is written back.
func NewRule(meter store.Meter) *store.Rule {
	name, windowStart, expiry := meter.Limit, meter.Start-windowLead, GetExpiry(meter.End)
	if meter.IsUnlisted {
		name, expiry = name+"\x00unlisted", meter.End+UnlistedRetention.Microseconds()
	}
	return &store.Rule{
		ID: xorID(hashLimitName(name), meter.Start, meter.End), Name: meter.Limit, Meter: &meter,
		Params: store.Params{
			Kind: store.FixedWindow, Capacity: algorithm.MaxUsed, Resolution: 1,
			WindowOffset: windowStart, Period: expiry - windowStart,
		},
		Interpret: algorithm.Interpret, OnFailure: store.FailLocal,
	}
}

// FindPeriod returns the bounds of the window of rule, a fixed window, that contains now,
// and the end of the next window.
func FindPeriod(rule *store.Rule, now int64) (start, end, nextEnd int64) {
	start, end = algorithm.GetWindow(rule, now)
	return start, end, algorithm.ParamsAt(rule, end).GetWindowEnd(end)
}

// An IndexID identifies the index of a limit's meters whose periods have similar lengths
// and start times. Keys may differ in both, and a query must find them without the policy
// that charged them.
//
// A period's scale is the least even n, from minScale, for which it lasts at most 2ⁿ µs. An
// index has the periods of one scale that start in one aligned interval of 2ⁿ µs. It thus
// has a few periods for each key, expires as a whole, and a query reads at most three
// indexes for each scale.
type IndexID [2]uint64

const (
	minScale = 20 // 1.05 s
	maxScale = 46 // 814 days
)

// GetIndexID returns the ID of the index for rule, which is from [NewRule].
func GetIndexID(rule *store.Rule) IndexID {
	m := rule.Meter
	scale := int64(max((bits.Len64(uint64(m.End-m.Start-1))+1)&^1, minScale))
	return xorID(xorID(rule.ID, m.Start, m.End), scale, m.Start>>scale)
}

// ListIndexIDs returns the IDs of the indexes that can have meters that query selects.
func ListIndexIDs(query *store.MeterQuery) (ids []IndexID) {
	limitID, intervalCount := hashLimitName(query.Limit), int64(2)
	if query.Previous {
		intervalCount++
	}
	for scale := int64(minScale); scale <= maxScale; scale += 2 {
		for age := range intervalCount {
			ids = append(ids, xorID(limitID, scale, query.At>>scale-age))
		}
	}
	return ids
}
