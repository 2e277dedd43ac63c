package envoy

import (
	"slices"
	"strings"
	"sync"
	"time"

	core "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/engine/render"
	"github.com/weir/weir/internal/transport/httpheader"
)

// A Reply collects the content of a RateLimitResponse. It is pooled, together with
// the messages that it builds.
type Reply struct {
	overLimit bool
	statuses  []descriptorStatus
	// Envoy sends headers and body to its client.
	headers httpheader.List
	body    []byte
	// Envoy appends requestHeaders to the upstream's request.
	requestHeaders httpheader.List

	response rls.RateLimitResponse
}

type descriptorStatus struct {
	overLimit bool
	remaining uint32
	// If limit.unit is UNKNOWN, there is no limit, and name and reset are not sent.
	limit rate
	name  string
	reset time.Duration
}

var replyPool = sync.Pool{New: func() any { return new(Reply) }}

// newReply returns an OK reply with no statuses.
func newReply() *Reply { return replyPool.Get().(*Reply) }

func (r *Reply) release() {
	r.overLimit, r.statuses, r.headers, r.body = false, r.statuses[:0], r.headers[:0], r.body[:0]
	r.requestHeaders = r.requestHeaders[:0]
	replyPool.Put(r)
}

// setAdmission replaces the reply's overall code, headers and body.
func (r *Reply) setAdmission(admission *engine.Admission) {
	r.overLimit, r.headers, r.body = admission.Status != 0, r.headers[:0], append(r.body[:0], admission.Body...)
	admission.WriteHeaders(&r.headers)
}

// addRequestHeaders adds those of the admission's request headers that have a value, unless
// an earlier admission of the call has added them.
func (r *Reply) addRequestHeaders(admission *engine.Admission) {
	for _, field := range admission.RequestHeaders() {
		if field.Value != "" && !r.requestHeaders.HasAlias(field.Name) {
			r.requestHeaders.Add(field.Name, strings.Clone(field.Value))
		}
	}
}

// setRefusal makes the reply OVER_LIMIT for a request that no limit has decided. The
// body names the HTTP status that the proxy would have sent, and the reason.
func (r *Reply) setRefusal(status int, reason string) {
	r.overLimit, r.headers, r.body = true, r.headers[:0], render.FormatErrorBody(status, reason)
	r.headers.Add("Content-Type", "application/json")
	for i := range r.statuses {
		r.statuses[i].overLimit = true
	}
}

// buildResponse returns the reply as a message, which is valid until release.
func (r *Reply) buildResponse() *rls.RateLimitResponse {
	response := &r.response
	response.OverallCode, response.RawBody = toCode(r.overLimit), r.body
	response.Statuses = resizeMessages(response.Statuses, len(r.statuses))
	for i := range r.statuses {
		r.statuses[i].fillMessage(response.Statuses[i])
	}
	if r.overLimit { // an earlier group may have been admitted
		r.requestHeaders = r.requestHeaders[:0]
	}
	response.ResponseHeadersToAdd = fillHeaderMessages(response.ResponseHeadersToAdd, r.headers)
	response.RequestHeadersToAdd = fillHeaderMessages(response.RequestHeadersToAdd, r.requestHeaders)
	return response
}

func fillHeaderMessages(messages []*core.HeaderValue, headers httpheader.List) []*core.HeaderValue {
	messages = resizeMessages(messages, len(headers))
	for i, field := range headers {
		messages[i].Key, messages[i].Value = field.Name, field.Value
	}
	return messages
}

// resizeMessages returns count messages, reusing the messages within the slice's capacity.
func resizeMessages[T any](messages []*T, count int) []*T {
	messages = slices.Grow(messages[:0], count)[:count]
	for i := range messages {
		if messages[i] == nil {
			messages[i] = new(T)
		}
	}
	return messages
}

func (st *descriptorStatus) fillMessage(message *rls.RateLimitResponse_DescriptorStatus) {
	message.Code, message.LimitRemaining = toCode(st.overLimit), st.remaining
	if st.limit.unit == rls.RateLimitResponse_RateLimit_UNKNOWN {
		message.CurrentLimit, message.DurationUntilReset = nil, nil
		return
	}
	if message.CurrentLimit == nil {
		message.CurrentLimit, message.DurationUntilReset = new(rls.RateLimitResponse_RateLimit), new(durationpb.Duration)
	}
	limit := message.CurrentLimit
	limit.Name, limit.RequestsPerUnit, limit.Unit, limit.UnitMultiplier = st.name, st.limit.requestCount, st.limit.unit, nil
	if st.limit.multiplier > 1 {
		limit.UnitMultiplier = wrapperspb.UInt32(st.limit.multiplier)
	}
	message.DurationUntilReset.Seconds = render.CeilSeconds(st.reset) // Envoy would truncate a fraction
}

func toCode(overLimit bool) rls.RateLimitResponse_Code {
	if overLimit {
		return rls.RateLimitResponse_OVER_LIMIT
	}
	return rls.RateLimitResponse_OK
}
