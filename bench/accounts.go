package main

import (
	"encoding/json"
	"fmt"
	"net"

	"github.com/valyala/fasthttp"

	"github.com/weir/weir"
)

// accountsPolicy has a placeholder for the service's address. The warm-up caches every
// record, and none expires during a run.
const accountsPolicy = `
attributes:
  account: {from: headers.X-API-Key, lookup_url: "http://%s/resolve", cache: 1h, on_failure: closed, show: true}
limits:
  api: {when: {has: account.id}, key: account.id, QUOTA, meter: true}
`

// weirAccounts is the proxy with a metered limit, whose key is from a lookup service.
var weirAccounts = newGatewayImplementation(listenerConfig{flag: "--listen", protocol: proxyProtocol, formatPolicy: func(h *harness, w workload) string {
	w.feature.policyTemplate = fmt.Sprintf(accountsPolicy, h.startHelper(loadCore, "accounts", "").addr)
	return w.formatPolicy()
}})

// serveAccounts returns a distinct account for every value.
func serveAccounts(l net.Listener, _ *weir.Limiter) error {
	return fasthttp.Serve(l, func(c *fasthttp.RequestCtx) {
		var query struct{ Value string }
		if err := json.Unmarshal(c.PostBody(), &query); err != nil {
			c.Error(err.Error(), fasthttp.StatusBadRequest)
			return
		}
		c.SetContentType("application/json")
		fmt.Fprintf(c, `{"id":%q,"plan":"pro","since":"2025-01-31"}`, "account-"+query.Value)
	})
}
