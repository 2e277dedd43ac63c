// Package envoy implements Envoy's rate limit service (RLS v3), over gRPC and JSON. It
// decides by the engine's policy (attributes.go) or by the files of
// envoyproxy/ratelimit (config.go, match.go, compat.go).
//
// Envoy admits a request when the call fails, so nothing that a client controls may cause a
// gRPC error: the response to such a request is OVER_LIMIT.
package envoy

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"sync"
	"sync/atomic"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/store"
)

const (
	maxDescriptors = store.MaxChecks
	maxEntries     = 10 * maxDescriptors
)

// A Service decides RLS requests. It is safe for concurrent use.
type Service struct {
	engine *engine.Engine
	log    *slog.Logger

	config           atomic.Pointer[Config]
	overrideCounters ruleCounters

	warnedNames  sync.Map
	warningCount atomic.Int32
}

// New returns a service that decides by e's policy.
func New(e *engine.Engine, log *slog.Logger) *Service { return &Service{engine: e, log: log} }

// SetConfig makes the service decide by c or, if c is nil, by the policy. Usage is
// unaffected. It must not be called concurrently.
func (s *Service) SetConfig(c *Config) {
	if c != nil {
		counters := make(map[string]*ruleCounters)
		if previousConfig := s.Config(); previousConfig != nil {
			for _, r := range previousConfig.rules {
				counters[r.metricLabel] = r.counters
			}
		}
		for _, r := range c.rules {
			if counters[r.metricLabel] == nil {
				counters[r.metricLabel] = new(ruleCounters)
			}
			r.counters = counters[r.metricLabel]
		}
	}
	s.config.Store(c)
}

// Config returns the configuration in use, or nil.
func (s *Service) Config() *Config { return s.config.Load() }

// RuleStats counts the descriptors that were within and over a rule's limit, whether
// or not the request was refused.
type RuleStats struct{ WithinLimitCount, OverLimitCount uint64 }

// Stats returns the counts of the configuration in use, by rule.
func (s *Service) Stats() map[string]RuleStats {
	c := s.Config()
	if c == nil {
		return nil
	}
	readCounters := func(t *ruleCounters) RuleStats { return RuleStats{t.withinLimitCount.Load(), t.overLimitCount.Load()} }
	stats := map[string]RuleStats{"override": readCounters(&s.overrideCounters)}
	for _, r := range c.rules {
		if r.compiled != nil {
			stats[r.metricLabel] = readCounters(r.counters)
		}
	}
	return stats
}

// ShouldRateLimit is the service's [Handler].
func (s *Service) ShouldRateLimit(ctx context.Context, req *rls.RateLimitRequest, reply *Reply) error {
	err := s.decideRequest(ctx, req, reply)
	// A client can cause a RequestError, and a gRPC error would let it bypass every limit.
	if requestErr, ok := errors.AsType[*policy.RequestError](err); ok {
		s.log.Warn("refused an RLS request that cannot be counted", "error", requestErr.Message)
		reply.setRefusal(requestErr.Status, requestErr.Message)
		return nil
	}
	// By default, Envoy silently admits a request whose call fails, so log the error.
	if err != nil && status.Code(err) != codes.Unavailable {
		s.log.Warn("cannot decide an RLS request", "error", status.Convert(err).Message())
	}
	return err
}

func (s *Service) decideRequest(ctx context.Context, req *rls.RateLimitRequest, reply *Reply) error {
	entryCount := 0
	for _, d := range req.Descriptors {
		entryCount += len(d.GetEntries())
	}
	switch n := len(req.Descriptors); {
	case req.Domain == "":
		return status.Error(codes.InvalidArgument, "the request has no domain")
	case n == 0:
		return status.Error(codes.InvalidArgument, "the request has no descriptors")
	case n > maxDescriptors:
		return status.Errorf(codes.InvalidArgument, "the request has %d descriptors; the maximum is %d", n, maxDescriptors)
	case entryCount > maxEntries:
		return status.Errorf(codes.InvalidArgument, "the request has %d entries; the maximum is %d", entryCount, maxEntries)
	}
	reply.statuses = append(reply.statuses, make([]descriptorStatus, len(req.Descriptors))...)
	if c := s.Config(); c != nil {
		return s.decideByConfig(ctx, c, req, reply)
	}
	return s.decideByPolicy(ctx, req, reply)
}

// warnOnce logs an unknown name from a request, once per name and for at most 100 names.
func (s *Service) warnOnce(message, kind, name string) {
	const maxWarnings = 100
	key := [2]string{kind, name}
	if _, warned := s.warnedNames.Load(key); !warned && s.warningCount.Load() < maxWarnings {
		s.warnedNames.Store(key, nil)
		s.warningCount.Add(1)
		s.log.Warn(message, kind, name)
	}
}

// ShouldRateLimitJSON is ShouldRateLimit in protobuf's JSON encoding. It returns an
// HTTP status, and either the response body or the reason for an error.
func (s *Service) ShouldRateLimitJSON(ctx context.Context, body []byte) (code int, response []byte, reason string) {
	var req rls.RateLimitRequest
	if err := protojson.Unmarshal(body, &req); err != nil {
		return http.StatusBadRequest, nil, "the body is not a RateLimitRequest: " + err.Error()
	}
	reply := newReply()
	defer reply.release()
	err := s.ShouldRateLimit(ctx, &req, reply)
	if err == nil {
		response, err = protojson.Marshal(reply.buildResponse())
	}
	switch {
	case status.Code(err) == codes.Unavailable:
		return http.StatusServiceUnavailable, nil, status.Convert(err).Message()
	case err != nil:
		return http.StatusBadRequest, nil, status.Convert(err).Message()
	case reply.overLimit:
		return http.StatusTooManyRequests, response, ""
	}
	return http.StatusOK, response, ""
}

// getCost returns d's hits_addend, or else req's. isDescriptorCost reports whether d has a
// hits_addend.
func getCost(req *rls.RateLimitRequest, d *common.RateLimitDescriptor) (cost int64, isDescriptorCost bool) {
	cost = int64(max(req.HitsAddend, 1))
	if isDescriptorCost = d.GetHitsAddend() != nil; isDescriptorCost {
		cost = int64(min(d.HitsAddend.Value, store.MaxUnits))
	}
	if d.GetIsNegativeHits() {
		return -cost, isDescriptorCost
	}
	return cost, isDescriptorCost
}
