package engine_test

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/control/overrides"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/policy"
)

const overridePolicy = `
attributes:
  user: {from: query.user, show: true}
  plan: {from: user, lookup: {ada: premium, root: internal}}
limits:
  api:
    when: {path: /api}
    unless: {query.debug: 1}
    key: user
    rate: {by: plan, premium: [4/min, 6/day], internal: unlimited, default: 2/min}
    on_exceeded: {ban: 1h}
  burst: {when: {path: /burst}, key: user, rate: 1/h, capacity: 3}
  slots: {when: {path: /slots}, key: user, concurrent: 1}
  secret: {when: {path: "/rooms/{room}", method: GET}, key: [headers.Authorization, params.room], rate: 1/h}
  address: {when: {path: /open}, rate: 1/h}
  everyone: {when: {path: /all}, key: global, rate: 1/h}
`

func countAllowed(e *engine.Engine, r policy.Request, n int) (allowedCount int) {
	for range n {
		if decideRequest(e, r) == "allowed" {
			allowedCount++
		}
	}
	return allowedCount
}

func parseKey(t *testing.T, e *engine.Engine, limit string, parts ...string) *policy.Key {
	t.Helper()
	key, err := e.Policy().ParseKey(e.Policy().Limit(limit), parts)
	if err != nil {
		t.Fatal(err)
	}
	return &key
}

func TestOverrides(t *testing.T) {
	for _, c := range []struct {
		limit, user, rates string
		capacity           int64
		expected           int
	}{
		{"api", "bob", "5/60s", 0, 5},
		{"api", "ada", "9/min", 0, 6}, // the daily rate still applies
		{"api", "ada", "9/min 8/24h", 0, 8},
		{"api", "root", "3/min", 0, 3},
		{"api", "root", "0", 0, 0},
		{"api", "ada", "Unlimited", 0, 20},
		{"burst", "bob", "2/h", 0, 3},
		{"burst", "bob", "2/h", 7, 7},
		{"slots", "bob", "0", 0, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			e := newEngine(t, overridePolicy)
			override := overrides.Override{Limit: c.limit, Key: parseKey(t, e, c.limit, c.user), Rates: strings.Fields(c.rates), Capacity: c.capacity}
			if err := overrides.Validate(e.Policy(), override); err != nil {
				t.Fatal(err)
			}
			e.SetOverrides([]overrides.Override{override})
			e.SetPolicy(parsePolicy(t, overridePolicy))
			if actual := countAllowed(e, newGetRequest("/"+c.limit+"?user="+c.user), 20); actual != c.expected {
				t.Errorf("%+v: %d requests were allowed", c, actual)
			}
			if actual := countAllowed(e, newGetRequest("/api?user=other"), 20); actual != 2 {
				t.Errorf("%+v: %d requests of another key were allowed, expected 2", c, actual)
			}
		})
	}
}

func TestOverrideKeepsUsageAndUnlimitedSkipsBan(t *testing.T) {
	e, r := newEngine(t, overridePolicy), newGetRequest("/api?user=bob")
	setRate := func(rate string) {
		e.SetOverrides([]overrides.Override{{Limit: "api", Key: parseKey(t, e, "api", "bob"), Rates: []string{rate}}})
	}
	countAllowed(e, r, 2)
	if setRate("3/min"); countAllowed(e, r, 5) != 1 {
		t.Error("expected exactly 1 allowed request after raising the rate from 2/min to 3/min")
	}
	if setRate("unlimited"); countAllowed(e, r, 5) != 5 {
		t.Error("an exempt key is still banned")
	}
}

func TestAConcurrencyOverride(t *testing.T) {
	e := newEngine(t, overridePolicy)
	e.SetOverrides([]overrides.Override{{Limit: "slots", Key: parseKey(t, e, "slots", "bob"), Concurrent: new(int64(2))}})
	var statuses []int
	for range 3 {
		admission := e.Decide(t.Context(), newGetRequest("/slots?user=bob"))
		defer admission.Finish()
		statuses = append(statuses, admission.Status)
	}
	if fmt.Sprint(statuses) != "[0 0 429]" {
		t.Errorf("got statuses %v, expected [0 0 429]", statuses)
	}
}

func TestInvalidOverrides(t *testing.T) {
	p, key := parsePolicy(t, overridePolicy), &policy.Key{}
	for expected, override := range map[string]overrides.Override{
		`did you mean "api"?`:                   {Limit: "apj", Mode: "off"},
		`did you mean "shadow"?`:                {Limit: "api", Mode: "shadw"},
		"no rate per h to replace; use N/day, ": {Limit: "api", Key: key, Rates: []string{"5/h"}},
		"is not a rate":                         {Limit: "api", Key: key, Rates: []string{"5"}},
		"an override needs":                     {Limit: "api", Key: key, Rates: []string{}},
		"give it alone":                         {Limit: "api", Key: key, Rates: []string{"5/min", "0"}},
		"same period":                           {Limit: "api", Key: key, Rates: []string{"5/min", "6/60s"}},
		"needs a rate":                          {Limit: "api", Key: key},
		"does not limit concurrent":             {Limit: "api", Key: key, Concurrent: new(int64(1))},
		"capacity -1 is out of range":           {Limit: "burst", Key: key, Rates: []string{"5/h"}, Capacity: -1},
	} {
		if err := overrides.Validate(p, override); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("got %v, expected %s", err, expected)
		}
	}
}

