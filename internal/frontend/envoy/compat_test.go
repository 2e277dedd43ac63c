package envoy

import (
	"fmt"
	"testing"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/testutil"
)

func runConfigScript(t *testing.T, settings config.Envoy, descriptors, script string) {
	runScript(t, "limits: {unused: {key: global, rate: 0}}", loadConfig(t, settings, "domain: edge\ndescriptors:"+descriptors), script)
}

func TestDescriptorMatching(t *testing.T) {
	runConfigScript(t, config.Envoy{}, `
  - {key: path, rate_limit: {unit: second, requests_per_unit: 10}}
  - {key: path, value: /a*, rate_limit: {unit: second, requests_per_unit: 20}}
  - {key: path, value: /ab*, rate_limit: {unit: second, requests_per_unit: 30}}
  - {key: path, value: /abc, rate_limit: {unit: Second, requests_per_unit: 40}}
  - {key: path, value: "/v*/x/*/x", rate_limit: {unit: SECOND, requests_per_unit: 50}}
  - {key: path, value: /free}
  - {key: path, value: /open, rate_limit: {unlimited: true}}
  - {key: path, value: /shut, rate_limit: {unit: second}}
  - key: file
    value: "*.pdf"
    share_threshold: true
    descriptors: [{key: user, rate_limit: {unit: second, requests_per_unit: 5}}]
  - {key: team, descriptors: [{key: user, rate_limit: {unit: second, requests_per_unit: 6}}]}
  - {key: team, value: 7, rate_limit: {unit: second, requests_per_unit: 7}}
  - {key: a_b, value: c, rate_limit: {unit: second, requests_per_unit: 8}}
`, `
path=/z -> OK: ok 9 of 10/SECOND in 1s
path=/y -> OK: ok 9 of 10/SECOND in 1s
path=/abd -> OK: ok 19 of 20/SECOND in 1s
path=/a -> OK: ok 19 of 20/SECOND in 1s
path=/abc -> OK: ok 39 of 40/SECOND in 1s
path=/v1/x/2/x -> OK: ok 49 of 50/SECOND in 1s
path=/v1/x/x -> OK: ok 9 of 10/SECOND in 1s
path=/free | path=/open | other=1 | -> OK: ok 0 | ok 4294967295 | ok 0 | ok 0
path=/shut -> OVER: over 0 of 0/SECOND in 1s
path=/z deeper=1 -> OK: ok 0
path=/z in:elsewhere -> OK: ok 0
file=a.pdf user=u | file=b.pdf user=u | file=b.pdf user=v -> OK: ok 4 of 5/SECOND in 1s | ok 3 of 5/SECOND in 1s | ok 4 of 5/SECOND in 1s
team=1 | team=1 user=u | team=7 user=u -> OK: ok 0 | ok 5 of 6/SECOND in 1s | ok 0
a_b=c | a=b_c -> OK: ok 7 of 8/SECOND in 1s | ok 7 of 8/SECOND in 1s
path=/z in: -> InvalidArgument: the request has no domain
`)
}

const twoLimits = `
  - {key: a, rate_limit: {unit: minute, requests_per_unit: 3}}
  - {key: b, rate_limit: {unit: minute, requests_per_unit: 10}}
  - {key: trial, shadow_mode: true, rate_limit: {unit: minute, requests_per_unit: 1}}
  - {key: q, quota_mode: true, rate_limit: {unit: minute, requests_per_unit: 1}}
`

func TestDescriptorHitCounting(t *testing.T) {
	runConfigScript(t, config.Envoy{}, twoLimits, `
a=1 +0 -> OK: ok 3 of 3/MINUTE in 45s
a=1 x3 | b=1 +1 -> OK: ok 0 of 3/MINUTE in 45s | ok 9 of 10/MINUTE in 45s
a=1 +0 -> OK: ok 0 of 3/MINUTE in 45s
a=1 | b=1 -> OVER: over 0 of 3/MINUTE in 45s | ok 8 of 10/MINUTE in 45s
a=1 +0 -> OVER: over 0 of 3/MINUTE in 45s
a=1 -2 -> OK: ok 1 of 3/MINUTE in 45s
a=1 -99 -> OK: ok 3 of 3/MINUTE in 45s
a=1 +18446744073709551615 -> OVER: over 0 of 3/MINUTE in 45s
44.5s
a=1 x2 | a=1 -> OVER: ok 1 of 3/MINUTE in 60s | over 0 of 3/MINUTE in 60s
trial=1 x2 -> OK: ok 0 of 1/MINUTE in 60s
q=1 -> OK: ok 0 of 1/MINUTE in 60s
q=1 | q=2 -> OK: over 0 of 1/MINUTE in 60s | ok 0 of 1/MINUTE in 60s
q=1 | q=2 | b=1 -> OVER: over 0 of 1/MINUTE in 60s | over 0 of 1/MINUTE in 60s | ok 9 of 10/MINUTE in 60s
q=3 | a=1 -> OVER: ok 0...
`)
}

