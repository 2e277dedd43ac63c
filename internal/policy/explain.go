package policy

import (
	"slices"
	"strings"
)

// ListVisibleAttributes returns the attributes that are present in the request. A value
// that may be a secret is replaced by "(hidden)".
func (e *Evaluation) ListVisibleAttributes() map[string]string {
	e.currentLimit = nil
	values := make(map[string]string)
	for name, a := range e.policy.attributes {
		switch value, err := e.readAttribute(a); {
		case err != nil:
			values[name] = "(unreadable: " + err.Error() + ")"
		case value == "" && a.HasFields() && a.services&e.failedServices != 0:
			values[name] = "(absent: " + ErrLookupUnavailable.Message + ")"
		case value != "" && (a.HasFields() || a.isVisible() && !a.isCredential):
			values[name] = strings.Clone(value)
		case value != "":
			values[name] = "(hidden)"
		}
	}
	return values
}

// DescribeSkipReason returns the reason why l is not in e.Matches.
func (e *Evaluation) DescribeSkipReason(l *Limit) string {
	e.currentLimit = l
	if e.input.Overrides.Mode(l) == Off {
		return "the limit is off"
	}
	if matched, err := e.evaluateCondition(l.when, false); l.when != nil && !matched && err == nil {
		return "it applies only when " + joinFormatted(l.when, ", or ", func(clause Clause) string {
			falseTerms := slices.DeleteFunc(slices.Clone(clause), func(t Term) bool {
				ok, _ := e.evaluateTerm(&t, false)
				return ok
			})
			return Condition{falseTerms}.String()
		})
	}
	for _, clause := range l.unless {
		if exempt, _ := e.evaluateCondition(Condition{clause}, true); exempt {
			return "the request is exempt, since " + Condition{clause}.String()
		}
	}
	m := Match{Limit: l}
	switch applies, err := e.matchLimit(&m, l.when); {
	case err != nil:
		return err.Error()
	case applies:
		return "the request could not be counted"
	case m.Overridden:
		return "an override makes its key unlimited"
	}
	return strings.TrimSuffix("it is unlimited for "+e.DescribeTier(l), " for ")
}

// DescribeTier describes the table cases of l that the request selects.
func (e *Evaluation) DescribeTier(l *Limit) string {
	e.currentLimit = l
	var descriptions []string
	for _, description := range slices.Concat(l.rates.describeSelection(e), l.capacity.describeSelection(e), l.concurrency.describeSelection(e)) {
		if !slices.Contains(descriptions, description) {
			descriptions = append(descriptions, description)
		}
	}
	if len(descriptions) > 0 && e.usesPreflightTier() {
		return "a preflight: the most generous finite tier that the actual request can have"
	}
	return strings.Join(descriptions, ", ")
}

// describeSelection returns a description of each case that resolveValue selects.
func (s *Selector[T]) describeSelection(e *Evaluation) (descriptions []string) {
	for s != nil && s.tableAttribute != nil {
		next, _ := s.resolveCase(e)
		description := "any other " + s.tableAttribute.name
		if i := slices.IndexFunc(s.caseOrder, func(value string) bool { return s.cases[value] == next }); i >= 0 {
			description = s.tableAttribute.name + " " + s.tableAttribute.RedactValue(s.caseOrder[i])
		}
		s, descriptions = next, append(descriptions, description)
	}
	if s != nil && s.sourceAttribute != nil {
		if value, _ := e.readAttribute(s.sourceAttribute); value != "" {
			return append(descriptions, "what "+s.sourceAttribute.name+" says")
		}
		return append(descriptions, s.fallback.describeSelection(e)...)
	}
	return descriptions
}