func TestModes(t *testing.T) {
	e, r := newEngine(t, overridePolicy), newGetRequest("/open")
	for _, c := range []struct {
		mode     string
		expected int
	}{{"off", 3}, {"shadow", 3}, {"enforce", 0}} { // usage from shadow mode is kept
		if e.SetOverrides([]overrides.Override{{Limit: "address", Mode: c.mode}}); countAllowed(e, r, 3) != c.expected {
			t.Errorf("%s: expected %d allowed requests", c.mode, c.expected)
		}
	}
}

func TestDisplayedAndTypedKeysIdentifyTheSameCounter(t *testing.T) {
	secret := newGetRequest("/rooms/Lobby")
	secret.Header.Set("Authorization", "Bearer hunter2")
	ipv6 := newGetRequest("/open")
	ipv6.Address = netip.MustParseAddr("2001:db8::7")
	for _, c := range []struct {
		limit     string
		request   *policy.StaticRequest
		displayed string
		input     []string
	}{
		{"api", newGetRequest("/api?user=bob"), "bob", []string{"bob"}},
		{"api", newGetRequest("/api"), "ip:192.0.2.1", []string{"ip:192.0.2.1:80"}},
		{"api", newGetRequest("/api?user=ip:192.0.2.9"), "value:ip:192.0.2.9", []string{"value:ip:192.0.2.9"}},
		{"api", newGetRequest("/api?user=%1B[2J"), "digest:DIGEST", []string{"\x1b[2J"}},
		{"secret", secret, "digest:DIGEST (* lobby)", []string{"bearer hunter2", "LOBBY"}},
		{"address", ipv6, "2001:db8::/64", []string{"2001:db8::8"}},
		{"everyone", newGetRequest("/all"), "global", nil},
	} {
		e := newEngine(t, overridePolicy)
		e.TrackKeys()
		allowedCount := countAllowed(e, c.request, 5)
		top := e.ListTopKeys(5)
		if len(top) != 1 || top[0].RequestCount != 5 || int(top[0].RefusedCount) != 5-allowedCount || top[0].Key.Text != strings.Replace(c.displayed, "DIGEST", top[0].Key.Digest, 1) {
			t.Fatalf("%s: got %+v", c.displayed, top)
		}
		for _, parts := range [][]string{c.input, {top[0].Key.Text}, {"digest:" + top[0].Key.Digest}} {
			if err := e.Reset(t.Context(), e.Policy().Limit(c.limit), *parseKey(t, e, c.limit, parts...)); err != nil {
				t.Fatal(err)
			}
			if actual := countAllowed(e, c.request, 5); actual != allowedCount {
				t.Errorf("after a reset of %q, %d requests were allowed, expected %d", parts, actual, allowedCount)
			}
		}
	}
}

func TestExplain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		e, r := newEngine(t, overridePolicy), newGetRequest("/api?user=ada")
		r.Header.Set("Authorization", "Bearer hunter2")
		e.SetOverrides([]overrides.Override{{Limit: "api", Key: parseKey(t, e, "api", "ada"), Rates: []string{"5/min"}}, {Limit: "burst", Mode: "off"}})
		countAllowed(e, r, 2)
		assertExplanation := func(r policy.Request, expectedParts ...string) {
			t.Helper()
			text, _ := json.Marshal(e.Explain(t.Context(), policy.Input{Request: r}))
			for _, expected := range expectedParts {
				if !strings.Contains(string(text), expected) || strings.Contains(string(text), "hunter2") {
					t.Errorf("expected %s in %s", expected, text)
				}
			}
		}
		for range 2 { // Explain charges nothing, so both calls return the same result
			assertExplanation(r, `{"allowed":true`, `"plan":"premium"`, `"headers.Authorization":"(hidden)"`, `"tier":"plan premium"`, `"rates":["5/min"]`,
				`{"rate":"6/day","allowed":true,"limit":6,"remaining":4`, `{"rate":"5/min","allowed":true,"limit":5,"remaining":3`,
				`{"name":"burst","why":"the limit is off"}`, `{"name":"secret","why":"it applies only when the path is under /rooms/{room}"}`)
		}
		countAllowed(e, r, 4)
		assertExplanation(r, `"status":429,"refused_by":"api","retry_after_sec":3600`, `"banned":true`)
		assertExplanation(newGetRequest("/api?user=root"), `"why":"it is unlimited for plan internal"`)
		assertExplanation(newGetRequest("/api?debug=1"), `"why":"the request is exempt, since query.debug is`)
		assertExplanation(newGetRequest("/api?user=a&user=b"), `"status":400`, "more than once")
	})
}

func TestResetClearsRateCachedOnlyOnAnotherNode(t *testing.T) {
	const text = `
attributes:
  user: {from: query.user}
  quota: {from: user, lookup: {ada: 2/day}}
limits:
  api: {key: user, rate: {from: quota, default: 5000/h}}
`
	shared, r := weir.WithStore(weir.NewMemoryStore(weir.MemoryOptions{})), newGetRequest("/?user=ada")
	first, second := newEngine(t, text, shared), newEngine(t, text, shared)
	for range 2 {
		if actual := countAllowed(first, r, 5); actual != 2 {
			t.Errorf("%d requests were allowed, expected 2", actual)
		}
		if err := second.Reset(t.Context(), second.Policy().Limit("api"), *parseKey(t, second, "api", "ada")); err != nil {
			t.Fatal(err)
		}
	}
}
