package policy

import (
	"cmp"
	"slices"

	"github.com/weir/weir"
)

// An OverrideSet is the lookup table of runtime overrides for one policy. A nil set
// has no overrides. It must not be modified once an evaluation uses it.
type OverrideSet struct {
	modes        []Mode                            // indexed by Limit.Index
	keyOverrides []map[string]*CompiledKeyOverride // indexed by Limit.Index, then by key digest
}

// A KeyOverride replaces quotas of a limit for one key.
type KeyOverride struct {
	// Rates each replace the limit's rate of the same period. They must have passed
	// [Limit.ValidateRate].
	Rates []weir.Limit
	// ReplacesAll removes the limit's rates of every period. If the limit has no
	// rates, it removes the concurrency quota.
	ReplacesAll bool
	// Capacity, if not 0, replaces the limit's capacity.
	Capacity int64
	// Concurrency, if not nil, replaces the maximum number of in-flight requests.
	Concurrency *int64
}

// A CompiledKeyOverride is immutable, so several sets may share it.
type CompiledKeyOverride struct {
	KeyOverride
	rateSets []*RateSet // rateSets[i] contains Rates[i]
}

// NewOverrideSet returns an empty set for p.
func NewOverrideSet(p *Policy) *OverrideSet {
	s := &OverrideSet{keyOverrides: make([]map[string]*CompiledKeyOverride, len(p.Limits))}
	for _, l := range p.Limits {
		s.modes = append(s.modes, l.Mode)
	}
	return s
}

// Mode returns the effective mode of l.
func (s *OverrideSet) Mode(l *Limit) Mode {
	if s == nil {
		return l.Mode
	}
	return s.modes[l.Index]
}

// SetMode overrides the mode of l.
func (s *OverrideSet) SetMode(l *Limit, mode Mode) { s.modes[l.Index] = mode }

// Compile returns o in the form that an [OverrideSet] holds.
func (o KeyOverride) Compile() *CompiledKeyOverride {
	compiled := &CompiledKeyOverride{KeyOverride: o}
	for _, rate := range o.Rates {
		compiled.rateSets = append(compiled.rateSets, &RateSet{rates: []weir.Limit{rate}, text: FormatRate(rate)})
	}
	return compiled
}

// SetKeyOverride overrides the quotas of l for the key with the given digest.
func (s *OverrideSet) SetKeyOverride(l *Limit, digest string, compiled *CompiledKeyOverride) {
	if s.keyOverrides[l.Index] == nil {
		s.keyOverrides[l.Index] = make(map[string]*CompiledKeyOverride)
	}
	s.keyOverrides[l.Index][digest] = compiled
}

// applyOverride replaces the quotas of m if its key has an override.
func (e *Evaluation) applyOverride(m *Match, capacity int64) error {
	l := m.Limit
	if e.input.Overrides == nil || e.input.Overrides.keyOverrides[l.Index] == nil {
		return nil
	}
	digest, err := e.computeKeyDigest(l.key)
	override := e.input.Overrides.keyOverrides[l.Index][digest]
	if override == nil {
		return err
	}
	m.Overridden = true
	if override.ReplacesAll {
		if m.Rates = nil; l.rates == nil { // "unlimited" can then only refer to concurrency
			m.Concurrent = nil
		}
	}
	if override.Concurrency != nil {
		m.Concurrent = l.getConcurrencyQuota(*override.Concurrency)
	}
	for _, set := range override.rateSets {
		quotas, err := l.getRateQuotas(quotaKey{text: set.text, capacity: cmp.Or(override.Capacity, capacity)}, set)
		if err != nil { // the limit's capacity is invalid for this rate
			quotas, _ = l.getRateQuotas(quotaKey{text: set.text}, set)
		}
		for _, q := range quotas {
			hasSamePeriod := func(existing *Quota) bool { return existing.Limit.Window() == q.Limit.Window() }
			m.Rates = append(slices.DeleteFunc(slices.Clone(m.Rates), hasSamePeriod), q)
		}
	}
	return nil
}
