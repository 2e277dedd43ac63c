package envoy

import (
	"context"
	"math"
	"slices"
	"strconv"
	"time"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/engine/render"
)

// This file decides requests by the rules of envoyproxy/ratelimit's files.

// A matchedDescriptor is a descriptor that a rule counts.
type matchedDescriptor struct {
	rule  *rule
	index int // the descriptor's index in the request
	key   string
}

// decideByConfig sets reply to the response that envoyproxy/ratelimit would return.
func (s *Service) decideByConfig(ctx context.Context, c *Config, req *rls.RateLimitRequest, reply *Reply) error {
	const stackCapacity = 4
	matches, err := s.matchDescriptors(c, req, reply, make([]matchedDescriptor, 0, stackCapacity))
	if err != nil {
		return err
	}
	charges := make([]engine.Charge, 0, stackCapacity)
	for _, m := range matches {
		cost, isDescriptorCost := getCost(req, req.Descriptors[m.index])
		charges = append(charges, engine.Charge{
			Rule: m.rule.compiled, Key: m.key, Cost: cost, Incurred: isDescriptorCost, Shadow: m.rule.shadow, Alternative: m.rule.quotaMode,
		})
	}
	refused, failure := s.engine.DecideCharges(ctx, charges, c.settings.AllOrNothing)
	if failure != nil {
		defer failure.Finish()
		return newAdmissionError(failure)
	}
	var mostRestrictive *descriptorStatus
	for i, m := range matches {
		st := &reply.statuses[m.index]
		m.rule.recordResult(&charges[i], st)
		if mostRestrictive == nil || st.remaining < mostRestrictive.remaining || st.overLimit && !m.rule.quotaMode {
			mostRestrictive = st
		}
	}
	reply.overLimit = refused && !c.settings.ShadowMode
	if st := mostRestrictive; st != nil && c.settings.ResponseHeaders {
		reply.headers.Add("RateLimit-Limit", strconv.FormatUint(uint64(st.limit.requestCount), 10))
		reply.headers.Add("RateLimit-Remaining", strconv.FormatUint(uint64(st.remaining), 10))
		reply.headers.Add("RateLimit-Reset", strconv.FormatInt(render.CeilSeconds(st.reset), 10))
	}
	return nil
}

// matchDescriptors appends the descriptors that a rule counts to matches.
func (s *Service) matchDescriptors(c *Config, req *rls.RateLimitRequest, reply *Reply, matches []matchedDescriptor) ([]matchedDescriptor, error) {
	domain := c.domains[req.Domain]
	if domain == nil {
		s.warnOnce("no Envoy file defines this domain, so all of its requests are allowed", "domain", req.Domain)
		return nil, nil
	}
	var (
		buffer        [256]byte
		replacedNames []string
	)
	for i, d := range req.Descriptors {
		var r *rule
		key := appendParts(buffer[:0], req.Domain)
		if d.GetLimit() == nil {
			r, key = domain.findRule(key, d.GetEntries())
		} else {
			var err error
			if r, err = s.newOverrideRule(d.Limit); err != nil {
				return nil, status.Errorf(codes.InvalidArgument, "descriptor %d: %v", i+1, err)
			}
			for _, e := range d.Entries {
				key = appendParts(key, e.GetKey(), e.GetValue())
			}
		}
		if r == nil {
			continue
		}
		if replacedNames = append(replacedNames, r.replaces...); r.compiled == nil {
			reply.statuses[i].remaining = math.MaxUint32
		} else {
			matches = append(matches, matchedDescriptor{r, i, string(key)})
		}
	}
	return slices.DeleteFunc(matches, func(m matchedDescriptor) bool { return slices.Contains(replacedNames, m.rule.name) }), nil
}

func (s *Service) newOverrideRule(limit *common.RateLimitDescriptor_RateLimitOverride) (*rule, error) {
	r := &rule{counters: &s.overrideCounters}
	return r, r.setRate(rate{
		requestCount: limit.RequestsPerUnit,
		unit:         rls.RateLimitResponse_RateLimit_Unit(limit.Unit),
		multiplier:   max(limit.UnitMultiplier.GetValue(), 1),
	}, weir.AlgorithmFixedWindow)
}

// recordResult sets st from a decided charge, and counts it in the rule's metrics.
func (r *rule) recordResult(c *engine.Charge, st *descriptorStatus) {
	*st = descriptorStatus{remaining: uint32(c.Decision.Remaining), limit: r.limit, name: r.name, reset: c.Decision.ResetAfter}
	if !c.Exceeded {
		r.counters.withinLimitCount.Add(1)
	} else if r.counters.overLimitCount.Add(1); !r.shadow {
		st.overLimit, st.reset = true, c.Decision.RetryAfter
	}
	if r.windowSeconds > 0 { // a fixed window resets at its end, even if it has no usage
		st.reset = time.Duration(r.windowSeconds-c.Now/1e6%r.windowSeconds) * time.Second
	}
}
