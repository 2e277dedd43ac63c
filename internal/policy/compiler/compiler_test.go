package compiler_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/policy/compiler"
)

var withTestEnv = compiler.WithEnv(func(name string) (string, bool) {
	value, ok := map[string]string{"EMPTY": "", "RATE": "7/min", "SECRET": "hunter2"}[name]
	return value, ok
})

func parsePolicy(t testing.TB, text string, opts ...compiler.Option) *compiler.File {
	t.Helper()
	p, err := compiler.Parse("weir.yaml", []byte(text), append(opts, withTestEnv)...)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func describeLimits(p *compiler.File) (text string) {
	for _, l := range p.Limits {
		text += l.Name + ": " + strings.Join(l.Describe(), " ") + "\n"
	}
	return text
}

func TestInvalidInputReportsOneProblem(t *testing.T) {
	formatLimit := func(fields string) string { return "limits:\n  api: {" + fields + "}\n" }
	for text, expected := range map[string]string{
		"":                     "weir.yaml: the file is empty",
		"# nothing yet\n":      "weir.yaml: the file is empty",
		"- a":                  "weir.yaml:1: expected a map, found a list",
		"limits:\n\tapi: {}":   "indent with spaces, not tabs",
		"listen: 1\n---\na: 1": "weir.yaml:3: a second document",
		"store: {url: ${X}}":   "in double quotes",
		"limts: {}":            `weir.yaml:1: unknown field "limts"; did you mean "limits"?`,
		"limits:\n  a: {rate: 1/s}\n  a: {rate: 2/s}":                               "weir.yaml:3: limits: this name is already on line 2",
		"limits:\n  api:\n":                                                         "limits.api: expected a map, found nothing; give it fields such as {rate: ...}",
		formatLimit("Rate: 1/s"):                                                    `weir.yaml:2: limits.api: unknown field "Rate"; did you mean "rate"?`,
		formatLimit("key: ip"):                                                      "the limit has no rate",
		formatLimit("rate: 100"):                                                    `limits.api.rate: "100" is not a rate; write a number and a period`,
		formatLimit("rate: 100/mn"):                                                 `"100/mn" has an unknown period`,
		formatLimit(`rate: "1,000/min"`):                                            "has a comma",
		formatLimit("rate: -1/s"):                                                   "does not start with a number from 0",
		formatLimit("rate: 1e13/day"):                                               "use 0 to 10^12",
		formatLimit("rate: 1e10/s"):                                                 "at most 10^9 a second",
		formatLimit("rate: 0.33333333333333333/s"):                                  "too many digits",
		formatLimit("rate: 1/2years"):                                               "from 1ms to a year",
		formatLimit("rate: [1/min, 2/60s]"):                                         "the same period as another",
		formatLimit("rate: [1/s, 9/h], capacity: 5"):                                "a capacity requires a single rate",
		formatLimit("rate: 0.5/s, algorithm: fixed_window"):                         "only token_bucket takes a fractional rate",
		formatLimit("rate: 1/s, algorithm: token-bucket"):                           `did you mean "token_bucket"?`,
		formatLimit("rate: 1/month, algorithm: token_bucket"):                       "needs fixed_window",
		formatLimit("rate: 1/h, timezone: UTC"):                                     "a time zone needs a rate per day",
		formatLimit("rate: 1/day, timezone: PST"):                                   "is not a time zone",
		formatLimit("rate: {by: method, GET: 1/s}"):                                 "the table has no default",
		formatLimit("rate: {GET: 1/s}"):                                             `needs "by: ATTRIBUTE"`,
		formatLimit("rate: 1/s, refill_rate_per_sec: 1"):                            "the same field",
		formatLimit("rate: 1/s, key: header.X"):                                     `unknown attribute "header"; did you mean "headers"?`,
		formatLimit("rate: 1/s, key: jwt.sub"):                                      "add a jwt section",
		formatLimit("rate: 1/s, key: params.id"):                                    "no path in the file has {id}",
		formatLimit("rate: 1/s, key: [ip, global]"):                                 "cannot be part of a key",
		formatLimit("rate: 1/s, when: {}"):                                          "the condition is empty",
		formatLimit("rate: 1/s, when: {path: login}"):                               `"login" must start with /`,
		formatLimit("rate: 1/s, when: {path: /users/:id}"):                          "write it as {name}",
		formatLimit("rate: 1/s, when: {path: /api*}"):                               "partial wildcard",
		formatLimit("rate: 1/s, when: {ip: 10.0.0/8}"):                              "is not an address or a range",
		formatLimit(`rate: 1/s, when: {method: "GET, POST"}`):                       "is not a method",
		formatLimit("rate: 1/s, cost: -1"):                                          "is not a whole number from 0",
		formatLimit("rate: 1/s, cost: {reserve: 1}"):                                "settle is missing",
		formatLimit("rate: 1/s, cost: {settle: body.n}"):                            "is not in the response",
		formatLimit("rate: 1/s, count: {status: 40x}"):                              "is not a status",
		formatLimit("rate: 1/s, on_exceeded: {ban: 60}"):                            "is not a duration",
		formatLimit("rate: 1/s, on_exceeded: {response_body: '{{retry}}'}"):         "unknown placeholder",
		formatLimit("rate: 1/s, algorithm: fixed_window, on_exceeded: {delay: 1s}"): "only token_bucket takes",
		formatLimit("concurrent: 1, cost: 2"):                                       "cost requires a rate",
		formatLimit(`rate: "${UNSET}"`):                                             "the variable UNSET is not set",
		formatLimit(`rate: "${SECRET}"`):                                            `"${SECRET}" is not a rate`,
		`store: {url: "${EMPTY}"}`:                                                  "the store's URL is empty",
		"upstream: unix://run/app.sock":                                             "write three slashes",
		"upstream: unix:app.sock":                                                   "write three slashes",
		"upstream: unix:///app.sock?a":                                              "takes no user, query or fragment",
		"upstream: unix:///" + strings.Repeat("a", 108):                             "path has 109 bytes",
		"upstream: localhost:3000":                                                  "is not an upstream",
		"attributes: {a: {from: b}, b: {from: a}}":                                  "is a circular reference",
		"attributes: {ip: {from: headers.X}}":                                       "is a reserved name",
		"attributes: {plan: {from: ip, lookup: missing.yaml}}":                      "missing.yaml: no such file",
		"routes: [{path: /a}, {path: /a/}]":                                         "an earlier route has the same path",
		"route: {path: /a, rate_limit: {rate: 1/s}}\nlimits: {/a: {rate: 1/s}}":     `the limit on line 1 is named "/a" too`,
		"tests: [{request: GET /}]":                                                 "the test checks nothing",
		"jwt: {secret: short}":                                                      "too short",
		"x-a: &a [*a]":                                                              "nest more than 64",
		"x-a: " + strings.Repeat("[", 100) + strings.Repeat("]", 100):               "nest more than 64",
		"rate: 1/s": "a rate belongs to a limit",
		"limits:\n  api:\u00a0\n    rate: 1/s\n    key: ip":                                    "weir.yaml:2: not valid YAML: the line has a no-break space",
		"upstream: http://localhost:99999":                                                     "port above 65535",
		"attriibutes: {a: {}}\n" + formatLimit("rate: 1/s, key: a"):                            `did you mean "attributes"?`,
		"attributes: {a: {from: ip, lookup: {10.0.0.0/8: x}}}":                                 "is not one client's address",
		formatLimit("rate: 1/s, burst: 5"):                                                     `did you mean "capacity"?`,
		formatLimit("rate: 1/s, cost: {GET: 1, POST: 5}"):                                      "a table needs",
		formatLimit("rate: 1/s, key: params.id, when: {path: /u/:id}"):                         "write it as {name}",
		formatLimit("rate: {by: headers.K, hunter2: 5/mn, default: 1/s}"):                      "has an unknown period",
		"x-a: &a " + strings.Repeat("a", 1<<20) + "\nx-b: [" + strings.Repeat("*a,", 99) + "]": "16 MiB of text",
		formatLimit("rate: 1.000/min"):                                                         "can be read in two ways",
		formatLimit("rate: 1/s, capacity: 10.000"):                                             "can be read in two ways",
		formatLimit(`rate: "10/s, 100/min"`):                                                   "is several rates",
		formatLimit("rate: [unlimited, 1/s]"):                                                  "cannot be one of several",
		formatLimit("concurrent: {GET: 1}"):                                                    "a table needs",
		formatLimit(`rate: 1/s, when: {path: "/a, /b"}`):                                       "looks like several paths",
		formatLimit(`rate: 1/s, when: {host: "::1"}`):                                          "is not a host",
		formatLimit("rate: 1/s, when: {host: *.example.com}"):                                  "starts with * in double quotes",
		"attributes: {a: {from: ip, lookup: {*: free}}}":                                       "starts with * in double quotes",
		formatLimit("rate: 1/s, key:path"):                                                     `"key:" needs a space after its colon`,
		"limits:\n  api:\n    rate:1/s":                                                        `"rate:" needs a space after its colon`,
		"```yaml\nlisten: 1\n```":                                                              "remove the Markdown fence",
		buildAliasBomb():                                                                       "aliases expand",
		strings.Repeat("#", 5<<20):                                                             "larger than 4 MiB",
	} {
		_, err := compiler.Parse("weir.yaml", []byte(text), withTestEnv)
		problems, _ := errors.AsType[yamlfile.Problems](err)
		if len(problems) != 1 || !strings.Contains(err.Error(), expected) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%.100q:\ngot  %v\nexpected one problem with %s", text, err, expected)
		}
	}
}

