package policy

import (
	"slices"
	"strings"
)

// A limitIndex finds the limits that can match a request, so that evaluating a thousand
// limits costs about as much as one limit. Limits that are indexed by path are in
// patternEntry.limits instead.
type limitIndex struct {
	unindexed []*Limit
	byValue   []valueIndex
}

type valueIndex struct {
	attribute     *Attribute
	limitsByValue map[string][]*Limit
	allLimits     []*Limit
}

func (p *Policy) buildIndex() {
	for _, l := range p.Limits {
		indexTerms := make([]*Term, len(l.when))
		for i, clause := range l.when {
			indexTerms[i] = clause.selectIndexTerm()
		}
		if len(indexTerms) == 0 || slices.Contains(indexTerms, nil) {
			p.index.unindexed = append(p.index.unindexed, l)
			continue
		}
		l.matchedByIndex = !slices.ContainsFunc(l.when, func(clause Clause) bool { return len(clause) > 1 || clause[0].patterns == nil })
		for _, indexTerm := range indexTerms {
			for _, pattern := range indexTerm.patterns {
				p.patternEntries[pattern.ID].limits = append(p.patternEntries[pattern.ID].limits, l)
			}
			if indexTerm.attribute != nil {
				p.index.addByValue(indexTerm, l)
			}
		}
	}
	slices.SortFunc(p.index.unindexed, compareChargeOrder)
}

// selectIndexTerm returns the term by which to index c, or nil. It prefers a non-root
// path, then an inexpensive attribute, then the method or the root path.
func (c Clause) selectIndexTerm() (bestTerm *Term) {
	bestRank := 0
	for i := range c {
		t, rank := &c[i], 0
		switch a := t.attribute; {
		case t.patterns != nil && t.patterns[0].Len() > 0:
			rank = 3
		case t.patterns != nil, a != nil && a.name == "method":
			rank = 1
		case a != nil && !a.variesByLimit && a.evaluationCost < evaluationCostService && (a.name != "host" || !strings.HasPrefix(t.values[0], "*")):
			rank = 2
		}
		if rank > bestRank {
			bestTerm, bestRank = t, rank
		}
	}
	return bestTerm
}

func (x *limitIndex) addByValue(indexTerm *Term, l *Limit) {
	i := slices.IndexFunc(x.byValue, func(v valueIndex) bool { return v.attribute == indexTerm.attribute })
	if i < 0 {
		i, x.byValue = len(x.byValue), append(x.byValue, valueIndex{attribute: indexTerm.attribute, limitsByValue: make(map[string][]*Limit)})
	}
	v := &x.byValue[i]
	v.allLimits = append(v.allLimits, l)
	for _, value := range indexTerm.values {
		v.limitsByValue[value] = append(v.limitsByValue[value], l)
	}
}

// compareChargeOrder sorts keys with more parts, which fewer clients share, first.
// Across Redis Cluster slots a charge is held until the later checks pass, so it
// should block as few other clients as possible.
func compareChargeOrder(a, b *Limit) int {
	if partCountDifference := len(b.key.parts) - len(a.key.parts); partCountDifference != 0 {
		return partCountDifference
	}
	return a.Index - b.Index
}

// findCandidates returns the limits that may match, in charging order.
func (e *Evaluation) findCandidates() []*Limit {
	x, candidates := &e.policy.index, e.candidates[:0]
	for i := range e.pathMatches {
		candidates = append(candidates, e.policy.patternEntries[e.pathMatches[i].ID].limits...)
	}
	for i := range x.byValue {
		v := &x.byValue[i]
		if value, err := e.readAttribute(v.attribute); err != nil {
			candidates = append(candidates, v.allLimits...) // each limit's condition determines whether err affects the result
		} else {
			candidates = append(candidates, v.limitsByValue[value]...)
		}
	}
	if len(candidates) == 0 {
		return x.unindexed
	}
	candidates = append(candidates, x.unindexed...)
	slices.SortFunc(candidates, compareChargeOrder)
	e.candidates = slices.Compact(candidates)
	return e.candidates
}
