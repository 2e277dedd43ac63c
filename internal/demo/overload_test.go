package demo

import (
	"fmt"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/weir/weir/internal/testutil"
)

// waitForGoodput waits for a second in which isExpected accepts the clients' successes and
// timeouts, both as fractions of the backend's capacity.
func (d *runningDemo) waitForGoodput(description string, isExpected func(goodput, timeouts float64) bool) {
	d.Helper()
	previous, _ := callAdminAPI[stateResponse](d, "demo", "")
	testutil.WaitUntilSuccess(d.T, description, func() error {
		time.Sleep(time.Second) // the measurement window
		state, _ := callAdminAPI[stateResponse](d, "demo", "")
		capacity := state.Capacity * state.Time.Sub(previous.Time).Seconds()
		goodput, timeouts := float64(state.SuccessCount-previous.SuccessCount)/capacity, float64(state.TimeoutCount-previous.TimeoutCount)/capacity
		if previous = state; !isExpected(goodput, timeouts) {
			return fmt.Errorf("goodput is %.2f and timeouts are %.2f of the capacity", goodput, timeouts)
		}
		return nil
	})
}

func TestGoodputCollapsesWithoutProtectionAndRecoversWithIt(t *testing.T) {
	t.Parallel()
	d := startDemo(t, "")
	d.waitForGoodput("a healthy backend", func(goodput, timeouts float64) bool { return goodput > 0 && timeouts == 0 })
	callAdminAPI[any](d, "demo", `{"service_ms": 240}`)
	d.waitForGoodput("the collapse", func(goodput, timeouts float64) bool { return goodput == 0 && timeouts > 1 })
	callAdminAPI[any](d, "mode", `{"limit": "backend", "mode": "enforce"}`)
	d.waitForGoodput("the recovery", func(goodput, timeouts float64) bool { return goodput >= 0.8 && timeouts == 0 })
}

func TestDashboardOverload(t *testing.T) {
	t.Parallel()
	p := openDashboard(t, `^$`)
	p.waitForText("#queue-list", `^backend shadow Limit Maximum no overload found In flight \d+ now Backend latency \d+ ms`)
	p.waitForText("#demo-goodput", `^[1-9]`)

	p.typeKeys("#demo-service", kb.End)
	p.waitForText("#demo-capacity", "^20$")
	p.waitForText("#demo-timeouts", `^[1-9]`)
	p.waitForText("#queue-list", `Over the limit [1-9][\d.]*/s`)

	p.clickElement("#demo-protection")
	p.waitForText("#demo-protection-summary", "^On")
	p.waitForText("#queue-list", `^backend enforce Limit \d{1,2} sum of 2 controllers .* Queue wait \d+ ms .* Shed [1-9][\d.]*/s .* low$`)
	p.waitForText("#shed-list", `greedy-bot backend [1-9]\d* shed`)
	if evaluateScript[bool](p, `document.querySelector("#shed-list button") !== null`) {
		p.Error("a shed key has a button, expected none, since actions apply to the limit's key")
	}
	p.runActions(chromedp.EmulateViewport(320, 640))
	p.waitForScript("innerWidth === 320 && document.documentElement.scrollWidth <= 320")

	p.typeKeys("#demo-protection", kb.Enter)
	p.waitForText("#queue-list", "^backend shadow")
}