func buildAliasBomb() string {
	text := "x-0: &a0 [a, a]\n"
	for i := 1; i < 25; i++ {
		text += fmt.Sprintf("x-%d: &a%d [*a%d, *a%[3]d, *a%[3]d]\n", i, i, i-1)
	}
	return text
}

func TestProblemsAreSortedByLine(t *testing.T) {
	_, err := compiler.Parse("weir.yaml", []byte("limits:\n  a: {rate: fast}\n  b: {rate: 1/s, mode: dry}\nlisten: everywhere\n"))
	problems, _ := errors.AsType[yamlfile.Problems](err)
	var lines []int
	for _, problem := range problems {
		lines = append(lines, problem.Line)
	}
	if !slices.Equal(lines, []int{2, 3, 4}) {
		t.Errorf("got %v, expected problems on lines 2, 3 and 4", err)
	}
}

func TestEquivalentEncodingsCompileIdentically(t *testing.T) {
	const canonicalText = "limits:\n  api:\n    rate: 7/min\n    capacity: 1000\n    mode: shadow\n    when: {method: POST}\n"
	expected := describeLimits(parsePolicy(t, canonicalText))
	for name, text := range map[string]string{
		"CRLF":             strings.ReplaceAll(canonicalText, "\n", "\r\n"),
		"byte-order mark":  "\ufeff" + canonicalText,
		"UTF-16":           "\xff\xfe" + strings.Join(strings.Split(canonicalText, ""), "\x00") + "\x00",
		"document markers": "---\n" + canonicalText + "---\n",
		"letter case":      strings.NewReplacer("7/min", "7 Per Minute", "shadow", "Shadow", "POST", "post").Replace(canonicalText),
		"quoted number":    strings.Replace(canonicalText, "1000", `"1_000"`, 1),
		"variable":         strings.Replace(canonicalText, "7/min", "${RATE}", 1),
		"default":          strings.Replace(canonicalText, "7/min", "${EMPTY:-7/min}", 1),
		"merge key":        "x-base: &base {rate: 7/min, mode: off}\n" + strings.Replace(canonicalText, "rate: 7/min", "<<: *base", 1),
	} {
		if actual := describeLimits(parsePolicy(t, text)); actual != expected {
			t.Errorf("%s:\ngot  %sexpected %s", name, actual, expected)
		}
	}
}

