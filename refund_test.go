package weir_test

import (
	"cmp"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/store"
)

func compileRefundable(t testing.TB, limit weir.Limit) *weir.Rule {
	t.Helper()
	rule := compileLimit(t, limit)
	rule.Refundable = true
	return rule
}

// applyCheck applies c directly to backend, and returns it with its result.
func applyCheck(t testing.TB, backend weir.Store, c weir.Check) *weir.Check {
	t.Helper()
	checks := []weir.Check{c}
	if err := backend.Decide(t.Context(), checks); err != nil {
		t.Fatal(err)
	}
	return &checks[0]
}

// A refundStep is a charge of cost or, if cost is negative, a refund of the charge that the
// step at index chargeStep made.
type refundStep struct {
	at         time.Duration
	cost       int64
	chargeStep int
	mode       store.Mode
	// notRefundable uses the rule without Refundable, as a node of an earlier release does.
	notRefundable bool
	expected      string
}

// The limit is 1000/2s, so that a token drains every 2 ms.
var refundTimelines = map[string][]refundStep{
	"a drained reservation is not refunded from a later charge": {
		{cost: 1000}, {at: 2100 * ms, cost: 1000}, {at: 2200 * ms, cost: -999, expected: "50 remaining"},
		{at: 2230 * ms, cost: 900, expected: "wait 1.67s, 65 remaining"},
	},
	"a drained reservation is not refunded without Refundable": {
		{cost: 1000, notRefundable: true}, {at: 2100 * ms, cost: 1000, notRefundable: true},
		{at: 2200 * ms, cost: -999, notRefundable: true, expected: "50 remaining"},
	},
	"a refund is complete if usage never fell below it": {
		{cost: 500}, {cost: 400}, {at: 800 * ms, cost: 500}, {at: 1600 * ms, cost: 400},
		{at: 1600 * ms, cost: -400, chargeStep: 1, expected: "400 remaining"},
	},
	"overlapping refunds share the minimum": {
		{cost: 500}, {cost: 500}, {at: 800 * ms, cost: 400},
		{at: 800 * ms, cost: -500, expected: "500 remaining"}, {at: 800 * ms, cost: -500, chargeStep: 1, expected: "600 remaining"},
	},
	"a later refund lowers the minimum of an earlier charge": {
		{cost: 300}, {at: 200 * ms, cost: 600}, {at: 600 * ms, cost: 400},
		{at: 600 * ms, cost: -600, chargeStep: 1, expected: "600 remaining"}, {at: 600 * ms, cost: -300, expected: "600 remaining"},
	},
	"a charge from before a reset is not refunded": {
		{cost: 1000}, {at: 2 * ms, mode: store.Clear}, {at: 4 * ms, cost: 800}, {at: 4 * ms, cost: -1000, expected: "200 remaining"},
	},
	"a rollback is reduced by at most the drained tokens": {
		{cost: 500, notRefundable: true}, {cost: 100, notRefundable: true}, {at: 10 * ms, cost: 1, notRefundable: true},
		{at: 10 * ms, cost: -100, chargeStep: 1, notRefundable: true, expected: "499 remaining"},
	},
	"a rollback of the latest charge is complete": {
		{cost: 500, notRefundable: true}, {at: 10 * ms, cost: -100, notRefundable: true, expected: "605 remaining"},
	},
	"minima are ignored after a write without Refundable": {
		{cost: 600}, {at: 200 * ms, cost: 100}, {at: 1000 * ms, cost: 700, notRefundable: true},
		{at: 1000 * ms, cost: -600, expected: "200 remaining"},
	},
}

func TestBucketRefundTimelines(t *testing.T) {
	server, limit := redistest.Start(t), weir.TokenBucket(1000, 2*second)
	for name, steps := range refundTimelines {
		t.Run(name, func(t *testing.T) {
			runOnEachStore(t, server, func(t *testing.T, clock *virtualClock, newStore func() weir.Store) {
				backend := newStore()
				for i, step := range steps {
					clock.set(step.at)
					c := weir.Check{Rule: compileLimit(t, limit), Cost: step.cost, Mode: step.mode}
					if c.Rule.Refundable = !step.notRefundable; step.cost < 0 {
						c.Mode, c.ChargedAt = store.Force, epoch.Add(steps[step.chargeStep].at).UnixMicro()
					}
					if actual := formatDecision(applyCheck(t, backend, c).Decision()); step.expected != "" && actual != step.expected {
						t.Errorf("step %d: decision = %q, expected %q", i, actual, step.expected)
					}
				}
			})
		})
	}
}

