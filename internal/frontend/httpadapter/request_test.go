package httpadapter

import (
	"errors"
	"io"
	"log/slog"
	"math"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"testing"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/memorybudget"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/body"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/testutil"
)

func TestHandlerCanReadTheWholeBody(t *testing.T) {
	const sentBody = "12345"
	for _, c := range []struct {
		length, limit int64
		expected      string
		expectedErr   error
	}{
		{5, 5, sentBody, nil},
		{-1, 5, sentBody, nil},
		{-1, math.MaxInt64, sentBody, nil},
		{5, 4, "", policy.ErrBodyTooLarge},
		{-1, 2, "", policy.ErrBodyTooLarge},
	} {
		r := httptest.NewRequest(http.MethodPost, "/", strings.NewReader(sentBody))
		r.ContentLength = c.length
		actual, err := Request{HTTP: r}.Body(c.limit)
		if string(actual) != c.expected || !errors.Is(err, c.expectedErr) {
			t.Errorf("%+v: Body returned %q, %v", c, actual, err)
		}
		if unread, _ := io.ReadAll(r.Body); string(unread) != sentBody {
			t.Errorf("%+v: the handler read %q, expected %q", c, unread, sentBody)
		}
	}
}

// An activeHolder holds memory that is in use.
type activeHolder struct{}

func (activeHolder) IsIdle() bool    { return false }
func (activeHolder) IsRefused() bool { return false }
func (activeHolder) Evict()          {}

// fillDefaultBudget reserves the free bytes in accounts too small to be evicted for a large body.
func fillDefaultBudget(t *testing.T, client netip.Addr) (release func()) {
	t.Helper()
	budget := memorybudget.Default()
	var accounts []*memorybudget.Account
	for stats := budget.Stats(); stats.Reserved < stats.Limit; stats = budget.Stats() {
		account := budget.OpenAccount(client, activeHolder{})
		if accounts = append(accounts, account); !account.Reserve(min(stats.Limit-stats.Reserved, 512<<10)) {
			t.Fatalf("cannot fill the budget: %+v", stats)
		}
	}
	return func() {
		for _, account := range accounts {
			account.Close()
		}
	}
}

func TestEvictionInterruptsABlockedRead(t *testing.T) {
	readErr := make(chan error, 1)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, err := Request{HTTP: r, Writer: w}.Body(64 << 20)
		readErr <- err
	}))
	defer server.Close()
	conn, err := net.Dial("tcp", server.Listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	_, _ = io.WriteString(conn, "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 4194304\r\n\r\n"+strings.Repeat("x", 3<<20))
	budget, client := memorybudget.Default(), netip.MustParseAddr("127.0.0.1")
	testutil.WaitUntil(t, "the buffer has its final size", func() bool { return budget.Stats().Reserved == 4<<20+1 })
	defer fillDefaultBudget(t, client)()

	reservation := memorybudget.Reservation{Client: client}
	defer reservation.Release()
	if !reservation.Grow(1 << 20) {
		t.Fatal("a smaller body could not evict the upload")
	}
	if err := <-readErr; !errors.Is(err, body.ErrMemoryBudgetExceeded) {
		t.Errorf("the read returned %v, expected ErrMemoryBudgetExceeded", err)
	}
}

func TestLargeBodiesShareAMemoryBudget(t *testing.T) {
	p, err := compiler.Parse("weir.yaml", []byte(`limits:
  enforced: {when: {path: /enforced}, key: body.user, rate: 9/h}
  shadow: {when: {path: /shadow}, key: body.user, rate: 9/h, mode: shadow}`))
	limiter, limiterErr := weir.New()
	if err = errors.Join(err, limiterErr); err != nil {
		t.Fatal(err)
	}
	e := engine.New(p.Policy, limiter, slog.New(slog.DiscardHandler))
	assertOutcome := func(target string, size int, expected engine.Outcome) {
		t.Helper()
		sentBody := `{"user":"` + strings.Repeat("x", size) + `"}`
		r := httptest.NewRequest(http.MethodPost, target, strings.NewReader(sentBody))
		admission := e.Decide(t.Context(), Request{HTTP: r})
		defer admission.Finish()
		if admission.Outcome() != expected || expected == engine.Overloaded && (admission.Status != http.StatusServiceUnavailable || admission.RetryAfter == 0) {
			t.Errorf("%d bytes to %s: %v with status %d, expected %v", size, target, admission.Outcome(), admission.Status, expected)
		}
		if unread, _ := io.ReadAll(r.Body); string(unread) != sentBody {
			t.Errorf("%d bytes to %s: the handler read %d bytes, expected %d", size, target, len(unread), len(sentBody))
		}
	}

	release := fillDefaultBudget(t, netip.MustParseAddr("192.0.2.1")) // httptest's RemoteAddr
	assertOutcome("/enforced", 60<<10, engine.Allowed)
	assertOutcome("/enforced", 1<<20, engine.Overloaded)
	assertOutcome("/shadow", 1<<20, engine.Allowed)
	release()
	assertOutcome("/enforced", 1<<20, engine.Allowed)
}

func TestRequestPreservesRawTarget(t *testing.T) {
	for target, expected := range map[string]string{
		"/a%2Fb//%6c?x=%zz": "example.com /a%2Fb//%6c x=%zz",
		"http://other?q":    "other / q",
	} {
		r := Request{HTTP: httptest.NewRequest(http.MethodGet, target, nil)}
		if actual := strings.Join(append(r.AppendHeader(nil, "Host"), r.Path(), r.Query()), " "); actual != expected {
			t.Errorf("%s: got %q, expected %q", target, actual, expected)
		}
	}
}

func TestIsGRPC(t *testing.T) {
	for contentType, expected := range map[string]bool{
		"application/grpc": true, "application/grpc+proto": true, "application/grpc-web": false, "application/json": false,
	} {
		r := LocalRequest{IsHTTP2: true, Header: http.Header{"Content-Type": {contentType}}}
		if actual := r.IsGRPC(); actual != expected {
			t.Errorf("IsGRPC(%s) = %v, expected %v", contentType, actual, expected)
		}
	}
}
