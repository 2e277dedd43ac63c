// Package admin implements the admin listener: health checks, Prometheus metrics, the
// operator API and the dashboard.
//
// Every path except /healthz, /readyz and /metrics requires authorization. The package
// imports no front end; their metrics are registered as functions.
package admin

import (
	"fmt"
	"log/slog"
	"net/http"

	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/weir/weir/internal/control/membership"
	"github.com/weir/weir/internal/control/overrides"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/server/dashboard"
)

// Options configure the handler that [New] returns.
type Options struct {
	Metrics *Metrics
	// Ready reports whether the node should receive traffic.
	Ready func() bool

	Engine   *engine.Engine
	Syncer   *overrides.Syncer
	Reporter *membership.Reporter
	// StoreErr returns the cause of the current store outage, or nil if there is none.
	StoreErr func() error
	Log      *slog.Logger
	// Token is required on all paths except health checks and metrics. If it is empty,
	// those protected paths accept only loopback requests.
	Token string
	// Demo, if set, handles /v1/demo and its subpaths.
	Demo http.Handler
}

// New returns the admin listener's handler.
func New(opts Options) http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintln(w, "ok")
	})
	// Readiness ignores the store, since an outage would otherwise remove every node
	// from the load balancer at once.
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if !opts.Ready() {
			http.Error(w, "shutting down", http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ready")
	})
	mux.Handle("GET /metrics", promhttp.HandlerFor(opts.Metrics.registry, promhttp.HandlerOpts{}))

	protectedMux := http.NewServeMux()
	(&api{engine: opts.Engine, syncer: opts.Syncer, reporter: opts.Reporter, storeErr: opts.StoreErr, log: opts.Log, demoEnabled: opts.Demo != nil}).registerRoutes(protectedMux)
	dashboard.Register(protectedMux)
	if opts.Demo != nil {
		protectedMux.Handle("/v1/demo", opts.Demo)
		protectedMux.Handle("/v1/demo/", opts.Demo)
	}
	mux.Handle("/", requireAuthorization(opts.Token, protectedMux))
	return mux
}
