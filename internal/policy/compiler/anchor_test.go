package compiler_test

import (
	"strings"
	"testing"

	"github.com/weir/weir/internal/policy/compiler"
)

func TestBillingAnchor(t *testing.T) {
	for fields, expected := range map[string]string{
		"rate: 5/month, billing_anchor: 2024-01-31":                                "Admits 5/month from day 31 in fixed windows",
		"rate: 5/year, billing_anchor: 2024-02-29T08:00:00Z, timezone: Asia/Tokyo": "Admits 5/year from February 29 at 17:00:00 (Asia/Tokyo)",
		"rate: {from: since, default: unlimited}, billing_anchor: since":           "A month or year starts at since",
		"rate: 5/month, billing_anchor: headers.Since":                             "the client controls headers.Since",
		"rate: 5/month, billing_anchor: 2024-02-30":                                `"2024-02-30" is not a date or a time`,
		"rate: 5/month, billing_anchor: sincx":                                     `unknown attribute "sincx"; did you mean "since"?`,
		"rate: unlimited, meter: true, billing_anchor: since":                      "A month or year starts at since",
		"rate: 5/30d, billing_anchor: 15":                                          "needs a rate per month or year",
		"concurrent: 5, billing_anchor: 15":                                        "needs a rate per month or year",
		"rate: 5/year, algorithm: token_bucket, billing_anchor: 15":                "needs fixed_window",
	} {
		var actual string
		if p, err := compiler.Parse("weir.yaml", []byte("attributes: {since:}\nlimits: {a: {"+fields+"}}")); err != nil {
			actual = err.Error()
		} else {
			actual = describeLimits(p) + p.Warnings.Error()
		}
		if !strings.Contains(actual, expected) {
			t.Errorf("%s: got %q, expected it to contain %q", fields, actual, expected)
		}
	}
}
