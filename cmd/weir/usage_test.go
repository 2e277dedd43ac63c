package main_test

import (
	"encoding/csv"
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
	"github.com/weir/weir/store"
)

var exportAccountCount = flag.Int("export-accounts", 2500, "number of accounts in TestLargeExport")

// usagePolicy has periods of 365 days, so that a test seldom spans two.
const usagePolicy = `
usage_path: /usage
attributes: {account: {from: headers.X-Account, show: true}}
limits:
  calls: {when: {path: /v1}, key: account, rate: 1000/365d, algorithm: fixed_window, meter: true}
  tokens:
    key: account
    rate: unlimited
    meter: true
    cost: {reserve: 50, settle: response.headers.X-Tokens}
  flood: {rate: 100000/h}
`

// runUsage runs "weir usage" against n, and returns its output and exit code.
func (n *node) runUsage(args ...string) (output string, exitCode int) {
	p := startProcess(n.t, nil, append([]string{"usage", "--admin", n.adminURL}, args...)...)
	exitCode = p.waitForExit()
	return p.readStdout() + p.readStderr(), exitCode
}

// sumUsage returns the usage in a JSON report, by limit and key.
func sumUsage(t *testing.T, text string) map[string]int64 {
	t.Helper()
	var report engine.UsageReport
	if err := json.Unmarshal([]byte(text), &report); err != nil || report.Usage == nil {
		t.Fatalf("%q is not a usage report: %v", text, err)
	}
	totals := make(map[string]int64)
	for _, u := range report.Usage {
		totals[u.Limit+" "+strings.Join(u.Key, " ")] += u.Used
	}
	return totals
}

// A billingUpstream counts the calls and tokens of each account, as sumUsage does.
type billingUpstream struct {
	url    string
	mu     sync.Mutex
	totals map[string]int64
}

func startBillingUpstream(t *testing.T) *billingUpstream {
	u := &billingUpstream{totals: make(map[string]int64)}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		u.mu.Lock()
		defer u.mu.Unlock()
		account := r.Header.Get("X-Account")
		u.totals["calls "+account]++
		tokenCount := u.totals["calls "+account] * 37 % 100
		u.totals["tokens "+account] += tokenCount
		w.Header().Set("X-Tokens", fmt.Sprint(tokenCount))
	}))
	t.Cleanup(server.Close)
	u.url = server.URL
	return u
}

func (u *billingUpstream) assertEqualsExport(t *testing.T, n *node) {
	t.Helper()
	exported := make(map[string]int64)
	for _, limit := range []string{"calls", "tokens"} {
		output, _ := n.runUsage(limit, "--json")
		maps.Copy(exported, sumUsage(t, output))
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	if len(exported) == 0 || !maps.Equal(exported, u.totals) {
		t.Errorf("the export is %v, and the upstream counted %v", exported, u.totals)
	}
}

func TestUsageCommandAndPath(t *testing.T) {
	t.Parallel()
	upstream := startBillingUpstream(t)
	args := []string{"--upstream", upstream.url, "--config", writePolicyFile(t, usagePolicy), "--state-file", filepath.Join(t.TempDir(), "state")}
	n := startNode(t, args...)
	for _, account := range []string{"acme", "acme", "=1+1"} {
		n.getProxy("/v1", "X-Account", account)
	}
	for range 2 {
		result := n.getProxy("/usage", "X-Account", "acme")
		testutil.AssertEqual(t, "usage at usage_path", fmt.Sprint(sumUsage(t, result.body)), "map[calls acme:2 tokens acme:111]")
		testutil.AssertEqual(t, "Cache-Control", result.header.Get("Cache-Control"), "no-store")
	}
	testutil.AssertEqual(t, "usage without a key", n.getProxy("/usage").body, `{"usage":[]}`)
	assertContains(t, n.getProxy("/usage", "X-Account", "new").body, `{"limit":"calls","key":["new"],"used":0,"quota":1000,"period_start":"`)
	testutil.AssertEqual(t, "requests under the unmetered limit", cluster{n}.sumOutcomes("flood", "allowed"), 7)
	testutil.AssertEqual(t, "metered units", n.readMetric(`weir_limit_metered_units_total{limit="tokens"}`), 148)

	n.stopWithSignal(syscall.SIGTERM)
	n = startNode(t, args...)
	upstream.assertEqualsExport(t, n)
	testutil.AssertEqual(t, "meters of all limits", len(sumUsage(t, n.getAdmin("/v1/usage").body)), 4)
	for args, expected := range map[string]string{
		"calls":                         `^USED +QUOTA +START +END +KEY\n1 +1000 +\S+Z +\S+Z +=1\+1\n2 +1000 .* acme\n$`,
		"tokens --csv":                  `^limit,key,used,quota,period_start,period_end\ntokens,'=1\+1,37,,\S+Z,\S+Z\ntokens,acme,111,`,
		"tokens acme --json":            `^{"usage": \[\n  {"limit":"tokens","key":\["acme"\],"used":111,"quota":null,.*}\n]}\n$`,
		"calls --period previous":       `^weir: note: no usage`,
		"calls --period 2001-01 --json": `^{"usage": \[\n]}\n$`,
		"calls --period yesterday":      `error: the period "yesterday" is not previous`,
		"calls a b":                     `error: the key of calls is account, and 2 parts`,
		"cals --json":                   `^weir: error: there is no limit "cals"; did you mean "calls"`,
		"flood --csv":                   `^weir: error: flood is not metered`,
	} {
		output, exitCode := n.runUsage(strings.Fields(args)...)
		if !regexp.MustCompile(expected).MatchString(output) || (exitCode != 0) != strings.Contains(expected, "error") {
			t.Errorf("weir usage %s: got %q and the exit code %d, expected %s", args, output, exitCode, expected)
		}
	}
	for query, expected := range map[string]string{"cursor=x": "the cursor is malformed", "key=acme": "key requires limit", "peroid=previous": "unknown parameter"} {
		assertContains(t, n.getAdmin("/v1/usage?"+query).body, expected)
	}
}

func TestExportEqualsUpstreamCountAfterStallAndRestart(t *testing.T) {
	t.Parallel()
	redis, upstream, config, directory := redistest.Start(t), startBillingUpstream(t), writePolicyFile(t, usagePolicy), t.TempDir()
	startNodeAt := func(index int) *node {
		return startNode(t, "--upstream", upstream.url, "--config", config, "--redis", redis.URL(), "--state-file", filepath.Join(directory, fmt.Sprint(index)))
	}
	nodes := cluster{startNodeAt(0), startNodeAt(1)}
	sendTraffic := func(accountCount int) {
		sendConcurrently(40, func(i int) httpResult {
			return nodes.selectNode(i).getProxy("/v1", "X-Account", fmt.Sprint("account", i%accountCount))
		})
	}
	sendTraffic(3)
	redis.Pause()
	sendTraffic(7) // some accounts exist only in the nodes' buffers
	testutil.AssertEqual(t, "status of usage_path in the outage", nodes[0].getProxy("/usage", "X-Account", "account0").status, 503)
	testutil.AssertEqual(t, "status of the API in the outage", nodes[0].getAdmin("/v1/usage").status, 503)
	nodes[0].stopWithSignal(syscall.SIGTERM)
	sendTraffic(9) // half of the requests find no node
	redis.Resume()
	nodes[0] = startNodeAt(0)
	sendTraffic(3)
	for _, n := range nodes {
		testutil.WaitUntil(t, "the write-back", func() bool { return n.readMetric("weir_write_back_pending")+n.readMetric("weir_store_degraded") == 0 })
	}
	upstream.assertEqualsExport(t, nodes[0])
}

// readPeakMemory returns the VmHWM of p, or "" if p has exited or the system has no /proc.
func (p *process) readPeakMemory() string {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.cmd.Process.Pid))
	return string(regexp.MustCompile(`VmHWM:.*`).Find(status))
}

