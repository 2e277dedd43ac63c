package compiler

import (
	"cmp"
	"slices"
	"time"

	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/policy"
)

// minLongPeriod is the shortest period for which counters of client-controlled keys
// cause a warning that they can fill the store.
const minLongPeriod = 24 * time.Hour

func (c *compiler) addWarningf(n yamlfile.Node, format string, args ...any) {
	c.result.Warnings = append(c.result.Warnings, n.Problem(format, args...))
}

// collectWarnings adds the warnings that depend on the complete policy, and sorts all
// warnings by line. Limits defined in Go are not checked.
func (c *compiler) collectWarnings() {
	var enforcedLimits []*limitState
	var limits []*policy.Limit
	for _, state := range c.limits {
		limits = append(limits, state.limit)
	}
	for _, state := range c.limits {
		spec := &state.spec
		maxCost := findMaxAdmissibleCost(spec)
		if spec.Mode == policy.Enforce && (maxCost >= 0 || spec.Concurrency != nil) {
			enforcedLimits = append(enforcedLimits, state)
		}
		for _, amount := range spec.Cost.ListConstantCharges() {
			if maxCost > 0 && amount > maxCost && !spec.Rates.ParsesAttribute() {
				c.addWarningf(state.nameNode, "a cost of %d is never admitted by %q, whose capacity is %d", amount, spec.Name, maxCost)
			}
		}
		if attribute := state.limit.FindUnboundedKeyPart(limits, minLongPeriod); attribute != nil {
			c.addWarningf(state.nameNode,
				"%q keeps a counter for a day or more for each %s, which the client can choose freely, so arbitrary values can fill the store; "+
					"key it by a lookup result or a verified claim, or apply it only to known values", spec.Name, attribute.Name())
		}
		if state.limit.NeverMatches() {
			c.addWarningf(state.nameNode, "%q can never match: \"unless\" exempts every request that it would apply to", spec.Name)
		}
	}
	for name, entry := range c.declarations {
		if c.builder.FindAttribute(name).RequiresTrustedPeer() && len(c.result.TrustedProxies) == 0 && c.result.Listeners.Decision == "" {
			c.addWarningf(entry.Key, "%s is accepted only from trusted_proxies, and there are none, so a limit that needs it can never match", name)
		}
	}
	if c.result.ClientIPHeader != "" && len(c.result.TrustedProxies) == 0 && c.result.Listeners.Decision == "" {
		c.addWarningf(c.rootFields["client_ip_header"], "the header is accepted only from trusted_proxies, and there are none, so all clients of a proxy share its limits")
	}
	if c.result.HasRequestHeaders() && c.result.Listeners.RLS != "" {
		c.addWarningf(c.rootFields["rls_listen"], "Envoy appends request_headers to the client's copies; remove those with a header_mutation filter before the rate limit filter")
	}
	if len(enforcedLimits) > 0 && !slices.ContainsFunc(enforcedLimits, func(state *limitState) bool { return !state.spec.Key.IsClientControlled() }) {
		c.addWarningf(enforcedLimits[0].nameNode,
			"every limit has a key that the client can choose freely, such as %s, so a new value on each request bypasses them all; add a limit by ip or a global one", enforcedLimits[0].spec.Key)
	}
	slices.SortStableFunc(c.result.Warnings, func(a, b yamlfile.Problem) int { return a.Line - b.Line })
}

// findMaxAdmissibleCost returns the largest cost that any tier of spec admits in one
// request, or -1 if no tier has a rate.
func findMaxAdmissibleCost(spec *policy.LimitSpec) int64 {
	maxCost := int64(-1)
	for _, set := range spec.Rates.IterateLeaves() {
		if quotas := set.Quotas(); len(quotas) > 0 {
			smallestQuota := slices.MinFunc(quotas, func(a, b *policy.Quota) int { return cmp.Compare(a.Rule.Capacity(), b.Rule.Capacity()) })
			maxCost = max(maxCost, smallestQuota.Rule.Capacity())
		}
	}
	return maxCost
}
