package compiler

import (
	"slices"

	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/policy"
)

// compileBillingAnchor sets spec.BillingAnchor from n. spec.Location, spec.Rates and spec.Meter must be set.
func (c *compiler) compileBillingAnchor(spec *policy.LimitSpec, n yamlfile.Node) {
	if !n.Present() {
		return
	}
	if text := n.NonEmptyString(); nameSyntax.MatchString(text) {
		attribute := c.compileAttribute(n)
		spec.BillingAnchor, spec.SelectorAttributes = policy.NewAttributeAnchor(attribute), append(spec.SelectorAttributes, attribute)
		if attribute.IsClientControlled() {
			c.addWarningf(n, "the client controls %s, and so can start a new period at any time; read it from a token, a lookup or a trusted header", attribute.Name())
		}
	} else {
		anchor, err := policy.ParseAnchor(text, spec.Location)
		if err != nil {
			n.ReportInvalid("%v", err)
		}
		spec.BillingAnchor = &policy.BillingAnchor{Fixed: anchor}
	}
	if spec.Rates != nil && spec.Rates.ParsesAttribute() {
		return
	}
	hasRate := false
	for _, set := range spec.Rates.IterateLeaves() {
		// An invalid rate or table has already been reported.
		if set == nil || c.currentLimit.rateNodes[set].HasError() || slices.ContainsFunc(set.Rates(), policy.IsBillingPeriod) {
			return
		}
		hasRate = hasRate || len(set.Rates()) > 0
	}
	if hasRate || !spec.Meter { // a meter without a rate has months
		n.Errorf("billing_anchor needs a rate per month or year; change the rate, or remove it")
	}
}
