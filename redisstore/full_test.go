package redisstore_test

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
	"github.com/weir/weir/store"
)

// mustApply sends checks to the store itself, and returns them with their results.
func (n *node) mustApply(checks ...weir.Check) []weir.Check {
	n.t.Helper()
	if err := n.store.Store.Decide(n.t.Context(), checks); err != nil {
		n.t.Errorf("Decide failed: %v", err)
	}
	return checks
}

func TestFullRedisServesExistingCounters(t *testing.T) {
	t.Parallel()
	server, clock := redistest.Start(t), new(fakeClock)
	n := newNode(t, server.URL(), redisstore.Options{Clock: clock.now})
	refundable := compileRules(weir.TokenBucket(quota, year).Named("refundable"))[0]
	refundable.Refundable = true
	for _, rule := range append(compileAllAlgorithms(quota), refundable) {
		assertUsage := func(name string, c weir.Check, expected int64) {
			t.Helper()
			if used := quota - n.mustApply(c)[0].Decision().Remaining; used != expected {
				t.Errorf("kind %d, %s: %d are in use, expected %d", rule.Params.Kind, name, used, expected)
			}
		}
		assertFull := func(name string, checks ...weir.Check) {
			t.Helper()
			before := dumpKeys(server)
			if err := n.store.Store.Decide(t.Context(), checks); !errors.Is(err, store.ErrFull) || dumpKeys(server) != before {
				t.Errorf("kind %d, %s: got %v, expected ErrFull and no change", rule.Params.Kind, name, err)
			}
		}
		existing, absent := weir.Check{Rule: rule, Key: "existing", Cost: 2}, weir.Check{Rule: rule, Key: "absent", Cost: 1}
		server.Do("CONFIG", "SET", "maxmemory", "0")
		charge := n.mustApply(existing)[0]
		server.Do("CONFIG", "SET", "maxmemory", "1")

		assertUsage("a renewal", charge.Renewal(), 2)
		assertUsage("a charge", existing, 4)
		clock.advance(1000)
		assertUsage("a later charge", weir.Check{Rule: rule, Key: "existing", Cost: 10}, 14)
		assertFull("a new counter", absent)
		assertFull("a new counter by Force", weir.Check{Rule: rule, Key: "absent", Cost: 1, Mode: store.Force})
		assertFull("a charge before a new counter", existing, absent)
		assertFull("a charge after a new counter", absent, existing)
		assertFull("a refund before a new counter", charge.Adjustment(-1), absent)
		assertFull("a Clear before a new counter", weir.Check{Rule: rule, Key: "existing", Mode: store.Clear}, absent)
		assertUsage("a Peek of an absent counter", weir.Check{Rule: rule, Key: "absent", Cost: 1, Mode: store.Peek}, 0)
		if store.AllAllowed(n.mustApply(absent, weir.Check{Rule: rule, Key: "existing", Cost: quota})) {
			t.Errorf("kind %d: a cost beyond the limit was allowed", rule.Params.Kind)
		}
		assertUsage("a refund", charge.Adjustment(-1), 13)
		assertUsage("a Clear", weir.Check{Rule: rule, Key: "existing", Mode: store.Clear}, 0)
		if keys := listKeys(server); len(keys) > 0 {
			t.Errorf("kind %d: %q remain", rule.Params.Kind, keys)
		}
	}
}

// Concurrent decisions share batches, in which a write to an existing counter must not
// let a new one be created.
func TestFullRedisCreatesNoKeyInAMixedBatch(t *testing.T) {
	t.Parallel()
	const callerCount, roundCount = 40, 10
	server := redistest.Start(t, "--maxmemory-policy", "noeviction")
	n, rules := newNode(t, server.URL(), redisstore.Options{Clock: new(fakeClock).now}), compileAllAlgorithms(10_000)
	n.mustApply(newChecks("existing", rules...)...)
	rules[0].Refundable = true // its minima key does not exist
	server.Do("CONFIG", "SET", "maxmemory", "1")
	var callers sync.WaitGroup
	for caller := range callerCount {
		callers.Go(func() {
			rule := rules[caller%len(rules)]
			for round := range roundCount {
				charge := n.mustApply(weir.Check{Rule: rule, Key: "existing", Cost: 2})[0]
				if err := n.store.Store.Decide(t.Context(), newChecks(fmt.Sprint("new-", caller%8, round), rule)); !errors.Is(err, store.ErrFull) {
					t.Errorf("a new counter got %v, expected ErrFull", err)
				}
				n.mustApply(charge.Adjustment(-1))
			}
		})
	}
	callers.Wait()
	if keys := listKeys(server); len(keys) != len(rules) {
		t.Errorf("got the keys %q, expected %d", keys, len(rules))
	}
	for _, rule := range rules {
		if used, expected := n.getUsage("existing", rule), int64(1+callerCount/len(rules)*roundCount); used != expected {
			t.Errorf("kind %d: %d are in use, expected %d", rule.Params.Kind, used, expected)
		}
	}
	server.Do("CONFIG", "SET", "maxmemory", "0")
	n.mustApply(newChecks("new", rules...)...)
}

func TestChargeOfAnExistingCounterRunsOneWriteCommand(t *testing.T) {
	t.Parallel()
	server := redistest.Start(t)
	n := newNode(t, server.URL(), redisstore.Options{Clock: new(fakeClock).now})
	for _, rule := range compileAllAlgorithms(quota) {
		n.mustApply(newChecks("client", rule)...)
		server.Do("CONFIG", "RESETSTAT")
		n.mustApply(newChecks("client", rule)...)
		var writes string
		for _, command := range []string{"set", "setrange", "lset", "rpush", "ltrim", "del", "pexpire"} {
			calls, _, _ := strings.Cut(server.Info("cmdstat_"+command), ",")
			writes += calls
		}
		if writes != "calls=1" {
			t.Errorf("kind %d: the write commands have %q, expected one call", rule.Params.Kind, writes)
		}
	}
}
