package record

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir/internal/testutil"
)

const (
	testTTL     = 20 * time.Second
	testTimeout = 3 * time.Second
)

var testClient = netip.MustParseAddr("192.0.2.1")

// A fixture is a cache of a simulated service, in which each value that starts with "real"
// has a record unless plan is empty.
type fixture struct {
	*testing.T
	*Cache
	logBuffer            testutil.SyncBuffer
	plan                 atomic.Pointer[string]
	latency              atomic.Int64
	isFailing            atomic.Bool
	callCount, missCount atomic.Int64
}

func runWithCache(t *testing.T, runTest func(*fixture)) {
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{T: t}
		f.Cache = newCache(slog.New(slog.NewTextHandler(&f.logBuffer, nil)))
		f.service.Store(&Service{Name: "account", TTL: testTTL, Timeout: testTimeout, MaxCacheBytes: 1 << 20})
		f.fetch = f.simulateService
		f.plan.Store(new("free"))
		f.latency.Store(int64(10 * time.Millisecond))
		runTest(f)
		time.Sleep(2 * testTimeout) // ends the pending calls
	})
}

func (f *fixture) simulateService(s *Service, value string) (Record, error) {
	f.callCount.Add(1)
	latency := time.Duration(f.latency.Load())
	time.Sleep(min(latency, s.Timeout))
	switch plan := *f.plan.Load(); {
	case latency >= s.Timeout || f.isFailing.Load():
		return "", errors.New("simulated failure")
	case plan != "" && strings.HasPrefix(value, "real"):
		return ParseJSON(`{"plan": "` + plan + `"}`)
	}
	f.missCount.Add(1)
	return "", nil
}

// findPlan returns the plan of value, "miss" or "unavailable".
func (f *fixture) findPlan(value string, client netip.Addr) string {
	switch r, ok := f.FindRecord(Query{Value: value, Client: netip.AddrPortFrom(client, 0)}); {
	case !ok:
		return "unavailable"
	case r == "":
		return "miss"
	default:
		return r.FindField("plan")
	}
}

func (f *fixture) assertLookup(value, expectedPlan string, expectedWait time.Duration) {
	f.Helper()
	start := time.Now()
	if plan := f.findPlan(value, testClient); plan != expectedPlan || time.Since(start) != expectedWait {
		f.Errorf("%.20s: %s after %v, expected %s after %v", value, plan, time.Since(start), expectedPlan, expectedWait)
	}
}

// startFlood looks up 1,000 unique values a second, from the address that getClient returns
// for each, until stop is called.
func (f *fixture) startFlood(getClient func(index int) netip.Addr) (stop func()) {
	var (
		isStopped atomic.Bool
		group     sync.WaitGroup
	)
	group.Go(func() {
		for index := 0; !isStopped.Load(); time.Sleep(10 * time.Millisecond) {
			for end := index + 10; index < end; index++ {
				query := Query{Value: fmt.Sprint("unknown", index), Client: netip.AddrPortFrom(getClient(index), 0)}
				group.Go(func() { f.FindRecord(query) })
			}
		}
	})
	return func() {
		isStopped.Store(true)
		group.Wait()
	}
}

func TestConcurrentLookupsShareOneCall(t *testing.T) {
	runWithCache(t, func(f *fixture) {
		var group sync.WaitGroup
		for range 100 {
			group.Go(func() { f.assertLookup("real", "free", 10*time.Millisecond) })
			group.Go(func() { f.assertLookup("unknown", "miss", 10*time.Millisecond) })
		}
		group.Wait()
		f.assertLookup("real", "free", 0)
		f.assertLookup("unknown", "miss", 0)
		f.assertLookup(strings.Repeat("real", maxValueBytes), "miss", 0)
		f.assertLookup("real\xff", "miss", 0)
		testutil.AssertEqual(f, "calls", f.callCount.Load(), 2)
		time.Sleep(testTTL)
		f.assertLookup("unknown", "miss", 10*time.Millisecond)
	})
}

