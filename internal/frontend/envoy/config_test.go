package envoy

import (
	"fmt"
	"strings"
	"testing"

	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/testutil"
)

func TestLoadErrors(t *testing.T) {
	const prefix = "domain: edge\ndescriptors:\n  - "
	for text, expected := range map[string]string{
		"":                            "a.yaml: the file is empty",
		"descriptors: []":             "a.yaml:1: the file has no domain",
		"domain: [":                   "not valid YAML",
		"domain: edge\ndescriptor:":   `a.yaml:2: unknown field "descriptor"; did you mean "descriptors"?`,
		prefix + "text":               "a.yaml:3: descriptors: expected a map",
		prefix + "value: v":           "a.yaml:3: descriptors: the descriptor has no key",
		prefix + "key: k\n  - key: k": `a.yaml:4: descriptors: "k" is already a descriptor`,

		prefix + "{key: k, value: v, share_threshold: true}":                       "needs a value with a wildcard",
		prefix + "{key: k, rate_limit: {requests_per_unit: 1}}":                    "the unit is missing",
		prefix + "{key: k, rate_limit: {unit: minutes}}":                           `did you mean "minute"?`,
		prefix + "{key: k, rate_limit: {unit: day, unlimited: true}}":              "an unlimited rule has no unit",
		prefix + "{key: k, rate_limit: {unit: day, requests_per_unit: -1}}":        "not a whole number from 0 to 4294967295",
		prefix + "{key: k, rate_limit: {unit: day, algorithm: leaky}}":             "use one of fixed_window, token_bucket",
		prefix + "{key: k, rate_limit: {unit: year, unit_multiplier: 4000000000}}": "longer than a year",
		prefix + "{key: k, rate_limit: {unit: day, replaces: [{name: ''}]}}":       "the name of another limit",
		prefix + "{key: k, rate_limit: {unit: day, name: n, replaces: [name: n]}}": "the name of another limit",
	} {
		if _, err := Load(config.Envoy{Config: writeFiles(t, "a.yaml", text)}); !strings.Contains(fmt.Sprint(err), expected) {
			t.Errorf("%q: got %v, expected %s", text, err, expected)
		}
	}
}

func TestLoadDirectory(t *testing.T) {
	settings := config.Envoy{Config: writeFiles(t,
		"a.yaml", "domain: edge\ndescriptors: [{key: a}]",
		"more/b.yml", "domain: edge\ndescriptors: [{key: b}]",
		"..data/a.yaml", "domain: edge\ndescriptors: [{key: a}]",
	)}
	if _, err := Load(settings); !strings.Contains(fmt.Sprint(err), "a.yaml too; rename one, or set envoy.merge_domains") {
		t.Errorf("one domain in two files: error = %v, expected a duplicate domain error", err)
	}
	settings.MergeDomains = true
	if c := testutil.Must(Load(settings)); len(c.domains["edge"].children) != 2 {
		t.Errorf("merged descriptors = %v, expected 2", c.domains["edge"].children)
	}
	if _, err := Load(config.Envoy{Config: t.TempDir()}); !strings.Contains(fmt.Sprint(err), "has no files") {
		t.Errorf("empty directory: error = %v, expected \"has no files\"", err)
	}
}

func TestLoadAcceptsNullAndMisplacedFields(t *testing.T) {
	c := loadConfig(t, config.Envoy{}, `---
domain: edge
descriptors:
  - key: a
    value:
    descriptors:
    detailed_metric: true
    value_to_metric: yes
    metadata: {anything: [at, all]}
    rate_limit:
      unit: hour
      shadow_mode: true
  - {key: b, value: "${NOT_A_VARIABLE}", rate_limit: }
`)
	children := c.domains["edge"].children
	if children["a"].rule.shadow || children["b_${NOT_A_VARIABLE}"].rule != nil {
		t.Errorf("descriptors = %+v, expected no shadow mode for a and no rule for b", children)
	}
	if len(c.Warnings) != 1 || !strings.Contains(c.Warnings.Error(), "edge.yaml:12: descriptors.rate_limit.shadow_mode: the field has no effect") {
		t.Errorf("Warnings = %v, expected one for shadow_mode on line 12", c.Warnings)
	}
}
