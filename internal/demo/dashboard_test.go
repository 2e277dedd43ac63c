package demo

import (
	"net/http"
	"strconv"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/weir/weir/internal/testutil"
)

func TestDashboardDemoControls(t *testing.T) {
	t.Parallel()
	p := openDashboard(t, `/v1/reset .* 503`)
	p.runStep("traffic diagram", testTrafficDiagram)
	p.runStep("algorithm", testAlgorithmChange)
	p.runStep("outage", testStoreOutage)
	p.runStep("load", testLoadSlider)
	p.runStep("burst", testBurst)
}

func TestDashboardAdminOperations(t *testing.T) {
	t.Parallel()
	p := openDashboard(t, `/v1/overrides .* 400`)
	p.emulateMedia("prefers-reduced-motion", "reduce")
	p.runStep("override by keyboard", testKeyboardOverride)
	p.runStep("key action buttons", testKeyActionButtons)
	p.runStep("markup in a key", testKeyMarkupIsEscaped)
	p.runStep("explain and reset", testExplainAndReset)
	p.runStep("mode", testModeChange)
	p.runStep("dark theme and narrow viewport", testDarkThemeAndNarrowViewport)
}

func testTrafficDiagram(p *page) {
	const isAnimating = `document.getAnimations().some(a => a.playState === "running")`
	const isNearMidpoint = `mark => {
		const [markRect, edgeRect] = [mark, mark.parentNode].map(e => e.getBoundingClientRect())
		const progress = edgeRect.width > edgeRect.height
			? (markRect.x - edgeRect.x) / edgeRect.width
			: (markRect.y - edgeRect.y) / edgeRect.height
		return progress > 0.2 && progress < 0.7
	}`
	p.waitForText("#health", "2 nodes · store healthy")
	p.waitForScript(`!document.querySelector("#usage").checkVisibility()`) // no limit is metered
	for _, edge := range []string{"requests", "allowed", "refused", "lookups"} {
		p.waitForText("#edge-"+edge, `^[1-9][\d.]* `+edge+"/s")
		p.waitForScript(`[...document.querySelectorAll("#edge-` + edge + ` .mark-container .mark")].some(` + isNearMidpoint + ")")
	}
	p.waitForText("#chart-allowed", "^[1-9]")
	if shapeCount := evaluateScript[int](p, `new Set([...document.querySelectorAll(".mark")].map(m => getComputedStyle(m).clipPath)).size`); shapeCount != 4 {
		p.Errorf("marks have %d distinct shapes, expected 4", shapeCount)
	}
	p.waitForScript(isAnimating)
	p.emulateMedia("prefers-reduced-motion", "reduce")
	p.waitForScript("!" + isAnimating + ` && document.querySelector(".mark-container .mark")`)
	p.clickElement("#flow-pause")
	p.waitForScript(isAnimating)
	p.clickElement("#flow-pause")
	p.waitForScript("!" + isAnimating)
}

func testAlgorithmChange(p *page) {
	p.clickElement("#limit-list tr:nth-child(2) button")
	p.waitForText("#rates-title", "^api$")
	p.waitForText("#limit-rule", "50/5s on average")
	p.typeKeys("#demo-algorithm", kb.ArrowDown)
	p.waitForText("#limit-rule", "50/5s in fixed windows")
	p.waitForText("#health", "store healthy") // both gateways have reloaded the same policy
}

func testStoreOutage(p *page) {
	p.clickElement("#demo-outage")
	p.waitForText("#alert", "The store is failing")
	p.waitForText("#demo-outage-summary", `answered [1-9]\d* and [1-9]\d*; 0 failed`)
	p.waitForText("#edge-lookups", "^0 ")
	p.clickElement(`#key-list [aria-label^="Reset"]`)
	p.waitForText("#toast", "could not be stored")
	p.clickElement("#demo-outage")
	p.waitForText("#health", "2 nodes · store healthy")
}

func testLoadSlider(p *page) {
	p.typeKeys("#demo-load", kb.Home)
	p.waitForText("#edge-requests", "^0 ")
	p.typeKeys("#demo-load", kb.ArrowRight+kb.ArrowRight)
	p.waitForText("#edge-requests", "^[1-9]")
	testutil.WaitUntil(p.T, "a load of 20", func() bool {
		state, _ := callAdminAPI[stateResponse](p.runningDemo, "demo", "")
		return state.Load == 20
	})
}

func testBurst(p *page) {
	p.clickElement("#demo-burst")
	match := p.waitForText("#demo-result", `within (\S+) s\. Token bucket passed (\d+) .* Fixed window passed 20 .* counter passed (\d+) .* log passed (\d+)`)
	elapsedSeconds, _ := strconv.ParseFloat(match[1], 64)
	maxAllowed := burstLimit * (1 + (elapsedSeconds+0.05)/burstWindow.Seconds()) // includes the refill during the burst
	for _, text := range match[2:] {
		if allowedCount, _ := strconv.ParseFloat(text, 64); allowedCount < burstLimit || allowedCount > maxAllowed {
			p.Errorf("expected %d to %.1f allowed by every algorithm except the fixed window: %s", burstLimit, maxAllowed, match[0])
		}
	}
}

