package policy

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"

	"github.com/weir/weir/internal/policy/body"
	"github.com/weir/weir/internal/policy/urlpath"
)

// A Condition is true if any of its clauses is true.
type Condition []Clause

// A Clause is true if all of its terms are true. Terms are evaluated in order.
type Clause []Term

// NewClause sorts terms in place by evaluation cost, and returns them as a clause.
func NewClause(terms []Term) Clause {
	slices.SortStableFunc(terms, func(a, b Term) int {
		return a.getEvaluationCost() - b.getEvaluationCost()
	})
	return terms
}

// AddScope returns the conjunction of scope and c. A nil c is treated as true.
func (c Condition) AddScope(scope Clause) (result Condition) {
	if c == nil {
		return Condition{scope}
	}
	for _, clause := range c {
		result = append(result, slices.Concat(scope, clause))
	}
	return result
}

// A Term is one predicate on a request. Exactly one of patterns, networks,
// attribute and anyPresent is set.
type Term struct {
	patterns      []*urlpath.Pattern
	networks      []netip.Prefix
	attribute     *Attribute
	values        []string // sorted, including aliases
	writtenValues []string // in file order
	anyPresent    []*Attribute
}

// NewPathTerm returns a term that is true if the path matches one of patterns.
func NewPathTerm(patterns ...*urlpath.Pattern) Term { return Term{patterns: patterns} }

// NewNetworkTerm returns a term that is true if the client address is in one of networks.
func NewNetworkTerm(networks []netip.Prefix) Term { return Term{networks: networks} }

// NewPresenceTerm returns a term that is true if one of attributes is present.
func NewPresenceTerm(attributes []*Attribute) Term { return Term{anyPresent: attributes} }

// NewValueTerm returns a term that is true if attribute equals one of values or
// aliases, which must be normalized. Descriptions omit the aliases.
func NewValueTerm(attribute *Attribute, values, aliases []string) Term {
	sorted := slices.Concat(values, aliases)
	slices.Sort(sorted)
	return Term{attribute: attribute, values: slices.Compact(sorted), writtenValues: values}
}

// Values returns the values and aliases of a value term, sorted and without duplicates.
func (t *Term) Values() []string { return t.values }

// WrittenValues returns the values of a value term in file order, without aliases.
func (t *Term) WrittenValues() []string { return t.writtenValues }

func (t *Term) collectDependencies() (result dependencies) {
	switch {
	case t.patterns != nil:
		result = newSourceDependencies("path")
	case t.networks != nil:
		result = newSourceDependencies("ip")
	case t.attribute != nil:
		result = t.attribute.dependencies
	}
	for _, a := range t.anyPresent {
		result.mergeDependencies(a.dependencies)
	}
	return result
}

func (t *Term) getEvaluationCost() (cost int) {
	if t.attribute != nil {
		return t.attribute.evaluationCost
	}
	for _, a := range t.anyPresent {
		cost = max(cost, a.evaluationCost)
	}
	return cost
}

func (c Condition) hasPattern(pattern *urlpath.Pattern) bool {
	for _, clause := range c {
		for i := range clause {
			if slices.Contains(clause[i].patterns, pattern) {
				return true
			}
		}
	}
	return false
}

// evaluateCondition reports whether c is true. An unreadable value is an error only if
// the result depends on it. isExemption is set for "unless".
func (e *Evaluation) evaluateCondition(c Condition, isExemption bool) (bool, error) {
	var conditionErr error
nextClause:
	for _, clause := range c {
		var clauseErr error
		for i := range clause {
			ok, err := e.evaluateTerm(&clause[i], isExemption)
			if err == nil && !ok {
				continue nextClause
			}
			clauseErr = cmp.Or(clauseErr, err)
		}
		if clauseErr == nil {
			return true, nil
		}
		conditionErr = cmp.Or(conditionErr, clauseErr)
	}
	return false, conditionErr
}

func (e *Evaluation) evaluateTerm(t *Term, isExemption bool) (bool, error) {
	switch {
	case t.patterns != nil:
		for i := range e.pathMatches {
			if m := &e.pathMatches[i]; slices.Contains(t.patterns, m.Pattern) && (!isExemption || m.MatchesAllVariants()) {
				return true, nil
			}
		}
		return false, nil
	case t.networks != nil:
		return containsAddress(t.networks, e.Client), nil
	case t.anyPresent != nil:
		for _, a := range t.anyPresent {
			if value, err := e.readAttribute(a); value != "" || errors.Is(err, body.ErrNotScalar) {
				return true, nil
			} else if err != nil {
				return false, err
			}
		}
		return false, nil
	}

	if t.attribute.name == "route" && e.input.Request.Path() != "" {
		// As with a path term, "when" needs one normalized variant to match, and "unless" needs all.
		for m := range e.yieldCandidateRoutes {
			if matches := m != nil && t.hasValue(m.Name) || m == nil && t.hasValue("/"); matches != isExemption {
				return matches, nil
			}
		}
		return isExemption, nil
	}
	value, err := e.readAttribute(t.attribute)
	if t.attribute.name == "host" {
		for host := range iterateHostPatterns(value) {
			if t.hasValue(host) {
				return true, nil
			}
		}
	}
	return t.hasValue(value), err
}

func (t *Term) hasValue(value string) bool {
	_, found := slices.BinarySearch(t.values, value)
	return found
}
