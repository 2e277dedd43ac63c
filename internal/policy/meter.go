package policy

import (
	"cmp"
	"encoding/binary"
	"hash/maphash"
	"slices"
	"strings"
	"sync/atomic"
	"time"
	"unicode/utf8"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/limiter/metering"
	"github.com/weir/weir/store"
)

// meterCacheSize is the number of entries in each limit's cache of meter rules.
const meterCacheSize = 8192

// A limitMeter holds the rules of a metered limit's meters.
type limitMeter struct {
	// unlimitedQuotas has one quota, which is never enforced. It supplies the periods of a key
	// that has no quota to meter: the longest in the file, or months if every tier is unlimited.
	unlimitedQuotas []*Quota
	// cache is direct-mapped by the quota's rule, of which each account may have its own.
	cache [meterCacheSize]atomic.Pointer[meterCacheEntry]
	seed  maphash.Seed
	// isUnlisted is set if the limit has "notify" without "meter".
	isUnlisted bool
	// hidesKey is set if the key may be a secret, so that meters are named by its digest.
	hidesKey bool
}

// A meterCacheEntry has the rule of the period in which a quota was last metered.
type meterCacheEntry struct{ quotaRule, meterRule *store.Rule }

// getRule returns the meter's rule for the window of quotaRule that contains now.
func (m *limitMeter) getRule(quotaRule *store.Rule, capacity, now int64) *store.Rule {
	slot := &m.cache[maphash.Comparable(m.seed, quotaRule)%meterCacheSize]
	entry := slot.Load()
	if entry == nil || entry.quotaRule != quotaRule || now < entry.meterRule.Meter.Start || now >= entry.meterRule.Meter.End {
		meter := store.Meter{Limit: quotaRule.Name, Quota: capacity, IsUnlisted: m.isUnlisted}
		meter.Start, meter.End, meter.NextEnd = metering.FindPeriod(quotaRule, now)
		entry = &meterCacheEntry{quotaRule, metering.NewRule(meter)}
		slot.Store(entry)
	}
	return entry.meterRule
}

// IsMetered reports whether the limit keeps each key's settled usage by period.
func (l *Limit) IsMetered() bool { return l.meter != nil && !l.meter.isUnlisted }

// CanBeMetered reports whether the quota's windows can be the periods of a meter.
func (q *Quota) CanBeMetered() bool {
	return q.Limit.Algorithm == weir.AlgorithmFixedWindow && q.Limit.Window() >= metering.MinPeriod
}

// findMeteredQuota returns the longest of quotas that can be metered, or nil. Only one is
// metered, so that each unit is in exactly one period.
func findMeteredQuota(quotas []*Quota) (longest *Quota) {
	for _, q := range quotas {
		if q.CanBeMetered() && (longest == nil || q.Limit.Window() > longest.Limit.Window()) {
			longest = q
		}
	}
	return longest
}

// adaptAttributeRate returns a rate that was read from an attribute. If the limit has a meter,
// a long period is a fixed window, because a token bucket's quota would be metered as unlimited.
func (l *Limit) adaptAttributeRate(rate weir.Limit) weir.Limit {
	if l.meter != nil && l.capacity == nil && rate.Window() >= metering.MinRecommendedPeriod {
		rate.Algorithm = weir.AlgorithmFixedWindow
	}
	return rate
}

// enableMeter sets l.meter, after the rate sets are compiled.
func (l *Limit) enableMeter(isUnlisted bool) {
	var quotas []*Quota
	for _, set := range l.rates.IterateLeaves() {
		quotas = append(quotas, set.quotas...)
	}
	rate := weir.Limit{Calendar: weir.Month}
	if longest := findMeteredQuota(quotas); longest != nil {
		rate = longest.Limit
	}
	l.meter = &limitMeter{seed: maphash.MakeSeed(), isUnlisted: isUnlisted, hidesKey: l.FindHiddenKeyPart() != nil}
	l.meter.unlimitedQuotas, _ = l.compileRates([]weir.Limit{rate}, 0) // the compiler rejects an algorithm that fails
}

// Location returns the time zone of the limit's calendar.
func (l *Limit) Location() *time.Location { return cmp.Or(l.template.Location, time.UTC) }

// FindHiddenKeyPart returns a part of the limit's key that may be a secret, or nil.
func (l *Limit) FindHiddenKeyPart() *Attribute {
	if i := slices.IndexFunc(l.key.parts, func(a *Attribute) bool { return !a.isVisible() }); i >= 0 {
		return l.key.parts[i]
	}
	return nil
}

// NewMeterCheck returns the check that adds m.Cost to the meter of m,
// for the period that contains now. It never refuses, and is charged only if its
// decision is allowed. Its Key is valid until the next Run or Reset.
//
// It reports false if the limit has no meter, and for a CORS preflight, which is not counted
// under the client's key.
func (e *Evaluation) NewMeterCheck(m *Match, now int64) (c store.Check, ok bool) {
	l := m.Limit
	if l.meter == nil || e.isPreflight && !l.IsGlobal() {
		return c, false
	}
	q, capacity := findMeteredQuota(m.Rates), int64(store.NoQuota)
	switch {
	case q != nil:
		capacity = q.Rule.Capacity()
	case l.meter.isUnlisted: // a key without a quota has no thresholds
		return c, false
	default:
		e.currentLimit = l
		quotas, _ := e.applyAnchor(l, l.meter.unlimitedQuotas) // resolving m has read the anchor
		q = quotas[0]
	}
	return store.Check{Rule: l.meter.getRule(q.Rule, capacity, now), Key: e.buildMeterKey(m), Cost: m.Cost, Mode: store.Shadow}, true
}

// tagDigest tags the key digest, which replaces the key parts in a meter's name if they
// exceed store.MaxMeterNameLength or hidesKey is set.
const tagDigest = 'd'

// buildMeterKey returns m.Key followed by the meter's name, which is the digest's input.
func (e *Evaluation) buildMeterKey(m *Match) string {
	e.currentLimit = m.Limit
	name, _ := e.encodeKeyParts(m.Limit.key) // computing m.Key has succeeded
	if len(name) > store.MaxMeterNameLength || m.Limit.meter.hidesKey {
		name = appendPart(name[:0], tagDigest, m.Key)
	}
	start := len(e.textBuffer)
	e.textBuffer = append(append(e.textBuffer, m.Key...), name...)
	return e.getBufferedText(start)
}

// DecodeMeterName returns the parts of the key that has a meter's name, in the syntax of
// [Policy.ParseKey]. They are valid UTF-8, and must be escaped for display.
func DecodeMeterName(name string) []string {
	parts := []string{}
	for rest := []byte(name); len(rest) > 0; {
		length, lengthSize := binary.Uvarint(rest[1:])
		valueStart := 1 + lengthSize
		if lengthSize <= 0 || length > uint64(len(rest)-valueStart) || !utf8.Valid(rest[valueStart:][:length]) {
			return []string{digestPrefix + string(appendDigest(nil, []byte(name)))}
		}
		value := string(rest[valueStart:][:length])
		switch {
		case rest[0] == tagDigest:
			value = digestPrefix + value
		case rest[0] == tagAddress:
			value = addressPrefix + value
		case slices.ContainsFunc([]string{digestPrefix, addressPrefix, valuePrefix}, func(prefix string) bool { return strings.HasPrefix(value, prefix) }):
			value = valuePrefix + value
		}
		parts, rest = append(parts, value), rest[valueStart:][length:]
	}
	return parts
}
