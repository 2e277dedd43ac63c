package record

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/weir/weir/internal/testutil"
)

func TestFetchRecordPostsTheValue(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, hasIdempotencyKey := r.Header["Idempotency-Key"]
		testutil.AssertEqual(t, "request",
			fmt.Sprint(r.Method, " ", r.Header["Content-Type"], r.Header["Authorization"], hasIdempotencyKey, " ", string(testutil.Must(io.ReadAll(r.Body)))),
			`POST [application/json] [Bearer token] false {"value":"a\"b\n"}`)
		fmt.Fprint(w, "\ufeff", `{"id": "acme"}`)
	}))
	defer server.Close()
	service := &Service{URL: server.URL, Header: http.Header{"Authorization": {"Bearer token"}}, Timeout: testutil.WaitTimeout}
	testutil.AssertEqual(t, "id", testutil.Must(service.fetchRecord("a\"b\n")).FindField("id"), "acme")
}

func TestFetchRecordErrorsNameTheCauseAndNoSecret(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch _, _ = io.Copy(io.Discard, r.Body); r.URL.Path {
		case "/redirect":
			http.Redirect(w, r, "/miss", http.StatusTemporaryRedirect)
		case "/html":
			fmt.Fprint(w, "<p>hunter2</p>")
		case "/large":
			fmt.Fprintf(w, `{"a": %q}`, strings.Repeat("x", MaxBytes))
		case "/hang":
			<-r.Context().Done()
		case "/abort":
			panic(http.ErrAbortHandler)
		default:
			http.NotFound(w, r)
		}
	}))
	defer server.Close()
	for path, expected := range map[string]string{
		"/miss": "<nil>", "/redirect": "status 307", "/html": "not a JSON object", "/large": "larger than 64 KiB", "/hang": "lookup_timeout", "/abort": "EOF",
	} {
		service := &Service{URL: server.URL + path + "?token=hunter2", Timeout: testutil.WaitTimeout}
		if path == "/hang" {
			service.Timeout = 10 * time.Millisecond
		}
		r, err := service.fetchRecord("hunter2")
		if message := fmt.Sprint(err); r != "" || !strings.Contains(message, expected) || strings.Contains(message, "hunter2") {
			t.Errorf("%s: record %q and error %q, expected no record and %q", path, r, message, expected)
		}
	}
}
