package checkapi

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
)

const reservationPolicy = `
limits:
  tokens: {when: {path: /llm}, key: global, rate: 1000/day, cost: {reserve: 100, settle: response.body.tokens}}
  calls: {when: {path: /llm}, key: global, rate: 50/day}
  slots: {when: {path: /slots}, key: global, concurrent: 1}
  logins: {when: {path: /login}, key: global, rate: 2/day, count: {status: 401, reset_on: 204}, on_exceeded: {ban: 1h}}
`

func (n *testNode) createReservation(path string) string {
	n.t.Helper()
	return n.assertFields("/v1/check", `{"request":{"path":"`+path+`"}}`, "allowed", "true").getField("reservation")
}

func (n *testNode) assertRemaining(path, expected string) {
	n.t.Helper()
	n.assertFields("/v1/check", `{"request":{"path":"`+path+`"},"dry_run":true}`, "limits.*.remaining", expected, "reservation", "")
}

func buildSettleBody(reservation, fields string) string {
	return `{"reservation":"` + reservation + `"` + fields + `}`
}

func connectRedis(t testing.TB, redis *redistest.Server, now func() time.Time) weir.Store {
	store := testutil.Must(redisstore.New(redis.URL(), redisstore.Options{Timeout: 30 * time.Second, Clock: now}))
	t.Cleanup(store.Close)
	return store
}

// runOnTwoNodes runs test once per store type, with two nodes that share the store.
func runOnTwoNodes(t *testing.T, test func(a, b *testNode, c *fakeClock)) {
	t.Run("memory", func(t *testing.T) {
		c := new(fakeClock)
		store := c.newStore()
		test(startNode(t, reservationPolicy, store), startNode(t, reservationPolicy, store), c)
	})
	t.Run("redis", func(t *testing.T) {
		c, redis := new(fakeClock), redistest.Start(t)
		test(startNode(t, reservationPolicy, connectRedis(t, redis, c.now)), startNode(t, reservationPolicy, connectRedis(t, redis, c.now)), c)
	})
}

func TestSettleCost(t *testing.T) {
	runOnTwoNodes(t, func(a, b *testNode, c *fakeClock) {
		b.assertFields("/v1/settle", buildSettleBody(a.createReservation("/llm"), `,"cost":30`), "settled", "true")
		a.assertRemaining("/llm", "[970,49]")
		b.assertFields("/v1/settle", buildSettleBody(a.createReservation("/llm"), `,"cost":312`), "settled", "true")
		b.assertFields("/v1/settle", buildSettleBody(a.createReservation("/llm"), ``), "settled", "true")
		a.assertRemaining("/llm", "[558,47]")

		var (
			sharedReservation = a.createReservation("/llm")
			settledCount      atomic.Int64
			callers           sync.WaitGroup
		)
		for i := range 20 {
			callers.Go(func() {
				if []*testNode{a, b}[i%2].postJSON("/v1/settle", buildSettleBody(sharedReservation, `,"cost":0`)).getField("settled") == "true" {
					settledCount.Add(1)
				}
			})
		}
		callers.Wait()
		if a.assertRemaining("/llm", "[558,46]"); settledCount.Load() != 1 {
			a.t.Errorf("one reservation was settled %d times, expected 1", settledCount.Load())
		}

		unexpiredReservation, expiredReservation := a.createReservation("/llm"), a.createReservation("/llm")
		c.advance(engine.ReservationTTL - time.Second)
		b.assertFields("/v1/settle", buildSettleBody(unexpiredReservation, ""), "settled", "true")
		c.advance(time.Second)
		b.assertFields("/v1/settle", buildSettleBody(expiredReservation, ""), "settled", "false")
	})
}

func TestTamperedReservationIsRejected(t *testing.T) {
	runOnTwoNodes(t, func(a, b *testNode, _ *fakeClock) {
		a.createReservation("/llm")
		original := a.createReservation("/llm")
		data := testutil.Must(base64.RawURLEncoding.DecodeString(original))
		for _, replacement := range [][2]string{{`"c":100`, `"c":200`}, {`"n":"`, `"n":"X`}, {`{"n"`, `{"l":true,"n"`}, {`{"n"`, `{ "n"`}} {
			tamperedReservation := bytes.Replace(data[:len(data)-crc32.Size], []byte(replacement[0]), []byte(replacement[1]), 1)
			tamperedReservation = binary.BigEndian.AppendUint32(tamperedReservation, crc32.ChecksumIEEE(tamperedReservation))
			b.assertFields("/v1/settle", buildSettleBody(base64.RawURLEncoding.EncodeToString(tamperedReservation), `,"cost":0`), "settled", "false")
		}
		b.assertFields("/v1/settle", buildSettleBody(original[:len(original)-2], `,"cost":0`), "error", "Bad Request")
		b.assertFields("/v1/settle", buildSettleBody(original+`\n`, `,"cost":0`), "error", "Bad Request")
		a.assertRemaining("/llm", "[800,48]")
		b.assertFields("/v1/settle", buildSettleBody(original, `,"cost":0`), "settled", "true")
		a.assertRemaining("/llm", "[900,48]")
	})
}

