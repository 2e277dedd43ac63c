package admin

import (
	"encoding/base64"
	"net/http"
	"net/http/httptest"
	"testing"
)

func TestRequireAuthorization(t *testing.T) {
	const local, remote = "127.0.0.1:9", "192.0.2.1:9"
	basicAuth := "Basic " + base64.StdEncoding.EncodeToString([]byte("anyone:token"))
	for name, c := range map[string]struct {
		token, peer, host string
		header            []string
		expectedStatus    int
	}{
		"local":                       {"", local, "localhost:8089", nil, 200},
		"local, over IPv6":            {"", "[::1]:9", "[::1]", nil, 200},
		"same origin":                 {"", local, "127.0.0.1:8089", []string{"Origin", "http://127.0.0.1:8089", "Sec-Fetch-Site", "same-origin"}, 200},
		"remote":                      {"", remote, "localhost", nil, 403},
		"DNS rebinding":               {"", local, "evil.example:8089", nil, 403},
		"origin with another port":    {"", local, "localhost:8089", []string{"Origin", "http://localhost:3000"}, 403},
		"null origin":                 {"", local, "localhost:8089", []string{"Origin", "null"}, 403},
		"cross-site subresource":      {"", local, "localhost:8089", []string{"Sec-Fetch-Site", "cross-site"}, 403},
		"forwarded by a local proxy":  {"", local, "localhost", []string{"X-Forwarded-For", "192.0.2.1"}, 403},
		"bearer token":                {"token", remote, "weir.example", []string{"Authorization", "bearer token"}, 200},
		"Basic password":              {"token", remote, "weir.example", []string{"Authorization", basicAuth}, 200},
		"cross-origin Basic password": {"token", remote, "weir.example", []string{"Authorization", basicAuth, "Origin", "https://evil.example"}, 403},
		"incorrect token":             {"token", remote, "weir.example", []string{"Authorization", "Bearer token2"}, 401},
		"local, without the token":    {"token", local, "localhost", nil, 401},
	} {
		r, w := httptest.NewRequest(http.MethodPost, "/v1/reset", nil), httptest.NewRecorder()
		r.RemoteAddr, r.Host = c.peer, c.host
		for i := 0; i < len(c.header); i += 2 {
			r.Header.Set(c.header[i], c.header[i+1])
		}
		requireAuthorization(c.token, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})).ServeHTTP(w, r)
		if w.Code != c.expectedStatus {
			t.Errorf("%s: status %d, expected %d", name, w.Code, c.expectedStatus)
		}
	}
}