// TestLargeExport also logs the peak memory and the slowest Redis commands.
func TestLargeExport(t *testing.T) {
	t.Parallel()
	redis, config := redistest.Start(t), writePolicyFile(t, longStoreTimeout+usagePolicy)
	backend := testutil.Must(redisstore.New(redis.URL(), redisstore.Options{Timeout: time.Minute}))
	defer backend.Close()
	var (
		p          = testutil.Must(compiler.Load(config)).Policy
		evaluation policy.Evaluation
		checks     []store.Check
	)
	for i := range *exportAccountCount {
		request := &policy.StaticRequest{Address: netip.IPv6Loopback(), Header: http.Header{"X-Account": {fmt.Sprint("account", i)}}}
		if err := evaluation.Run(p, &policy.Input{Request: request}); err != nil {
			t.Fatal(err)
		}
		match := &evaluation.Matches[slices.IndexFunc(evaluation.Matches, func(m policy.Match) bool { return m.Limit.Name == "tokens" })]
		c, _ := evaluation.NewMeterCheck(match, time.Now().UnixMicro())
		c.Key, c.Cost = strings.Clone(c.Key), int64(i+1)
		if checks = append(checks, c); len(checks) == 500 || i == *exportAccountCount-1 {
			testutil.AssertNoError(t, backend.Decide(t.Context(), checks))
			checks = checks[:0]
		}
	}
	n := startNode(t, "--upstream", "http://127.0.0.1:1", "--config", config, "--redis", redis.URL())
	redis.Do("CONFIG", "SET", "slowlog-log-slower-than", "300")
	redis.Do("CONFIG", "SET", "slowlog-max-len", "100000")
	redis.Do("CONFIG", "RESETSTAT")
	redis.Do("SLOWLOG", "RESET")

	startTime, command, peakMemory := time.Now(), startProcess(t, nil, "usage", "tokens", "--csv", "--admin", n.adminURL), ""
	for ticks, isRunning := time.Tick(10*time.Millisecond), true; isRunning; {
		select {
		case <-command.exited:
			isRunning = false
		case <-ticks:
			if text := command.readPeakMemory(); text != "" {
				peakMemory = text
			}
		}
	}
	t.Logf("took %v; command %s; node %s; Redis uses %s", time.Since(startTime), peakMemory, n.readPeakMemory(), redis.Info("used_memory_human"))
	slowestMicroseconds := make(map[string]int64)
	for _, entry := range testutil.Must(redis.Do("SLOWLOG", "GET", "100000").ToArray()) {
		fields := testutil.Must(entry.ToArray())
		name := testutil.Must(fields[3].AsStrSlice())[0]
		slowestMicroseconds[name] = max(slowestMicroseconds[name], testutil.Must(fields[2].AsInt64()))
	}
	t.Logf("slowest commands in µs: %v\n%s", slowestMicroseconds, testutil.Must(redis.Do("INFO", "latencystats").ToString()))

	rows, isListed := testutil.Must(csv.NewReader(strings.NewReader(command.readStdout())).ReadAll())[1:], make(map[string]bool)
	for _, row := range rows {
		testutil.AssertEqual(t, "key", row[1], fmt.Sprint("account", testutil.Must(strconv.Atoi(row[2]))-1))
		isListed[row[1]] = true
	}
	testutil.AssertEqual(t, "rows", len(rows), *exportAccountCount)
	testutil.AssertEqual(t, "distinct keys", len(isListed), *exportAccountCount)
}
