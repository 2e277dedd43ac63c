package examples_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"go.yaml.in/yaml/v4"

	"github.com/weir/weir/internal/policy/compiler"
)

const schemaPath = "../weir.schema.json"

func compileSchema(t *testing.T) *jsonschema.Schema {
	t.Helper()
	schema, err := jsonschema.NewCompiler().Compile(schemaPath)
	if err != nil {
		t.Fatal(err)
	}
	return schema
}

// validatePolicy validates the JSON equivalent of the YAML in text, as an editor does.
func validatePolicy(t *testing.T, schema *jsonschema.Schema, text string) error {
	t.Helper()
	var document any
	if err := yaml.Unmarshal([]byte(text), &document); err != nil {
		t.Fatal(err)
	}
	return schema.Validate(document)
}

func parsePolicy(text string) error {
	_, err := compiler.Parse("weir.yaml", []byte(text), withEnv(nil))
	return err
}

func wrapInLimit(fields string) string { return "limits: {a: {" + fields + "}}" }

func TestSchemaAcceptsDocumentedPolicies(t *testing.T) {
	schema := compileSchema(t)
	for _, path := range globFiles(t, "*.yaml") {
		if err := validatePolicy(t, schema, readFile(t, path)); err != nil {
			t.Errorf("%s: %v", path, err)
		}
	}
	for _, s := range extractSnippets(t) {
		if err := validatePolicy(t, schema, s.text); err != nil {
			t.Errorf("%s: %v", s.formatName(), err)
		}
	}
}

func TestSchemaValidationMatchesLoader(t *testing.T) {
	validPolicies := []string{
		"x-shared: &shared {rate: 1/s}\nlimits: {a: *shared}",
		"listen: 8080",
		"max_body_size: 10 MB",
		`max_waiters: "${WAITERS:-10}"`,
		"attributes: {user: }",
		"attributes: {a: {from: ip, lookup_url: 'http://a', cache: 1min, cache_size: 1MiB, on_failure: closed}}",
		"attributes: {a: {from: host, lookup: {k: {id: 1, limits: {rpm: 5}}}}}",
		"request_headers: {X-A: '{{ip}}', X-B: 1, X-C: '', X-D: }",
		wrapInLimit("rate: 0"),
		wrapInLimit("concurrent: {adaptive: {}}, queue: {fair_by: [ip, host], priority: low, weight: {from: query.n, per: 2, default: 0.5}}"),
		wrapInLimit("rate: [0.5/s, 100 Per Minute, 1_000/1h30m, 1e6/7 days]"),
		wrapInLimit(`rate: "${RATE:-1/s}"`),
		wrapInLimit("rate: 1/s, capacity: {from: query.n, default: 5, per: 2}"),
		wrapInLimit("concurrent: {by: method, GET: unlimited, default: 0}"),
		wrapInLimit("rate: 1/s, cost: {by: method, GET: query.n, default: {settle: \"response['body'].n\"}}"),
		wrapInLimit("rate: 1/s, cost: [1, {max: [query.a, query.b], default: 2, times: -0.5}, {by: method, GET: 1, default: 2, per: 3}]"),
		wrapInLimit("rate: 1/s, count: {status: [401, 5xx]}"),
		wrapInLimit("rate: 1/s, when: {body.stream: true, query.v: [1, two]}"),
	}
	invalidPolicies := []string{
		"upstream: localhost:3000",
		"upstream: []",
		"listen: everywhere",
		"ipv6_prefix: 129",
		"max_body_size: large",
		"store: redis://localhost",
		"store: {on_failure: allow}",
		"tls: {cert_file: a.pem}",
		"jwt: {issuer: me}",
		"jwt: {secret: short}",
		"attributes: {user: headers.X-User}",
		"attributes: {plan: {lookup: {a: b}}}",
		"attributes: {a: {lookup_url: 'http://a'}}",
		"attributes: {a: {from: ip, lookup_url: a}}",
		"attributes: {a: {from: ip, cache: 1s}}",
		"attributes: {a: {from: host, lookup: {a: b}, lookup_url: 'http://a'}}",
		"request_headers: {X-A: [a, b]}",
		"routes: [{path: api}]",
		"limits: [{rate: 1/s}]",
		"tests: [{request: GET /}]",
		"tests: [{request: /, expect: {allowed: 1}}]",
		wrapInLimit("key: ip"),
		wrapInLimit("rate: 100"),
		wrapInLimit("rate: fast"),
		wrapInLimit("concurrent: {by: method, GET: adaptive, default: 1}"),
		wrapInLimit("concurrent: {adaptive: {min: 0}}"),
		wrapInLimit("concurrent: 1, queue: {priority: urgent}"),
		wrapInLimit("concurrent: 1, queue: {weight: 0}"),
		wrapInLimit("rate: -1/s"),
		wrapInLimit("rate: []"),
		wrapInLimit("rate: {by: method, GET: 1/s}"),
		wrapInLimit("rate: {by: method, GET: fast, default: 1/s}"),
		wrapInLimit("rate: {from: query.n}"),
		wrapInLimit("rate: 1/s, refill_rate_per_sec: 1"),
		wrapInLimit("rate: 1/s, key: ip, key_extractor: ip"),
		wrapInLimit("rate: 1/s, algorithm: leaky_bucket"),
		wrapInLimit("rate: 1/s, capacity: 0"),
		wrapInLimit("rate: 1/s, cost: -1"),
		wrapInLimit("rate: 1/s, cost: 1.5"),
		wrapInLimit("rate: 1/s, cost: {reserve: 5}"),
		wrapInLimit("rate: 1/s, cost: {settle: body.n}"),
		wrapInLimit("rate: 1/s, cost: {first: [1], max: [2]}"),
		wrapInLimit("rate: 1/s, cost: {from: 1, times: half}"),
		wrapInLimit("rate: 1/s, cost: {by: method, default: {settle: 1}, times: 2}"),
		wrapInLimit("rate: 1/s, count: {}"),
		wrapInLimit("rate: 1/s, count: {status: 40x}"),
		wrapInLimit("rate: 1/s, when: {}"),
		wrapInLimit("rate: 1/s, when: {exact: true}"),
		wrapInLimit("rate: 1/s, on_exceeded: {ban: 60}"),
		wrapInLimit("rate: 1/s, on_exceeded: {status_code: 99}"),
	}
	schema := compileSchema(t)
	for i, text := range slices.Concat(validPolicies, invalidPolicies) {
		isValid := i < len(validPolicies)
		if err := parsePolicy(text); (err == nil) != isValid {
			t.Errorf("%s\nunexpected loader result: %v", text, err)
		}
		if err := validatePolicy(t, schema, text); (err == nil) != isValid {
			t.Errorf("%s\nunexpected schema result: %v", text, err)
		}
	}
}