func TestRouteRateLimitSyntax(t *testing.T) {
	p := parsePolicy(t, `
route:
  path: /api/v1/orders
  rate_limit:
    key_extractor: "headers['X-API-Key']"
    algorithm: "token_bucket"
    capacity: 100
    refill_rate_per_sec: 10
    on_exceeded:
      status_code: 429
      response_body: '{"error": "Too Many Requests", "retry_after_sec": 1}'
`, compiler.Set("--upstream", "upstream", "http://localhost:3000"))
	const expected = "/api/v1/orders: Applies when the path is under /api/v1/orders. Counts each headers.X-Api-Key apart. " +
		"Admits 10/s on average; the worst burst is 100 at once, and 110 in any 1s.\n"
	if actual := describeLimits(p); actual != expected || !p.HasUpstream() {
		t.Errorf("got %s, expected %s and an upstream", actual, expected)
	}
}

func TestSetOverridesFileValue(t *testing.T) {
	p := parsePolicy(t, `store: {url: "${UNSET}", prefix: p}`, compiler.Set("--redis", "store.url", "redis://${literal}"))
	if p.Store.URL != "redis://${literal}" || p.Store.Prefix != "p" {
		t.Errorf("got %+v, expected the URL from the flag and the prefix from the file", p.Store)
	}
	_, err := compiler.New(compiler.Set("--rate", "limits.api.rate", "fast"))
	if err == nil || !strings.HasPrefix(err.Error(), `--rate: "fast" is not a rate`) {
		t.Errorf("got %v, expected an invalid rate error from --rate", err)
	}
}

