package server

import (
	"github.com/weir/weir/internal/frontend/envoy"
	"github.com/weir/weir/internal/frontend/gateway"
	"github.com/weir/weir/internal/server/admin"
)

// These functions convert the front ends' counters to plain values, so that package
// admin imports no front end.

func (s *Server) registerProxyMetrics(proxy *gateway.Gateway) {
	s.metrics.AddProxy(func() admin.ProxyStats {
		stats := proxy.Stats()
		return admin.ProxyStats{
			OpenConnections:    stats.OpenConnections,
			RefusedConnections: stats.RefusedConnections,
			UpstreamErrors:     stats.UpstreamErrors,
			Memory:             stats.Memory,
		}
	})
}

func (s *Server) registerEnvoyMetrics(service *envoy.Service) {
	s.metrics.AddEnvoy(func() map[string]admin.EnvoyRuleStats {
		statsByRule := make(map[string]admin.EnvoyRuleStats)
		for rule, stats := range service.Stats() {
			statsByRule[rule] = admin.EnvoyRuleStats{WithinLimit: stats.WithinLimitCount, OverLimit: stats.OverLimitCount}
		}
		return statsByRule
	})
}
