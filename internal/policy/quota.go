package policy

import (
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/weir/weir"
)

const (
	// LeaseTTL is the maximum time for which a crashed node occupies a concurrency slot.
	LeaseTTL = 10 * time.Second
	// MaxConcurrency is the largest concurrency limit.
	MaxConcurrency = 1e9
	// UnlimitedConcurrency is the selector value for "concurrent: unlimited".
	UnlimitedConcurrency = -1

	// maxCachedQuotas bounds each limit's cache of quotas compiled during evaluation.
	maxCachedQuotas = 4096
)

// A Quota is one rate of a limit, or its maximum number of in-flight requests.
type Quota struct {
	Rule *weir.Rule
	// Settled is non-nil for a limit that has both a ban and refundable charges. It counts only final
	// charges, because a reservation must not start a ban.
	Settled *weir.Rule
	// Label identifies the quota in response headers.
	Label string
	// Limit is the definition that Rule was compiled from.
	Limit weir.Limit
	// Anchor is the start of Rule's windows, or zero if they follow the calendar.
	Anchor Anchor
}

// A RateSet is a list of rates that apply together. An empty set is unlimited.
type RateSet struct {
	rates  []weir.Limit // only Rate, Period and Calendar are used
	quotas []*Quota     // valid if the capacity does not depend on the request
	// text and fallback are set for a rate read from an attribute: its canonical
	// form, and the set to use if it does not compile.
	text     string
	fallback *RateSet
	// convertedRates is used if the set is the fixed default of such a rate.
	convertedRates rateCache
}

// NewRateSet returns the set of rates, which must have distinct periods. A set
// belongs to one limit.
func NewRateSet(rates ...weir.Limit) *RateSet { return &RateSet{rates: rates} }

// Rates returns the arguments of [NewRateSet].
func (s *RateSet) Rates() []weir.Limit { return s.rates }

// Quotas returns the quotas that [Builder.AddLimit] compiled from the rates.
func (s *RateSet) Quotas() []*Quota { return s.quotas }

// A quotaKey identifies quotas that are compiled during evaluation.
type quotaKey struct {
	set      *RateSet
	text     string
	capacity int64
}

func rankConcurrency(maxInFlight int64) float64 {
	if maxInFlight == UnlimitedConcurrency {
		return 0
	}
	return 1 / float64(maxInFlight)
}

// rankRate returns the long-term interval between requests that set allows, in seconds.
func rankRate(set *RateSet) (maxInterval float64) {
	for _, rate := range set.rates {
		maxInterval = max(maxInterval, rate.Window().Seconds()/rate.Rate)
	}
	return maxInterval
}

// convertRate accepts a rate, or a number per the first period of fallback. text
// comes from a token issuer or a lookup, not from the client, so an invalid value
// selects the default instead of causing an error.
func convertRate(text string, divisor int64, fallback *RateSet) (*RateSet, bool) {
	if strings.EqualFold(text, Unlimited) {
		return &RateSet{text: Unlimited, fallback: fallback}, true
	}
	if _, err := parseAmount(text); err == nil && len(fallback.rates) > 0 {
		text += "/" + FormatPeriod(fallback.rates[0])
	}
	rate, err := ParseRate(text)
	if divisor > 1 {
		rate.Rate = math.Ceil(rate.Rate / float64(divisor))
	}
	return &RateSet{rates: []weir.Limit{rate}, text: FormatRate(rate), fallback: fallback}, err == nil
}

// convertCapacity returns at least 1, because a capacity of 0 means the rule's default.
func convertCapacity(text string, divisor, fallback int64) (int64, bool) {
	n, ok := convertConcurrency(text, divisor, fallback)
	return max(n, 1), ok
}

func convertConcurrency(text string, divisor, _ int64) (int64, bool) {
	n, err := parseAmount(text)
	if err != nil {
		return 0, false
	}
	return (n.CeilClamped() + divisor - 1) / divisor, true
}

// findMaxCapacity returns the largest fixed capacity, or 0 if the limit sets none.
func (l *Limit) findMaxCapacity() (maxCapacity int64) {
	for _, capacity := range l.capacity.IterateLeaves() {
		maxCapacity = max(maxCapacity, capacity)
	}
	return maxCapacity
}

// compileRateSets compiles every fixed rate set, and returns the errors by set.
func (l *Limit) compileRateSets() map[*RateSet]error {
	for _, set := range l.rates.IterateLeaves() {
		l.hasMultipleRates = l.hasMultipleRates || len(set.rates) > 1
	}
	errorsBySet, capacity := make(map[*RateSet]error), l.findMaxCapacity()
	for _, set := range l.rates.IterateLeaves() {
		var err error
		if set.quotas, err = l.compileRates(set.rates, capacity); err != nil {
			errorsBySet[set] = err
		}
	}
	return errorsBySet
}

// ValidateRate returns an error if the limit's algorithm does not support rate with
// capacity. A capacity of 0 is the default.
func (l *Limit) ValidateRate(rate weir.Limit, capacity int64) error {
	_, err := l.compileRates([]weir.Limit{rate}, capacity)
	return err
}