func TestSetDoesNotModifyAliasedNodes(t *testing.T) {
	expected := describeLimits(parsePolicy(t, "limits: {a: {rate: 9/s, key: path}, b: {rate: 1/s, key: path}}"))
	for name, text := range map[string]string{
		"an anchor":     "limits: {a: &same {rate: 1/s, key: path}, b: *same}",
		"an alias":      "x-same: &same {rate: 1/s, key: path}\nlimits: {a: *same, b: *same}",
		"merged limits": "x-all: &all {a: &same {rate: 1/s, key: path}, b: *same}\nlimits: {<<: *all}",
		"a merged file": "x-all: &all {limits: {a: &same {rate: 1/s, key: path}, b: *same}}\n<<: *all",
	} {
		if actual := describeLimits(parsePolicy(t, text, compiler.Set("--rate", "limits.a.rate", "9/s"))); actual != expected {
			t.Errorf("%s:\ngot  %sexpected %s", name, actual, expected)
		}
	}
}

func TestLookupFiles(t *testing.T) {
	directory := t.TempDir()
	loadPolicy := func(plans string) (*compiler.File, error) {
		for name, text := range map[string]string{"plans.yaml": plans, "weir.yaml": "attributes: {plan: {from: headers.K, lookup: plans.yaml}}"} {
			if err := os.WriteFile(filepath.Join(directory, name), []byte(text), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		return compiler.Load(filepath.Join(directory, "weir.yaml"))
	}
	first, err := loadPolicy("sk_secret: gold\n")
	if err != nil || len(first.Paths) != 2 {
		t.Fatalf("got %v, %v, expected a policy with 2 paths", first, err)
	}
	if second, _ := loadPolicy(`{"sk_secret": "silver"}`); second.Hash == first.Hash {
		t.Error("expected the hash to change with the lookup file")
	}
	for _, plans := range []string{"", "sk_secret:\n", "sk_secret: a\nsk_secret: b\n", "sk_secret: [a]\n"} {
		if _, err := loadPolicy(plans); err == nil || !strings.Contains(err.Error(), "plans.yaml") || strings.Contains(err.Error(), "sk_secret") {
			t.Errorf("%q: expected an error that names the file and not the key, got %v", plans, err)
		}
	}
}

func TestWarnings(t *testing.T) {
	const limitByIP = "\n  ip: {rate: 1/s}"
	for text, expected := range map[string]string{
		"limits:\n  a: {rate: 1/s, when: {path: /a/b, method: GET}, unless: {path: /a}}":                             "can never match",
		"limits:\n  a: {rate: 1/s, when: {path: /a}, unless: {path: /a/b}}":                                          "",
		"limits:\n  a: {rate: 1/s, when: {ip: 10.1.0.0/16}, unless: {ip: 10.0.0.0/8}}":                               "can never match",
		"limits:\n  a: {rate: 1/s, when: {query.v: 2}, unless: {has: query.v}}":                                      "can never match",
		"attributes: {p: {from: ip, lookup: {192.0.2.1: gold}}}\nlimits:\n  a: {rate: 1/s, when: {p: golden}}":       `never gives "golden"`,
		"attributes: {p: {from: headers.K, lookup: {a: gold, b: Gold}}}\nlimits:\n  a: {rate: 1/s, when: {p: gold}}": `gives "Gold", which does not match`,
		"attributes: {t: {from: headers.T, trusted: true}}\nlimits:" + limitByIP:                                     "there are none",
		"limits:\n  a: {rate: 1/s, key: [ip, headers.K]}":                                                            "choose freely",
		"limits:\n  a: {rate: 1/s, key: headers.K}\n  b: {rate: unlimited}":                                          "choose freely",
		"limits:\n  a: {rate: {from: headers.Q, default: 1/s}}":                                                      "and so its own limit",
		"limits:\n  a: {rate: 10/s, cost: 50}":                                                                       "is never admitted",
		"limits:\n  a: {rate: 1/s, when: {method: PSOT}}":                                                            "did you mean POST?",
		"attributes: {p: {from: headers.K, lookup: {default: free}}}":                                                "a key like any other",
		"limits:\n  a: {rate: 1/s, key: headers.K}" + limitByIP:                                                      "",
	} {
		if actual := parsePolicy(t, text).Warnings; (expected == "") != (len(actual) == 0) || !strings.Contains(actual.Error(), expected) {
			t.Errorf("%s\ngot %q, expected %q", text, actual.Error(), expected)
		}
	}
}
