package policy

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/weir/weir/internal/config/yamlfile"
)

// Capabilities is a bit set of the features that a limit may require beyond the request
// line and headers. Not every front end supports them.
type Capabilities uint8

// Each capability is one bit.
const (
	CapabilityBody         Capabilities = 1 << iota // required by body.X and body_bytes
	CapabilityResponseCost                          // required by a settled cost
	CapabilityStatus                                // required by "count"
	CapabilityRequestEnd                            // required by "concurrent"
	CapabilityDelay                                 // required by "delay" and "queue"

	// CapabilityResponse is unsupported by a front end that does not observe the response.
	CapabilityResponse = CapabilityResponseCost | CapabilityStatus | CapabilityRequestEnd
)

var capabilityDescriptions = [...]string{
	"the request's body", "a cost from the response", "the response's status", "to know when the request ends", "to delay the request",
}

func (c Capabilities) String() string {
	var descriptions []string
	for i, description := range capabilityDescriptions {
		if c&(1<<i) != 0 {
			descriptions = append(descriptions, description)
		}
	}
	return strings.Join(descriptions, " and ")
}

// A FrontEnd describes an interface through which decisions are requested. The zero
// FrontEnd supports every capability.
type FrontEnd struct {
	Name        string
	Unsupported Capabilities
	// FailsOpen is set if the caller admits a request on an error. A matching limit that
	// is unsupported is then skipped, so that the other limits still apply, and is
	// reported in [Evaluation.UnsupportedReason].
	FailsOpen bool
}

var errNoBody = errors.New("the front end has no body")

// describeUnsupported returns the reason why f does not support the limit, or "" if it does.
func (l *Limit) describeUnsupported(f FrontEnd) string {
	var required Capabilities
	for i, isRequired := range [...]bool{l.NeedsBody(), l.SettlesCost(), l.Count != nil, l.LimitsConcurrency(), l.DelaysRequests() && !l.IsAdaptive()} {
		if isRequired {
			required |= 1 << i
		}
	}
	if required &= f.Unsupported; required == 0 {
		return ""
	}
	return fmt.Sprintf("the limit %q cannot work over %s, as it needs %s", l.Name, f.Name, required)
}

// FindUnsupportedLimits returns a problem for each limit that f does not support,
// including the effect on matching requests.
func (p *Policy) FindUnsupportedLimits(f FrontEnd) (problems yamlfile.Problems) {
	for _, l := range p.Limits {
		reason, consequence := l.describeUnsupported(f), "a request there that matches it gets an error"
		if l.Mode == Shadow {
			consequence = "it counts nothing there"
		}
		if reason != "" && l.Mode != Off && l.origin != nil {
			problem := *l.origin
			problem.Message += reason + "; " + consequence
			problems = append(problems, problem)
		}
	}
	return problems
}

// evaluateApplicability is evaluateConditions, but returns an error for an unsupported
// limit that applies, or whose conditions need a body that the front end lacks.
func (e *Evaluation) evaluateApplicability(l *Limit, when Condition) (bool, error) {
	applies, err := e.evaluateConditions(l, when)
	if e.input.FrontEnd.Unsupported != 0 && (applies || errors.Is(err, errNoBody)) {
		if reason := l.describeUnsupported(e.input.FrontEnd); reason != "" && !e.input.FrontEnd.FailsOpen {
			return false, &RequestError{http.StatusNotImplemented, reason}
		} else if reason != "" {
			if e.UnsupportedReason == "" && e.input.Overrides.Mode(l) == Enforce {
				e.UnsupportedReason = reason
			}
			return false, nil
		}
	}
	return applies, err
}

// LimitsByPath reports whether any limit depends on a request's path.
func (p *Policy) LimitsByPath() bool {
	return p.readsPath || slices.ContainsFunc(p.Limits, func(l *Limit) bool {
		return l.dependencies.variesByLimit || slices.Contains(l.dependencies.sources, "path")
	})
}
