package envoy

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"net/http"
	"net/textproto"
	"slices"
	"strings"
	"time"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/limiter/algorithm"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/transport/netaddr"
)

// This file decides requests by a Weir policy, for which descriptor entries are attributes.

// FrontEnd lists the capabilities that RLS lacks. It cannot delay a request, because
// Envoy's default timeout is 20 ms.
var FrontEnd = policy.FrontEnd{Name: "RLS", Unsupported: policy.CapabilityBody | policy.CapabilityResponse | policy.CapabilityDelay, FailsOpen: true}

func (s *Service) decideByPolicy(ctx context.Context, req *rls.RateLimitRequest, reply *Reply) error {
	for i, d := range req.Descriptors {
		if d.GetLimit() != nil {
			return status.Errorf(codes.InvalidArgument, "descriptor %d overrides the limit, which needs --envoy-config; in a policy, use \"rate: {from: ATTRIBUTE}\"", i+1)
		}
	}
	groups := groupDescriptors(make([]*descriptorGroup, 0, 2), req)
	defer func() {
		for _, group := range groups {
			group.release()
		}
	}()
	for _, group := range groups {
		if err := s.readEntries(group, req); err != nil {
			return err
		}
		if len(groups) == 1 {
			break
		}
		if requestErr := s.engine.ValidateInput(group.toInput()); requestErr != nil { // validate every group before charging any
			return requestErr
		}
	}
	var unsupportedReason string
	for _, group := range groups {
		if err := s.decideGroup(ctx, group, req, reply, &unsupportedReason); err != nil {
			return err
		}
	}
	if unsupportedReason != "" && !reply.overLimit {
		return status.Error(codes.FailedPrecondition, unsupportedReason)
	}
	return nil
}

// newAdmissionError returns the error for an admission that no limit decided. Only a failing
// store is a gRPC error, so that Envoy's failure_mode_deny determines the outcome.
func newAdmissionError(admission *engine.Admission) error {
	if outcome := admission.Outcome(); outcome == engine.Unavailable && !admission.IsLookupUnavailable() || outcome == engine.Abandoned {
		return status.Error(codes.Unavailable, admission.Reason)
	}
	return &policy.RequestError{Status: admission.Status, Message: admission.Reason}
}

// decideGroup decides group and updates reply. If RLS does not support a matching limit and
// *unsupportedReason is empty, it sets *unsupportedReason.
func (s *Service) decideGroup(ctx context.Context, group *descriptorGroup, req *rls.RateLimitRequest, reply *Reply, unsupportedReason *string) error {
	decideInput := s.engine.DecideInput
	if group.hasDescriptorCost || group.cost < 0 {
		decideInput = s.engine.RecordUsage
	}
	admission := decideInput(engine.WithoutCancelIfActive(ctx), group.toInput())
	defer admission.Finish()
	if admission.Status != 0 && admission.Outcome() != engine.Refused {
		return newAdmissionError(admission)
	}
	*unsupportedReason = cmp.Or(*unsupportedReason, admission.Unsupported())
	group.setStatuses(admission, req, reply)
	reply.addRequestHeaders(admission)
	// The client receives the headers of the first refusal, or else of the first group with limits.
	if !reply.overLimit && (admission.Status != 0 || len(reply.headers) == 0) {
		reply.setAdmission(admission)
	}
	return nil
}

// getAttributeName returns the attribute that an entry's key refers to.
func getAttributeName(key string) string {
	if name, isHeader := strings.CutPrefix(key, "headers."); isHeader {
		if canonical := textproto.CanonicalMIMEHeaderKey(name); canonical != name {
			return "headers." + canonical
		}
	} else if key == "remote_address" {
		return "ip"
	}
	return key
}