func TestConcurrencySlotRenewalAndExpiry(t *testing.T) {
	runOnTwoNodes(t, func(a, b *testNode, c *fakeClock) {
		const acquireBody = `{"request":{"path":"/slots"}}`
		firstReservation := a.assertFields("/v1/check", acquireBody, "renew_within_sec", "5").getField("reservation")
		b.assertFields("/v1/check", acquireBody, "allowed", "false", "reservation", "")
		b.assertFields("/v1/settle", buildSettleBody(firstReservation, ""), "settled", "true")
		current := a.createReservation("/slots")
		b.assertFields("/v1/settle", buildSettleBody(firstReservation, ""), "settled", "false")
		for range 5 {
			c.advance(engine.RenewInterval)
			renewedReservation := b.postJSON("/v1/renew", buildSettleBody(current, "")).getField("reservation")
			a.assertFields("/v1/renew", buildSettleBody(current, ""), "error", "Conflict")
			a.assertFields("/v1/check", acquireBody, "allowed", "false")
			current = renewedReservation
		}
		a.assertFields("/v1/settle", buildSettleBody(current, ""), "settled", "true")

		abandonedReservation := b.createReservation("/slots")
		c.advance(policy.LeaseTTL)
		a.createReservation("/slots")
		a.assertFields("/v1/settle", buildSettleBody(abandonedReservation, ""), "settled", "false")
		a.assertRemaining("/slots", "[0]")
	})
}

func TestSettleStatus(t *testing.T) {
	runOnTwoNodes(t, func(a, b *testNode, _ *fakeClock) {
		for _, step := range [][2]int{{200, 2}, {401, 1}, {204, 2}, {401, 1}, {401, 0}} {
			b.assertFields("/v1/settle", buildSettleBody(a.createReservation("/login"), fmt.Sprint(`,"status":`, step[0])), "settled", "true")
			a.assertRemaining("/login", fmt.Sprintf("[%d]", step[1]))
		}
		a.assertFields("/v1/check", `{"request":{"path":"/login"}}`, "limits.0.banned", "true")
	})
}

func TestSettleAfterPolicyChange(t *testing.T) {
	store := new(fakeClock).newStore()
	original := startNode(t, reservationPolicy, store)
	const policyFormat = "limits: {tokens: {key: global, rate: %s, cost: {settle: response.body.n}}}"
	higherRate, otherAlgorithm := startNode(t, fmt.Sprintf(policyFormat, "5000/day"), store), startNode(t, fmt.Sprintf(policyFormat, "1000/day, algorithm: fixed_window"), store)
	higherRate.assertFields("/v1/settle", buildSettleBody(original.createReservation("/llm"), `,"cost":10`), "settled", "true")
	higherRate.assertRemaining("/llm", "[4990]")
	otherAlgorithm.assertFields("/v1/settle", buildSettleBody(original.createReservation("/llm"), `,"cost":500`), "settled", "true")
	otherAlgorithm.assertRemaining("/llm", "[1000]")
}

func TestReservationsDuringRedisOutage(t *testing.T) {
	redis := redistest.Start(t)
	n := startNode(t, reservationPolicy+"  strict: {when: {path: /strict}, key: global, rate: 1/s, on_failure: closed}", connectRedis(t, redis, nil))
	beforeOutage := n.createReservation("/llm")
	redis.Kill()
	if actual := n.postJSON("/v1/settle", buildSettleBody(beforeOutage, "")); actual.status != http.StatusServiceUnavailable || actual.header.Get("retry-after-ms") != "1000" {
		t.Errorf("/v1/settle while Redis is down: response = %+v, expected 503 with retry-after-ms", actual)
	}
	for range 2 {
		duringOutage := n.createReservation("/slots")
		n.assertFields("/v1/check", `{"request":{"path":"/slots"}}`, "allowed", "false", "limits.0.degraded", "true")
		n.assertFields("/v1/settle", buildSettleBody(duringOutage, ""), "settled", "true")
		n.assertFields("/v1/settle", buildSettleBody(duringOutage, ""), "settled", "false")
	}
	n.assertFields("/v1/check", `{"request":{"path":"/strict"}}`, "error", "Service Unavailable")
	n.assertFields("/v1/check", `[{"request":{"path":"/strict"}},{}]`, "*.allowed", "[false,true]", "0.status", "503")
}

func TestResetDuringOutageStillSettlesOtherLimits(t *testing.T) {
	const policyYAML = `
limits:
  account: {key: global, rate: 5/day, count: {status: 401, reset_on: 204}}
  address: {key: global, rate: 9/day, count: {status: 401}}
  slots: {key: global, concurrent: 1}
`
	redis := redistest.Start(t)
	n := startNode(t, policyYAML, connectRedis(t, redis, nil))
	redis.Kill()
	n.assertFields("/v1/settle", buildSettleBody(n.createReservation("/"), `,"status":401`), "settled", "true")
	n.assertRemaining("/", "[4,8,1]")
	n.assertFields("/v1/settle", buildSettleBody(n.createReservation("/"), `,"status":204`), "settled", "true")
	n.assertRemaining("/", "[5,8,1]")

	e := n.opts.Engine
	if err := e.Reset(t.Context(), e.Policy().Limit("account"), policy.Key{}); !errors.Is(err, weir.ErrUnavailable) {
		t.Errorf("Reset while Redis is down returned %v, expected ErrUnavailable", err)
	}
}

// A reservation's nonce key may hash to any primary.
func TestReservationsDuringPartialClusterOutage(t *testing.T) {
	cluster := redistest.StartCluster(t, 2, 0)
	n := startNode(t, reservationPolicy, connectRedis(t, cluster.Nodes[0], nil))
	cluster.Nodes[1].Kill()
	for range 40 {
		reservation := n.createReservation("/slots")
		n.assertFields("/v1/settle", buildSettleBody(reservation, ""), "settled", "true")
		n.assertFields("/v1/settle", buildSettleBody(reservation, ""), "settled", "false")
	}
}
