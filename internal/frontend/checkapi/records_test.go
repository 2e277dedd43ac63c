package checkapi

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/accountservice"
)

func startAccountNode(t *testing.T) (*testNode, *accountservice.Service) {
	service := accountservice.Start(t, map[string]string{"key-1": `{"id": "acme"}`})
	return startNode(t, service.FormatAttributes("on_failure: closed")+`  user: {}
request_headers: {X-Account: "{{account.id}}", X-Provider-Key: sk-provider}
limits: {api: {when: {has: account}, key: account.id, rate: 1/h}}
`, new(fakeClock).newStore()), service
}

func TestCheckReturnsRequestHeadersOnlyIfAllowed(t *testing.T) {
	n, _ := startAccountNode(t)
	n.assertFields("/v1/check", `{"attributes": {"account": "key-1"}, "dry_run": true}`, "allowed", "true", "request_headers", "")
	n.assertFields("/v1/check", `{"request": {"headers": {"x-key": "key-1"}}}`, "request_headers.X-Account", "acme", "request_headers.X-Provider-Key", "sk-provider")
	n.assertFields("/v1/check", `{"attributes": {"account": {"id": "acme"}}}`, "allowed", "false", "request_headers", "")
	n.assertFields("/v1/check", `{"attributes": {"account.id": "other"}}`, "request_headers.X-Account", "other")
	n.assertFields("/v1/check", `{"attributes": {"user": {"id": 1}}}`, "reason", "attributes.user must be a string")
	n.assertFields("/v1/check", `[{"attributes": {"account": "fail"}}, {"attributes": {"account": "unknown"}}]`, "0.status", "503", "1.allowed", "true")
}

func TestBatchLooksUpRecordsConcurrently(t *testing.T) {
	n, service := startAccountNode(t)
	body := `[{"attributes": {"account": "hang-1"}}, {"attributes": {"account": "hang-2"}}, {"attributes": {"account": "hang-3"}}]`
	go func() {
		if res, err := n.client.Post("http://"+n.addr+"/v1/check", "application/json", strings.NewReader(body)); err == nil {
			res.Body.Close()
		}
	}()
	testutil.WaitUntil(t, "three concurrent calls", func() bool { return service.CallCount.Load() == 3 })
	n.assertFields("/v1/check", `{"attributes": {"account": "key-1"}}`, "request_headers.X-Account", "acme")
}

func TestForwardAuthReturnsRequestHeadersOnlyIfAllowed(t *testing.T) {
	n, _ := startAccountNode(t)
	for _, test := range [][2]string{{"key-1", `200 ["acme"] ["sk-provider"]`}, {"key-1", "429 [] []"}, {"unknown", `200 [""] ["sk-provider"]`}, {"fail", "503 [] []"}} {
		res := n.sendRequest(http.MethodGet, "/v1/forward-auth", "", "X-Key", test[0], "X-Account", "forged", "X-Forwarded-For", "192.0.2.1")
		testutil.AssertEqual(t, test[0], fmt.Sprintf("%d %q %q", res.status, res.header["X-Account"], res.header["X-Provider-Key"]), test[1])
	}
}