// readEntries converts the group's entries to a request and its attributes.
func (s *Service) readEntries(group *descriptorGroup, req *rls.RateLimitRequest) error {
	p := s.engine.Policy()
	if p.HasAttribute("domain") {
		group.attributes = append(group.attributes, policy.AttributeValue{Name: "domain", Value: req.Domain})
	}
	for _, d := range group.descriptorIndexes {
		for _, e := range req.Descriptors[d].GetEntries() {
			if p.HasAttribute(e.GetKey()) {
				group.attributes = append(group.attributes, policy.AttributeValue{Name: e.GetKey(), Value: e.GetValue()})
			}
		}
	}
	for _, e := range group.entries {
		key, value, valid := e.GetKey(), e.GetValue(), true
		switch name := getAttributeName(key); {
		case value == "":
		case name == "ip":
			group.request.Address, valid = netaddr.Parse(value)
		case name == "path":
			valid = value == "*" || group.request.SetTarget(value)
		case name == "method":
			group.request.HTTPMethod = value
		case name == "host":
			group.request.Authority = value
		case strings.HasPrefix(name, "headers."):
			group.request.Header[name[len("headers."):]] = []string{value}
		case !p.HasAttribute(key): // only a warning, because Envoy would admit the request on an error
			s.warnOnce("ignoring a descriptor entry that is not one of the policy's attributes", "entry", key)
		}
		if !valid {
			return &policy.RequestError{Status: http.StatusBadRequest, Message: fmt.Sprintf("the value of the entry %q is not a valid %s", key, getAttributeName(key))}
		}
	}
	return nil
}

// setStatuses sets each descriptor's status to its most restrictive enforced result. A limit
// applies to a descriptor if the limit reads one of the descriptor's entries, or reads no
// entry of the group.
func (group *descriptorGroup) setStatuses(admission *engine.Admission, req *rls.RateLimitRequest, reply *Reply) {
	mostRestrictive := make([]*engine.Result, len(group.descriptorIndexes))
	for i := range admission.Results {
		r := &admission.Results[i]
		if r.Match.Mode != policy.Enforce {
			continue
		}
		isRead := func(e *entry) bool { return slices.Contains(r.Match.Limit.Sources(), getAttributeName(e.GetKey())) }
		appliesToAll := len(group.descriptorIndexes) == 1 || !slices.ContainsFunc(group.entries, isRead)
		for j, d := range group.descriptorIndexes {
			if (mostRestrictive[j] == nil || algorithm.MoreRestrictive(&r.Decision, &mostRestrictive[j].Decision)) && (appliesToAll || slices.ContainsFunc(req.Descriptors[d].GetEntries(), isRead)) {
				mostRestrictive[j] = r
			}
		}
	}
	for j, r := range mostRestrictive {
		if r != nil {
			r.Allowed = r.Allowed || admission.Status == 0 // a refund is allowed even if usage stays above the limit
			reply.statuses[group.descriptorIndexes[j]].setResult(r)
		}
	}
}

func (st *descriptorStatus) setResult(r *engine.Result) {
	if st.overLimit = !r.Allowed; !r.Match.Limit.Headers { // Envoy can generate headers from the other fields
		return
	}
	st.limit, st.name = toEnvoyRate(r.Quota.Limit), r.Quota.Label
	st.remaining, st.reset = uint32(min(r.Remaining, math.MaxUint32)), r.ResetAfter
	if !r.Allowed {
		st.reset = r.RetryAfter
	}
}

// toEnvoyRate expresses limit in the longest unit that divides its period, or else
// in requests per second, rounded up.
func toEnvoyRate(limit weir.Limit) rate {
	window, unit := limit.Window(), rls.RateLimitResponse_RateLimit_UNKNOWN
	for u, length := range unitLengths {
		if length > unitLengths[unit] && window%length == 0 {
			unit = rls.RateLimitResponse_RateLimit_Unit(u)
		}
	}
	requestCount, multiplier := limit.Rate/window.Seconds(), time.Duration(1)
	if unit != rls.RateLimitResponse_RateLimit_UNKNOWN {
		requestCount, multiplier = limit.Rate, window/unitLengths[unit]
	}
	return rate{uint32(min(math.Ceil(requestCount), math.MaxUint32)), cmp.Or(unit, rls.RateLimitResponse_RateLimit_SECOND), uint32(multiplier)}
}
