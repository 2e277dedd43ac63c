package engine_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/control/overrides"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/limiter/algorithm"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
	"github.com/weir/weir/store"
)

type virtualClock struct{ microseconds atomic.Int64 }

func (c *virtualClock) getTime() time.Time  { return time.UnixMicro(c.microseconds.Load()) }
func (c *virtualClock) setTime(t time.Time) { c.microseconds.Store(t.UnixMicro()) }

func parseDate(text string) time.Time { return testutil.Must(time.Parse(time.DateOnly, text)) }

// newClockedStores returns a memory store and a Redis store that use clock, by name.
func newClockedStores(t *testing.T, clock *virtualClock) map[string]weir.Store {
	redis := testutil.Must(redisstore.New(redistest.Start(t).URL(), redisstore.Options{Clock: clock.getTime, Timeout: time.Minute}))
	t.Cleanup(redis.Close)
	return map[string]weir.Store{"memory": weir.NewMemoryStore(weir.MemoryOptions{Clock: clock.getTime}), "redis": redis}
}

func newAccountInput(account, since string) policy.Input {
	return policy.Input{Request: newGetRequest("/"), Attributes: []policy.AttributeValue{{Name: "account", Value: account}, {Name: "since", Value: since}}}
}

// A periodModel finds billing periods by stepping through days and minutes.
type periodModel struct {
	anchor   time.Time // in the limit's time zone
	isYearly bool
}

// findStart returns the first instant in the given month whose wall clock has reached the anchor's.
func (m periodModel) findStart(year int, month time.Month) time.Time {
	target := time.Date(year, month, 1, m.anchor.Hour(), m.anchor.Minute(), m.anchor.Second(), 0, time.UTC)
	for target.Day() < m.anchor.Day() && target.AddDate(0, 0, 1).Month() == target.Month() {
		target = target.AddDate(0, 0, 1)
	}
	t := target.Add(-15 * time.Hour).Truncate(time.Hour)
	for _, step := range []time.Duration{15 * time.Minute, time.Minute, time.Second} {
		for {
			next := t.Add(step)
			if _, offset := next.In(m.anchor.Location()).Zone(); next.Unix()+int64(offset) >= target.Unix() {
				break
			}
			// A repeated hour may have reached the target before the clock was set back.
			if _, offset := next.Add(-time.Second).In(m.anchor.Location()).Zone(); next.Unix()-1+int64(offset) >= target.Unix() {
				break
			}
			t = next
		}
	}
	return t.Add(time.Second)
}

func (m periodModel) findPeriod(now time.Time) (start, end time.Time) {
	for i := -2; !end.After(now); i++ {
		if start = end; m.isYearly {
			end = m.findStart(now.UTC().Year()+i, m.anchor.Month())
		} else {
			end = m.findStart(now.UTC().Year(), now.UTC().Month()+time.Month(i))
		}
	}
	return start, end
}

