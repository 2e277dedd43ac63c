// Package gateway is Weir's reverse proxy. It passes each request to the engine, and
// then refuses or forwards it.
//
// One exchange (exchange.go) admits, forwards, relays and settles every request. Its client
// is an HTTP/1.1 connection or an HTTP/2 stream (client_*.go), and its upstream a pooled
// HTTP/1.1 connection or, for HTTP/2, net/http (upstream_*.go).
//
// An upstream receives exactly the request that the engine evaluated. A connection's memory
// is reserved from the node's budget, and forwarding a small HTTP/1.1 request does not
// allocate.
package gateway

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"

	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/memorybudget"
	"github.com/weir/weir/internal/transport/certreload"
	"github.com/weir/weir/internal/transport/upstream"
)

// Gateway serves HTTP/1.1, HTTP/2 and gRPC, with or without TLS, on one port.
type Gateway struct {
	engine     *engine.Engine
	settings   config.Proxy
	log        *slog.Logger
	accessLog  *slog.Logger // nil if disabled
	tlsConfig  *tls.Config  // nil for cleartext
	scheme     string
	balancers  *balancerRegistry
	transports netHTTPTransports
	// overLimitBudget is the memory budget of the connections that only receive a 503.
	budget, overLimitBudget *memorybudget.Budget

	startOnce      sync.Once
	background     sync.WaitGroup
	stopBackground context.CancelFunc // stops the background goroutines; set by startOnce

	draining      atomic.Bool
	refusedCount  atomic.Uint64
	failureCounts [upstream.CauseCount]atomic.Uint64

	mu             sync.Mutex
	listeners      map[net.Listener]struct{}
	conns          map[*clientConn]struct{}
	overLimitCount int // the number of conns accepted over MaxConnections
}

// New returns a gateway for e's policy. Routes are updated when the engine reloads;
// settings is read once. Requests are logged to accessLog if settings.AccessLog is set.
func New(e *engine.Engine, settings config.Proxy, budget *memorybudget.Budget, log *slog.Logger, accessLog io.Writer) (*Gateway, error) {
	g := &Gateway{
		engine:          e,
		settings:        settings,
		log:             log,
		scheme:          "http",
		budget:          budget,
		overLimitBudget: memorybudget.New(overLimitBudgetSize),
		listeners:       make(map[net.Listener]struct{}),
		conns:           make(map[*clientConn]struct{}),
	}
	if g.settings.AccessLog {
		g.accessLog = newAccessLog(accessLog)
	}
	if g.settings.CertFile != "" {
		tlsConfig, err := certreload.NewTLSConfig(g.settings.CertFile, g.settings.KeyFile, log, "h2", "http/1.1")
		if err != nil {
			return nil, fmt.Errorf("tls: %w", err)
		}
		g.scheme, g.tlsConfig = "https", tlsConfig
	}
	dialer, err := upstream.NewDialer(settings.ConnectTimeout, settings.UpstreamCAFile)
	if err != nil {
		return nil, fmt.Errorf("upstream_ca_file: %w", err)
	}
	g.balancers = newBalancerRegistry(e, dialer, log, g.recordFailure)
	g.transports = newNetHTTPTransports(dialer)
	return g, nil
}

// Stats is a snapshot of a gateway's counters.
type Stats struct {
	// OpenConnections is the number of client connections being served.
	OpenConnections int
	// RefusedConnections counts the connections refused because of MaxConnections or memory.
	RefusedConnections uint64
	// UpstreamErrors counts failures by cause: "connect", "tls", "timeout", "response"
	// (missing or malformed) and "body" (truncated). Every cause is present. A failure
	// is counted even if failover to another upstream succeeded.
	UpstreamErrors map[string]uint64
	Memory         memorybudget.Stats
}

// Stats returns the gateway's counters.
func (g *Gateway) Stats() Stats {
	s := Stats{Memory: g.budget.Stats(), RefusedConnections: g.refusedCount.Load(), UpstreamErrors: make(map[string]uint64)}
	for cause := range upstream.CauseCount {
		s.UpstreamErrors[cause.String()] = g.failureCounts[cause].Load()
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	s.OpenConnections = len(g.conns) - g.overLimitCount
	return s
}
