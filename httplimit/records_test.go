package httplimit_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/accountservice"
	"github.com/weir/weir/policy"
)

func TestHandlerReceivesRequestHeaders(t *testing.T) {
	service := accountservice.Start(t, map[string]string{"key-1": `{"id": "acme"}`})
	p := testutil.Must(policy.Parse("weir.yaml", []byte(service.FormatAttributes("")+`request_headers: {x-account: "id={{account.id}}", X-Key: ""}`)))
	handler := httplimit.New(p, testutil.Must(weir.New()))(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.Header) }))
	for key, expected := range map[string]string{"key-1": "map[X-Account:[id=acme]]", "unknown": "map[]"} {
		r := httptest.NewRequest(http.MethodGet, "/", nil)
		r.Header = http.Header{"X-Key": {key}, "X-Account": {"forged"}, "X_account": {"forged"}}
		testutil.AssertEqual(t, key, recordResponse(handler, r).Body.String(), expected)
	}
}
