package policy

import (
	"cmp"
	"slices"

	"github.com/weir/weir"
)

// NewVariant returns a copy of p in which each limit is replaced by the result of
// transformLimit: the same limit, one derived by WithRate or WithAlgorithm, or nil to
// disable it.
func (p *Policy) NewVariant(transformLimit func(*Limit) *Limit) *Policy {
	variant, allLimits := *p, make([]*Limit, len(p.Limits))
	variant.Limits, variant.index, variant.patternEntries = nil, limitIndex{}, slices.Clone(p.patternEntries)
	for i := range variant.patternEntries {
		variant.patternEntries[i].limits = nil
	}
	for i, l := range p.Limits {
		if allLimits[i] = transformLimit(l); allLimits[i] != nil {
			variant.Limits = append(variant.Limits, allLimits[i])
		} else {
			allLimits[i] = l.cloneWithoutQuotas()
			allLimits[i].Mode = Off
		}
	}
	variant.buildIndex()
	variant.Limits = allLimits
	return &variant
}

// cloneWithoutQuotas returns a limit with the same conditions, key and cost. It is in
// Enforce mode, and has no quota, ban or delay.
func (l *Limit) cloneWithoutQuotas() *Limit {
	clone := &Limit{
		Name: l.Name, Index: l.Index, Refusal: NewDefaultRefusal(), Count: l.Count,
		when: l.when, unless: l.unless, privatePatterns: l.privatePatterns, key: l.key, cost: l.cost, dependencies: l.dependencies, settlesCost: l.settlesCost,
		template: l.template, hasAlgorithm: true, anchor: l.anchor,
	}
	clone.template.MaxDelay = 0
	return clone
}

// WithRate returns a limit that applies rate, including its algorithm and capacity, to
// the same requests. It is in Enforce mode, and neither bans nor delays.
func (l *Limit) WithRate(rate weir.Limit) (*Limit, error) {
	variant, set := l.cloneWithoutQuotas(), &RateSet{rates: []weir.Limit{rate}}
	variant.template.Algorithm, variant.rates = rate.Algorithm, &Selector[*RateSet]{fixed: set}
	if rate.Algorithm != weir.AlgorithmFixedWindow {
		variant.anchor = nil
	}
	var err error
	set.quotas, err = variant.compileRates(set.rates, rate.Capacity)
	return variant, err
}

// WithAlgorithm returns a limit that applies the same rates to the same requests using
// algorithm. It is in Enforce mode, and neither bans nor delays.
func (l *Limit) WithAlgorithm(algorithm weir.Algorithm) (*Limit, error) {
	variant := l.cloneWithoutQuotas()
	if variant.template.Algorithm = algorithm; algorithm != weir.AlgorithmFixedWindow {
		variant.template.Location, variant.anchor = nil, nil
	}
	var (
		capacity int64
		firstErr error
	)
	if algorithm == weir.AlgorithmTokenBucket {
		variant.capacity, capacity = l.capacity, l.findMaxCapacity()
	}
	variant.rates = l.rates.mapValues(func(set *RateSet) *RateSet {
		quotas, err := variant.compileRates(set.rates, capacity)
		firstErr = cmp.Or(firstErr, err)
		return &RateSet{rates: set.rates, quotas: quotas}
	})
	return variant, firstErr
}