func TestRefundWithUnknownChargeTimeIsFull(t *testing.T) {
	runOnEachStore(t, redistest.Start(t), func(t *testing.T, clock *virtualClock, newStore func() weir.Store) {
		backend, rule := newStore(), compileRefundable(t, weir.TokenBucket(1000, 2*second))
		applyCheck(t, backend, weir.Check{Rule: rule, Cost: 100})
		clock.set(100 * ms)
		applyCheck(t, backend, weir.Check{Rule: rule, Cost: 900})
		refund := applyCheck(t, backend, weir.Check{Rule: rule, Cost: -700, Mode: store.Force, ChargedAt: store.CurrentWindow})
		if refund.Usage.Used != 250 {
			t.Errorf("Usage.Used = %d, expected 250", refund.Usage.Used)
		}
	})
}

// On timelines of overlapping reservations, no refund exceeds the model's exact refund,
// and the refunded total is within 5% of the exact total.
func TestBucketRefundsAgreeWithTheModel(t *testing.T) {
	server, mergedCount := redistest.Start(t), 0
	for seed := range 100 {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			clock := new(virtualClock)
			expected, exact := compareRefundsWithModel(t, newRandom(seed), clock, newMemoryStore(clock))
			// Rerun on Redis the first 3 timelines in which minima were merged.
			if expected < exact && mergedCount < 3 {
				mergedCount++
				if actual, _ := compareRefundsWithModel(t, newRandom(seed), clock, newRedisStore(t, server, clock)); actual != expected {
					t.Errorf("Redis refunded %d, expected the memory store's %d", actual, expected)
				}
			}
		})
	}
}

// compareRefundsWithModel returns the total that backend refunded, and the model's exact total.
func compareRefundsWithModel(t *testing.T, r random, clock *virtualClock, backend weir.Store) (total, exactTotal int64) {
	var (
		capacity, period = pickOne[int64](r, 10, 100, 1000, 90_000), pickOne(r, second, 2*second, minute, hour)
		rule             = compileRefundable(t, weir.TokenBucket(capacity, period))
		maxCost          = max(capacity/pickOne[int64](r, 1, 4, 20, 100, 500), 1)
		load             = pickOne(r, 0.5, 0.9, 1.1, 2, 5, 20) // reserved tokens per drained token
		meanInterval     = float64(period) * float64(maxCost+1) / 2 / float64(capacity) / load
		overlap          = pickOne(r, 0.5, 2, 10, 30, 100, 1000) // mean calls in flight
		usedShare        = pickOne(r, 0, 0.2, 1)                 // the maximum fraction of its reservation that a call uses
	)
	callCount := max(400, int(2.5*overlap))
	type event struct {
		at       time.Duration
		call     int
		isRefund bool
	}
	var events []event
	for call, at := 0, time.Duration(0); call < callCount; call++ {
		at += time.Duration(r.ExpFloat64() * meanInterval)
		duration := time.Duration(pickOne(r, 1, r.ExpFloat64()) * overlap * meanInterval)
		events = append(events, event{at, call, false}, event{at + duration, call, true})
	}
	slices.SortStableFunc(events, func(a, b event) int { return cmp.Compare(a.at, b.at) })

	var (
		token = rule.Params.Period // one token, in refundModel units
		// exact applies the requested refunds; granted applies the refunds that backend made.
		exact, granted = refundModel{drainRate: rule.Params.Rate}, refundModel{drainRate: rule.Params.Rate}
		reservations   = make([]*weir.Check, callCount)
		chargeIndexes  = make([]int, callCount)
	)
	for _, e := range events {
		clock.set(e.at)
		now := e.at.Microseconds()
		if !e.isRefund {
			c := applyCheck(t, backend, weir.Check{Rule: rule, Cost: 1 + r.Int64N(maxCost), Mode: store.Reserve})
			if reservations[e.call], chargeIndexes[e.call] = c, len(exact.charges); c.Charged {
				exact.charges, granted.charges = append(exact.charges, charge{now, c.Cost * token}), append(granted.charges, charge{now, c.Cost * token})
			}
		} else if c := reservations[e.call]; c.Charged {
			amount := c.Cost - int64(r.Float64()*usedShare*float64(c.Cost))
			usage := applyCheck(t, backend, c.Adjustment(-amount)).Usage
			refund := granted.getUsage(now) - (usage.Used*token + usage.Extra/rule.Params.Resolution)
			if allowed := granted.refundCharge(chargeIndexes[e.call], refund, now); refund < 0 || refund > amount*token || refund != allowed {
				t.Fatalf("call %d: %d of %d were refunded, of which %d had not drained", e.call, refund, amount*token, allowed)
			}
			total, exactTotal = total+refund, exactTotal+exact.refundCharge(chargeIndexes[e.call], amount*token, now)
			if granted.getUsage(now) < exact.getUsage(now) {
				t.Fatalf("call %d: the usage is %d, below the exact %d", e.call, granted.getUsage(now), exact.getUsage(now))
			}
		}
	}
	if float64(total) < 0.95*float64(exactTotal) || total > exactTotal {
		t.Errorf("%d were refunded, expected 95%% to 100%% of %d; %d/%v, cost up to %d, load %v, overlap %v", total, exactTotal, capacity, period, maxCost, load, overlap)
	}
	return total, exactTotal
}
