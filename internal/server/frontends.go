package server

import (
	"crypto/tls"
	"errors"
	"fmt"
	"slices"

	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/frontend/checkapi"
	"github.com/weir/weir/internal/frontend/envoy"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/transport/certreload"
)

var errEnvoyWithoutListener = errors.New("no listener serves the Envoy configuration; add --rls-listen ADDR, or --decision-listen ADDR for /json")

// addDecisionListeners adds the check API and RLS listeners that file configures.
func (s *Server) addDecisionListeners(file *compiler.File) error {
	listeners := file.Listeners
	envoyConfig, err := envoy.Load(file.Envoy)
	if err != nil {
		return err
	}
	if envoyConfig != nil && listeners.Decision == "" && listeners.RLS == "" {
		return errEnvoyWithoutListener
	}
	s.rls = envoy.New(s.engine, s.trafficLog)
	s.rls.SetConfig(envoyConfig)
	s.registerEnvoyMetrics(s.rls)

	if listeners.Decision != "" {
		tlsConfig, err := s.loadTLSConfig(listeners.DecisionTLS, "http/1.1")
		if err != nil {
			return fmt.Errorf("decision_tls: %w", err)
		}
		s.addListener(Decision, listeners.Decision, "--decision-listen", checkapi.New(checkapi.Options{
			Engine: s.engine, Settings: file.Proxy, RLS: s.rls.ShouldRateLimitJSON, Token: s.opts.DecisionToken, TLS: tlsConfig, Log: s.trafficLog,
		}))
	}
	if listeners.RLS != "" {
		tlsConfig, err := s.loadTLSConfig(listeners.RLSTLS, "h2")
		if err != nil {
			return fmt.Errorf("rls_tls: %w", err)
		}
		s.addListener(RLS, listeners.RLS, "--rls-listen", envoy.NewServer(s.rls.ShouldRateLimit, tlsConfig))
	}
	return nil
}

func (s *Server) loadTLSConfig(certificate config.Certificate, protocol string) (*tls.Config, error) {
	if certificate.CertFile == "" {
		return nil, nil
	}
	return certreload.NewTLSConfig(certificate.CertFile, certificate.KeyFile, s.trafficLog, protocol)
}

// CollectWarnings returns file.Warnings, a warning for each limit that a configured listener
// does not support, and envoyConfig.Warnings. envoyConfig may be nil.
func CollectWarnings(file *compiler.File, envoyConfig *envoy.Config) yamlfile.Problems {
	warnings := slices.Clone(file.Warnings)
	if file.Listeners.Decision != "" {
		warnings = append(warnings, file.FindUnsupportedLimits(checkapi.ForwardAuth)...)
	}
	if envoyConfig != nil {
		return append(warnings, envoyConfig.Warnings...)
	}
	if file.Listeners.RLS != "" {
		warnings = append(warnings, file.FindUnsupportedLimits(envoy.FrontEnd)...)
	}
	return warnings
}

// listWatchedFiles returns the paths that a reload reads. It lists the Envoy directory
// on every call, to detect added and removed files. A listing error is ignored here,
// because the reload reports it.
func (s *Server) listWatchedFiles() []string {
	file := s.currentFile
	if file.Envoy.Config == "" {
		return file.Paths
	}
	envoyFiles, _ := envoy.ListFiles(file.Envoy.Config)
	return slices.Concat(file.Paths, envoyFiles)
}

func (s *Server) getEnvoyLogAttrs() []any {
	if envoyConfig := s.rls.Config(); envoyConfig != nil {
		return []any{"envoy_config", envoyConfig.Hash}
	}
	return nil
}
