package redisstore_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/limiter"
	"github.com/weir/weir/internal/limiter/metering"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
	"github.com/weir/weir/store"
)

// meterRule is for a period that started when the tests did.
var meterRule = newMeterRule(time.Now().Truncate(time.Second))

func newMeterRule(start time.Time) *store.Rule {
	return metering.NewRule(store.Meter{Limit: "budget", Start: start.UnixMicro(), End: start.Add(30 * day).UnixMicro(), NextEnd: start.Add(60 * day).UnixMicro(), Quota: quota})
}

func formatCounterKey(name string) string { return fmt.Sprintf("%*s", store.MeterKeyLength, name) }

func newMeterCheck(name string) weir.Check {
	return weir.Check{Rule: meterRule, Key: formatCounterKey(name) + name, Cost: 1, Mode: store.Shadow}
}

// newMeteredChecks returns the checks of a request under quotaRules.
func newMeteredChecks(name string) []weir.Check {
	return append(newChecks(formatCounterKey(name), quotaRules...), newMeterCheck(name))
}

// listMeters returns the usage of meterRule by name, and the number of pages.
func listMeters(t *testing.T, lister store.MeterLister) (usage map[string]int64, pageCount int) {
	t.Helper()
	usage = make(map[string]int64)
	for query := (store.MeterQuery{Limit: "budget", At: meterRule.Meter.Start}); pageCount == 0 || query.Cursor != ""; pageCount++ {
		page, err := lister.ListMeters(t.Context(), query)
		testutil.AssertNoError(t, err)
		for _, reading := range page.Readings {
			usage[reading.Name] += reading.Used
		}
		query.Cursor = page.NextCursor
	}
	return usage, pageCount
}

func (n *node) assertMeters(expected map[string]int64) {
	n.t.Helper()
	testutil.AssertNoError(n.t, n.Flush(n.t.Context()))
	if actual, _ := listMeters(n.t, n.store); !maps.Equal(actual, expected) {
		n.t.Errorf("meters: got %v, expected %v", actual, expected)
	}
}

func TestMeterEqualsAdmissionsUnderConcurrency(t *testing.T) {
	t.Parallel()
	nodes := newNodeGroup(t, redistest.Start(t).URL(), redisstore.Options{})
	nodes.decideConcurrently(4*quota, func(i int) []weir.Check { return newMeteredChecks(fmt.Sprint("account", i%2)) })
	nodes[0].assertMeters(map[string]int64{"account0": quota, "account1": quota})
}

func TestMeterListingHasEachMeterOnce(t *testing.T) {
	t.Parallel()
	for name, backend := range map[string]weir.Store{"memory": weir.NewMemoryStore(weir.MemoryOptions{}), "redis": newStore(t, redistest.Start(t).URL(), redisstore.Options{})} {
		const meterCount = 2500
		createMeters := func(prefix string) {
			checks := make([]weir.Check, meterCount)
			for i := range checks {
				checks[i] = newMeterCheck(fmt.Sprint(prefix, i))
			}
			for chunk := range slices.Chunk(checks, 100) {
				if err := backend.Decide(t.Context(), chunk); err != nil {
					t.Error(err)
				}
			}
		}
		createMeters("old")
		var writer sync.WaitGroup
		writer.Go(func() { createMeters("new") })
		usage, pageCount := listMeters(t, backend.(store.MeterLister))
		writer.Wait()
		oldCount := 0
		for key, used := range usage {
			if testutil.AssertEqual(t, name+": usage of "+key, used, 1); strings.HasPrefix(key, "old") {
				oldCount++
			}
		}
		testutil.AssertEqual(t, name+": meters that preceded the listing", oldCount, meterCount)
		testutil.AssertEqual(t, name+": has several pages", pageCount > 1, true)
		for _, cursor := range []string{"x", "64.0.0", "1.-1.0"} {
			_, err := backend.(store.MeterLister).ListMeters(t.Context(), store.MeterQuery{Limit: "budget", Cursor: cursor})
			testutil.AssertEqual(t, name+": error for the cursor "+cursor, err, store.ErrInvalidCursor)
		}
	}
}

func TestMeterSurvivesSlotMigration(t *testing.T) {
	t.Parallel()
	cluster := redistest.StartCluster(t, 2, 0)
	n := newNode(t, cluster.URL(), redisstore.Options{})
	n.mustDecide(newMeteredChecks("acme")...)
	keys := append(listKeys(cluster.Nodes[0]), listKeys(cluster.Nodes[1])...)
	slot := cluster.Slot(keys[slices.IndexFunc(keys, func(key string) bool { return strings.HasSuffix(key, ":i") })])
	target := cluster.Nodes[1-slices.Index(cluster.Nodes, cluster.Owner(slot))]

	migration, allowedCount := cluster.BeginMigration(slot, target), int64(1)
	for movedCount := 1; movedCount > 0; movedCount = migration.MoveKeys(1) {
		for range quota / 3 {
			if n.mustDecide(newMeteredChecks("acme")...).Allowed {
				allowedCount++
			}
		}
		usage, _ := listMeters(t, n.store)
		testutil.AssertEqual(t, "meters listed during the migration", len(usage), 1)
	}
	migration.Finish()
	testutil.AssertEqual(t, "allowed requests", allowedCount, quota)
	n.assertMeters(map[string]int64{"acme": quota})
}

