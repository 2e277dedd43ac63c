package server

import (
	"context"
	"errors"
	"time"

	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/frontend/envoy"
	"github.com/weir/weir/internal/policy/compiler"
)

const (
	pollInterval = 100 * time.Millisecond
	// debouncePolls is the number of consecutive polls without a change after which
	// the files are considered completely written.
	debouncePolls = 4
	// retryPolls is the retry interval, in polls, after a failed load. The error may be
	// in a file that the active policy does not reference, which is not watched.
	retryPolls = 20
)

var errUpstreamRemoved = errors.New("the new policy has no upstream, so every request would get 404")

// watchPolicy reloads the policy when its files change or Options.Reload receives a
// signal, until ctx is done.
func (s *Server) watchPolicy(ctx context.Context) {
	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	var (
		// lastSnapshot starts empty, which forces one extra load after startup. A reload
		// that adds paths has the same effect. This detects a write between a load and
		// the first snapshot of its files.
		lastSnapshot   fileSnapshot
		unchangedPolls = debouncePolls // polls since lastSnapshot changed
		lastError      string          // error text of the last load; "" if it succeeded
	)
	for {
		requested := false
		select {
		case <-ctx.Done():
			return
		case <-s.opts.Reload:
			requested = true
		case <-ticker.C:
			unchangedPolls++
		}
		paths := s.listWatchedFiles()
		if snapshot := takeSnapshot(paths); !snapshot.Equal(lastSnapshot) {
			lastSnapshot, unchangedPolls = snapshot, 0
		}
		retryDue := lastError != "" && unchangedPolls > debouncePolls && unchangedPolls%retryPolls == 0
		if !requested && unchangedPolls != debouncePolls && !retryDue {
			continue
		}
		p, envoyConfig, err := s.loadPolicy()
		switch {
		case !requested && !takeSnapshot(paths).Equal(lastSnapshot): // modified during the load; discard the result
		case err != nil && (requested || err.Error() != lastError):
			lastError = err.Error()
			s.reportReloadFailure(err)
		case err == nil && (requested || lastError != "" || p.Hash != s.engine.Policy().Hash || !envoyConfig.Equal(s.rls.Config())):
			lastError = ""
			s.rls.SetConfig(envoyConfig)
			s.applyPolicy(p)
		}
	}
}

func (s *Server) loadPolicy() (*compiler.File, *envoy.Config, error) {
	p, err := s.opts.Load()
	if err != nil {
		return nil, nil, err
	}
	if s.startupFile.HasUpstream() && !p.HasUpstream() {
		return nil, nil, errUpstreamRemoved
	}
	if err := checkForwardingLoop(p.Policy, s.startupFile.Listeners.Proxy); err != nil {
		return nil, nil, err
	}
	envoyConfig, err := envoy.Load(p.Envoy)
	return p, envoyConfig, err
}

func (s *Server) reportReloadFailure(err error) {
	s.metrics.ObserveReload(false)
	s.log.Error("cannot reload the policy; the previous policy stays active", "policy", s.engine.Policy().Hash, "error", err.Error())
}

func (s *Server) applyPolicy(p *compiler.File) {
	s.currentFile = p
	s.engine.SetPolicy(p.Policy)
	s.metrics.ObserveReload(true)
	s.logWarnings(p)
	if settings := listRestartSettings(s.startupFile, p); len(settings) > 0 {
		s.log.Warn("some changed settings need a restart to take effect", "settings", settings)
	}
	s.log.Info("reloaded the policy", append([]any{"policy", p.Hash, "limits", len(p.Limits)}, s.getEnvoyLogAttrs()...)...)
}

func (s *Server) logWarnings(p *compiler.File) {
	if len(p.Limits) == 0 && (p.Envoy.Config == "" || p.HasUpstream()) {
		s.log.Warn("the policy has no limits; add --rate 100/min, or limits in the file")
	}
	for _, warning := range CollectWarnings(p, s.rls.Config()) {
		s.log.Warn("the policy may not behave as intended", "warning", warning.String())
	}
}

// listRestartSettings returns the names of the startup-only settings that differ
// between previous and next. It omits their values, since the store URL may contain a
// password.
func listRestartSettings(previous, next *compiler.File) (names []string) {
	a, b := previous.Proxy, next.Proxy
	for _, setting := range []struct {
		name    string
		changed bool
	}{
		{"upstream", previous.HasUpstream() != next.HasUpstream()},
		{"listen", previous.Listeners.Proxy != next.Listeners.Proxy},
		{"admin_listen", previous.Listeners.Admin != next.Listeners.Admin},
		{"decision_listen", previous.Listeners.Decision != next.Listeners.Decision},
		{"rls_listen", previous.Listeners.RLS != next.Listeners.RLS},
		{"decision_tls", previous.Listeners.DecisionTLS != next.Listeners.DecisionTLS},
		{"rls_tls", previous.Listeners.RLSTLS != next.Listeners.RLSTLS},
		{"store", previous.Store != next.Store},
		{"tls", a.CertFile != b.CertFile || a.KeyFile != b.KeyFile},
		{"upstream_ca_file", a.UpstreamCAFile != b.UpstreamCAFile},
		{"max_connections", a.MaxConnections != b.MaxConnections},
		{"proxy_protocol", a.ProxyProtocol != b.ProxyProtocol},
		{"access_log", a.AccessLog != b.AccessLog},
		{"timeouts", listTimeouts(a) != listTimeouts(b)},
	} {
		if setting.changed {
			names = append(names, setting.name)
		}
	}
	return names
}

func listTimeouts(p config.Proxy) [6]time.Duration {
	return [...]time.Duration{p.HeaderTimeout, p.IdleTimeout, p.ConnectTimeout, p.ResponseTimeout, p.ShutdownDelay, p.DrainTimeout}
}
