package envoy

import (
	"bytes"
	"fmt"
	"log/slog"
	"strings"
	"testing"

	health "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testutil"
)

func TestEntriesAreAttributes(t *testing.T) {
	runScript(t, `
attributes: {user: {}, domain: {}}
limits:
  anonymous: {unless: {has: user}, rate: 2/h}
  api: {when: {has: user, domain: edge}, key: user, rate: 3/min}
  writes: {when: {method: POST, path: /w, host: h}, key: [headers.X-Key, query.q], rate: 1/3min}
  slots: {when: {path: /slots}, concurrent: 1}
  smooth: {when: {path: /smooth}, rate: 1/s, on_exceeded: {delay: 1s}}
`, nil, `
remote_address=192.0.2.1 generic_key=x -> OK: ok 1 of 2/HOUR in 1800s
remote_address=192.0.2.1 | user=u -> OK: ok 0 | ok 2 of 3/MINUTE in 20s
ip=192.0.2.1:80 -> OK: ok 0 of 2/HOUR in 3600s
user=u x2 -> OK: ok 0 of 3/MINUTE in 60s
user=u | user=v -> OVER: over 0 of 3/MINUTE in 20s | ok 2 of 3/MINUTE in 20s
user=u in:other -> OK: ok 0
user=v | method=POST path=/w?q=1 host=h headers.x-key=k -> OK: ok 1 of 3/MINUTE in 40s | ok 0 of 1/3MINUTE in 180s
user=v | method=POST path=/w?q=1 host=h headers.x-key=k -> OVER: ok 1 of 3/MINUTE in 40s | over 0 of 1/3MINUTE in 180s
user=w path=/slots ip=::1 -> FailedPrecondition: the limit "slots" cannot work over RLS...
user=w path=/smooth ip=::1 -> FailedPrecondition: the limit "smooth" cannot work over RLS...
user=x | user=w path=/slots ip=::1 -> FailedPrecondition...
user=w path=/slots/../api ip=::1 -> OVER: over 0 of 3/MINUTE in 20s
user=v | user=w ip=nowhere -> OVER: over 0 | over 0 (the value of the entry "ip" is not a valid ip)
user=v +0 -> OK: ok 1 of 3/MINUTE in 40s
generic_key=x -> OVER: over 0 (the request has neither a limit's key nor a client address)
remote_address=nowhere -> OVER: over 0 (the value of the entry "remote_address" is not a valid ip)
user=v @5 -> InvalidArgument: descriptor 1 overrides the limit...
`)
}

func TestLastEntryForAttributeTakesPrecedence(t *testing.T) {
	runScript(t, "attributes: {user: {}}\nlimits: {api: {key: user, rate: 9/day}}", nil, `
user=a user=b -> OK: ok 8...
user=b -> OK: ok 7...
user=b user= remote_address=192.0.2.1 ip=192.0.2.2 -> OK: ok 8...
ip=192.0.2.2 -> OK: ok 7...
ip=192.0.2.2 remote_address=192.0.2.1 -> OK: ok 8...
ip=nowhere ip=192.0.2.2 -> OK: ok 6...
ip=192.0.2.2 ip= -> OVER: over 0 (the request has neither a limit's key nor a client address)
`)
	runScript(t, "limits: {api: {key: [method, host, path, query.q, headers.K], rate: 9/day}}", nil, `
ip=::1 method=GET host=h path=/?q=1 headers.k=k -> OK: ok 8...
ip=::1 method=PUT method=GET host=x host=h path=bad path=/?q=1 headers.K=x headers.k=k -> OK: ok 7...
`)
	runScript(t, "limits: {api: {when: [{method: GET}, {host: h}, {path: /p}, {has: headers.K}], key: global, rate: 9/day}}", nil, `
method=GET method= host=h host= path=/p path= headers.K=k headers.k= -> OK: ok 0
headers.k= headers.K=k -> OK: ok 8...
`)
	runScript(t, "attributes: {remote_address: {}}\nlimits: {api: {key: remote_address, rate: 9/day}}", nil, `
remote_address=::1 ip=192.0.2.1 -> OK: ok 8...
remote_address=::1 ip=192.0.2.2 -> OK: ok 7...
`)
}