func TestAnchoredPeriodsMatchModel(t *testing.T) {
	const quota = 3
	clock := new(virtualClock)
	stores := newClockedStores(t, clock)
	for seed, zone := range []string{"UTC", "America/New_York", "Europe/Berlin", "America/Havana", "America/Santiago", "Australia/Lord_Howe", "Pacific/Kiritimati", "Asia/Kathmandu"} {
		for _, period := range []string{"month", "year"} {
			random, location := rand.New(rand.NewPCG(uint64(seed), uint64(len(period)))), testutil.Must(time.LoadLocation(zone))
			text := fmt.Sprintf("attributes: {account:, since:}\nlimits: {a: {key: account, rate: %d/%s, timezone: %s, billing_anchor: since}}", quota, period, zone)
			engines := make(map[string]*engine.Engine)
			for name, backend := range stores {
				engines[name] = newEngine(t, text, weir.WithStore(backend))
			}
			now := parseDate("2023-01-01").AddDate(0, 0, random.IntN(2000))
			var (
				model     = periodModel{isYearly: period == "year"}
				charges   []time.Time
				expiresAt time.Time
			)
			for step := range 100 {
				if step == 0 || random.IntN(8) == 0 {
					// Half of the anchors are at the end of a month, or at a change of the zone's offset.
					switch anchor := now.Add(time.Duration(random.Int64N(1e8)-5e7) * time.Second).Truncate(time.Second).In(location); random.IntN(4) {
					case 0:
						model.anchor = time.Date(2020, []time.Month{1, 2, 12}[random.IntN(3)], 29+random.IntN(3), 0, 0, 0, 0, location)
					case 1:
						if _, transition := now.In(location).ZoneBounds(); !transition.IsZero() {
							year, month, date := transition.Date()
							anchor = time.Date(year-1, month, date, random.IntN(4), 30*random.IntN(2), 0, 0, location)
						}
						fallthrough
					default:
						model.anchor = anchor
					}
				} else {
					start, end := model.findPeriod(now)
					now = slices.MaxFunc([]time.Time{now, []time.Time{end, end.Add(-time.Microsecond), now, now.Add(time.Duration(random.Int64N(int64(end.Sub(start) / 2))))}[random.IntN(4)]}, time.Time.Compare).Truncate(time.Microsecond)
				}
				start, end := model.findPeriod(now)
				isDiscarded := len(charges) > 0 && (charges[0].Before(start) || !now.Before(expiresAt))
				if expiresAt = end; isDiscarded {
					charges = nil
				}
				isAllowed := len(charges) < quota
				if isAllowed {
					charges = append(charges, now)
				}
				clock.setTime(now)
				for name, e := range engines {
					admission := e.DecideInput(t.Context(), newAccountInput(zone, model.anchor.UTC().Format(time.RFC3339)))
					r := admission.Results[0]
					actualStart, actualEnd := algorithm.GetWindow(r.Quota.Rule, now.UnixMicro())
					actual := fmt.Sprint(r.Allowed, r.Remaining, r.ResetAfter, time.UnixMicro(actualStart).UTC(), time.UnixMicro(actualEnd).UTC())
					if expected := fmt.Sprint(isAllowed, quota-len(charges), end.Sub(now), start.UTC(), end.UTC()); actual != expected {
						t.Fatalf("%s, %s, %s, step %d, anchor %v, at %v:\ngot      %s\nexpected %s", name, zone, period, step, model.anchor, now, actual, expected)
					}
					admission.Finish()
				}
			}
		}
	}
}

const anchoredPolicy = `
attributes: {account: {show: true}, since:}
limits:
  budget: {key: account, rate: 100/%s, billing_anchor: since, cost: {reserve: 60, settle: response.headers.Cost}}
`

// describeUsage returns the remaining units of acme, and the time until they are reset.
func describeUsage(t *testing.T, e *engine.Engine, since string) string {
	admission := e.DryRun(t.Context(), newAccountInput("acme", since))
	defer admission.Finish()
	return fmt.Sprint(admission.Results[0].Remaining, " for ", admission.Results[0].ResetAfter.Hours()/24, "d")
}

