package demo

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/chromedp"

	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/testprogram"
)

// A page is the dashboard of a running demo, open in headless Chromium.
type page struct {
	*runningDemo
	tab context.Context
}

// openDashboard starts a demo and opens its dashboard. It fails the test on any console
// message that does not match expectedConsolePattern, and on any request to another
// origin.
func openDashboard(t *testing.T, expectedConsolePattern string) *page {
	return openPage(startDemo(t, ""), expectedConsolePattern)
}

// openPage is openDashboard for a running node, of which it needs only dashboardURL.
func openPage(d *runningDemo, expectedConsolePattern string) *page {
	t := d.T
	program := testprogram.Find(t, "chromium", "chromium-browser", "google-chrome", "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome")
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(program), chromedp.DisableGPU, chromedp.WindowSize(1280, 900),
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true),
		chromedp.Flag("no-sandbox", os.Geteuid() == 0), // required to run Chromium as root
	)
	// Cleanups run in reverse order, so the browser closes before the demo stops and none of
	// its requests fails.
	timeoutCtx, cancel := context.WithTimeout(context.Background(), 3*testutil.WaitTimeout)
	browser, closeBrowser := chromedp.NewExecAllocator(timeoutCtx, options...)
	tab, closeTab := chromedp.NewContext(browser)
	var watchers sync.WaitGroup
	t.Cleanup(func() { closeTab(); closeBrowser(); cancel(); watchers.Wait() })

	p := &page{d, tab}
	p.runActions()
	messages, requests := chromedp.Console(tab), chromedp.Events(tab, network.RequestWillBeSent)
	watchers.Go(func() {
		for message, err := range messages {
			if err == nil && !regexp.MustCompile(expectedConsolePattern).MatchString(message.URL+" "+message.Text) {
				t.Errorf("unexpected console message %v from %s", message, message.URL)
			}
		}
	})
	watchers.Go(func() {
		requestCount := 0
		for event, err := range requests {
			if err != nil {
				break
			}
			if requestCount++; !strings.HasPrefix(event.Request.URL, d.dashboardURL) {
				t.Errorf("the page requested %s, expected only same-origin requests", event.Request.URL)
			}
		}
		if requestCount == 0 {
			t.Error("no network request was captured, expected at least one")
		}
	})
	p.runActions(chromedp.Navigate(d.dashboardURL))
	return p
}

// runStep runs testStep as a subtest. Later steps depend on its effects, so a failure
// stops the parent test.
func (p *page) runStep(name string, testStep func(*page)) {
	parent := p.T
	defer func() { p.T = parent }()
	if !parent.Run(name, func(t *testing.T) { p.T = t; testStep(p) }) {
		parent.FailNow()
	}
}

func (p *page) runActions(actions ...chromedp.Action[chromedp.Void]) {
	p.Helper()
	requireNoError(p.T, chromedp.Do(p.tab, actions...))
}

func (p *page) clickElement(selector string) {
	p.Helper()
	// Center the element, so that the toast cannot cover it.
	p.runActions(chromedp.WaitReady(chromedp.CSS(selector)))
	evaluateScript[any](p, fmt.Sprintf(`document.querySelector(%q).scrollIntoView({block: "center"}), 0`, selector))
	p.runActions(chromedp.Click(chromedp.CSS(selector)))
}

// typeKeys focuses the element that selector matches, and sends keys to it.
func (p *page) typeKeys(selector, keys string) {
	p.Helper()
	p.runActions(chromedp.Focus(chromedp.CSS(selector)), chromedp.KeyEvent(keys))
}

func (p *page) emulateMedia(feature, value string) {
	p.Helper()
	params := emulation.SetEmulatedMediaParams{Features: []*emulation.MediaFeature{{Name: feature, Value: value}}}
	_, err := chromedp.Call(p.tab, emulation.SetEmulatedMedia, params)
	requireNoError(p.T, err)
}

func evaluateScript[T any](p *page, script string) T {
	p.Helper()
	value, err := chromedp.Run(p.tab, chromedp.Evaluate[T](script))
	requireNoError(p.T, err)
	return value
}

func (p *page) waitForScript(script string) {
	p.Helper()
	testutil.WaitUntil(p.T, script, func() bool { return evaluateScript[bool](p, "Boolean("+script+")") })
}

// waitForText waits until the visible text of selector, with whitespace collapsed, matches
// pattern. It returns the submatches.
func (p *page) waitForText(selector, pattern string) (match []string) {
	p.Helper()
	script := fmt.Sprintf(`[document.querySelector(%q)].map(e => e?.checkVisibility() ? e.innerText : "")[0]`, selector)
	testutil.WaitUntilSuccess(p.T, "the text of "+selector, func() error {
		text := strings.Join(strings.Fields(evaluateScript[string](p, script)), " ")
		if match = regexp.MustCompile(pattern).FindStringSubmatch(text); match == nil {
			return fmt.Errorf("text is %q, expected a match of %s", text, pattern)
		}
		return nil
	})
	return match
}