func TestActiveRecordIsRefreshedWithoutWaiting(t *testing.T) {
	runWithCache(t, func(f *fixture) {
		f.assertLookup("real", "free", 10*time.Millisecond)
		f.plan.Store(new("pro"))
		for second := range 61 {
			if second <= 15 {
				f.assertLookup("real", "free", 0)
			} else {
				f.assertLookup("real", "pro", 0)
			}
			time.Sleep(time.Second)
		}
		testutil.AssertEqual(f, "calls", f.callCount.Load(), 4)
	})
}

func TestExpiredRecordOfRevokedKeyIsNotUsed(t *testing.T) {
	runWithCache(t, func(f *fixture) {
		f.assertLookup("real", "free", 10*time.Millisecond)
		f.plan.Store(new(""))
		time.Sleep(testTTL)
		f.assertLookup("real", "miss", 10*time.Millisecond)
		f.isFailing.Store(true)
		time.Sleep(testTTL)
		f.assertLookup("real", "unavailable", 10*time.Millisecond)
	})
}

func TestLastRecordIsUsedWhileTheServiceHangs(t *testing.T) {
	runWithCache(t, func(f *fixture) {
		f.assertLookup("real", "free", 10*time.Millisecond)
		f.latency.Store(int64(time.Hour))
		time.Sleep(time.Hour)
		f.assertLookup("real", "free", maxRefreshWait)
		for range 600 {
			f.assertLookup("real", "free", 0)
			time.Sleep(100 * time.Millisecond)
		}
		testutil.AssertEqual(f, "calls", f.callCount.Load(), 1+8) // each takes 3 s, and is retried 5 s later
		f.assertLookup("real-hunter2", "unavailable", testTimeout)
		synctest.Wait()
		f.assertLookup("real-hunter2", "unavailable", 0)

		f.latency.Store(0)
		f.plan.Store(new("pro"))
		time.Sleep(testTTL + testTimeout)
		f.assertLookup("real", "pro", 0)
		f.assertLookup("real-hunter2", "pro", 0)
		if text := f.logBuffer.String(); !strings.Contains(text, "simulated failure") || strings.Contains(text, "hunter2") {
			f.Errorf("the log must have the cause and no value:\n%s", text)
		}
	})
}

func TestColdStartIsNotThrottled(t *testing.T) {
	runWithCache(t, func(f *fixture) {
		var group sync.WaitGroup
		for i := range 2000 {
			group.Go(func() { testutil.AssertEqual(f, "plan", f.findPlan(fmt.Sprint("real", i), testClient), "free") })
		}
		group.Wait()
	})
}

func TestFloodIsBoundedAndDoesNotStarveAccounts(t *testing.T) {
	getAddress := func(index int) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, byte(index >> 8), byte(index)}) }
	for name, test := range map[string]struct {
		getClient         func(int) netip.Addr
		latency           time.Duration
		maxRate, maxBurst int64
		// maxAttempts is for an account that is first seen during the flood.
		maxAttempts int
	}{
		"one other address":    {func(int) netip.Addr { return getAddress(1) }, time.Millisecond, 20, 100, 1},
		"the same address":     {func(int) netip.Addr { return testClient }, time.Millisecond, 20, 100, 2},
		"no address":           {func(int) netip.Addr { return netip.Addr{} }, time.Millisecond, 150, 300, 2},
		"100 addresses":        {func(i int) netip.Addr { return getAddress(i % 100) }, time.Millisecond, 50, 300, 1},
		"a slow service":       {func(i int) netip.Addr { return getAddress(i % 3) }, time.Second, 50, 300, 1},
		"a new address a call": {getAddress, time.Millisecond, 150, 300, 2},
	} {
		t.Run(name, func(t *testing.T) {
			runWithCache(t, func(f *fixture) {
				// The seed is random, so testClient may share its slot with an address of the flood.
				getClient := func(index int) netip.Addr {
					client := test.getClient(index)
					if client.IsValid() && client != testClient && f.budget.locateClient(client) == f.budget.locateClient(testClient) {
						return getAddress(0xffff)
					}
					return client
				}
				f.service.Store(&Service{TTL: 2 * time.Second, Timeout: testTimeout, MaxCacheBytes: 20 * entryOverheadBytes})
				f.assertLookup("real", "free", 10*time.Millisecond)
				f.latency.Store(int64(test.latency))
				start, stop := time.Now(), f.startFlood(getClient)
				time.Sleep(5 * time.Second)

				f.plan.Store(new("pro"))
				f.findPlan("real", testClient)
				time.Sleep(test.latency + time.Millisecond)
				f.assertLookup("real", "pro", 0)
				for i := range 5 {
					attemptCount := 1
					for attemptCount <= test.maxAttempts && f.findPlan(fmt.Sprint("real", i), testClient) != "pro" {
						attemptCount++
					}
					if attemptCount > test.maxAttempts {
						f.Errorf("a new account was not resolved in %d attempts", test.maxAttempts)
					}
				}
				stop()
				if maxCount := test.maxBurst + test.maxRate*int64(time.Since(start).Seconds()+2); f.missCount.Load() > maxCount {
					f.Errorf("%d unknown values reached the service, expected at most %d", f.missCount.Load(), maxCount)
				}
				testutil.AssertEqual(f, "cached records", f.readStats().RecordCount, 6)
			})
		})
	}
}

