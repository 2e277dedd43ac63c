package main_test

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
)

// A reloadFixture is a node with a modifiable policy file, under background load until
// its test ends.
type reloadFixture struct {
	*node
	file string
}

// formatPolicy returns a policy whose limit "api" has settings. The background load uses
// a separate limit that it never reaches.
func formatPolicy(settings string) string {
	return "limits:\n  load: {when: {path: /load}, rate: 1000000/s, headers: false}\n  api: {when: {path: /api}, " + settings + "}\n"
}

func startReloadFixture(t *testing.T, file string, args ...string) reloadFixture {
	n := startNode(t, append(args, "--config", file, "--upstream", startBackend(t, "").url)...)
	var loadGroup sync.WaitGroup
	for range 2 {
		loadGroup.Go(func() {
			for t.Context().Err() == nil {
				// The client never retries a POST, so a dropped connection fails the test.
				if result := sendRequest(t, http1Client, http.MethodPost, n.url+"/load", "x"); result.status != http.StatusOK && t.Context().Err() == nil {
					t.Errorf("a request was dropped: %d %s", result.status, result.body)
					return
				}
				time.Sleep(5 * time.Millisecond)
			}
		})
	}
	t.Cleanup(loadGroup.Wait)
	return reloadFixture{n, file}
}

// waitForLogAfter calls applyChange, and returns the first new log line that contains text.
func (r reloadFixture) waitForLogAfter(text string, applyChange func()) string {
	r.t.Helper()
	initialCount := len(r.findLogLines(text))
	applyChange()
	testutil.WaitUntil(r.t, "a log line containing "+text, func() bool { return len(r.findLogLines(text)) > initialCount })
	return r.findLogLines(text)[initialCount]
}

const (
	reloadSuccessMessage = "reloaded the policy"
	reloadFailureMessage = "the previous policy stays active"
)

func (r reloadFixture) rewritePolicy(text, expectedMessage string) string {
	r.t.Helper()
	return r.waitForLogAfter(expectedMessage, func() { writeFile(r.t, r.file, text) })
}

func (r reloadFixture) sendRequests(n int) statusCounts {
	return sendConcurrently(n, func(int) httpResult { return r.getProxy("/api") })
}

func (r reloadFixture) assertQuota(limit, remaining int) {
	r.t.Helper()
	h := r.getProxy("/api").header
	testutil.AssertEqual(r.t, "limit and remaining", h.Get("X-RateLimit-Limit")+" "+h.Get("X-RateLimit-Remaining"), fmt.Sprint(limit, remaining))
}

func TestReloadPreservesUsage(t *testing.T) {
	t.Parallel()
	for _, store := range []string{"memory", "redis"} {
		t.Run(store, func(t *testing.T) {
			t.Parallel()
			var args []string
			if store == "redis" {
				args = []string{"--redis", redistest.Start(t).URL()}
			}
			r := startReloadFixture(t, writePolicyFile(t, longStoreTimeout+formatPolicy("rate: 1/day")), args...)
			applyChange := func(settings string) { r.rewritePolicy(longStoreTimeout+formatPolicy(settings), reloadSuccessMessage) }

			r.sendRequests(2).assertEqual(t, statusCounts{200: 1, 429: 1})
			r.waitForLogAfter(reloadSuccessMessage, func() { r.sendSignal(syscall.SIGHUP) })
			r.sendRequests(1).assertEqual(t, statusCounts{429: 1})

			applyChange("rate: 10/day") // raises the rate
			r.sendRequests(6).assertEqual(t, statusCounts{200: 6})
			r.assertQuota(10, 2)
			applyChange("rate: 5/day") // lowers the rate below the 8 units in use
			r.assertQuota(5, 0)
			testutil.AssertEqual(t, "allowed since the start", cluster{r.node}.sumOutcomes("api", "allowed"), 8)
			testutil.AssertEqual(t, "restart warning count", len(r.findLogLines("restart")), 0)
		})
	}
}

