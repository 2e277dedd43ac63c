package envoy

import (
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	core "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/weir/weir/internal/transport/httpheader"
)

func TestBuildResponseOverwritesReusedMessages(t *testing.T) {
	const hour = rls.RateLimitResponse_RateLimit_HOUR
	reply := new(Reply)
	for size := range 3 {
		reply.statuses = slices.Repeat([]descriptorStatus{{overLimit: true, remaining: 1, limit: rate{1, hour, 2}, name: "old"}}, 3*size)
		reply.buildResponse()

		text := strings.Repeat("x", size)
		reply.overLimit, reply.statuses = true, []descriptorStatus{
			{},
			{remaining: math.MaxUint32},
			{limit: rate{0, hour, 1}},
			{overLimit: true, remaining: 300, limit: rate{math.MaxUint32, hour, 3}, name: text, reset: 3*time.Hour - time.Millisecond},
		}
		reply.headers, reply.body = httpheader.List{{Name: "Long", Value: text}, {Name: "Short", Value: "é"}}, []byte(text)
		expected := &rls.RateLimitResponse{
			OverallCode: rls.RateLimitResponse_OVER_LIMIT,
			Statuses: []*rls.RateLimitResponse_DescriptorStatus{
				{Code: rls.RateLimitResponse_OK},
				{Code: rls.RateLimitResponse_OK, LimitRemaining: math.MaxUint32},
				{Code: rls.RateLimitResponse_OK, CurrentLimit: &rls.RateLimitResponse_RateLimit{Unit: hour}, DurationUntilReset: durationpb.New(0)},
				{
					Code: rls.RateLimitResponse_OVER_LIMIT, LimitRemaining: 300, DurationUntilReset: durationpb.New(3 * time.Hour),
					CurrentLimit: &rls.RateLimitResponse_RateLimit{Name: text, RequestsPerUnit: math.MaxUint32, Unit: hour, UnitMultiplier: wrapperspb.UInt32(3)},
				},
			},
			ResponseHeadersToAdd: []*core.HeaderValue{{Key: "Long", Value: text}, {Key: "Short", Value: "é"}},
			RawBody:              []byte(text),
		}
		if actual := reply.buildResponse(); !proto.Equal(actual, expected) {
			t.Fatalf("got %v, expected %v", actual, expected)
		}
	}
}
