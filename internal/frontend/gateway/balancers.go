package gateway

import (
	"cmp"
	"context"
	"log/slog"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/transport/upstream"
)

// idleSweepInterval is how often expired upstream connections are closed.
const idleSweepInterval = 5 * time.Second

// A balancerKey is a route or, if the route has only one upstream, that upstream's URL.
// Many routes to one server then share a balancer, which stays in the CPU cache.
type balancerKey struct {
	route     *policy.Route
	singleURL *url.URL
}

func newBalancerKey(route *policy.Route) balancerKey {
	if len(route.Upstreams) == 1 {
		return balancerKey{singleURL: route.Upstreams[0]}
	}
	return balancerKey{route: route}
}

// balancerRegistry maps each route of the engine's current policy to a balancer.
type balancerRegistry struct {
	engine        *engine.Engine
	dialer        *upstream.Dialer
	log           *slog.Logger
	onUnreachable func(*upstream.Target, *upstream.Error)

	balancers atomic.Pointer[map[balancerKey]*upstream.Balancer] // copy-on-write

	mu      sync.Mutex
	policy  *policy.Policy // the policy that balancers and servers were built from
	servers map[upstream.Origin]*upstream.Server
}

func newBalancerRegistry(e *engine.Engine, dialer *upstream.Dialer, log *slog.Logger, onUnreachable func(*upstream.Target, *upstream.Error)) *balancerRegistry {
	r := &balancerRegistry{engine: e, dialer: dialer, log: log, onUnreachable: onUnreachable}
	r.syncPolicyLocked()
	return r
}

func (r *balancerRegistry) getBalancer(route *policy.Route) *upstream.Balancer {
	if balancer := (*r.balancers.Load())[newBalancerKey(route)]; balancer != nil {
		return balancer
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.syncPolicyLocked()
	if balancer := (*r.balancers.Load())[newBalancerKey(route)]; balancer != nil {
		return balancer
	}
	// route belongs to a policy that was replaced after the request was admitted. A server
	// that the current policy lacks is never swept, so it must pool no connections.
	return upstream.NewBalancer(route.Upstreams, func(origin upstream.Origin) *upstream.Server {
		server := r.servers[origin]
		if server == nil {
			server = upstream.NewServer(origin, r.dialer, r.log)
			server.ClosePool()
		}
		return server
	}, r.onUnreachable)
}

// syncPolicyLocked rebuilds the balancers if the engine's policy has changed. Servers
// that are in both policies keep their connections and health.
func (r *balancerRegistry) syncPolicyLocked() {
	currentPolicy := r.engine.Policy()
	if currentPolicy == r.policy {
		return
	}
	servers := make(map[upstream.Origin]*upstream.Server)
	getServer := func(origin upstream.Origin) *upstream.Server {
		servers[origin] = cmp.Or(servers[origin], r.servers[origin], upstream.NewServer(origin, r.dialer, r.log))
		return servers[origin]
	}
	balancers := make(map[balancerKey]*upstream.Balancer)
	for _, route := range currentPolicy.Routes() {
		if key := newBalancerKey(route); balancers[key] == nil {
			balancers[key] = upstream.NewBalancer(route.Upstreams, getServer, r.onUnreachable)
		}
	}
	for origin, server := range r.servers {
		if servers[origin] == nil {
			server.ClosePool()
		}
	}
	r.policy, r.servers = currentPolicy, servers
	r.balancers.Store(&balancers)
}

// runIdleSweeper closes expired connections periodically, and every pool when ctx is done.
func (r *balancerRegistry) runIdleSweeper(ctx context.Context) {
	ticker := time.NewTicker(idleSweepInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			r.forEachServer((*upstream.Server).CloseExpiredConns)
		case <-ctx.Done():
			r.forEachServer((*upstream.Server).ClosePool)
			return
		}
	}
}

func (r *balancerRegistry) forEachServer(visit func(*upstream.Server)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.syncPolicyLocked()
	for _, server := range r.servers {
		visit(server)
	}
}
