package policy

import (
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir"
)

// This file finds limits whose number of counters a client can raise without bound.

// FindUnboundedKeyPart returns a part of l's key for which any client can send arbitrary
// values that each create a counter with a period of at least minPeriod, or a meter, or nil.
// limits lists all of the policy's limits, because another limit may refuse unknown values.
func (l *Limit) FindUnboundedKeyPart(limits []*Limit, minPeriod time.Duration) *Attribute {
	if l.Mode == Off {
		return nil
	}
	for _, part := range l.key.parts {
		if !part.clientControlled || !l.IsMetered() && !hasLongPeriod(l.rates, part, minPeriod) {
			continue
		}
		isBounded := allMatch(l.listWhenClauses(), func(clause Clause) bool {
			return clause.boundsAttribute(part) || slices.ContainsFunc(limits, func(other *Limit) bool { return other.refusesUnknownValues(clause, part) })
		})
		if !isBounded {
			return part
		}
	}
	return nil
}

func (l *Limit) listWhenClauses() Condition {
	if l.when == nil {
		return Condition{nil}
	}
	return l.when
}

// hasLongPeriod reports whether an arbitrary value of part can select a rate whose period
// is at least minPeriod.
func hasLongPeriod(s *Selector[*RateSet], part *Attribute, minPeriod time.Duration) bool {
	switch {
	case s == nil:
		return false
	case s.fallback == nil:
		return slices.ContainsFunc(s.fixed.rates, func(rate weir.Limit) bool { return rate.Rate > 0 && rate.Window() >= minPeriod })
	}
	for value, child := range s.cases {
		if !s.tableAttribute.valueBoundsAttribute(value, part) && hasLongPeriod(child, part, minPeriod) {
			return true
		}
	}
	return hasLongPeriod(s.fallback, part, minPeriod)
}

// refusesUnknownValues reports whether l refuses every request that matches clause and
// has an unknown value of part. A refused request creates no counter.
func (l *Limit) refusesUnknownValues(clause Clause, part *Attribute) bool {
	if l.Mode != Enforce || l.rates == nil || l.rates.fallback != nil ||
		!slices.ContainsFunc(l.rates.fixed.rates, func(rate weir.Limit) bool { return rate.Rate == 0 }) {
		return false
	}
	return allMatch(l.unless, func(exemption Clause) bool { return exemption.boundsAttribute(part) }) &&
		slices.ContainsFunc(l.listWhenClauses(), clause.impliesClause)
}

// boundsAttribute reports whether c is true only for known values of part, or only for
// clients in listed networks.
func (c Clause) boundsAttribute(part *Attribute) bool {
	return slices.ContainsFunc(c, func(t Term) bool {
		switch {
		case t.networks != nil:
			return allMatch(t.networks, func(network netip.Prefix) bool { return network.Bits() > 0 })
		case t.anyPresent != nil:
			return allMatch(t.anyPresent, func(a *Attribute) bool { return a.isLookupOf(part) && len(a.lookup.prefixes) == 0 })
		}
		return t.attribute != nil && allMatch(t.values, func(value string) bool { return t.attribute.valueBoundsAttribute(value, part) })
	})
}

// valueBoundsAttribute reports whether only known values of part make a equal to value.
func (a *Attribute) valueBoundsAttribute(value string, part *Attribute) bool {
	if a == part {
		return a.name != "host" || !strings.HasPrefix(value, "*")
	}
	return a.isLookupOf(part) && !slices.Contains(a.lookup.listResults(a.lookup.prefixes), value)
}

func (a *Attribute) isLookupOf(part *Attribute) bool {
	return a.lookup != nil && allMatch(part.sources, func(source string) bool { return slices.Contains(a.sources, source) })
}
