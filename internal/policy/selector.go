package policy

import (
	"cmp"
	"fmt"
	"iter"
	"sync"

	"github.com/weir/weir/internal/policy/urlpath"
)

// A Selector is a value that may depend on the request. It is a fixed value, a table
// keyed by an attribute, or a value parsed from an attribute.
type Selector[T any] struct {
	fixed T // used if fallback is nil

	tableAttribute *Attribute
	cases          map[string]*Selector[T]
	caseOrder      []string // keys of cases in file order, without aliases
	rankValue      func(T) float64

	sourceAttribute *Attribute
	convertValue    converter[T]
	divisor         int64
	// getMostPermissiveLookupValue caches findMostPermissiveLookupValue, which only preflights need.
	getMostPermissiveLookupValue func() (T, bool)

	fallback *Selector[T]
}

// A converter parses an attribute's text, and divides a number by divisor. It
// returns false to select fallback.
type converter[T any] func(text string, divisor int64, fallback T) (T, bool)

// A SelectorKind constructs the request-dependent selectors of one field of a limit.
type SelectorKind[T any] struct {
	// rankValue returns a higher number for a stricter value. It selects the
	// table case if a path matches several cases.
	rankValue    func(T) float64
	convertValue converter[T]
}

// The kinds of selector. CostKind is only for the argument of [NewTableCost].
var (
	RateKind        = SelectorKind[*RateSet]{rankRate, convertRateCached}
	CapacityKind    = SelectorKind[int64]{rankConcurrency, convertCapacity}
	ConcurrencyKind = SelectorKind[int64]{rankConcurrency, convertConcurrency}
	CostKind        = SelectorKind[*CostExpression]{}
)

// NewFixedSelector returns a selector that always yields value.
func NewFixedSelector[T any](value T) *Selector[T] { return &Selector[T]{fixed: value} }

// A TableCase is one entry of a table.
type TableCase[T any] struct {
	// Value is the normalized attribute value that selects the case. Alias also
	// selects it, unless it is the Value of another case; it may equal Value.
	Value, Alias string
	Selector     *Selector[T]
}

// NewTableSelector returns a selector that yields the case for the value of
// attribute, or fallback, which must not be nil.
func (k SelectorKind[T]) NewTableSelector(attribute *Attribute, cases []TableCase[T], fallback *Selector[T]) *Selector[T] {
	s := &Selector[T]{tableAttribute: attribute, cases: make(map[string]*Selector[T]), rankValue: k.rankValue, fallback: fallback}
	for _, c := range cases {
		s.cases[c.Alias] = c.Selector
	}
	for _, c := range cases {
		s.cases[c.Value], s.caseOrder = c.Selector, append(s.caseOrder, c.Value)
	}
	return s
}

// NewAttributeSelector returns a selector that parses the value of attribute and
// divides it by divisor (at least 1). If the attribute is absent, it yields
// fallback, which must not be nil.
func (k SelectorKind[T]) NewAttributeSelector(attribute *Attribute, divisor int64, fallback *Selector[T]) *Selector[T] {
	s := &Selector[T]{sourceAttribute: attribute, convertValue: k.convertValue, rankValue: k.rankValue, divisor: divisor, fallback: fallback}
	s.getMostPermissiveLookupValue = sync.OnceValues(s.findMostPermissiveLookupValue)
	return s
}

// ParsesAttribute reports whether s was returned by NewAttributeSelector.
func (s *Selector[T]) ParsesAttribute() bool { return s.sourceAttribute != nil }

func (s *Selector[T]) resolveValue(e *Evaluation) (value T, err error) {
	for s.tableAttribute != nil {
		if s, err = s.resolveCase(e); err != nil {
			return value, err
		}
	}
	if s.sourceAttribute == nil {
		return s.fixed, nil
	}
	if value, err = s.fallback.resolveValue(e); err != nil {
		return value, err
	}
	text, err := e.readAttribute(s.sourceAttribute)
	if text == "" {
		return value, err
	}
	if converted, ok := s.convertValue(text, s.divisor, value); ok {
		value = converted
	}
	return value, nil
}

func (s *Selector[T]) resolveCase(e *Evaluation) (*Selector[T], error) {
	if s.tableAttribute.name == "route" {
		return s.resolvePathCase(e)
	}
	value, err := e.readAttribute(s.tableAttribute)
	selected := s.cases[value]
	if selected == nil && s.tableAttribute.name == "host" {
		for host := range iterateHostPatterns(value) {
			if selected = s.cases[host]; selected != nil {
				break
			}
		}
	}
	if selected == nil {
		selected = s.fallback
	}
	return selected, err
}

// resolvePathCase returns the case of the most specific pattern. If the pattern depends on
// how the backend normalizes the path, it returns the strictest candidate.
func (s *Selector[T]) resolvePathCase(e *Evaluation) (selected *Selector[T], err error) {
	rankCase := func(candidate *Selector[T]) float64 {
		value, resolveErr := candidate.resolveValue(e)
		if err = cmp.Or(err, resolveErr); err != nil {
			return 0
		}
		return s.rankValue(value)
	}
	for candidate := range s.iteratePathCases(e) {
		if selected == nil || rankCase(candidate) > rankCase(selected) {
			selected = candidate
		}
	}
	return selected, err
}

// iteratePathCases yields each case that a normalization of the path may select.
func (s *Selector[T]) iteratePathCases(e *Evaluation) iter.Seq[*Selector[T]] {
	return func(yield func(*Selector[T]) bool) {
		for m := range e.iterateCandidateMatches(func(p *urlpath.Pattern) bool { return s.cases[p.Name] != nil }) {
			candidate := s.fallback
			if m != nil {
				candidate = s.cases[m.Name]
			}
			if !yield(candidate) {
				return
			}
		}
	}
}

// IterateLeaves yields each fixed value, after a description of the requests that select
// it. A nil selector yields nothing.
func (s *Selector[T]) IterateLeaves() iter.Seq2[string, T] {
	return func(yield func(string, T) bool) {
		if s != nil {
			s.walkLeaves("", yield)
		}
	}
}

func (s *Selector[T]) walkLeaves(description string, yield func(string, T) bool) bool {
	extendDescription := func(format string, args ...any) string {
		if description == "" {
			return fmt.Sprintf(format, args...)
		}
		return description + ", " + fmt.Sprintf(format, args...)
	}
	switch {
	case s.sourceAttribute != nil:
		return s.fallback.walkLeaves(extendDescription("what %s says, or else", s.sourceAttribute.name), yield)
	case s.tableAttribute == nil:
		return yield(description, s.fixed)
	}
	for _, value := range s.caseOrder {
		if !s.cases[value].walkLeaves(extendDescription("%s %s", s.tableAttribute.name, s.tableAttribute.RedactValue(value)), yield) {
			return false
		}
	}
	return s.fallback.walkLeaves(extendDescription("any other %s", s.tableAttribute.name), yield)
}

// mapValues returns a copy of s with transformValue applied to each fixed value.
func (s *Selector[T]) mapValues(transformValue func(T) T) *Selector[T] {
	if s == nil {
		return nil
	}
	clone := *s
	if s.fallback == nil {
		clone.fixed = transformValue(s.fixed)
		return &clone
	}
	clone.fallback, clone.cases = s.fallback.mapValues(transformValue), make(map[string]*Selector[T])
	for value, child := range s.cases {
		clone.cases[value] = child.mapValues(transformValue)
	}
	return &clone
}
