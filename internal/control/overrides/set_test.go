package overrides_test

import (
	"strings"
	"testing"

	"github.com/weir/weir/internal/control/overrides"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/compiler"
)

func compileOverridablePolicy(t *testing.T) *policy.Policy {
	t.Helper()
	file, err := compiler.Parse("weir.yaml", []byte("limits: {api: {key: global, rate: [10/s, 100/day]}}"))
	if err != nil {
		t.Fatal(err)
	}
	return file.Policy
}

func TestValidateRejectsInapplicableOverrides(t *testing.T) {
	p, key := compileOverridablePolicy(t), new(policy.Key)
	for expected, override := range map[string]overrides.Override{
		"there is no limit":   {Limit: "other", Mode: "off"},
		"is not a mode":       {Limit: "api", Mode: "dry"},
		"needs a rate":        {Limit: "api", Key: key},
		"does not limit":      {Limit: "api", Key: key, Concurrent: new(int64(1))},
		"a single rate":       {Limit: "api", Key: key, Rates: []string{"1/s", "2/day"}, Capacity: 5},
		"has no rate per min": {Limit: "api", Key: key, Rates: []string{"1/min"}},
		"the same period":     {Limit: "api", Key: key, Rates: []string{"1/day", "2/24h"}},
		"covers every rate":   {Limit: "api", Key: key, Rates: []string{"1/s", "0"}},
	} {
		if err := overrides.Validate(p, override); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("%+v: got %v, expected an error containing %q", override, err, expected)
		}
	}
}

func TestCompiledSetReplacesRates(t *testing.T) {
	p := compileOverridablePolicy(t)
	if set := overrides.Compile(p, nil); set != nil {
		t.Errorf("got %v for an empty list, expected nil", set)
	}
	key, err := p.ParseKey(p.Limits[0], nil)
	if err != nil {
		t.Fatal(err)
	}
	for rate, expected := range map[string]string{"5/24h": "10/s 5/day", "0": "0/s", "unlimited": "", "5/min": "10/s 100/day"} {
		set := overrides.Compile(p, []overrides.Override{{Limit: "api", Key: &key, Rates: []string{rate}}})
		var e policy.Evaluation
		if err := e.Run(p, &policy.Input{Request: new(policy.StaticRequest), Overrides: set}); err != nil {
			t.Fatal(err)
		}
		var rates []string
		for _, m := range e.Matches {
			for _, q := range m.Rates {
				rates = append(rates, policy.FormatRate(q.Limit))
			}
		}
		if actual := strings.Join(rates, " "); actual != expected {
			t.Errorf("override %s: got rates %q, expected %q", rate, actual, expected)
		}
	}
}