func TestAllOrNothing(t *testing.T) {
	runConfigScript(t, config.Envoy{AllOrNothing: true}, twoLimits, `
a=1 x2 | b=1 -> OK: ok 1 of 3/MINUTE in 45s | ok 8 of 10/MINUTE in 45s
a=1 x2 | b=1 -> OVER: over 1 of 3/MINUTE in 45s | ok 8 of 10/MINUTE in 45s
a=1 | b=1 | a=1 -> OVER: ok 1 of 3/MINUTE in 45s | ok 8 of 10/MINUTE in 45s | over...
q=1 | a=1 | trial=1 -> OK: ok 0 of 1/MINUTE in 45s | ok 0 of 3/MINUTE in 45s | ok 0 of 1/MINUTE in 45s
q=1 | b=1 -> OVER: over 0 of 1/MINUTE in 45s | ok 8 of 10/MINUTE in 45s
b=1 +20 -> OVER: over 0 of 10/MINUTE in 45s
`)
}

func TestOverridesAndReplaces(t *testing.T) {
	runConfigScript(t, config.Envoy{}, `
  - {key: user, shadow_mode: true, rate_limit: {name: usual, unit: minute, requests_per_unit: 3}}
  - {key: plan, value: gold, rate_limit: {unit: minute, requests_per_unit: 30, replaces: [{name: usual}]}}
  - {key: plan, value: staff, rate_limit: {unlimited: true, replaces: [{name: usual}]}}
`, `
user=u | plan=gold -> OK: ok 0 | ok 29 of 30/MINUTE in 45s
plan=staff | user=u -> OK: ok 4294967295 | ok 0
user=u -> OK: ok 2 of 3/MINUTE in 45s
user=u @1/MINUTE -> OVER: over 0 of 1/MINUTE in 45s
other=1 @5/HOUR -> OK: ok 4 of 5/HOUR in 3585s
other=1 @5/HOUR in:elsewhere -> OK: ok 0
other=1 @5 -> InvalidArgument: descriptor 1: the limit has no known unit
`)
}

func TestUnitsAndAlgorithms(t *testing.T) {
	// Day 20,833 of the Unix epoch has an offset of 1 day in its week, 13 days in its 30-day
	// month and 28 days in its 365-day year.
	runConfigScript(t, config.Envoy{}, `
  - {key: week, rate_limit: {unit: week, requests_per_unit: 1}}
  - {key: month, rate_limit: {unit: month, requests_per_unit: 1}}
  - {key: year, rate_limit: {unit: year, requests_per_unit: 1}}
  - {key: ten, rate_limit: {unit: minute, unit_multiplier: 10, requests_per_unit: 1}}
  - {key: huge, rate_limit: {unit: second, requests_per_unit: 4294967295}}
  - {key: bucket, rate_limit: {unit: minute, requests_per_unit: 2, algorithm: token_bucket}}
  - {key: log, rate_limit: {unit: minute, requests_per_unit: 2, algorithm: sliding_window_log}}
  - {key: counter, rate_limit: {unit: minute, requests_per_unit: 2, algorithm: sliding_window_counter}}
`, fmt.Sprintf(`
week=1 | month=1 | year=1 -> OK: ok 0 of 1/WEEK in %ds | ok 0 of 1/MONTH in %ds | ok 0 of 1/YEAR in %ds
ten=1 | huge=1 -> OK: ok 0 of 1/10MINUTE in 585s | ok 999999999 of 4294967295/SECOND in 1s
bucket=1 | log=1 | counter=1 x2 -> OK: ok 0...
bucket=1 | log=1 | counter=1 -> OVER: over 0 of 2/MINUTE in 30s | over 0 of 2/MINUTE in 60s | over 0 of 2/MINUTE in 75s
30s
bucket=1 -> OK: ok 0...
30s
log=1 -> OK: ok 1...
15s
counter=1 -> OK: ok 0...
`, 6*86_400-15, 17*86_400-15, 337*86_400-15))
}

func TestShadowModeAndHeaders(t *testing.T) {
	c := loadConfig(t, config.Envoy{ShadowMode: true, ResponseHeaders: true}, "domain: edge\ndescriptors:"+twoLimits)
	s := newService("{}", c, weir.NewMemoryStore(weir.MemoryOptions{}))
	resp := testutil.Must(callService(t, s, parseRequest("b=1 x4 | a=1")))
	headers := resp.ResponseHeadersToAdd
	actual := fmt.Sprint(resp.OverallCode, resp.Statuses[1].Code, len(headers), " ", headers[0].Key, "=", headers[0].Value, " ", headers[1].Value)
	if expected := "OK OVER_LIMIT 3 RateLimit-Limit=3 0"; actual != expected {
		t.Errorf("got %s, expected %s", actual, expected)
	}
	s.SetConfig(loadConfig(t, config.Envoy{}, "domain: edge\ndescriptors:"+twoLimits))
	if stats := s.Stats(); stats["edge.a"] != (RuleStats{OverLimitCount: 1}) || stats["edge.b"] != (RuleStats{WithinLimitCount: 1}) {
		t.Errorf("Stats() after a reload = %v, expected 1 over the limit for edge.a and 1 within it for edge.b", stats)
	}
}
