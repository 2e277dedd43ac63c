package compiler_test

import (
	"strings"
	"testing"

	"github.com/weir/weir/internal/policy/compiler"
)

func TestMeterProblems(t *testing.T) {
	const header = "attributes: {account: {from: headers.K, lookup: {k: acme}}}\n"
	const meteredLimit = "limits: {a: {meter: true, rate: 9/month}}\n"
	for text, expected := range map[string]string{
		"limits: {a: {meter: true, key: [ip, account], rate: [1/s, 9/month]}}":           "",
		"limits: {a: {meter: true, rate: unlimited}}":                                    "",
		"limits: {a: {meter: true, key: [account, headers.K], rate: 9/month}}":           "headers.K may be a secret",
		"limits: {a: {meter: true, rate: {by: account, acme: 9/day, default: 9/month}}}": "9/day uses token_bucket",
		"limits: {a: {meter: true, rate: unlimited, algorithm: sliding_window_log}}":     "the algorithm is sliding_window_log",
		"limits: {a: {meter: true, concurrent: 9}}":                                      "meter requires a rate",
		"limits: {a: {meter: true, rate: 9/10ms, algorithm: fixed_window}}":              "at least 1s",
		"limits: {a: {meter: true, rate: 9/min, algorithm: fixed_window}}":               "can fill the store",
		"limits: {a: {meter: monthly, rate: 9/month}}":                                   "neither true nor false",
		"limits: {a: {rate: 9/month}}\nusage_path: /usage":                               "there are none",
		meteredLimit + "usage_path: /usage":                                              "there is no upstream",
		meteredLimit + "usage_path: usage":                                               "is not a literal path",
		meteredLimit + "usage_path: /usage/{id}":                                         "is not a literal path",
		meteredLimit + "usage_path: /v1/usage\nupstream: http://localhost:3000":          "",
	} {
		file, err := compiler.Parse("weir.yaml", []byte(header+text))
		if err == nil {
			err = file.Warnings
		}
		if actual := err.Error(); !strings.Contains(actual, expected) || expected == "" && actual != "" {
			t.Errorf("%s: got %q, expected %q", text, actual, expected)
		}
	}
}