func TestRetryAfterUsesNewestLogEntryAfterReload(t *testing.T) {
	t.Parallel()
	const slidingLogPrefix = "algorithm: sliding_window_log, rate: "
	r := startReloadFixture(t, writePolicyFile(t, formatPolicy(slidingLogPrefix+"3/h")))
	r.sendRequests(2).assertEqual(t, statusCounts{200: 2})
	time.Sleep(1100 * time.Millisecond) // Retry-After is in whole seconds
	newestEntryTime := time.Now()
	r.sendRequests(1).assertEqual(t, statusCounts{200: 1})
	r.rewritePolicy(formatPolicy(slidingLogPrefix+"1/h"), reloadSuccessMessage)
	retryAfter, err := time.ParseDuration(r.getProxy("/api").header.Get("Retry-After") + "s")
	testutil.AssertNoError(t, err)
	if minRetryAfter := time.Hour - time.Since(newestEntryTime); retryAfter < minRetryAfter || retryAfter > time.Hour {
		t.Errorf("Retry-After is %v, expected from %v to an hour", retryAfter, minRetryAfter)
	}
}

func TestReloadDetectsEveryFileUpdateMethod(t *testing.T) {
	t.Parallel()
	for name, updateFile := range map[string]func(t *testing.T, file, text string){
		"rewritten": writeFile,
		"renamed over": func(t *testing.T, file, text string) {
			writeFile(t, file+".new", text)
			testutil.AssertNoError(t, os.Chtimes(file+".new", time.Unix(1, 0), time.Unix(1, 0))) // every version has the same size and mtime
			testutil.AssertNoError(t, os.Rename(file+".new", file))
		},
		"symlink swap, as in a ConfigMap": func(t *testing.T, file, text string) {
			dir, name := filepath.Split(file)
			previousTarget, _ := os.Readlink(dir + "..data")
			versionDirectory := t.TempDir()
			writeFile(t, filepath.Join(versionDirectory, name), text)
			testutil.AssertNoError(t, os.Symlink(versionDirectory, dir+"..data_tmp"))
			testutil.AssertNoError(t, os.Rename(dir+"..data_tmp", dir+"..data"))
			if previousTarget == "" {
				testutil.AssertNoError(t, os.Symlink("..data/"+name, file))
			}
			testutil.AssertNoError(t, os.RemoveAll(previousTarget))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			file := filepath.Join(t.TempDir(), "weir.yaml")
			updateFile(t, file, formatPolicy("rate: 10/day"))
			r := startReloadFixture(t, file)
			for i, limit := range []int{20, 30} {
				r.waitForLogAfter(reloadSuccessMessage, func() { updateFile(t, file, formatPolicy(fmt.Sprintf("rate: %d/day", limit))) })
				r.assertQuota(limit, limit-i-1)
			}
		})
	}
}

func TestInvalidFileKeepsPreviousPolicy(t *testing.T) {
	t.Parallel()
	r := startReloadFixture(t, writePolicyFile(t, formatPolicy("rate: 10/day")))
	assertContains(t, r.rewritePolicy("", reloadFailureMessage), "the file is empty")
	r.assertQuota(10, 9)
	assertContains(t, r.rewritePolicy(formatPolicy("rtae: 20/day"), reloadFailureMessage), "weir.yaml:3: ")
	r.assertQuota(10, 8)
	assertContains(t, r.waitForLogAfter(reloadFailureMessage, func() { testutil.AssertNoError(t, os.Remove(r.file)) }), "no such file")
	r.assertQuota(10, 7)
	testutil.AssertEqual(t, "last reload successful", r.readMetric("weir_policy_last_reload_successful"), 0)
	testutil.AssertEqual(t, "failed reloads", r.readMetric(`weir_policy_reloads_total{result="failure"}`), 3)

	line := r.rewritePolicy(formatPolicy("rate: 20/day")+"max_connections: 500\nstore: {prefix: other}", reloadSuccessMessage)
	r.assertQuota(20, 16)
	testutil.AssertEqual(t, "last reload successful", r.readMetric("weir_policy_last_reload_successful"), 1)
	testutil.AssertEqual(t, "policy info", r.readMetric(`weir_policy_info{hash="`+strings.Split(line, `"policy":"`)[1][:12]+`"}`), 1)
	assertContains(t, r.waitForLog("need a restart"), `"settings":["store","max_connections"]}`)
}
