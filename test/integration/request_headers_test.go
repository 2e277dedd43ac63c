package integration

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/weir/weir/internal/server"
	"github.com/weir/weir/internal/testutil"
)

func TestDocumentedProxiesCopyRequestHeaders(t *testing.T) {
	page := string(testutil.Must(os.ReadFile("../../docs/accounts.md")))
	// The documented lines are inserted before these.
	nextLines := map[string]string{"nginx": "error_page 403", "traefik": "trustForwardHeader", "caddy": "uri /v1/forward-auth"}
	for _, p := range proxies {
		t.Run(p.program, func(t *testing.T) {
			t.Parallel()
			lines := regexp.MustCompile(`(?im)^\| ` + p.program + " \\|.*\\| `(.*)` \\|$").FindStringSubmatch(page)[1]
			p.editConfig = func(config string) string {
				return strings.Replace(config, nextLines[p.program], lines+"\n        "+nextLines[p.program], 1)
			}
			app := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				fmt.Fprint(w, strings.Join(r.Header["X-Account"], ","))
			}))
			defer app.Close()
			node := startNode(t, `
attributes: {account: {from: headers.X-Key, lookup: {key-1: {id: acme}}}}
request_headers: {X-Account: "{{account.id}}"}`)
			url := p.startProxy(t, node.Addr(server.Decision), app.Listener.Addr().String())
			for key, expected := range map[string]string{"key-1": "acme", "unknown": ""} {
				actual := sendRequest(t, "GET", url, "", "X-Key", key, "X-Account", "forged")
				testutil.AssertEqual(t, "the upstream's X-Account for "+key, actual.body, expected)
				testutil.AssertEqual(t, "the client's X-Account for "+key, actual.header.Get("X-Account"), "")
			}
		})
	}
}
