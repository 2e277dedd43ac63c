package policy

import (
	"net/http"
	"slices"
	"strings"
)

// A browser sends a CORS preflight without the credentials that select a client's key and
// tier. So preflights have their own counters (see tagPreflight), and the most permissive
// finite tier that the actual request could have.

var methodOverrideHeaders = []string{"X-Http-Method-Override", "X-Http-Method", "X-Method-Override"}

// detectPreflight reports whether the request is a preflight. It returns false for a body
// or a method override: browsers send neither, and an upstream may treat such a request as
// a different method.
func (e *Evaluation) detectPreflight() bool {
	if e.input.Request.Method() != http.MethodOptions {
		return false
	}
	hasHeader := func(name string) bool { return len(e.readHeaderLines(name)) > 0 }
	if !hasHeader("Origin") || !hasHeader("Access-Control-Request-Method") {
		return false
	}
	override, err := e.readQuery("_method")
	return override == "" && err == nil && e.input.Request.ContentLength() == 0 && !slices.ContainsFunc(methodOverrideHeaders, hasHeader)
}

// usesPreflightTier reports whether the request is a preflight that has a counter of its
// own in the current limit, and none of the credentials in that limit's key.
func (e *Evaluation) usesPreflightTier() bool {
	return e.isPreflight && !e.currentLimit.IsGlobal() && !slices.ContainsFunc(e.currentLimit.key.sources, func(source string) bool {
		namespace, _, _ := strings.Cut(source, ".")
		return (namespace == "headers" || namespace == "cookies" || namespace == "jwt") && e.hasValue(e.policy.attributes[source])
	})
}

func (e *Evaluation) hasValue(a *Attribute) bool {
	value, err := e.readAttribute(a)
	return value != "" || err != nil
}

// isUnknownInPreflight reports whether the actual request may have another value of a.
// It returns false for a lookup miss, because the lookup's source attribute is present.
func (e *Evaluation) isUnknownInPreflight(a *Attribute) bool {
	return a.name == "method" ||
		!e.hasValue(a) && !slices.ContainsFunc(a.sources, func(source string) bool { return e.hasValue(e.policy.attributes[source]) })
}

// resolveTier is resolveValue for a rate, a capacity or a concurrency limit.
func (s *Selector[T]) resolveTier(e *Evaluation) (T, error) {
	if e.isPreflight && e.usesPreflightTier() {
		return s.resolvePreflightTier(e)
	}
	return s.resolveValue(e)
}

func (s *Selector[T]) resolvePreflightTier(e *Evaluation) (value T, err error) {
	switch {
	case s.tableAttribute != nil:
		return s.resolvePreflightCase(e)
	case s.sourceAttribute == nil || !e.isUnknownInPreflight(s.sourceAttribute):
		return s.resolveValue(e)
	}
	if value, err = s.fallback.resolvePreflightTier(e); err != nil {
		return value, err
	}
	if candidate, ok := s.getMostPermissiveLookupValue(); ok && s.isMorePermissive(candidate, value) {
		return candidate, nil
	}
	return value, nil
}

func (s *Selector[T]) resolvePreflightCase(e *Evaluation) (value T, err error) {
	selected, err := s.resolveCase(e)
	if err != nil {
		return value, err
	}
	if value, err = selected.resolvePreflightTier(e); err != nil || selected != s.fallback || !e.isUnknownInPreflight(s.tableAttribute) {
		return value, err
	}
	for _, name := range s.caseOrder {
		if candidate, err := s.cases[name].resolvePreflightTier(e); err == nil && s.isMorePermissive(candidate, value) {
			value = candidate
		}
	}
	return value, nil
}

// isMorePermissive reports whether candidate is finite and admits more than current.
func (s *Selector[T]) isMorePermissive(candidate, current T) bool {
	rank := s.rankValue(candidate)
	return rank > 0 && rank < s.rankValue(current)
}

// findMostPermissiveLookupValue returns the most permissive finite result of the lookup of
// s.sourceAttribute, if one exceeds the default.
func (s *Selector[T]) findMostPermissiveLookupValue() (value T, found bool) {
	fallback := s.fallback
	for fallback.fallback != nil {
		fallback = fallback.fallback
	}
	value = fallback.fixed
	for _, text := range s.sourceAttribute.ListLookupResults() {
		if candidate, ok := s.convertValue(text, s.divisor, fallback.fixed); ok && s.isMorePermissive(candidate, value) {
			value, found = candidate, true
		}
	}
	return value, found
}
