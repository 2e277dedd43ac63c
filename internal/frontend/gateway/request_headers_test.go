package gateway

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/weir/weir/internal/testutil/accountservice"
)

func TestRequestHeadersReplaceTheClients(t *testing.T) {
	runOnTopologies(t, allTopologies, func(f *fixture) {
		f.startWithUpstream(`
access_log: true
attributes: {account: {from: headers.Authorization, lookup: {key-1: {id: acme}, key-2: {id: "a\r\nX-Admin: 1"}}}}
request_headers: {X-Account: "{{account.id}}", Authorization: Bearer sk-provider, X-Forwarded-Proto: https}
`, func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			f.assertEqual("Authorization", r.Header["Authorization"], "[Bearer sk-provider]")
			f.assertEqual("X-Forwarded-Proto", r.Header["X-Forwarded-Proto"], "[https]")
			if text := fmt.Sprint(r.Header, r.Trailer); strings.Contains(text, "forged") || strings.Contains(text, "Admin") {
				f.Errorf("the upstream received %s", text)
			}
			fmt.Fprint(w, r.Header["X-Account"])
		})
		for key, expected := range map[string]string{"key-1": "[acme]", "key-2": "[]", "unknown": "[]"} {
			req := f.newRequest("POST", "/", io.MultiReader(strings.NewReader("body")),
				"Authorization", "Bearer "+key, "X-Account", "forged", "x-account", "forged", "X_Account", "forged", "X.Account", "forged")
			if req.Trailer = (http.Header{"X-Account": {"forged"}, "X_account": {"forged"}}); !f.useHTTP2 {
				req.Header.Set("Connection", "X-Account")
			}
			res := f.sendRequest(req)
			f.assertEqual(key, res.bodyText, expected)
			f.assertEqual("the provider's key is exposed", strings.Contains(fmt.Sprint(res.Header, f.log.String(), f.accessLog.String()), "sk-provider"), false)
		}
	})
}

func TestAccountIsResolvedDuringFloodFromItsAddress(t *testing.T) {
	runOnTopologies(t, allTopologies[:1], func(f *fixture) {
		service := accountservice.Start(f, map[string]string{"key-1": `{"id": "acme"}`})
		f.startWithUpstream(service.FormatAttributes("on_failure: closed")+`request_headers: {X-Account: "{{account.id}}"}
`, func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.Header.Get("X-Account")) })
		for i := 0; f.sendRequest(f.newRequest("GET", "/", nil, "X-Key", fmt.Sprint("unknown", i))).StatusCode == http.StatusOK; i++ {
			if i == 5000 {
				f.Fatalf("%d unknown keys were not throttled", i)
			}
		}
		f.client.CloseIdleConnections()
		f.assertEqual("the account", f.sendRequest(f.newRequest("GET", "/", nil, "X-Key", "key-1")).bodyText, "acme")
	})
}