func TestGroupingDoesNotDependOnEntryCount(t *testing.T) {
	for count := 1; count <= 17; count++ {
		var otherEntries string
		for i := range count {
			otherEntries += fmt.Sprintf(" other%d=x", i)
		}
		for text, expected := range map[string]string{
			"user=a OTHERS | user=a | user=b":        "[0 1][2]",
			"user=a | OTHERS | one=1 | user=b":       "[0 1 2][3]",
			"OTHERS | user=a | other0=y | user=b":    "[0 1][2 3]",
			"user=a user=b OTHERS | user=b":          "[0 1]",
			"user=b | OTHERS user=a user=b":          "[0 1]",
			"ip=a OTHERS | remote_address=b":         "[0][1]",
			"headers.k=a OTHERS | headers.K=b":       "[0][1]",
			"OTHERS | one=1 | two=2 | two=3 | one=1": "[0 1 2 4][3]",
		} {
			var actual string
			for _, group := range groupDescriptors(nil, parseRequest(strings.Replace(text, "OTHERS", otherEntries, 1))) {
				actual += fmt.Sprint(group.descriptorIndexes)
				group.release()
			}
			if actual != expected {
				t.Errorf("%s, with %d other entries: got %s, expected %s", text, count, actual, expected)
			}
		}
	}
}

func TestDescriptorHitsAreChargedBeyondTheLimit(t *testing.T) {
	runScript(t, "attributes: {user: {}}\nlimits: {tokens: {key: user, rate: 60/min}}", nil, `
user=u x61 -> OVER: over 60...
user=u +50 -> OK: ok 10...
user=u +0 -> OK: ok 10...
user=u +40 -> OVER: over 0...
user=u +0 -> OVER: over 0 of 60/MINUTE in 30s
user=u -> OVER: over 0 of 60/MINUTE in 31s
user=u -5 -> OK: ok 0...
26s
user=u -> OK: ok 0...
`)
}

func TestRefusalCarriesHeadersAndBody(t *testing.T) {
	var log bytes.Buffer
	s := newService("limits: {api: {key: global, rate: 1/day}}", nil, weir.NewMemoryStore(weir.MemoryOptions{}))
	s.log = slog.New(slog.NewTextHandler(&log, nil))
	testutil.Must(callService(t, s, parseRequest("usr=a")))
	resp := testutil.Must(callService(t, s, parseRequest("usr=b")))
	headers := make(map[string]string)
	for _, h := range resp.ResponseHeadersToAdd {
		headers[h.Key] = h.Value
	}
	if headers["Retry-After"] == "" || headers["X-RateLimit-Remaining"] != "0" || !bytes.Contains(resp.RawBody, []byte(`"limit":"api"`)) {
		t.Errorf("headers %v and body %s, expected Retry-After, 0 remaining and the limit api", headers, resp.RawBody)
	}
	if strings.Count(log.String(), "entry=usr") != 1 {
		t.Errorf("expected one log record with entry=usr:\n%s", &log)
	}
}

func TestOversizedRequestsAreRejected(t *testing.T) {
	s := newService("{}", nil, weir.NewMemoryStore(weir.MemoryOptions{}))
	for text, expected := range map[string]string{
		strings.Repeat("|", maxDescriptors):  "InvalidArgument: the request has 1001 descriptors; the maximum is 1000",
		strings.Repeat("a=1 ", maxEntries+1): "InvalidArgument: the request has 10001 entries; the maximum is 10000",
	} {
		if actual := formatResponse(callService(t, s, parseRequest(text))); actual != expected {
			t.Errorf("got %.80s, expected %s", actual, expected)
		}
	}
}

func TestHealth(t *testing.T) {
	server := NewServer(nil, nil)
	client := health.NewHealthClient(dialServer(t, server))
	for _, expected := range []string{"SERVING", "NOT_SERVING"} {
		for _, service := range []string{"", "ratelimit"} {
			if actual := testutil.Must(client.Check(t.Context(), &health.HealthCheckRequest{Service: service})).Status; actual.String() != expected {
				t.Errorf("health status of service %q is %v, expected %s", service, actual, expected)
			}
		}
		server.StartDrain()
	}
}
