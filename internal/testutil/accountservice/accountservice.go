// Package accountservice is a lookup_url service on loopback, for tests.
package accountservice

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
)

// A Service answers with the records that it was started with. It answers 500 for a value
// that starts with "fail", never for one that starts with "hang", and 404 for any other.
type Service struct {
	URL       string
	CallCount atomic.Int64
}

// Start serves records, which maps a value to a JSON document, until the test ends.
func Start(tb testing.TB, records map[string]string) *Service {
	s := new(Service)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.CallCount.Add(1)
		var request struct{ Value string }
		if err := json.NewDecoder(r.Body).Decode(&request); err != nil {
			tb.Errorf("the lookup request is not JSON: %v", err)
		}
		switch document, found := records[request.Value]; {
		case found:
			_, _ = io.WriteString(w, document)
		case strings.HasPrefix(request.Value, "hang"):
			<-tb.Context().Done()
		case strings.HasPrefix(request.Value, "fail"):
			w.WriteHeader(http.StatusInternalServerError)
		default:
			w.WriteHeader(http.StatusNotFound)
		}
	}))
	tb.Cleanup(server.Close)
	s.URL = server.URL
	return s
}

// FormatAttributes returns a policy's "attributes", in which account is the record of the
// header X-Key. extraFields, such as "show: true", are added to it.
func (s *Service) FormatAttributes(extraFields string) string {
	return "attributes:\n  account: {from: headers.X-Key, lookup_url: '" + s.URL + "', lookup_timeout: 1min, cache: 1h, " + extraFields + "}\n"
}
