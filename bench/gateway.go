package main

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strconv"

	"github.com/weir/weir/internal/testutil/testcert"
)

// A listenerConfig selects a listener of "weir serve" and its protocol.
type listenerConfig struct {
	flag       string
	protocol   protocol
	tls, http2 bool
	// formatPolicy, if set, overrides workload.formatPolicy.
	formatPolicy func(*harness, workload) string
}

var (
	weirProxy       = newGatewayImplementation(listenerConfig{flag: "--listen", protocol: proxyProtocol})
	weirTLS         = newGatewayImplementation(listenerConfig{flag: "--listen", protocol: proxyProtocol, tls: true})
	weirHTTP2       = newGatewayImplementation(listenerConfig{flag: "--listen", protocol: proxyProtocol, http2: true})
	weirCheck       = newGatewayImplementation(listenerConfig{flag: "--decision-listen", protocol: checkProtocol})
	weirCheckBatch  = newGatewayImplementation(listenerConfig{flag: "--decision-listen", protocol: checkBatchProtocol})
	weirForwardAuth = newGatewayImplementation(listenerConfig{flag: "--decision-listen", protocol: forwardAuthProtocol})

	weirRLS = newGatewayImplementation(listenerConfig{flag: "--rls-listen", protocol: rlsProtocol, http2: true, formatPolicy: func(_ *harness, w workload) string {
		w.feature.policyTemplate = cmp.Or(w.feature.policyTemplate, rlsPolicy)
		return w.formatPolicy()
	}})
	weirEnvoyConfig = newGatewayImplementation(listenerConfig{flag: "--rls-listen", protocol: rlsProtocol, http2: true, formatPolicy: func(h *harness, w workload) string {
		return fmt.Sprintf("envoy: {config: %q}\n", h.writeTempFile("envoy.yaml", w.formatEnvoyConfig()))
	}}).newVariant("Weir, Envoy's config", nil)
)

func newGatewayImplementation(listener listenerConfig) implementation {
	impl := newServerImplementation("Weir", func(h *harness, w workload, b redisBackend) instance {
		policy, e := w.formatPolicy(), endpoint{protocol: listener.protocol, http2: listener.http2, workload: w}
		if listener.formatPolicy != nil {
			policy = listener.formatPolicy(h, w)
		}
		if listener.tls || w.usesH2loadTLS() {
			certs := testcert.New(h)
			policy += fmt.Sprintf("tls: {cert_file: %q, key_file: %q}\n", certs.Server.CertFile, certs.Server.KeyFile)
			e.tlsConfig = newClientTLSConfig(certs)
		}
		g := h.startGateway(listener.flag, policy, w.upstream, b)
		e.addr = g.addr
		inst := e.newInstance(g.serverProcess)
		inst.countRedisDecisions = func() float64 { return g.sumMetric(`weir_store_batch_size_sum`) }
		inst.requireNoFailures = func() {
			g.requireNoFailures()
			// wrk cannot detect a refusal by /v1/check, whose status is 200.
			if refusedCount := g.sumMetric(`weir_requests_total\{outcome="refused"\}`); refusedCount > 0 && !w.flood && !w.zipf {
				h.Fatalf("%.0f requests were refused, expected 0 because the limit is unreachable", refusedCount)
			}
		}
		return inst
	})
	impl.runsGateway = true
	return impl
}

// A gateway is a running "weir serve" process.
type gateway struct {
	*serverProcess
	addr, adminAddr string
	// configPath is the policy file. serverSettings is its upstream and store sections.
	configPath, serverSettings string
}

// startGateway runs "weir serve" with policy and default settings on the listener that
// flag names, and waits until /readyz succeeds.
func (h *harness) startGateway(flag, policy string, upstream upstreamKind, b redisBackend) *gateway {
	var serverSettings string
	if flag == "--listen" {
		addr, caFile := h.startUpstream(upstream)
		serverSettings = fmt.Sprintf("upstream: http://%s\n", addr)
		if upstream == upstreamHTTPS {
			serverSettings = fmt.Sprintf("upstream: https://%s\nupstream_ca_file: %q\n", addr, caFile)
		}
	}
	if b.nodes != nil {
		serverSettings += fmt.Sprintf("store:\n  url: %q\n", b.url)
		if h.storeTimeout > 0 {
			serverSettings += fmt.Sprintf("  timeout: %v\n", h.storeTimeout)
		}
	}
	return h.startGatewayProcess(flag, serverSettings, policy)
}

// startGatewayProcess is startGateway for a caller that provides the upstream and the store.
func (h *harness) startGatewayProcess(flag, serverSettings, policy string) *gateway {
	g, addrs := &gateway{serverSettings: serverSettings}, h.findFreeAddrs(2)
	g.addr, g.adminAddr, g.configPath = addrs[0], addrs[1], h.writeTempFile("weir.yaml", g.serverSettings+policy)
	g.serverProcess = h.startServer(h.newCommand(serverCore, []string{"STATE_DIRECTORY=" + g.configPath + ".state"}, h.weirBinary, "serve", "--config", g.configPath, flag, g.addr, "--admin-listen", g.adminAddr), g.addr)
	g.waitUntilReady(func() error {
		_, err := g.getAdminPath("/readyz")
		return err
	})
	return g
}

func (g *gateway) getAdminPath(path string) ([]byte, error) {
	response, err := (&http.Client{Timeout: waitTimeout}).Get("http://" + g.adminAddr + path)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s: %s", path, response.Status)
	}
	return io.ReadAll(response.Body)
}

// sumMetric sums the series that match the regular expression seriesPattern. It fails the
// run if none matches, so that a renamed metric is not read as 0.
func (g *gateway) sumMetric(seriesPattern string) (sum float64) {
	text, err := g.getAdminPath("/metrics")
	g.harness.requireNoError(err)
	matches := regexp.MustCompile(`(?m)^(?:`+seriesPattern+`) (\S+)$`).FindAllSubmatch(text, -1)
	if matches == nil {
		g.harness.Fatalf("no series in /metrics matches %s", seriesPattern)
	}
	for _, match := range matches {
		value, err := strconv.ParseFloat(string(match[1]), 64)
		g.harness.requireNoError(err)
		sum += value
	}
	return sum
}

// requireNoFailures fails the run if the gateway has logged an error, is degraded, or has
// counted a failed request. A store outage that has ended appears only in the log.
func (g *gateway) requireNoFailures() {
	g.requireNoLogMatch(`level=ERROR`)
	if g.sumMetric(`weir_store_degraded`) > 0 {
		g.harness.requireNoError(errDegraded)
	}
	if failedCount := g.sumMetric(`weir_requests_total\{outcome="(?:invalid|unavailable|overloaded)"\}|weir_proxy_upstream_errors_total\S*`); failedCount > 0 {
		g.harness.Fatalf("Weir's metrics show %.0f failed requests", failedCount)
	}
}
