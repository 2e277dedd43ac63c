// Package server builds and runs one Weir node: the store, the engine, the control
// plane and the listeners.
//
// Store and listener settings are read only at startup. A failed reload leaves the
// previous policy active. On shutdown, readiness fails first and the admin listener
// closes last. The state file is saved after that.
package server

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/control/membership"
	"github.com/weir/weir/internal/control/overrides"
	"github.com/weir/weir/internal/control/webhook"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/frontend/envoy"
	"github.com/weir/weir/internal/frontend/gateway"
	"github.com/weir/weir/internal/memorybudget"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/server/admin"
	"github.com/weir/weir/internal/server/logthrottle"
	"github.com/weir/weir/internal/server/statefile"
	"github.com/weir/weir/redisstore"
)

var errNoListeners = errors.New(`nothing to serve; add --upstream URL, or "upstream: URL" in the file given to --config; to serve decisions to another proxy, add --decision-listen ADDR or --rls-listen ADDR`)

// Options configure a [Server]. Load and Log are required.
type Options struct {
	// Load reads the policy. It is called at startup and for each reload.
	Load func() (*compiler.File, error)
	// Reload triggers a reload for each signal received. File changes trigger one
	// automatically.
	Reload <-chan os.Signal
	Log    *slog.Logger
	// AccessLog receives one line per request, if the policy sets access_log.
	AccessLog io.Writer
	Version   string
	// AdminToken authenticates requests to the admin API and the dashboard.
	AdminToken string
	// DecisionToken authenticates requests to the decision listener.
	DecisionToken string
	// FindStateDirectory returns the directory of the default state file. If it is nil,
	// the node has a state file only if the policy names one.
	FindStateDirectory func() (string, error)

	// WrapStore, if set, receives the configured store and returns the store to use. It lets
	// nodes in one process share a store.
	WrapStore func(Store) Store
	// Demo, if set, handles /v1/demo on the admin listener.
	Demo http.Handler
}

// A Server is one node.
type Server struct {
	opts Options
	// startupFile is the policy file that configured the store and the listeners.
	startupFile *compiler.File
	// currentFile is the active policy file. Only watchPolicy accesses it.
	currentFile *compiler.File
	// log receives lifecycle events, and is never throttled. trafficLog receives the
	// messages that requests can trigger, and is throttled.
	log, trafficLog *slog.Logger
	throttle        *logthrottle.Handler
	accessLog       *logthrottle.Queue

	metrics      *admin.Metrics
	store        Store
	redis        *redisstore.Store // nil when usage is kept in memory
	stateFile    *statefile.File   // nil unless usage is kept in memory and saved
	limiter      *weir.Limiter
	engine       *engine.Engine
	rls          *envoy.Service
	syncer       *overrides.Syncer
	reporter     *membership.Reporter
	notifier     *webhook.Notifier
	listeners    []*listener
	shuttingDown atomic.Bool
}

// New loads the policy, connects to the store if it is available, and binds the
// listeners. The caller must call [Server.Run], which releases these resources.
func New(opts Options) (*Server, error) {
	file, err := opts.Load()
	if err != nil {
		return nil, err
	}
	throttle := logthrottle.New(opts.Log.Handler())
	s := &Server{
		opts: opts, startupFile: file, currentFile: file,
		log: opts.Log, trafficLog: slog.New(throttle), throttle: throttle,
		accessLog: logthrottle.NewQueue(cmp.Or(opts.AccessLog, io.Discard)),
		metrics:   admin.NewMetrics(opts.Version),
	}
	if err := s.initComponents(file); err != nil {
		s.releaseResources()
		return nil, err
	}
	return s, nil
}

