package policy

import (
	"net/netip"
	"slices"

	"github.com/weir/weir/internal/policy/urlpath"
)

// NeverMatches reports whether every clause of "when" implies a clause of "unless".
func (l *Limit) NeverMatches() bool {
	return allMatch(l.listWhenClauses(), func(whenClause Clause) bool { return slices.ContainsFunc(l.unless, whenClause.impliesClause) })
}

// impliesClause reports whether other is true whenever c is true.
func (c Clause) impliesClause(other Clause) bool {
	return allMatch(other, func(otherTerm Term) bool {
		return otherTerm.isAlwaysTrue() || slices.ContainsFunc(c, func(t Term) bool { return t.impliesTerm(&otherTerm) })
	})
}

func (t *Term) isAlwaysTrue() bool {
	return slices.ContainsFunc(t.patterns, func(p *urlpath.Pattern) bool { return p.Len() == 0 && !p.Exact }) ||
		slices.ContainsFunc(t.anyPresent, func(a *Attribute) bool { return slices.Contains([]string{"method", "path", "route"}, a.name) })
}

// impliesTerm reports whether other is true whenever t is true.
func (t *Term) impliesTerm(other *Term) bool {
	switch {
	case t.patterns != nil:
		return allMatch(t.patterns, func(p *urlpath.Pattern) bool {
			return slices.ContainsFunc(other.patterns, func(superset *urlpath.Pattern) bool { return superset.Covers(p) })
		})
	case t.networks != nil:
		return allMatch(t.networks, func(n netip.Prefix) bool {
			return slices.ContainsFunc(other.networks, func(superset netip.Prefix) bool { return superset.Bits() <= n.Bits() && superset.Contains(n.Addr()) })
		})
	case t.anyPresent != nil:
		return allMatch(t.anyPresent, func(a *Attribute) bool { return slices.Contains(other.anyPresent, a) })
	}
	return slices.Contains(other.anyPresent, t.attribute) || t.attribute == other.attribute && allMatch(t.values, other.hasValue)
}

func allMatch[T any](items []T, predicate func(T) bool) bool {
	return !slices.ContainsFunc(items, func(item T) bool { return !predicate(item) })
}
