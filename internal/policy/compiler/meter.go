package compiler

import (
	"cmp"
	"path"
	"regexp"
	"slices"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/limiter/metering"
	"github.com/weir/weir/internal/policy"
)

var usagePathSyntax = regexp.MustCompile(`^/[\w.~/-]*$`)

// compileUsagePath compiles "usage_path", at n, after the limits.
func (c *compiler) compileUsagePath(n yamlfile.Node) {
	p := c.builder.Policy()
	if p.UsagePath = n.NonEmptyString(); p.UsagePath == "" {
		return
	}
	switch {
	case !usagePathSyntax.MatchString(p.UsagePath) || path.Clean(p.UsagePath) != p.UsagePath:
		n.ReportInvalid("is not a literal path; write one such as /usage, of letters, digits and ._~-")
	case !slices.ContainsFunc(p.Limits, (*policy.Limit).IsMetered):
		n.Errorf("usage_path reports the usage of metered limits, and there are none; add \"meter: true\" to a limit")
	case !p.HasUpstream():
		c.addWarningf(n, "only the proxy answers at usage_path, and there is no upstream")
	}
}

// validateMeter validates a limit whose "meter", at n, is true.
func (c *compiler) validateMeter(state *limitState, n yamlfile.Node) {
	if part := state.limit.FindHiddenKeyPart(); part != nil {
		n.Errorf("meter stores and lists the key, and %s may be a secret; key the limit by a lookup result, or by an attribute with \"show: true\"", part.Name())
	}
	c.validateMeterPeriods(state, n, "meter")
}

// validateMeterPeriods validates the rates of a limit whose field, at n, needs a meter.
func (c *compiler) validateMeterPeriods(state *limitState, n yamlfile.Node, field string) {
	if state.spec.Rates == nil {
		n.Errorf("%s requires a rate; add one such as \"rate: 1000/month\"", field)
	}
	if state.spec.HasAlgorithm && state.spec.Algorithm != weir.AlgorithmFixedWindow {
		n.Errorf("%s requires a fixed window, and the algorithm is %s; change it to fixed_window", field, state.spec.Algorithm)
		return
	}
	for _, set := range state.spec.Rates.IterateLeaves() {
		if len(set.Quotas()) == 0 {
			continue
		}
		longest := slices.MaxFunc(set.Quotas(), func(a, b *policy.Quota) int { return cmp.Compare(a.Limit.Window(), b.Limit.Window()) })
		switch rate := policy.FormatRate(longest.Limit); {
		case longest.Limit.Window() < metering.MinPeriod:
			n.Errorf("%s requires a period of at least %v, and the rate is %s; use a longer period", field, metering.MinPeriod, rate)
		case !longest.CanBeMetered():
			n.Errorf("%s requires a fixed window, and %s uses %s; add \"algorithm: fixed_window\", or use a rate per month", field, rate, longest.Limit.Algorithm)
		case state.spec.Meter && longest.Limit.Window() < metering.MinRecommendedPeriod:
			c.addWarningf(n, "each window of %s is kept for %d months for each key, which can fill the store; meter a longer period", rate, metering.RetentionMonths)
		}
	}
}
