package demo

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/server"
	"github.com/weir/weir/internal/testutil"
)

const meteredPolicy = `
listen: 127.0.0.1:0
admin_listen: 127.0.0.1:0
upstream: %s
attributes:
  customer: {from: headers.X-Customer, show: true}
  since: {from: customer, lookup: {acme: 2024-01-31, globex: "2024-03-10T09:30:00Z"}}
limits:
  burst: {rate: 10000/s}
  tokens:
    key: customer
    rate: {by: customer, initech: unlimited, default: 1000000/month}
    billing_anchor: since
    cost: query.cost
    meter: true
  searches: {when: {path: /search}, key: customer, rate: 5/month, meter: true}
`

// startMeteredNode runs a node with meteredPolicy, since the demo's policy meters nothing.
func startMeteredNode(t *testing.T) *runningDemo {
	backend := httptest.NewServer(http.HandlerFunc(serveSampleResponse))
	t.Cleanup(backend.Close)
	node, err := server.New(server.Options{Log: testutil.DiscardLogger, Load: func() (*compiler.File, error) {
		return compiler.Parse("weir.yaml", fmt.Appendf(nil, meteredPolicy, backend.URL))
	}})
	requireNoError(t, err)
	ctx, stop := context.WithCancel(context.Background()) // t.Context would stop the node before the browser's cleanup.
	var wg sync.WaitGroup
	wg.Go(func() {
		if err := node.Run(ctx); err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(func() { stop(); wg.Wait() })
	return &runningDemo{T: t, dashboardURL: "http://" + node.Addr(server.Admin) + "/", gatewayURLs: []string{"http://" + node.Addr(server.Proxy)}}
}

func TestDashboardUsage(t *testing.T) {
	t.Parallel()
	d := startMeteredNode(t)
	for customer, cost := range map[string]int{"acme": 1_000_000, "globex": 999_999, "initech": 12_345_678, "<img src=x>": 420_000} {
		d.sendRequest(0, fmt.Sprint("/?cost=", cost), customer)
	}
	for i := range 4 {
		d.sendRequest(0, "/search", fmt.Sprint("a-customer-with-a-name-that-is-wider-than-a-narrow-viewport-", i))
	}
	p := openPage(d, `/v1/usage.* 400`)
	p.waitForText("#usage-scope", "^8 keys")
	p.waitForText("#usage-list", `^acme 100% \w+ (28|29|30|31), \d+ until .* 1,000,000 of 1,000,000 used globex 99% \w+ 10, \d+, 09:30:00 until .* <img src=x> 42% `)
	p.clickElement("#usage-expand")
	p.waitForText("#usage-list li:last-child", "^initech unlimited .* 12,345,678 used$")
	p.runActions(chromedp.EmulateViewport(320, 640))
	p.waitForScript("innerWidth === 320 && document.documentElement.scrollWidth <= 320")

	p.typeKeys("#usage [name=limit]", kb.ArrowDown)
	p.waitForText("#usage-list", "^a-customer.* 20% .* 1 of 5 used")
	p.typeKeys("#usage [name=period]", kb.ArrowDown)
	p.waitForText("#usage-scope", "^0 keys")
	p.typeKeys("#usage [name=period]", kb.ArrowUp)
	p.typeKeys("#usage [name=limit]", kb.ArrowUp)
	p.typeKeys("#usage [name=key]", "globex")
	p.clickElement("#usage [type=submit]")
	p.waitForText("#usage-scope", "^1 key,")
	p.typeKeys("#usage [name=key]", kb.Enter+"second part")
	p.clickElement("#usage [type=submit]")
	p.waitForText("#usage .error", "^The operation failed: ")
}
