package compiler_test

import (
	"strings"
	"testing"

	"github.com/weir/weir/internal/policy/compiler"
)

func TestNotify(t *testing.T) {
	const valid = `rate: 5/month, notify: {at: [100%, 87.5%], url: "https://user:hunter2@crm.example/hunter2", secret: whsec_aHVudGVyMmh1bnRlcjJodW50ZXIyaHVudGVyMg==}`
	for _, test := range []struct{ old, replacement, expected string }{
		{"", "", "Sends a webhook to crm.example when a key's settled usage reaches 87.5% and 100%."},
		{"[100%, 87.5%]", "80 %", "reaches 80%."},
		{"87.5%", "0.8", `"0.8" is not a share of the quota`},
		{"87.5%", "0%", `"0%" is not a share`},
		{"87.5%", "1001%", "from 0.01% to 1000%"},
		{"87.5%", "100.0%", "is in the list twice"},
		{"at: [100%, 87.5%],", "", "at is missing"},
		{"https:", "ftp:", "is not an http or https URL"},
		{"==", "hunter2", "is not padded base64"},
		{"whsec_aHVudGVyMmh1bnRlcjJodW50ZXIyaHVudGVyMg==", "hunter2", "the secret has 7 bytes"},
		{"whsec_aHVudGVyMmh1bnRlcjJodW50ZXIyaHVudGVyMg==", `""`, "the value is empty"},
		{"5/month", "5/h", "notify requires a fixed window"},
		{"rate: 5/month", "concurrent: 5", "notify requires a rate"},
	} {
		var actual string
		if p, err := compiler.Parse("weir.yaml", []byte("limits: {a: {"+strings.Replace(valid, test.old, test.replacement, 1)+"}}")); err != nil {
			actual = err.Error()
		} else {
			actual = describeLimits(p) + p.Warnings.Error()
		}
		if !strings.Contains(actual, test.expected) || strings.Contains(actual, "hunter2") {
			t.Errorf("with %q: got %q, expected %q and no credential", test.replacement, actual, test.expected)
		}
	}
}
