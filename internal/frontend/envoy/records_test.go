package envoy

import (
	"testing"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/accountservice"
)

func TestRequestHeadersAreAddedOnlyIfAllowed(t *testing.T) {
	service := accountservice.Start(t, map[string]string{"key-1": `{"id": "acme"}`, "key-2": `{"id": "globex"}`})
	s := newService(service.FormatAttributes("on_failure: closed")+`
request_headers: {X-Account: "{{account.id}}", X-Provider-Key: sk-provider}
limits: {api: {when: {has: account}, key: account.id, rate: 1/h}}
`, nil, weir.NewMemoryStore(weir.MemoryOptions{}))
	for _, test := range [][2]string{
		{"headers.x-key=key-1", "OK X-Account=acme X-Provider-Key=sk-provider"},
		{"account=key-2 | account=key-1", "OVER_LIMIT"},
		{`account={"id":"forged"}`, "OK X-Provider-Key=sk-provider"},
		{"account=fail", "OVER_LIMIT"}, // Envoy would admit the request after a gRPC error
	} {
		response := testutil.Must(callService(t, s, parseRequest(test[0])))
		actual := response.OverallCode.String()
		for _, header := range response.RequestHeadersToAdd {
			actual += " " + header.Key + "=" + header.Value
		}
		testutil.AssertEqual(t, test[0], actual, test[1])
	}
}
