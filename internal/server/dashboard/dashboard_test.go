package dashboard_test

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/weir/weir/internal/server/admin"
)

func TestFilesRequireTokenAndSetContentSecurityPolicy(t *testing.T) {
	handler := admin.New(admin.Options{Metrics: admin.NewMetrics("v1"), Token: "secret"})
	getPath := func(path, password string) *httptest.ResponseRecorder {
		request, response := httptest.NewRequest(http.MethodGet, path, nil), httptest.NewRecorder()
		request.SetBasicAuth("anyone", password)
		handler.ServeHTTP(response, request)
		return response
	}
	for path, expectedType := range map[string]string{
		"/": "text/html", "/static/main.js": "javascript", "/static/base.css": "text/css", "/static/uplot/LICENSE": "text/plain",
	} {
		if response := getPath(path, "wrong"); response.Code != http.StatusUnauthorized {
			t.Errorf("%s with an invalid token: status %d, expected 401", path, response.Code)
		}
		response := getPath(path, "secret")
		policy := response.Header().Get("Content-Security-Policy")
		if response.Code != http.StatusOK || !strings.Contains(response.Header().Get("Content-Type"), expectedType) ||
			!strings.HasPrefix(policy, "default-src 'none'") || strings.Contains(policy, "unsafe") {
			t.Errorf("%s: status %d and headers %v, expected 200, type %s and a strict CSP", path, response.Code, response.Header(), expectedType)
		}
	}
	for _, path := range []string{"/static/", "/static/absent.js", "/package.json", "/v1/demo"} {
		if response := getPath(path, "secret"); response.Code != http.StatusNotFound {
			t.Errorf("%s: status %d, expected 404", path, response.Code)
		}
	}
}