func TestMeterIsWrittenOnceAfterLostCall(t *testing.T) {
	t.Parallel()
	for name, loseCall := range map[string]func(*redistest.Proxy) (restore func()){
		"reply":   func(p *redistest.Proxy) func() { p.DropReplies(true); return func() { p.DropReplies(false) } },
		"request": func(p *redistest.Proxy) func() { p.HoldRequests(); return p.ResumeRequests },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			proxy := redistest.StartProxy(t, redistest.Start(t))
			n := newNode(t, proxy.URL(), redisstore.Options{Timeout: 200 * time.Millisecond})
			failOpenRule := compileRules(weir.Limit{Algorithm: weir.AlgorithmFixedWindow, Rate: quota, Period: year, OnFailure: weir.FailOpen})[0]
			sendRequest := func() {
				n.mustDecide(append(newChecks(formatCounterKey("acme"), failOpenRule), newMeterCheck("acme"))...)
			}
			sendRequest()
			restore := loseCall(proxy)
			sendRequest()
			sendRequest()
			proxy.CloseConnections()
			restore()
			nodeGroup{n}.waitForRecovery()
			n.assertMeters(map[string]int64{"acme": 3})
		})
	}
}

func TestMeterIsWrittenOnceAfterRestartWithoutReply(t *testing.T) {
	t.Parallel()
	for name, loseCall := range map[string]func(*redistest.Proxy){"reply": func(p *redistest.Proxy) { p.DropReplies(true) }, "request": (*redistest.Proxy).HoldRequests} {
		for _, mode := range []store.Mode{store.Shadow, store.Force} {
			t.Run(fmt.Sprint(name, mode), func(t *testing.T) {
				t.Parallel()
				server := redistest.Start(t)
				proxy := redistest.StartProxy(t, server)
				stopping, check := newNode(t, proxy.URL(), redisstore.Options{Timeout: 200 * time.Millisecond}), newMeterCheck("acme")
				check.Mode = mode
				stopping.mustDecide(check)
				testutil.AssertNoError(t, stopping.Flush(t.Context()))
				loseCall(proxy)
				stopping.mustDecide(check)
				stopping.mustDecide(check)
				writes := limiter.Unwrap(stopping.Limiter).Distributed().Export()
				stopping.store.Close()

				started := newNode(t, server.URL(), redisstore.Options{})
				limiter.Unwrap(started.Limiter).Distributed().Import(writes)
				started.assertMeters(map[string]int64{"acme": 3})
			})
		}
	}
}

func TestMeterIsBufferedWhileRedisIsFull(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	n := newNode(t, server.URL(), redisstore.Options{})
	n.mustDecide(newMeteredChecks("old")...)
	server.Do("CONFIG", "SET", "maxmemory", "1")
	n.mustDecide(newMeteredChecks("old")...)
	n.mustDecide(newMeteredChecks("new")...)
	server.Do("CONFIG", "SET", "maxmemory", "0")
	n.assertMeters(map[string]int64{"old": 2, "new": 1})
}

// TestMeterStoredFormat pins the keys and the index entry, which later releases must read.
func TestMeterStoredFormat(t *testing.T) {
	t.Parallel()
	server, clock := redistest.Start(t), new(fakeClock)
	s := newStore(t, server.URL(), redisstore.Options{Clock: clock.now})
	check := newMeterCheck("acme")
	check.Rule = newMeterRule(clock.now())
	const meterKey, indexKey = "weir:1:{iH}np2XI-_1TUyRC_mKUmmxdA", "weir:1:{iH}yhsUsL-c5XU8_N0qJKFNkA:i"
	server.Do("SET", indexKey, "a foreign value, which is replaced")
	testutil.AssertNoError(t, s.Decide(t.Context(), []weir.Check{check}))

	keys := slices.DeleteFunc(listKeys(server), func(key string) bool { return strings.Contains(key, "receipt") })
	testutil.AssertEqual(t, "keys", fmt.Sprint(slices.Sorted(slices.Values(keys))), fmt.Sprint(slices.Sorted(slices.Values([]string{meterKey, indexKey}))))
	testutil.AssertEqual(t, "index", fmt.Sprintf("%x", testutil.Must(server.Do("HGETALL", indexKey).AsStrMap())),
		"map[54808e4440488813adf13492f9969d67:040061636d65008084405c3718430080793dca40184300806e3a384a18430000000000003440]")
	for _, key := range keys {
		testutil.AssertEqual(t, "days until the expiry of "+key, queryInt(server, "TTL", key)/86400, 427)
	}
}
