package replay

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/offline/accesslog"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/testutil/samplelog"
	"github.com/weir/weir/internal/transport/netaddr"
)

var (
	logOptions = accesslog.Options{Horizon: 5 * time.Minute}
	startTime  = time.Date(2026, time.March, 2, 9, 0, 0, 0, time.UTC)
)

func parsePolicy(t testing.TB, text string) *policy.Policy {
	t.Helper()
	p, err := compiler.Parse("weir.yaml", []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return p.Policy
}

// runReplay replays log, passed as standard input, under the policy in policyText.
func runReplay(t *testing.T, policyText, log string, modifiers ...func(*Options)) *Report {
	t.Helper()
	opts := Options{Policy: parsePolicy(t, policyText), TopN: 10, Log: logOptions}
	opts.Log.Stdin = strings.NewReader(log)
	for _, modify := range modifiers {
		modify(&opts)
	}
	report, err := Run([]string{"-"}, opts)
	if err != nil {
		t.Fatal(err)
	}
	return report
}

// formatCommonLines returns n identical lines in the Common Log Format.
func formatCommonLines(n, second int, client, request string, status int) string {
	timestamp := startTime.Add(time.Duration(second) * time.Second).Format("02/Jan/2006:15:04:05 -0700")
	return strings.Repeat(fmt.Sprintf("%s - - [%s] \"%s HTTP/1.1\" %d 9\n", client, timestamp, request, status), n)
}

func formatGetLines(n, second int, client string) string {
	return formatCommonLines(n, second, client, "GET /", 200)
}

// formatJSONLines returns n identical JSON lines that end with extraMembers.
func formatJSONLines(n int, client, extraMembers string) string {
	return strings.Repeat(fmt.Sprintf(`{"time":"2026-03-02T09:00:00Z","ip":%q,"method":"GET","path":"/",%s}`+"\n", client, extraMembers), n)
}

func generateLog(t *testing.T, opts samplelog.Options) string {
	t.Helper()
	var log strings.Builder
	if err := samplelog.Write(&log, opts); err != nil {
		t.Fatal(err)
	}
	return log.String()
}

func assertEqual[T any](t *testing.T, description string, actual, expected T) {
	t.Helper()
	if !reflect.DeepEqual(actual, expected) {
		t.Errorf("%s: got %+v, expected %+v", description, actual, expected)
	}
}

func assertContains(t *testing.T, text string, substrings ...string) {
	t.Helper()
	for _, expected := range substrings {
		if !strings.Contains(text, expected) {
			t.Errorf("%q is missing from:\n%s", expected, text)
		}
	}
}

func renderReport(t *testing.T, r *Report) (text, page, data string) {
	t.Helper()
	var html bytes.Buffer
	encoded, err := json.Marshal(r)
	if err == nil {
		err = r.WriteHTML(&html)
	}
	if err != nil {
		t.Fatal(err)
	}
	return r.FormatText(), html.String(), string(encoded)
}

func TestAllFormatsMatchReferenceCount(t *testing.T) {
	opts := samplelog.Options{Format: "common", LineCount: 8000, PerSecond: 5}
	perMinute, perSecond, clients := map[string]int64{}, map[string]int64{}, map[string]bool{}
	var refusedCount, peak int64
	for line := range strings.Lines(generateLog(t, opts)) {
		fields := strings.Fields(line)
		client, second := fields[0], fields[3]
		perSecond[second]++
		peak = max(peak, perSecond[second])
		window := client + second[:len(second)-2]
		if perMinute[window]++; perMinute[window] > 10 {
			refusedCount, clients[client] = refusedCount+1, true
		}
	}
	for _, opts.Format = range samplelog.ListFormats() {
		r := runReplay(t, "limits: {a: {rate: 10/min, algorithm: fixed_window}}", generateLog(t, opts))
		l := r.Limits[0]
		var timelineTotal int64
		for _, m := range l.Timeline {
			timelineTotal += m.RefusedCount
		}
		assertEqual(t, opts.Format,
			[]int64{r.LineCount, r.SkippedCount, r.RequestCount, r.AllowedCount, r.RefusedCount, l.MatchedCount, l.RefusedCount, timelineTotal, int64(l.ClientsRefused), r.PeakOffered.PerSecond},
			[]int64{8000, 0, 8000, 8000 - refusedCount, refusedCount, 8000, refusedCount, refusedCount, int64(len(clients)), peak})
	}
}

func TestReportHasClientsTimelineAndPeaks(t *testing.T) {
	r := runReplay(t, "limits: {a: {rate: [2/min, 2/h], algorithm: fixed_window}, b: {when: {path: /x}, rate: 1/s}}",
		formatGetLines(5, 0, "192.0.2.1")+"invalid\n"+formatGetLines(1, 7, "192.0.2.1")+formatGetLines(2, 9, "2001:db8::1")+formatGetLines(1, 9, "2001:db8::2")+formatGetLines(1, 9, "192.0.2.3"))
	addSeconds := func(second time.Duration) time.Time { return startTime.Add(second * time.Second) }
	assertEqual(t, "clients", r.Limits[0].TopClients, []Client{{"192.0.2.1", 4, addSeconds(0), addSeconds(7)}, {"2001:db8::/64", 1, addSeconds(9), addSeconds(9)}})
	assertEqual(t, "timeline", r.Limits[0].Timeline, []TimelinePoint{{addSeconds(0), 3}, {addSeconds(7), 1}, {addSeconds(9), 1}})
	assertEqual(t, "peaks", []Peak{r.PeakOffered, r.PeakAllowed}, []Peak{{5, addSeconds(0)}, {3, addSeconds(9)}})
	text, page, data := renderReport(t, r)
	for _, output := range []string{text, page} {
		assertContains(t, output, "Refused 5 of 10 requests (50.00%), from 2 clients.", "Matched no request.", "1 of 11 lines could not be read", "standard input:6: it is not")
	}
	assertContains(t, data, `"lines":11,"skipped":1`, `"requests":10`, `"allowed":5,"refused":5`, `"matched":10,"refused":5,"clients_refused":2`)
}

func TestLimitWithMissingFieldIsNotEvaluated(t *testing.T) {
	for limit, reason := range map[string]string{
		"key: headers.x-api-key, rate: 1/h":                       "headers.X-Api-Key",
		"unless: {has: cookies.session}, rate: 1/h":               "headers.Cookie",
		"key: query.key, rate: 1/h":                               "has query",
		"when: {host: a.example}, rate: 1/h":                      "has host",
		"key: user, rate: 1/h":                                    "jwt.sub",
		"rate: {by: plan, pro: 9/h, default: 1/h}":                "has plan",
		"key: body.email, rate: 1/h":                              "body",
		"rate: 1/h, cost: {settle: response.headers.X-Cost}":      "response",
		"rate: 1/h, concurrent: 1":                                "in flight",
		"rate: 1/h, mode: off":                                    "is off",
		"when: {path: /, has: headers.User-Agent}, rate: 0":       "headers.User-Agent",
		"rate: 1/h, cost: {from: headers.X-Cost, default: 1}":     "headers.X-Cost",
		"rate: 1/h, capacity: {from: headers.X-Size, default: 1}": "headers.X-Size",
	} {
		r := runReplay(t, "jwt: {jwks_url: 'https://id.example/keys', issuer: i, audience: a}\nattributes: {user: {from: jwt.sub}, plan: {}}\n"+
			"limits: {skipped: {"+limit+"}, evaluated: {rate: 3/h}}", formatGetLines(5, 0, "192.0.2.1"))
		assertContains(t, r.Limits[0].SkipReason, reason)
		assertEqual(t, limit, []int64{r.AllowedCount, r.Limits[1].RefusedCount}, []int64{3, 2})
		if data, _ := json.Marshal(r.Limits[0]); bytes.Contains(data, []byte("refused")) {
			t.Errorf("%s has statistics: %s", limit, data)
		}
	}
	r := runReplay(t, "limits: {a: {rate: 1/h, count: {status: 401}}}", formatJSONLines(2, "192.0.2.1", `"x":1`), func(o *Options) { o.CompareAlgorithms = true })
	assertContains(t, r.FormatText(), "No limit was evaluated", "Not evaluated: no line of the log has status.", "No evaluated limit has a rate")
}

func TestMappedFieldsAreEvaluatedAndSecretsRedacted(t *testing.T) {
	r := runReplay(t, `
jwt: {jwks_url: 'https://id.example/keys', issuer: i, audience: a}
attributes:
  user: {from: jwt.sub, show: true}
  team: {from: headers.X-Team, trusted: true, show: true}
  plan: {}
limits:
  by-key: {key: [method, headers.X-API-Key], rate: {by: plan, pro: 3/h, default: 1/h}, mode: shadow}
  by-user: {key: [team, user], rate: 2/h, mode: shadow}`,
		formatJSONLines(1, "192.0.2.9", `"x":1`)+formatJSONLines(2, "192.0.2.1", `"k":"hunter2","u":"a\"n","x-team":"red","p":"pro"`)+formatJSONLines(2, "192.0.2.2", `"k":"hunter2","u":"a\"n","x-team":"red","p":"pro"`),
		func(o *Options) {
			o.Log.Mapping = map[string]string{"headers.x-api-key": "k", "jwt.sub": "u", "plan": "p"}
		})
	assertEqual(t, "refused", []int64{r.RefusedCount, r.Limits[0].RefusedCount, r.Limits[1].RefusedCount}, []int64{0, 1, 2})
	assertEqual(t, "shown key", r.Limits[1].TopClients[0].Client, `red a"n`)
	if name := r.Limits[0].TopClients[0].Client; !regexp.MustCompile(`^digest:[\w-]{22} \(GET \*\)$`).MatchString(name) {
		t.Errorf("the key is shown as %q", name)
	}
	text, page, data := renderReport(t, r)
	assertContains(t, text, "In shadow mode. Would have refused 1 of 5")
	if strings.Contains(text+page+data, "hunter2") {
		t.Error("the report contains the X-API-Key header value")
	}

	_, err := Run(nil, Options{Policy: parsePolicy(t, "limits: {a: {rate: 1/s}}"), Log: accesslog.Options{Mapping: map[string]string{"client": "a"}}})
	assertContains(t, fmt.Sprint(err), "--field client: unknown field", "time, ip")
}

func TestLoggedStatusSettlesChargesAndTriggersBan(t *testing.T) {
	formatLogins := func(n, second, status int) string {
		return formatCommonLines(n, second, "192.0.2.1", "POST /login", status)
	}
	r := runReplay(t, "limits: {a: {rate: 2/min, count: {status: 401}, on_exceeded: {ban: 1h}}}",
		formatLogins(9, 0, 200)+formatLogins(3, 1, 401)+formatLogins(1, 1800, 200)+formatLogins(1, 3602, 200))
	assertEqual(t, "counts", []int64{r.AllowedCount, r.RefusedCount, r.Limits[0].BannedCount}, []int64{12, 2, 2})
}

func TestBackendLoadAccountsForDelay(t *testing.T) {
	r := runReplay(t, "max_waiters: 3\nlimits: {a: {key: global, rate: 1/s, on_exceeded: {delay: 5s}}}", formatGetLines(8, 0, "192.0.2.1"))
	assertEqual(t, "counts", []int64{r.AllowedCount, r.DelayedCount, r.Limits[0].DelayedCount, r.RefusedCount, r.PeakOffered.PerSecond, r.PeakAllowed.PerSecond}, []int64{6, 5, 5, 2, 8, 1})
	assertContains(t, r.FormatText(), "5 requests waited concurrently", "global")
}

func TestForwardedForRequiresTrustedProxy(t *testing.T) {
	log := formatJSONLines(1, "10.0.0.1", `"x_forwarded_for":"192.0.2.1"`) + formatJSONLines(1, "10.0.0.1", `"x_forwarded_for":"192.0.2.2"`)
	r := runReplay(t, "limits: {a: {rate: 1/h}}", log)
	assertEqual(t, "untrusted", r.RefusedCount, 1)
	assertContains(t, r.FormatText(), "trusted_proxies")
	r = runReplay(t, "trusted_proxies: [10.0.0.0/8]\nlimits: {a: {rate: 1/h}}", log)
	assertEqual(t, "trusted", []int{int(r.RefusedCount), len(r.Warnings)}, []int{0, 0})
}

func TestInvalidRequestIsReported(t *testing.T) {
	r := runReplay(t, "limits: {a: {key: query.k, rate: 1/h}}", formatCommonLines(1, 0, "192.0.2.1", "GET /?k=1&k=2", 200)+formatCommonLines(2, 0, "192.0.2.1", "GET /?k=1", 200))
	assertEqual(t, "counts", []int64{r.InvalidCount, r.AllowedCount, r.RefusedCount}, []int64{1, 1, 1})
}

func TestReportEscapesLogValues(t *testing.T) {
	r := runReplay(t, "attributes: {agent: {from: headers.User-Agent, show: true}}\nlimits: {<b>: {key: agent, rate: 1/h}}",
		formatJSONLines(2, "192.0.2.1", `"user_agent":"<script>x</script>"`)+formatJSONLines(2, "192.0.2.1", `"user_agent":"\u001b[2J\n\u202e."`))
	text, page, _ := renderReport(t, r)
	assertContains(t, text, "<script>x</script>", "from 2 clients")
	if strings.ContainsAny(text+page, "\x1b\u202e") {
		t.Errorf("a client's control characters are shown in %q", text)
	}
	assertContains(t, page, "&lt;script&gt;x", "Limit &lt;b&gt;")
	if found := regexp.MustCompile(`<script|src=|href=|url\(|ZgotmplZ`).FindString(page); found != "" {
		t.Errorf("the HTML contains %q, expected no script, external resource or rejected template value", found)
	}
}

func TestCompareReportsPerClientChanges(t *testing.T) {
	log := formatCommonLines(4, 0, "192.0.2.1", "GET /a", 200) + formatCommonLines(2, 0, "2001:db8::1", "GET /b", 200) + formatCommonLines(1, 0, "2001:db8::2", "GET /b", 200) + formatGetLines(9, 0, "192.0.2.3")
	r := runReplay(t, "limits: {a: {when: {path: /a}, rate: 1/h}}", log, func(o *Options) {
		o.Compare = parsePolicy(t, "attributes: {team: {}}\nlimits: {a: {when: {path: /a}, rate: 3/h}, b: {when: {path: /b}, rate: 1/h}, c: {key: team, rate: 0}}")
	})
	c := r.Comparison
	assertEqual(t, "totals", []int64{r.RefusedCount, c.RefusedCount, c.NewlyAllowed, c.NewlyRefused}, []int64{3, 3, 2, 2})
	assertEqual(t, "less refused clients", c.LessRefusedClients, []ClientChange{{"192.0.2.1", 3, 1}})
	assertEqual(t, "more refused clients", c.MoreRefusedClients, []ClientChange{{"2001:db8::/64", 0, 2}})
	assertContains(t, r.FormatText(), "Gaining: 1 client", "Losing: 1 client", "Limit c: Not evaluated")
}

func TestAlgorithmComparison(t *testing.T) {
	enableAlgorithms := func(o *Options) { o.CompareAlgorithms = true }
	// Ten requests at the end of one minute, and ten in the middle of the next.
	log := formatGetLines(10, 59, "192.0.2.1") + formatGetLines(10, 90, "192.0.2.1")
	r := runReplay(t, "limits: {a: {rate: {by: method, GET: 10/min, default: unlimited}, capacity: 10, mode: shadow, on_exceeded: {ban: 1h}}, other: {rate: 0}}", log, enableAlgorithms)
	var actual []string
	for _, result := range r.Algorithms[0].Results {
		actual = append(actual, fmt.Sprint(result.Algorithm, " ", result.RefusedCount, result.MaxBursts))
	}
	assertEqual(t, "results", actual, []string{"token_bucket 5 [{15 60}]", "fixed_window 0 [{20 60}]", "sliding_window_counter 5 [{15 60}]", "sliding_window_log 10 [{10 60}]"})
	assertEqual(t, "error", *r.Algorithms[0].CounterError, CounterError{WronglyAllowed: 5, MatchedCount: 20})

	r = runReplay(t, "limits: {a: {rate: 0.5/s}, b: {rate: 9/month}}", log, enableAlgorithms)
	assertContains(t, r.FormatText(), "fixed_window was not evaluated: 0.5/s: only token_bucket", "token_bucket was not evaluated: 9/month")
}

func TestIsolatedLimitMatchesFullPolicy(t *testing.T) {
	log := formatCommonLines(3, 0, "192.0.2.1", "GET /rooms/1/posts", 200) + formatCommonLines(2, 0, "192.0.2.2", "POST /rooms/2/posts", 500) + formatCommonLines(2, 0, "192.0.2.3", "POST /rooms/1/posts", 200)
	for limit, expected := range map[string]int64{
		"when: {path: '/rooms/{room}'}, key: params.room, rate: 2/h":          3,
		"unless: {method: POST}, rate: 1/h":                                   2,
		"key: route, rate: {by: path, '/rooms/{n}/posts': 3/h, default: 9/h}": 4,
		"rate: 4/h, cost: {by: method, POST: 3, default: 1}":                  2,
		"rate: 1/h, count: {except: 5xx}":                                     3,
		"rate: 1/h, capacity: {by: method, GET: 3, default: 1}":               2,
	} {
		r := runReplay(t, "limits: {a: {"+limit+"}}", log, func(o *Options) { o.CompareAlgorithms = true })
		assertEqual(t, limit, []int64{r.RefusedCount, r.Algorithms[0].Results[0].RefusedCount}, []int64{expected, expected})
	}
}

func TestSuggestionIsSufficientAndMinimal(t *testing.T) {
	log := generateLog(t, samplelog.Options{Format: "common", LineCount: 1500, PerSecond: 3})
	for _, algorithm := range []string{"token_bucket", "fixed_window", "sliding_window_counter", "sliding_window_log"} {
		for _, percent := range []float64{80, 100} {
			s := runReplay(t, "limits: {'a: b': {rate: [1/min, 5/h], algorithm: "+algorithm+"}}", log, func(o *Options) { o.SuggestPercent = percent }).Suggestions[0]
			isSufficient := func(policyText string) bool {
				return float64(s.ClientCount-runReplay(t, policyText, log).Limits[0].ClientsRefused)*100 >= percent*float64(s.ClientCount)
			}
			assertEqual(t, "refused as verified", runReplay(t, s.YAML, log).RefusedCount, s.RefusedCount)
			if !isSufficient(s.YAML) {
				t.Errorf("for %v%%, the suggestion is insufficient:\n%s", percent, s.YAML)
			}
			rate, _ := policy.ParseRate(s.Rate)
			lowerPolicies := []string{strings.Replace(s.YAML, s.Rate, fmt.Sprint(rate.Rate-1, "/min"), 1)}
			if algorithm == "token_bucket" {
				lowerPolicies = append(lowerPolicies, strings.Replace(s.YAML, fmt.Sprint("capacity: ", s.Capacity), fmt.Sprint("capacity: ", s.Capacity-1), 1))
			}
			if slices.ContainsFunc(lowerPolicies, isSufficient) {
				t.Errorf("for %v%%, the suggestion is not minimal:\n%s", percent, s.YAML)
			}
		}
	}
	r := runReplay(t, "limits: {a: {when: {path: /none}, rate: 1/s}, b: {rate: 1/month}, c: {rate: 1/year}, d: {rate: 1/ms}}", formatGetLines(3, 0, "192.0.2.1"), func(o *Options) { o.SuggestPercent = 99 })
	assertContains(t, r.FormatText(), "None: the limit matched no request.", "rate: 3/month", "rate: 1/365d", "rate: 1/ms")
}

func TestAllowedKeysAreNotRetained(t *testing.T) {
	r := (&replayer{}).newRun(parsePolicy(t, "limits: {a: {rate: 1/s}}"))
	entries := make([]accesslog.Entry, 1)
	e := &entries[0]
	e.Address, _ = netaddr.Parse("10.0.0.0")
	for range 20_000 {
		e.Time, e.Address = e.Time+microsPerSecond, e.Address.Next()
		r.decideEntries(entries)
	}
	if keyCount, pointCount := r.counters[0].clients.clientCount, len(r.offeredRate.points); keyCount > 0 || pointCount > 2*maxColumns {
		t.Errorf("%d keys and %d points are retained", keyCount, pointCount)
	}
}

func TestExampleMatchesGeneratorAndDocs(t *testing.T) {
	readFile := func(path string) string {
		data, err := os.ReadFile("../../../" + path)
		if err != nil {
			t.Fatal(err)
		}
		return string(data)
	}
	log, docs := readFile("examples/replay/access.log"), readFile("docs/replay.md")
	if log != generateLog(t, samplelog.Sample) {
		t.Error("the sample log is stale; run: go run ./examples/replay > examples/replay/access.log")
	}
	r := runReplay(t, readFile("examples/replay/weir.yaml"), log, func(o *Options) { o.TopN, o.CompareAlgorithms, o.SuggestPercent = 3, true, 99 })
	r.Policy = "examples/replay/weir.yaml"
	for _, block := range regexp.MustCompile("(?s)```(text|yaml)\n(.*?)```").FindAllStringSubmatch(docs, -1) {
		assertContains(t, r.FormatText(), block[2])
		if block[1] == "yaml" {
			parsePolicy(t, block[2])
		}
	}
}