// compileRates returns a quota for each of rates, with the other fields from l.template.
func (l *Limit) compileRates(rates []weir.Limit, capacity int64) (quotas []*Quota, err error) {
	for _, rate := range rates {
		limit := l.template
		limit.Rate, limit.Period, limit.Calendar, limit.Capacity = rate.Rate, rate.Period, rate.Calendar, capacity
		if l.anchor != nil && limit.Calendar == 0 && IsBillingPeriod(limit) {
			limit.Calendar, limit.Period = weir.Year, 0
		}
		if !l.hasAlgorithm && (limit.Calendar >= weir.Month || limit.Location != nil || rate.Algorithm == weir.AlgorithmFixedWindow) {
			limit.Algorithm = weir.AlgorithmFixedWindow
		}
		switch {
		case limit.Calendar == 0:
			limit.Location = nil
		case limit.Calendar == weir.Week && limit.Location == nil && (limit.Algorithm == weir.AlgorithmTokenBucket || limit.Algorithm == weir.AlgorithmSlidingWindowLog):
			limit.Calendar, limit.Period = 0, limit.Window() // these algorithms have no aligned windows, so a week is 7d
		}
		q, err := l.newQuota(limit)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", FormatRate(rate), err)
		}
		if l.Ban != nil && (l.Count != nil || l.settlesCost) {
			q.Settled, _ = limit.Named(limit.Name + "\x00settled").Compile()
		}
		if l.anchor != nil {
			q = q.withAnchor(l.anchor.Fixed)
		}
		quotas = append(quotas, l.assignLabel(q))
	}
	return quotas, nil
}

// newQuota compiles limit, and sets the rule's Global and Refundable flags from l.
func (l *Limit) newQuota(limit weir.Limit) (*Quota, error) {
	rule, err := limit.Compile()
	if err != nil {
		return nil, err
	}
	rule.Global, rule.Refundable = l.IsGlobal(), rule.Refundable || l.Count != nil || l.settlesCost
	return &Quota{Rule: rule, Limit: limit}, nil
}

func (l *Limit) assignLabel(q *Quota) *Quota {
	switch limit := q.Limit; {
	case limit.Algorithm == weir.AlgorithmConcurrency && l.rates != nil:
		q.Label = l.Name + "/concurrent"
	case l.hasMultipleRates:
		q.Label = l.Name + "/" + FormatPeriod(limit)
	default:
		q.Label = l.Name
	}
	return q
}

// resolveRates returns the quotas of the rates that apply to the request.
func (l *Limit) resolveRates(e *Evaluation, capacity int64) ([]*Quota, error) {
	set, err := l.rates.resolveTier(e)
	if err != nil {
		return nil, err
	}
	if set.text == "" && (l.capacity == nil || l.capacity.fallback == nil) {
		return set.quotas, nil
	}
	for ; set.text != ""; set = set.fallback {
		if quotas, err := l.getRateQuotas(quotaKey{text: set.text, capacity: capacity}, set); err == nil {
			return quotas, nil
		}
	}
	if quotas, err := l.getRateQuotas(quotaKey{set: set, capacity: capacity}, set); err == nil {
		return quotas, nil
	}
	return set.quotas, nil // capacity is out of range
}

func (l *Limit) getRateQuotas(key quotaKey, set *RateSet) ([]*Quota, error) {
	return l.getOrCompileQuotas(key, func() ([]*Quota, error) {
		if set.text != "" && len(set.rates) == 1 {
			return l.compileRates([]weir.Limit{l.adaptAttributeRate(set.rates[0])}, key.capacity)
		}
		return l.compileRates(set.rates, key.capacity)
	})
}

// resolveConcurrency returns the quota of in-flight requests, or nil if it is unlimited.
func (l *Limit) resolveConcurrency(e *Evaluation) (*Quota, error) {
	maxInFlight, err := l.concurrency.resolveTier(e)
	if err != nil || maxInFlight == UnlimitedConcurrency {
		return nil, err
	}
	return l.getConcurrencyQuota(maxInFlight), nil
}

func (l *Limit) getConcurrencyQuota(maxInFlight int64) *Quota {
	quotas, _ := l.getOrCompileQuotas(quotaKey{text: "concurrent", capacity: maxInFlight}, func() ([]*Quota, error) {
		limit := weir.Limit{Name: l.Name, Algorithm: weir.AlgorithmConcurrency, Rate: float64(min(maxInFlight, MaxConcurrency)), Period: LeaseTTL, OnFailure: l.template.OnFailure}
		q, err := l.newQuota(limit)
		return []*Quota{l.assignLabel(q)}, err
	})
	return quotas[0]
}

func (l *Limit) getOrCompileQuotas(key quotaKey, compileQuotas func() ([]*Quota, error)) ([]*Quota, error) {
	l.quotaCache.RLock()
	quotas, ok := l.quotaCache.quotas[key]
	l.quotaCache.RUnlock()
	if ok {
		return quotas, nil
	}
	quotas, err := compileQuotas()
	if err != nil {
		return nil, err
	}
	l.quotaCache.Lock()
	defer l.quotaCache.Unlock()
	if l.quotaCache.quotas == nil || len(l.quotaCache.quotas) >= maxCachedQuotas {
		l.quotaCache.quotas = make(map[quotaKey][]*Quota)
	}
	l.quotaCache.quotas[key] = quotas
	return quotas, nil
}