func TestAnchorAppliesToReservationsOverridesAndResets(t *testing.T) {
	const since = "2020-01-20"
	clock := new(virtualClock)
	clock.setTime(parseDate("2024-01-25"))
	for name, backend := range newClockedStores(t, clock) {
		for period, dayCount := range map[string]int{"month": 26, "year": 361} {
			text := fmt.Sprintf(anchoredPolicy, period)
			e, otherNode := newEngine(t, text, weir.WithStore(backend)), newEngine(t, text, weir.WithStore(backend))
			assertUsage := func(stage string, remaining, dayCount int) {
				t.Helper()
				if actual, expected := describeUsage(t, e, since), fmt.Sprintf("%d for %dd", remaining, dayCount); actual != expected {
					t.Errorf("%s, %s, after %s: got %s, expected %s", name, period, stage, actual, expected)
				}
			}
			admission := e.DecideInput(t.Context(), newAccountInput("acme", since))
			reservation, _ := admission.Detach()
			admission.Finish()
			if err := otherNode.Settle(t.Context(), reservation, 200, new(int64(10)), nil); err != nil {
				t.Fatal(err)
			}
			// Without an anchor, a dry run reports the expiry that the settlement stored.
			if actual, expected := describeUsage(t, e, ""), fmt.Sprintf("90 for %dd", dayCount); actual != expected {
				t.Errorf("%s, %s: the settled counter has %s, expected %s", name, period, actual, expected)
			}

			explanation := e.Explain(t.Context(), newAccountInput("acme", since)).Matched[0]
			if actual, expected := explanation.Quotas[0].BillingAnchor, map[string]string{"month": "day 20", "year": "January 20"}[period]; actual != expected {
				t.Errorf("%s: the explanation has the anchor %q, expected %q", period, actual, expected)
			}
			e.SetOverrides([]overrides.Override{{Limit: "budget", Key: &explanation.Key, Rates: []string{"500/" + period}}})
			assertUsage("an override", 490, dayCount)
			if err := e.Reset(t.Context(), e.Policy().Limit("budget"), explanation.Key); err != nil {
				t.Fatal(err)
			}
			assertUsage("a reset", 500, 0)
		}
	}
}

func TestWriteBackKeepsAnchor(t *testing.T) {
	clock, server := new(virtualClock), redistest.Start(t)
	clock.setTime(parseDate("2024-01-25"))
	newNode := func() *engine.Engine {
		backend := testutil.Must(redisstore.New(server.URL(), redisstore.Options{Clock: clock.getTime, Timeout: time.Minute}))
		t.Cleanup(backend.Close)
		return newEngine(t, fmt.Sprintf(anchoredPolicy, "month"), weir.WithStore(backend))
	}
	stoppedNode := newNode()
	server.Kill()
	testutil.WaitUntil(t, "the store fails", func() bool {
		stoppedNode.DryRun(t.Context(), newAccountInput("acme", "")).Finish()
		return stoppedNode.Limiter().Degraded()
	})
	stoppedNode.DecideInput(t.Context(), newAccountInput("acme", "2020-01-20")).Finish()
	writes := stoppedNode.Limiter().Distributed().Export()

	server.Restart()
	clock.setTime(parseDate("2024-02-10"))
	newNode().Limiter().Distributed().Import(writes)
	otherNode := newNode()
	testutil.WaitUntil(t, "the saved usage is written, and expires on February 20", func() bool { return describeUsage(t, otherNode, "") == "40 for 10d" })
}

func TestMeterFollowsAnchor(t *testing.T) {
	clock := new(virtualClock)
	clock.setTime(parseDate("2024-03-05"))
	for name, backend := range newClockedStores(t, clock) {
		e := newEngine(t, `
attributes: {account: {show: true}, since:}
limits:
  calls: {key: account, rate: {by: account, acme: 9/month, default: unlimited}, billing_anchor: since, meter: true}`, weir.WithStore(backend))
		for account, since := range map[string]string{"acme": "2020-01-31", "globex": "2020-01-20"} {
			e.DecideInput(t.Context(), newAccountInput(account, since)).Finish()
		}
		var actual []string
		for _, usage := range testutil.Must(e.ListUsage(t.Context(), store.MeterQuery{Limit: "calls", At: clock.getTime().UnixMicro()})).Usage {
			actual = append(actual, fmt.Sprint(usage.Key, usage.Used, usage.PeriodStart.Format(" Jan 2"), usage.PeriodEnd.Format(" Jan 2")))
		}
		if expected := []string{"[acme] 1 Feb 29 Mar 31", "[globex] 1 Feb 20 Mar 20"}; !slices.Equal(actual, expected) {
			t.Errorf("%s: got %q, expected %q", name, actual, expected)
		}
	}
}
