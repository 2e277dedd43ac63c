package policy_test

import (
	"net/http"
	"net/netip"
	"strings"
	"testing"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/compiler"
)

func parsePolicy(t testing.TB, text string) *compiler.File {
	t.Helper()
	file, err := compiler.Parse("weir.yaml", []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return file
}

func newRequest(line string) *policy.StaticRequest {
	r := &policy.StaticRequest{Address: netip.MustParseAddr("192.0.2.1"), Header: make(http.Header)}
	r.SetLine(line)
	return r
}

func evaluateRequest(p *compiler.File, r policy.Request) (*policy.Evaluation, *policy.RequestError) {
	e := new(policy.Evaluation)
	return e, e.Run(p.Policy, &policy.Input{Request: r})
}

func TestPathEncodingsMatchLimit(t *testing.T) {
	p := parsePolicy(t, "limits: {login: {when: {path: /login}, rate: 1/min}}")
	assertMatchCount := func(expected int, paths string) {
		for path := range strings.FieldsSeq(paths) {
			if e, err := evaluateRequest(p, newRequest("GET "+path)); err != nil || len(e.Matches) != expected {
				t.Errorf("%s: %d matches, expected %d: %v", path, len(e.Matches), expected, err)
			}
		}
	}
	assertMatchCount(1, `/login /login/ //login /%6Cogin /LOGIN /login/more /./login /x/../login /../login /x/%2e%2E/login /x//../login
		/x/..;/login /login;jsessionid=1 /;/login /%2Flogin /x%2F..%2Flogin /x\..\login /%5clogin /login. /login%20 /login%00
		/login#x /login/../x /log%C4%B1n /x/%2e%2e/../../login /login/%zz /%6Cogin/%
		//host/login ///host/login /\host\login //host/x/../%6Cogin`)
	for _, path := range []string{"/login\t", "/login\x00", "/login\u00a0"} { // these paths are not percent-encoded
		r := newRequest("GET /")
		r.RawPath = path
		if e, err := evaluateRequest(p, r); err != nil || len(e.Matches) != 1 {
			t.Errorf("%q: expected 1 match: %v", path, err)
		}
	}
	assertMatchCount(0, `/ /loginx /x/login /log/in /%256Cogin /x?/login //host/x/login /x//login`)
}

func TestAmbiguousPathsAreNotExempt(t *testing.T) {
	p := parsePolicy(t, "limits: {all: {unless: {path: [/health, /café]}, rate: 1/min}}")
	assertMatchCount := func(expected int, paths string) {
		for path := range strings.FieldsSeq(paths) {
			if e, err := evaluateRequest(p, newRequest("GET "+path)); err != nil || len(e.Matches) != expected {
				t.Errorf("%s: %d matches, expected %d: %v", path, len(e.Matches), expected, err)
			}
		}
	}
	assertMatchCount(0, `/health /health/ /health/a%20b.png /health/a%2Fb /caf%C3%A9/menu`)
	assertMatchCount(1, `/healthz /HEALTH //health /%68ealth /health/../api /api/../health /health/%2e%2e/api /health/..;/api
		/health/..%2Fapi /health/..\api /health%2Fx /health;x /health/.//../api`)
}

func TestAuthorityPrefixDoesNotChangeParameterKey(t *testing.T) {
	p := parsePolicy(t, `limits: {repo: {when: {path: ["/repos/{id}", "/{id}/files"]}, key: params.id, rate: 1/min}}`)
	baseline, _ := evaluateRequest(p, newRequest("GET /repos/7"))
	for _, path := range []string{"//repos/7", "//host/repos/7", "//host/7/files"} {
		if e, err := evaluateRequest(p, newRequest("GET "+path)); err != nil || len(e.Matches) != 1 || e.Matches[0].Key != baseline.Matches[0].Key {
			t.Errorf("%s: expected the key of /repos/7: %v", path, err)
		}
	}
	if _, err := evaluateRequest(p, newRequest("GET //repos/repos/7")); err == nil {
		t.Error("expected an error for a path with two possible parameter values")
	}
}

func TestRouting(t *testing.T) {
	p := parsePolicy(t, `
upstream: http://default
routes:
  - {path: /api, upstream: "http://api"}
  - {path: /api, method: POST, upstream: "http://writes"}
  - {path: "/api/{kind}/files", upstream: "http://files"}
  - {path: /api/users/files, exact: true, upstream: "http://avatars"}
  - {path: /inherits}
  - {host: "*.example.com", upstream: "http://tenants"}
  - {host: shop.example.com, path: /cart, upstream: "http://cart"}
  - {path: /svc/v1, strip_prefix: true, upstream: "http://svc"}
  - {path: /based, upstream: "http://based/public"}
`)
	for line, expected := range map[string]string{
		"GET /":                            "default /",
		"GET /apix":                        "default /apix",
		"GET /inherits/x":                  "default /inherits/x",
		"GET /api/a%2Fb":                   "api /api/a%2Fb",
		"POST /api/x":                      "writes /api/x",
		"POST /api/posts/files/1":          "files /api/posts/files/1",
		"GET /api/users/files":             "avatars /api/users/files",
		"GET /api/users/files/1":           "files /api/users/files/1",
		"GET //v1/api":                     "default //v1/api",
		"GET /api/../other":                "default /api/../other",
		"GET http://a.example.com/api":     "tenants /api",
		"GET http://SHOP.example.com/cart": "cart /cart",
		"GET http://shop.example.com/x":    "tenants /x",
		"GET /svc/v1":                      "svc /",
		"GET //svc//v1//a%2Fb/":            "svc //a%2Fb/",
		"GET /svc/v1/../v1/x":              "400",
		"GET /svc%2Fv1/x/y":                "400",
		"GET /svc/;/v1/x":                  "400",
		"GET /based/../../based/x":         "400",
	} {
		r := newRequest(line)
		actual := "400"
		if e, err := evaluateRequest(p, r); err == nil {
			actual = e.Route.Upstreams[0].Host + " " + e.Route.ForwardPath(r.RawPath)
		}
		if actual != expected {
			t.Errorf("%s: got %s, expected %s", line, actual, expected)
		}
	}
}

// Stored counters are keyed by these digests, so they must never change.
func TestKeyDigests(t *testing.T) {
	for key, expected := range map[string]string{
		"global":              "47DEQpj8HBSa-_TImW-5JA",
		"ip":                  "4yxQ8Wv9LzKBcECJbxAMLA",
		"[method, headers.K]": "gybV6IRNjC7DEnmorAVahQ",
	} {
		if e, _ := evaluateRequest(parsePolicy(t, "limits: {api: {rate: 1/s, key: "+key+"}}"), newRequest("GET /")); e.Matches[0].Key != expected {
			t.Errorf("%s: got %s, expected %s", key, e.Matches[0].Key, expected)
		}
	}
}

func TestKeysWithMorePartsAreChargedFirst(t *testing.T) {
	p := parsePolicy(t, "limits: {c: {key: global, rate: 1/s}, b: {rate: 1/s}, a: {when: {path: [/, /x]}, key: [ip, path], rate: 1/s}}")
	e, _ := evaluateRequest(p, newRequest("GET /x"))
	var order string
	for _, m := range e.Matches {
		order += m.Limit.Name
	}
	if order != "abc" {
		t.Errorf("got order %s, expected abc", order)
	}
}

func TestMissingKeyAndAddressReturns400(t *testing.T) {
	r := newRequest("GET /")
	r.Address = netip.Addr{}
	if _, err := evaluateRequest(parsePolicy(t, "limits: {api: {key: headers.K, rate: 1/s}}"), r); err == nil || err.Status != http.StatusBadRequest {
		t.Errorf("got %v, expected status 400", err)
	}
}

func TestSuppliedAttributeOverridesRequestValue(t *testing.T) {
	p := parsePolicy(t, `
attributes: {owner: {from: params.owner, lowercase: true}}
limits: {repo: {when: {path: "/repos/{owner}"}, key: owner, rate: 1/min}}`)
	var e policy.Evaluation // reused across requests, as the engine does
	computeKey := func(path string, values ...string) string {
		in := policy.Input{Request: newRequest("GET " + path)}
		for _, value := range values {
			in.Attributes = append(in.Attributes, policy.AttributeValue{Name: "owner", Value: value})
		}
		if err := e.Run(p.Policy, &in); err != nil {
			t.Fatal(err)
		}
		return strings.Clone(e.Matches[0].Key)
	}
	a, b := computeKey("/repos/a"), computeKey("/repos/b")
	if a == b || computeKey("/repos/a", "B") != b || computeKey("/repos/a", "c", "b") != b || computeKey("/repos/a", "b", "") != a || computeKey("/repos/a") != a {
		t.Error("expected the key of the last supplied value, or of the path parameter if that is empty")
	}
}