func TestFloodDoesNotStarveAnotherConnectionOfItsAddress(t *testing.T) {
	runWithCache(t, func(f *fixture) {
		const connectionCount = 200
		findRecord := func(value string, port int) Record {
			r, _ := f.FindRecord(Query{Value: value, Client: netip.AddrPortFrom(testClient, uint16(port))})
			return r
		}
		var group sync.WaitGroup
		for port := 1; port <= connectionCount; port++ {
			group.Go(func() {
				for i := range 50 { // repeated values also exhaust classRetry
					findRecord(fmt.Sprint("unknown", port, "-", i%10), port)
					time.Sleep(100 * time.Millisecond)
				}
			})
		}
		time.Sleep(time.Second)
		for i := range 100 {
			testutil.AssertEqual(f, "plan", findRecord(fmt.Sprint("real", i), connectionCount+1).FindField("plan"), "free")
		}
		group.Wait()
		if maxCount := int64(100 + 2*64 + 6*40); f.missCount.Load() > maxCount {
			f.Errorf("%d unknown values reached the service, expected at most %d", f.missCount.Load(), maxCount)
		}
	})
}

func TestEvictionKeepsActiveRecords(t *testing.T) {
	runWithCache(t, func(f *fixture) {
		const maxBytes = 20 * entryOverheadBytes
		f.service.Store(&Service{TTL: time.Hour, Timeout: testTimeout, MaxCacheBytes: maxBytes})
		f.assertLookup("real", "free", 10*time.Millisecond)
		for i := range 200 {
			f.assertLookup(fmt.Sprint("real", i), "free", 10*time.Millisecond)
			f.assertLookup("real", "free", 0)
		}
		if stats := f.readStats(); stats.RecordBytes > maxBytes || stats.RecordCount < 15 {
			f.Errorf("stats are %+v, expected a full cache of at most %d bytes", stats, maxBytes)
		}
		f.assertLookup("real0", "free", 10*time.Millisecond)
	})
}

func TestCacheSetKeepsCachesOfUnchangedServices(t *testing.T) {
	first := NewCacheSet([]*Service{{Name: "a", URL: "http://a"}, {Name: "b", URL: "http://b"}}, nil, testutil.DiscardLogger)
	second := NewCacheSet([]*Service{{Name: "b", URL: "http://other"}, {Name: "a", URL: "http://a", TTL: time.Minute}}, first, testutil.DiscardLogger)
	testutil.AssertEqual(t, "the cache of a", second.GetCache(1), first.GetCache(0))
	testutil.AssertEqual(t, "the TTL of a", second.GetCache(1).service.Load().TTL, time.Minute)
	testutil.AssertEqual(t, "b has a new cache", second.GetCache(0) != first.GetCache(1), true)
}
