package httpadapter

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/testutil"
)

func TestFormatDoesNotAllocateWithoutOrigin(t *testing.T) {
	file := testutil.Must(compiler.Parse("weir.yaml", []byte("{cors: {origins: 'https://app.example'}, limits: {api: {rate: 0}}}")))
	request := httptest.NewRequest(http.MethodGet, "/?page=2", nil)
	admission := engine.New(file.Policy, testutil.Must(weir.New()), testutil.DiscardLogger).Decide(t.Context(), Request{HTTP: request})
	defer admission.Finish()
	header, status := make(http.Header), 0
	admission.WriteHeaders(header)
	allocations := testing.AllocsPerRun(10, func() {
		status, _ = LocalResponse{Status: admission.Status, Body: admission.Body, Admission: admission}.Format(NewLocalRequest(request), header)
	})
	if allocations != 0 || status != http.StatusTooManyRequests {
		t.Errorf("status %d with %v allocations, expected 429 with 0", status, allocations)
	}
}
