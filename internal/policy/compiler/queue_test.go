package compiler_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/weir/weir/internal/policy/compiler"
)

func TestQueueErrors(t *testing.T) {
	for fields, expected := range map[string]string{
		"concurrent: adaptive, rate: 1/s":                     "cannot also have a rate",
		"concurrent: {adaptive: {min: 5, max: 4}}":            "max is 4, which is below min, 5",
		"concurrent: {adaptive: {min: 0}}":                    "min",
		"concurrent: {adaptive: {target_latency: 300}}":       "target_latency",
		"concurrent: {adaptive: {target: 1s}}":                `unknown field "target"`,
		"concurrent: {by: method, GET: adaptive, default: 1}": "cannot be a case of a table",
		"adaptive: true":             `write "concurrent: adaptive"`,
		"concurrent: 1, fair_by: ip": `under a limit's "queue"`,
		"queue: {}":                  "rate",
		"rate: 1/s, algorithm: fixed_window, queue: {}":                 "token_bucket",
		"rate: 1/month, queue: {}":                                      "token_bucket",
		"rate: 1/s, queue: {}, on_exceeded: {delay: 1s}":                "neither delay nor ban",
		"rate: 1/s, queue: {}, on_exceeded: {ban: 1s}":                  "neither delay nor ban",
		"concurrent: 1, queue: {timeout: 11min}":                        "timeout",
		"concurrent: 1, queue: {fair_by: tenant}":                       "tenant",
		"concurrent: 1, queue: {priority: urgent}":                      "high",
		"concurrent: 1, queue: {priority: {by: route, /checkout: low}}": "default: normal",
		"concurrent: 1, queue: {weight: 0}":                             "is not a weight",
		"concurrent: 1, queue: {weight: NaN}":                           "is not a weight",
	} {
		if _, err := compiler.Parse("weir.yaml", []byte("limits: {a: {"+fields+"}}")); !strings.Contains(fmt.Sprint(err), expected) {
			t.Errorf("%s: got %v, expected an error with %q", fields, err, expected)
		}
	}
}
