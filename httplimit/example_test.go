package httplimit_test

import (
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/httplimit"
	"github.com/weir/weir/policy"
)

func writeHello(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "hello") }

func ExamplePerClient() {
	limit, err := httplimit.PerClient(weir.TokenBucket(2, time.Hour))
	if err != nil {
		log.Fatal(err)
	}
	handler := limit(http.HandlerFunc(writeHello))

	for range 3 {
		w := httptest.NewRecorder()
		handler.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
		fmt.Println(w.Code, "remaining:", w.Header().Get("X-RateLimit-Remaining"))
	}
	// Output:
	// 200 remaining: 1
	// 200 remaining: 0
	// 429 remaining: 0
}

func ExampleNew() {
	p, err := policy.Parse("weir.yaml", []byte(`
limits:
  orders:
    when: {method: POST, path: /orders}
    key: headers.X-API-Key
    rate: 1/h
`))
	if err != nil {
		log.Fatal(err)
	}
	lim, err := weir.New() // add weir.WithStore to share counters across processes
	if err != nil {
		log.Fatal(err)
	}
	handler := httplimit.New(p, lim)(http.HandlerFunc(writeHello))

	for _, key := range []string{"alice", "alice", "bob"} {
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/orders", nil)
		r.Header.Set("X-API-Key", key)
		handler.ServeHTTP(w, r)
		fmt.Println(key, w.Code)
	}
	// Output:
	// alice 200
	// alice 429
	// bob 200
}

func ExamplePerKey() {
	getTenant := func(r *http.Request) string { return r.URL.Query().Get("tenant") }
	limit, err := httplimit.PerKey(getTenant, weir.TokenBucket(1, time.Hour))
	if err != nil {
		log.Fatal(err)
	}
	handler := limit(http.HandlerFunc(writeHello))

	for _, target := range []string{"/?tenant=a", "/?tenant=a", "/?tenant=b", "/"} {
		w := httptest.NewRecorder()
		handler.ServeHTTP(w, httptest.NewRequest(http.MethodGet, target, nil))
		fmt.Println(target, w.Code)
	}
	// Output:
	// /?tenant=a 200
	// /?tenant=a 429
	// /?tenant=b 200
	// / 200
}

func ExampleTransport() {
	limit, err := httplimit.PerClient(weir.TokenBucket(2, time.Second))
	if err != nil {
		log.Fatal(err)
	}
	server := httptest.NewServer(limit(http.HandlerFunc(writeHello)))
	defer server.Close()

	// A POST is not retried, so the third request succeeds only because the transport delays it.
	client := &http.Client{Transport: &httplimit.Transport{}}
	for range 3 {
		resp, err := client.Post(server.URL, "text/plain", nil)
		if err != nil {
			fmt.Println(err)
			return
		}
		resp.Body.Close()
		fmt.Println(resp.Status)
	}
	// Output:
	// 200 OK
	// 200 OK
	// 200 OK
}
