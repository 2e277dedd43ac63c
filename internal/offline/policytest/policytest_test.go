package policytest

import (
	"reflect"
	"testing"

	"github.com/weir/weir/internal/policy/compiler"
)

func TestUnmetExpectationsAreReported(t *testing.T) {
	p, err := compiler.Parse("weir.yaml", []byte(`
limits: {api: {rate: 2/min}, other: {rate: 9/min}}
tests:
  - request: GET /items
    repeat: 3
    expect: {allowed: 3, refused: 0, refused_by: other, status: 200, retry_after: 5, headers: {X-RateLimit-Limit: 9}}
  - {name: from empty counters, request: GET /items, repeat: 2, expect: {allowed: true}}
`))
	if err != nil {
		t.Fatal(err)
	}
	expected := []Report{{Name: "GET /items", Failures: []Failure{
		{4, `2 of 3 were allowed, not 3 (refused by ["api"])`},
		{4, `1 of 3 were refused, not 0 (refused by ["api"])`},
		{4, `expected refusals by "other" alone, got ["api"]`},
		{4, `the last status was 429, not 200 (refused by ["api"])`},
		{4, `the last Retry-After was 30 s, not 5`},
		{4, `the last X-Ratelimit-Limit was "2", not "9"`},
	}}, {Name: "from empty counters"}}
	if actual := Run(p); !reflect.DeepEqual(actual, expected) {
		t.Errorf("got reports %+v, expected %+v", actual, expected)
	}
}
