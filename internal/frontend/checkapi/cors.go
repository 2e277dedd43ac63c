package checkapi

import (
	"strings"

	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/frontend/httpadapter"
	"github.com/weir/weir/internal/transport/httpheader"
)

// buildClientResponse returns the status, body and headers that the caller of /v1/check
// should send to its client: the admission's response, with CORS applied to the refusal of a
// request that has Origin.
func buildClientResponse(admission *engine.Admission) (status int, body []byte, headers httpheader.List) {
	request, ok := admission.Request().(*requestFields)
	if admission.Status == 0 || !ok || request.headers.Get("Origin") == "" {
		return admission.Status, admission.Body, admission.Headers()
	}
	corsHeaders := admission.Headers()
	response := httpadapter.LocalResponse{Status: admission.Status, Body: admission.Body, Admission: admission}
	status, body = response.ApplyCORS(httpadapter.LocalRequest{Method: strings.ToUpper(request.HTTPMethod), Header: &request.headers}, &corsHeaders)
	for _, field := range corsHeaders { // a JSON object cannot repeat a name
		if previous := headers.Get(field.Name); previous != "" {
			field.Value = previous + ", " + field.Value
		}
		headers.Set(field.Name, field.Value)
	}
	return status, body, headers
}