// initComponents creates the limiter, the engine, the control plane and the listeners,
// in dependency order.
func (s *Server) initComponents(file *compiler.File) error {
	var err error
	if s.limiter, err = s.newLimiter(file.Store); err != nil {
		return err
	}
	s.engine = engine.New(file.Policy, s.limiter, s.trafficLog)
	s.metrics.AddEngine(s.engine)
	s.initControlPlane()

	if file.HasUpstream() {
		if err := checkForwardingLoop(file.Policy, file.Listeners.Proxy); err != nil {
			return err
		}
		proxy, err := gateway.New(s.engine, file.Proxy, memorybudget.Default(), s.trafficLog, s.accessLog)
		if err != nil {
			return err
		}
		s.registerProxyMetrics(proxy)
		s.addListener(Proxy, file.Listeners.Proxy, "--listen", proxy)
	}
	if err := s.addDecisionListeners(file); err != nil {
		return err
	}
	if len(s.listeners) == 0 {
		return errNoListeners
	}
	s.addListener(Admin, file.Listeners.Admin, "--admin-listen", s.newHTTPService(admin.New(admin.Options{
		Metrics: s.metrics,
		Ready:   func() bool { return !s.shuttingDown.Load() },
		Engine:  s.engine, Syncer: s.syncer, Reporter: s.reporter, StoreErr: s.getStoreErr,
		Log: s.log, Token: s.opts.AdminToken, Demo: s.opts.Demo,
	})))
	if err := s.bindListeners(); err != nil {
		return err
	}
	return s.importSavedWrites() // must be last, since it removes the writes from the state file
}

// Run serves until ctx is done or a listener fails, and then drains the listeners.
func (s *Server) Run(ctx context.Context) error {
	var goroutines sync.WaitGroup
	defer s.releaseResources()
	ctx, stopReloading := context.WithCancel(ctx)

	listenerErrors := make(chan error, len(s.listeners))
	for _, l := range s.listeners {
		goroutines.Go(func() { listenerErrors <- l.serveConnections() })
	}
	goroutines.Go(func() { s.watchPolicy(ctx) })
	// Overrides, heartbeats and webhooks continue until the listeners have drained.
	controlCtx, stopControlPlane := context.WithCancel(context.WithoutCancel(ctx))
	goroutines.Go(func() { s.syncer.Run(controlCtx) })
	goroutines.Go(func() { s.reporter.Run(controlCtx) })
	goroutines.Go(func() { s.notifier.Run(controlCtx) })
	goroutines.Go(func() { s.pollSavedWrites(ctx) })
	s.logStartup()

	var err error
	select {
	case err = <-listenerErrors:
	case <-ctx.Done():
	}
	s.drainListeners()
	stopReloading()
	stopControlPlane()
	goroutines.Wait()
	s.saveBufferedWrites()
	return err
}

func (s *Server) logStartup() {
	if s.store.Counters == nil {
		s.log.Info("no store is set, so limits are per node; add --redis URL to share them")
	}
	s.logWarnings(s.startupFile)
	attrs := []any{"version", s.opts.Version, "policy", s.startupFile.Hash, "limits", len(s.startupFile.Limits)}
	attrs = append(attrs, s.getEnvoyLogAttrs()...)
	for _, l := range s.listeners {
		attrs = append(attrs, l.name, l.socket.Addr().String())
	}
	s.log.Info("serving", attrs...)
}

func (s *Server) drainListeners() {
	settings := s.startupFile.Proxy
	s.shuttingDown.Store(true)
	if s.stateFile != nil {
		s.stateFile.AnnounceClose(s.getMaxShutdownDuration())
	}
	for _, l := range s.listeners {
		if d, ok := l.service.(drainer); ok {
			d.StartDrain()
		}
	}
	s.log.Info("shutting down", "accepting_for", settings.ShutdownDelay.String(), "draining_for", settings.DrainTimeout.String())
	time.Sleep(settings.ShutdownDelay) // lets load balancers observe the failing /readyz

	ctx, cancel := context.WithTimeout(context.Background(), settings.DrainTimeout)
	defer cancel()
	drainListener := func(l *listener) {
		if err := l.service.Shutdown(ctx); err != nil {
			s.log.Warn("aborted requests that exceeded timeouts.drain", "listener", l.name)
		}
	}
	var drainGroup sync.WaitGroup
	for _, l := range s.listeners {
		if l.name == Admin {
			defer drainListener(l) // runs last, so that probes and scrapes succeed during the drain
		} else {
			drainGroup.Go(func() { drainListener(l) })
		}
	}
	drainGroup.Wait()
}

func (s *Server) releaseResources() {
	for _, l := range s.listeners {
		if l.socket != nil {
			_ = l.socket.Close()
		}
	}
	if s.redis != nil {
		s.redis.Close()
	}
	if s.stateFile != nil {
		if err := s.stateFile.Close(); err != nil {
			s.log.Error("cannot save the state file; the changes since its last write are lost", "error", err.Error())
		}
	}
	s.accessLog.Flush(time.Second)
	s.throttle.Flush()
}