// listSchemaFields returns the property names of each schema definition that forbids
// additional properties. The top-level properties have the key "policy".
func listSchemaFields(t *testing.T) map[string][]string {
	t.Helper()
	type object struct {
		AdditionalProperties any
		Properties           map[string]struct {
			Description string
			Ref         string `json:"$ref"`
		}
		Definitions map[string]*object
	}
	var root object
	if err := json.Unmarshal([]byte(readFile(t, schemaPath)), &root); err != nil {
		t.Fatal(err)
	}
	root.Definitions["policy"] = &root
	fields := make(map[string][]string)
	for name, definition := range root.Definitions {
		if definition.AdditionalProperties == false {
			fields[name] = slices.Sorted(maps.Keys(definition.Properties))
		}
		for field, property := range definition.Properties {
			if property.Description == "" && property.Ref == "" {
				t.Errorf("the schema does not describe %s.%s", name, field)
			}
		}
	}
	return fields
}

// The test relies on the loader's error for an unknown field with no close match, which
// lists all valid fields.
func TestSchemaFieldsMatchLoader(t *testing.T) {
	templates := map[string]string{
		"policy":          "%s",
		"store":           "store: {%s}",
		"jwt":             "jwt: {%s}",
		"responseHeaders": "response_headers: {%s}",
		"tls":             "tls: {%s}",
		"envoy":           "envoy: {%s}",
		"cors":            "cors: {%s}",
		"timeouts":        "timeouts: {%s}",
		"attribute":       "attributes: {a: {%s}}",
		"route":           "routes: [{%s}]",
		"limit":           wrapInLimit("%s"),
		"rateFrom":        wrapInLimit("rate: {from: ip, %s}"),
		"capacityFrom":    wrapInLimit("capacity: {from: ip, %s}"),
		"concurrentFrom":  wrapInLimit("concurrent: {from: ip, %s}"),
		"adaptive":        wrapInLimit("concurrent: {adaptive: {%s}}"),
		"queue":           wrapInLimit("concurrent: 1, queue: {%s}"),
		"amountOperator":  wrapInLimit("cost: {from: ip, %s}"),
		"settledCost":     wrapInLimit("cost: {settle: response.body.n, %s}"),
		"count":           wrapInLimit("count: {%s}"),
		"onExceeded":      wrapInLimit("on_exceeded: {%s}"),
		"test":            "tests: [{%s}]",
		"step":            "tests: [{steps: [{%s}]}]",
		"response":        "tests: [{response: {%s}}]",
		"expect":          "tests: [{expect: {%s}}]",
	}
	fieldListPattern := regexp.MustCompile(`unknown field "zzzzzz"; use one of (.*)`)
	for definition, fields := range listSchemaFields(t) {
		if templates[definition] == "" {
			t.Errorf("add a template for %s to this test", definition)
			continue
		}
		err := parsePolicy(fmt.Sprintf(templates[definition], "zzzzzz: 1"))
		match := fieldListPattern.FindStringSubmatch(fmt.Sprint(err))
		if match == nil {
			t.Errorf("%s: the loader lists no fields: %v", definition, err)
			continue
		}
		expected := slices.Sorted(strings.SplitSeq(match[1], ", "))
		if !slices.Equal(fields, expected) {
			t.Errorf("%s: the schema has %v, the loader %v", definition, fields, expected)
		}
		delete(templates, definition)
	}
	for definition := range templates {
		t.Errorf("%s was not compared; its definition is missing or allows additional properties", definition)
	}
}