// waitForLimit waits until both gateways report expected as the X-RateLimit-Limit of
// customer. expected is "" for an unlimited customer.
func (p *page) waitForLimit(customer, expected string) {
	p.Helper()
	for g := range p.gatewayURLs {
		testutil.WaitUntil(p.T, "a limit of "+expected, func() bool { _, limit := p.sendRequest(g, "/api", customer); return limit == expected })
	}
}

func testKeyboardOverride(p *page) {
	const isWhyButtonFocused = `document.activeElement.ariaLabel === "Why: greedy-bot on api"`
	p.waitForText("#key-list", "greedy-bot")
	for tabCount := 0; !evaluateScript[bool](p, isWhyButtonFocused); tabCount++ {
		if tabCount == 50 {
			p.Fatal("the Why button is not focused after 50 Tab presses")
		}
		p.runActions(chromedp.KeyEvent(kb.Tab))
	}
	p.runActions(chromedp.KeyEvent(kb.Enter))
	p.waitForText("#key-summary", `api refused [1-9].*any other plan: admits 50/5s`)
	p.runActions(chromedp.KeyEvent("7/h" + kb.Enter))
	p.waitForText("#override-form .error", "no rate per h")
	p.runActions(chromedp.KeyEvent(kb.Backspace + "5s" + kb.Tab + "2h" + kb.Tab + "a launch" + kb.Enter))
	p.waitForText("#override-list", "^greedy-bot 7/5s api · ends in 2 h · a launch")
	p.waitForLimit("greedy-bot", "7")
	p.waitForScript(isWhyButtonFocused) // closing the dialog restores the focus
}

func testKeyActionButtons(p *page) {
	p.clickElement(`[aria-label="Block 1 h: greedy-bot on api"]`)
	p.waitForText("#key-list", "greedy-bot blocked")
	p.waitForLimit("greedy-bot", "0")
	p.clickElement("#toast button") // the Undo button
	p.waitForText("#override-list", "^greedy-bot 7/5s api · ends in 2 h · a launch")

	p.clickElement(`[aria-label="Allow 1 h: greedy-bot on api"]`)
	p.waitForText("#override-list", "^greedy-bot unlimited api · ends in 60 min")
	p.waitForLimit("greedy-bot", "")
	p.clickElement("#override-list button")
	p.waitForText("#override-list", "^$")
	p.waitForLimit("greedy-bot", "50")
}

func testKeyMarkupIsEscaped(p *page) {
	const key = `<img src=x onerror=alert> <b id=injected>&amp;`
	p.clickElement("#override-new")
	p.typeKeys("#override-form [name=key]", key+kb.Tab+"0"+kb.Tab+kb.Tab+key+kb.Enter)
	p.waitForText("#override-list", "^"+key+" blocked .* "+key)
	p.waitForText("#toast", "^"+key)
	p.waitForLimit(key, "0")
	p.clickElement("#keys-order [value=requests]")
	p.waitForText("#keys-expand", "^Show 1 more")
	p.typeKeys("#keys-expand", kb.Enter)
	p.clickElement(`#key-list [aria-label^="Why: <img"]`)
	p.waitForText("#key-list", key)
	p.waitForText("#key-dialog", "^"+key+".*This key has an override: blocked")
	if evaluateScript[bool](p, `document.querySelector("#injected, img[src=x]") !== null`) {
		p.Error("the key was parsed as HTML, expected a text node")
	}
	p.runActions(chromedp.KeyEvent(kb.Escape))
}

func testExplainAndReset(p *page) {
	p.clickElement("#toast .text-button")
	for range 3 {
		p.sendRequest(1, "/hello", "")
	}
	p.typeKeys("#explain-form [name=url]", kb.End+"hello"+kb.Tab+"127.0.0.1"+kb.Enter)
	p.waitForText("#explanation", `^Refused by hello with 429: it would pass in .* 3/min: 0 of 3 left.*do not apply \(6\)`)
	p.clickElement(`#explanation [aria-label^="Reset"]`)
	p.waitForText("#toast", "127.0.0.1 has its quota of hello back")
	if status, limit := p.sendRequest(1, "/hello", ""); status != http.StatusOK || limit != "3" {
		p.Errorf("after the reset, gateway 1 returned status %d and limit %q, expected 200 and 3", status, limit)
	}
	p.typeKeys("#explain-form [name=headers]", "no colon")
	p.typeKeys("#explain-form button", kb.Enter)
	p.waitForText("#explain-form .error", "header 1 needs a name")
}

func testModeChange(p *page) {
	p.typeKeys("#limit-list tr:nth-child(3) button", kb.Enter)
	p.waitForText("#limit-rule", "3/min")
	p.typeKeys("#mode-form button", kb.Enter)
	p.waitForText("#limit-list", "hello shadow")
	p.typeKeys(`[aria-label="End now: the mode on hello"]`, kb.Enter)
	p.waitForText("#limit-list", "hello enforce")
}

func testDarkThemeAndNarrowViewport(p *page) {
	const brightness = `getComputedStyle(document.body).backgroundColor.match(/\d+/)[0]`
	p.waitForScript(brightness + " > 200")
	p.emulateMedia("prefers-color-scheme", "dark")
	p.waitForScript(brightness + " < 50")
	p.runActions(chromedp.EmulateViewport(320, 640))
	p.waitForScript("innerWidth === 320 && document.documentElement.scrollWidth <= 320")
}
