package engine_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/accountservice"
)

var testRecords = map[string]string{
	"key-1": `{"id": "acme", "plan": "pro", "limits": {"rpm": 2}, "budget": 1000000, "provider_key": "sk-provider"}`,
	"key-2": `{"id": "acme", "plan": "pro", "limits": {"rpm": 2}}`,
}

func newKeyedRequest(target, key string) *policy.StaticRequest {
	r := newGetRequest(target)
	r.Header.Set("X-Key", key)
	return r
}

func decideStatus(t *testing.T, e *engine.Engine, target, key string) int {
	admission := e.Decide(t.Context(), newKeyedRequest(target, key))
	defer admission.Finish()
	return admission.Status
}

func TestServiceRecordsSelectKeyAndRateAndSurviveReload(t *testing.T) {
	service := accountservice.Start(t, testRecords)
	e := newEngine(t, service.FormatAttributes("")+"limits: {api: {key: account.id, rate: {from: account.limits.rpm, default: 1/h}}}")
	var statuses []int
	for _, key := range []string{"key-1", "key-2", "key-1", "unknown", "unknown"} {
		statuses = append(statuses, decideStatus(t, e, "/", key))
	}
	testutil.AssertEqual(t, "statuses", fmt.Sprint(statuses), "[0 0 429 0 429]")

	e.SetPolicy(parsePolicy(t, service.FormatAttributes("")+"limits: {pro: {when: {account.plan: pro}, rate: 0}}"))
	testutil.AssertEqual(t, "status by a field that the first policy did not read", decideStatus(t, e, "/", "key-1"), 429)
	testutil.AssertEqual(t, "calls", service.CallCount.Load(), 3)
	stats := e.ListRecordCacheStats()[0]
	testutil.AssertEqual(t, "stats", fmt.Sprint(stats.Name, stats.FoundCount, stats.MissCount, stats.RecordCount), "account2 1 2")
}

func TestServiceIsCalledOnlyWhenNeeded(t *testing.T) {
	service := accountservice.Start(t, testRecords)
	e := newEngine(t, service.FormatAttributes("")+`
routes: [{path: /api, request_headers: {X-Account: "{{account.id}}"}}]
limits:
  a: {when: {account.plan: pro, headers.X-Beta: "1"}, rate: 9/h}
  b: {when: {has: account}, unless: [{account.plan: vip}, {path: /health}], key: account.id, rate: 9/h}
  c: {unless: {path: /health}, key: account.id, rate: 9/h}
`)
	testutil.AssertEqual(t, "status", decideStatus(t, e, "/health", "key-1"), 0)
	e.DecideInput(t.Context(), policy.Input{Request: newKeyedRequest("/api", "key-1"), Offline: true}).Finish()
	testutil.AssertEqual(t, "calls", service.CallCount.Load(), 0)
}

func TestServiceFailureFollowsOnFailure(t *testing.T) {
	service := accountservice.Start(t, nil)
	const limits = "limits: {api: {when: {path: /api, has: account.id}, unless: {path: /api/free}, key: account.id, rate: 9/h, %s}}\n"
	for _, test := range []struct {
		attributeFields, limitFields, settings string
		expected                               int
	}{
		{"", "", "", 0},
		{"on_failure: closed", "", "", 503},
		{"on_failure: closed", "mode: shadow", "", 0},
		{"", "on_failure: closed", "", 503},
		{"", "on_failure: closed, mode: shadow", "", 0},
		{"on_failure: open", "on_failure: closed", "", 0},
		{"", "", "store: {on_failure: closed}", 503},
		{"", "on_failure: local", "store: {on_failure: closed}", 0},
	} {
		// The header makes every path read the record, unless that alone would be a 503.
		text := service.FormatAttributes(test.attributeFields) + fmt.Sprintf(limits, test.limitFields) + test.settings
		if test.attributeFields == "" {
			text += "\nrequest_headers: {X-Account: '{{account.id}}'}"
		}
		e := newEngine(t, text)
		actual := [...]int{decideStatus(t, e, "/api", "fail"), decideStatus(t, e, "/api", "unknown"), decideStatus(t, e, "/api/free", "fail"), decideStatus(t, e, "/", "fail")}
		testutil.AssertEqual(t, fmt.Sprint(test), actual, [...]int{test.expected, 0, 0, 0})
		testutil.AssertEqual(t, "counted as unavailable", e.Stats().Requests[engine.Unavailable] == 1, test.expected == 503)
	}
}

func TestSuppliedRecordValues(t *testing.T) {
	service := accountservice.Start(t, testRecords)
	e := newEngine(t, service.FormatAttributes("")+"request_headers: {X-Id: '{{account.id}}', X-Plan: '{{account.plan}}'}")
	for _, test := range []struct {
		key      string
		supplied policy.AttributeValue
		expected string
	}{
		{"key-1", policy.AttributeValue{Name: "account.Plan", Value: "vip"}, "[{X-Id acme} {X-Plan vip}]"},
		{"unknown", policy.AttributeValue{Name: "account", Value: "key-1"}, "[{X-Id acme} {X-Plan pro}]"},
		{"key-1", policy.AttributeValue{Name: "account", Value: `{"id": "other"}`, IsObject: true}, "[{X-Id other} {X-Plan }]"},
		{"", policy.AttributeValue{Name: "account", Value: `{"id": "forged"}`}, "[{X-Id } {X-Plan }]"},
	} {
		admission := e.DecideInput(t.Context(), policy.Input{Request: newKeyedRequest("/", test.key), Attributes: []policy.AttributeValue{test.supplied}})
		testutil.AssertEqual(t, fmt.Sprint(test.supplied), fmt.Sprint(admission.RequestHeaders()), test.expected)
		admission.Finish()
	}
}

func TestExplainHidesSecrets(t *testing.T) {
	t.Setenv("PROVIDER_KEY", "sk-environment")
	service := accountservice.Start(t, testRecords)
	const rest = `
request_headers: {X-Account: "{{account.id}}", Authorization: "Bearer {{account.provider_key}}", X-Org: "${PROVIDER_KEY}", X-Api-Key: sk-literal, X-Copy: "{{headers.X-Key}}"}
limits: {api: {key: account.id, rate: 9/h}}`
	for fields, expectedID := range map[string]string{"show: true": "acme", "": "(hidden)"} {
		explanation := newEngine(t, service.FormatAttributes(fields)+rest).Explain(t.Context(), policy.Input{Request: newKeyedRequest("/", "key-1")})
		testutil.AssertEqual(t, "account.id", explanation.Attributes["account.id"], expectedID)
		testutil.AssertEqual(t, "X-Account", explanation.RequestHeaders["X-Account"], expectedID)
		text := string(testutil.Must(json.Marshal(explanation)))
		if strings.Contains(text, "sk-") || strings.Contains(text, "key-1") || fields == "" && strings.Contains(text, "acme") {
			t.Errorf("the explanation has a secret: %s", text)
		}
	}
}
