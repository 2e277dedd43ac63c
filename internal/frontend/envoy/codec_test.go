package envoy

import (
	"bytes"
	"context"
	"strings"
	"testing"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/testutil"
)

// callWithLatin1 sends the request with each "~" replaced by the byte 0xE9, which
// proto.Marshal rejects as invalid UTF-8.
func callWithLatin1(t *testing.T, s *Service, text string) string {
	var req emptypb.Empty
	req.ProtoReflect().SetUnknown(bytes.ReplaceAll(testutil.Must(proto.Marshal(parseRequest(text))), []byte("~"), []byte{0xE9}))
	var resp rls.RateLimitResponse
	err := dialServer(t, NewServer(s.ShouldRateLimit, nil)).Invoke(t.Context(), rls.RateLimitService_ShouldRateLimit_FullMethodName, &req, &resp)
	return formatResponse(&resp, err)
}

const descriptorRules = "{domain: edge, descriptors: [{key: user, rate_limit: {unit: year, requests_per_unit: 3}}]}"

func TestEntryValueMayBeInvalidUTF8(t *testing.T) {
	for _, c := range []*Config{nil, loadConfig(t, config.Envoy{}, descriptorRules)} {
		s := newService("attributes: {user: {}}\nlimits: {api: {key: user, rate: 3/365d}}", c, weir.NewMemoryStore(weir.MemoryOptions{}))
		for _, step := range []struct{ request, expected string }{
			{"user=zo~ x2", "OK: ok 1 of"}, {"user=zo~ +1", "OK: ok 0 of"}, {"user=zo~", "OVER: over 0 of"}, {"user=zo~~", "OK: ok 2 of"},
		} {
			if actual := callWithLatin1(t, s, step.request); !strings.HasPrefix(actual, step.expected) {
				t.Errorf("%s: got %s, expected %s", step.request, actual, step.expected)
			}
		}
	}
}

func TestInvalidClientInputIsOverLimit(t *testing.T) {
	runScript(t, `
attributes: {tokens: {}}
limits:
  address: {rate: 1/day}
  keys: {key: query.key, rate: 9/day, cost: tokens}
`, nil, `
ip=::1 path=/?key=a tokens=1 -> OK...
ip=::1 path=/?key=a&key=b tokens=1 -> OVER: over 0 (query.key ...
ip=::1 path=/?key=a tokens=many -> OVER: over 0 ...
ip=::1 path=example.com:443 -> OVER: over 0 (the value of the entry "path" is not a valid path)
ip=::1 path=/?`+strings.Repeat("x", maxMessageSize)+` -> OVER:  (the request's descriptors are larger than 1 MiB)
`)
}

type overloadedStore struct{ weir.Store }

func (overloadedStore) Decide(context.Context, []weir.Check) error { return weir.ErrOverloaded }

func TestOverloadIsOverLimit(t *testing.T) {
	const expected = "OVER: over 0 (the rate limiter is overloaded)"
	for _, c := range []*Config{nil, loadConfig(t, config.Envoy{}, descriptorRules)} {
		s := newService("limits: {api: {key: global, rate: 9/day}}", c, overloadedStore{weir.NewMemoryStore(weir.MemoryOptions{})})
		if actual := formatResponse(callService(t, s, parseRequest("user=a"))); actual != expected {
			t.Errorf("got %s, expected %s", actual, expected)
		}
	}
}

func TestUnmarshalWithoutUTF8CheckMatchesProtobuf(t *testing.T) {
	expected := parseRequest("a=1 b= x7 @3/MINUTE | c=3 -2 | | +0")
	encoded := testutil.Must(proto.Marshal(expected))
	var actual rls.RateLimitRequest
	if err := unmarshalWithoutUTF8Check(encoded, actual.ProtoReflect()); err != nil || !proto.Equal(&actual, expected) {
		t.Errorf("got %v, %v; expected %v", &actual, err, expected)
	}
	if unmarshalWithoutUTF8Check(encoded[:len(encoded)-1], actual.ProtoReflect()) == nil {
		t.Error("decoding a truncated message succeeded, expected an error")
	}
}
