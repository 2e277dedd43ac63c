package policy

import "net/http"

func (e *Evaluation) detectUsageRequest() bool {
	if !e.input.ServesUsage || e.input.Request.Path() != e.policy.UsagePath {
		return false
	}
	method := e.input.Request.Method()
	return method == http.MethodGet || method == http.MethodHead
}

// MatchMeteredLimits returns a match for each metered limit whose key the request has. It
// ignores "when" and "unless", which describe the requests that are charged. It omits a
// limit that is off, and a global one, whose usage is not one client's.
func (e *Evaluation) MatchMeteredLimits() (matches []Match, _ *RequestError) {
	for _, l := range e.policy.Limits {
		m := Match{Limit: l, Mode: e.input.Overrides.Mode(l)}
		if !l.IsMetered() || l.IsGlobal() || m.Mode == Off {
			continue
		}
		e.currentLimit = l
		isMatch, err := e.hasAllKeyParts(l.key)
		if isMatch {
			isMatch, err = e.resolveMatch(&m)
		}
		if err != nil {
			return nil, toRequestError(err)
		}
		if isMatch {
			matches = append(matches, m)
		}
	}
	return matches, nil
}

func (e *Evaluation) hasAllKeyParts(k *KeyExtractor) (bool, error) {
	for _, part := range k.parts {
		if value, err := e.readAttribute(part); value == "" {
			return false, err
		}
	}
	return true, nil
}
