package policy

import (
	"strings"
	"sync"
	"sync/atomic"
)

// maxCachedRateBytes exceeds the length of any ordinary rate.
const maxCachedRateBytes = 64

// A rateCache has the results of convertRate for one fixed default, because parsing an
// account's rate costs more than the rest of its decision. It is emptied when it exceeds
// maxCachedQuotas entries.
type rateCache struct {
	sets       sync.Map // from rateCacheKey to *RateSet, which is nil for an invalid rate
	entryCount atomic.Int32
}

type rateCacheKey struct {
	text     string
	divisor  int64
	fallback *RateSet
}

// convertRateCached is convertRate, and neither locks nor allocates for a repeated text.
func convertRateCached(text string, divisor int64, fallback *RateSet) (*RateSet, bool) {
	fixedSet := fallback
	for fixedSet.fallback != nil {
		fixedSet = fixedSet.fallback
	}
	cache := &fixedSet.convertedRates
	if cached, found := cache.sets.Load(rateCacheKey{text, divisor, fallback}); found {
		set := cached.(*RateSet)
		return set, set != nil
	}
	set, ok := convertRate(text, divisor, fallback)
	if !ok {
		set = nil
	}
	if len(text) <= maxCachedRateBytes {
		if cache.entryCount.Add(1) > maxCachedQuotas {
			cache.entryCount.Store(1)
			cache.sets.Clear()
		}
		cache.sets.Store(rateCacheKey{strings.Clone(text), divisor, fallback}, set)
	}
	return set, ok
}
