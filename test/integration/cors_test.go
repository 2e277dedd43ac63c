package integration

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"testing"

	"github.com/chromedp/chromedp"

	"github.com/weir/weir/internal/server"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/testprogram"
)

// The upstream sends no CORS headers, so only Weir's CORS headers make a response readable.
func TestCrossOriginPageReadsRefusal(t *testing.T) {
	program := testprogram.Find(t, "chromium", "chromium-browser", "google-chrome", "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome")
	servePage := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "<!doctype html><title>page</title>") })
	listedOrigin, unlistedOrigin := httptest.NewServer(servePage), httptest.NewServer(servePage)
	defer listedOrigin.Close()
	defer unlistedOrigin.Close()
	apiURL := "http://" + startNode(t, fmt.Sprintf(`
upstream: %[1]q
cors: {origins: [%[1]q]}
limits: {api: {key: global, rate: 1/h, on_exceeded: {headers: {X-Upgrade: pro}}}}`, listedOrigin.URL)).Addr(server.Proxy)
	sendRequest(t, "GET", apiURL, "")

	ctx, cancel := context.WithTimeout(t.Context(), 3*testutil.WaitTimeout)
	defer cancel()
	browser, closeBrowser := chromedp.NewExecAllocator(ctx, append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(program), chromedp.DisableGPU,
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true),
		chromedp.Flag("no-sandbox", os.Geteuid() == 0), // required to run Chromium as root
	)...)
	defer closeBrowser()
	tab, closeTab := chromedp.NewContext(browser)
	defer closeTab()

	const readable, blocked = "429 api 0 true true pro", "TypeError"
	for _, c := range []struct{ pageURL, options, expected string }{
		{unlistedOrigin.URL, `{}`, readable},
		{unlistedOrigin.URL, `{credentials: "include"}`, blocked},
		{unlistedOrigin.URL, `{method: "PUT"}`, blocked},
		{listedOrigin.URL, `{credentials: "include"}`, readable},
		{listedOrigin.URL, `{credentials: "include", method: "PUT", headers: {"X-Key": "a"}}`, readable},
	} {
		script := fmt.Sprintf(`fetch(%q, %s).then(async r => [r.status, (await r.json()).limit, r.headers.get("X-RateLimit-Remaining"),
			r.headers.has("RateLimit"), r.headers.has("Retry-After"), r.headers.get("X-Upgrade")].join(" "), e => e.name).then(text => window.result = text), ""`, apiURL, c.options)
		if err := chromedp.Do(tab, chromedp.Navigate(c.pageURL)); err != nil {
			t.Fatal(err)
		}
		testutil.Must(chromedp.Run(tab, chromedp.Evaluate[string](script)))
		var actual string
		testutil.WaitUntil(t, "the result of fetch", func() bool {
			actual = testutil.Must(chromedp.Run(tab, chromedp.Evaluate[string](`window.result ?? ""`)))
			return actual != ""
		})
		if actual != c.expected {
			t.Errorf("%+v: the page read %q", c, actual)
		}
	}
}
