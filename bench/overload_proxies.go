package main

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"time"

	"github.com/failsafe-go/failsafe-go/adaptivelimiter"
	"github.com/failsafe-go/failsafe-go/failsafehttp"
	"github.com/failsafe-go/failsafe-go/priority"
	limitcore "github.com/platinummonkey/go-concurrency-limits/core"
	limithttp "github.com/platinummonkey/go-concurrency-limits/http"
	"github.com/platinummonkey/go-concurrency-limits/limit"
	"github.com/platinummonkey/go-concurrency-limits/limiter"
	"github.com/platinummonkey/go-concurrency-limits/strategy"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/policy"
)

// This file defines the implementations of the overload suite. Each node is a process.

// upstreamEnvVar passes the backend's address to a peer's proxy.
const upstreamEnvVar = "BENCH_UPSTREAM"

// A startProxyFunc starts one node in front of the backend at upstreamAddr.
type startProxyFunc func(h *harness, w overloadWorkload, upstreamAddr string) (addr string)

var (
	weirAdaptive = func() implementation {
		impl := newOverloadImplementation("Weir", startWeirProxy(formatAdaptivePolicy))
		impl.runsGateway = true
		return impl
	}()
	noLimit       = newOverloadImplementation("No limit", startWeirProxy(func(overloadWorkload) string { return "" }))
	overloadPeers = []implementation{
		noLimit,
		newOverloadImplementation("Best fixed limit", func(h *harness, w overloadWorkload, upstreamAddr string) string {
			h.recordSample(sample{metricFixedLimit: float64(w.getFixedLimit())})
			return startWeirProxy(formatFixedPolicy)(h, w, upstreamAddr)
		}),
		newOverloadImplementation("failsafe-go", func(h *harness, w overloadWorkload, upstreamAddr string) string {
			if len(w.Tenants) > 1 {
				return startPeerProxy("failsafe-prioritized")(h, w, upstreamAddr)
			}
			return startPeerProxy("failsafe")(h, w, upstreamAddr)
		}),
		newOverloadImplementation("Gradient2", startPeerProxy("gradient2")),
		newOverloadImplementation("Vegas", startPeerProxy("vegas")),
	}
)

func newOverloadImplementation(name string, startProxy startProxyFunc) implementation {
	return implementation{name: name, runBenchmark: func(h *harness, w workload) { h.measureOverload(w.overload, startProxy) }}
}

func startWeirProxy(formatPolicy func(overloadWorkload) string) startProxyFunc {
	return func(h *harness, w overloadWorkload, upstreamAddr string) string {
		return h.startGatewayProcess("--listen", "upstream: http://"+upstreamAddr+"\n", formatPolicy(w)).addr
	}
}

func formatFixedPolicy(w overloadWorkload) string {
	return fmt.Sprintf("limits:\n  backend: {key: global, concurrent: %d}\n", w.getFixedLimit())
}

// formatAdaptivePolicy returns an adaptive limit whose only settings describe the tenants.
func formatAdaptivePolicy(w overloadWorkload) string {
	text := "limits:\n  backend:\n    key: global\n    concurrent: adaptive\n"
	if len(w.Tenants) == 1 {
		return text
	}
	var priorities, weights string
	for _, tenant := range w.Tenants {
		priorities += fmt.Sprintf("%s: %v, ", tenant.Name, policy.Priority(tenant.Priority))
		weights += fmt.Sprintf("%s: %g, ", tenant.Name, tenant.Weight)
	}
	return text + fmt.Sprintf(`    queue:
      fair_by: headers.%[1]s
      priority: {by: headers.%[1]s, %[2]sdefault: normal}
      weight: {by: headers.%[1]s, %[3]sdefault: 1}
`, tenantHeader, priorities, weights)
}

func startPeerProxy(helperName string) startProxyFunc {
	return func(h *harness, _ overloadWorkload, upstreamAddr string) string {
		return h.startHelper(serverCore, helperName, "", upstreamEnvVar+"="+upstreamAddr).addr
	}
}

func newReverseProxy(upstreamAddr string) http.Handler {
	upstream := &url.URL{Scheme: "http", Host: upstreamAddr}
	return &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) { r.SetURL(upstream) }, Transport: &http.Transport{MaxIdleConnsPerHost: 10_000, DisableCompression: true},
		// The default handler would log each client timeout.
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusBadGateway) },
	}
}

func serveReverseProxy(l net.Listener, middleware func(http.Handler) http.Handler) error {
	return (&http.Server{Handler: middleware(newReverseProxy(os.Getenv(upstreamEnvVar))), ReadHeaderTimeout: waitTimeout}).Serve(l)
}

// serveFailsafe queues with the factors that are the default of a prioritized limiter.
func serveFailsafe(l net.Listener, _ *weir.Limiter) error {
	return serveReverseProxy(l, func(proxy http.Handler) http.Handler {
		//nolint:bodyclose // The response is only a type argument.
		return failsafehttp.NewHandler(proxy, adaptivelimiter.NewBuilder[*http.Response]().WithQueueing(2, 3).Build())
	})
}

func servePrioritizedFailsafe(l net.Listener, _ *weir.Limiter) error {
	prioritizer := adaptivelimiter.NewPrioritizer()
	defer prioritizer.ScheduleCalibrations(context.Background(), time.Second)()
	return serveReverseProxy(l, func(proxy http.Handler) http.Handler {
		//nolint:bodyclose // The response is only a type argument.
		return failsafehttp.NewHandlerWithLevel(failsafehttp.NewHandler(proxy, adaptivelimiter.NewBuilder[*http.Response]().BuildPrioritized(prioritizer)), true)
	})
}

// convertToFailsafePriority maps Weir's high, normal and low to failsafe-go's High, Medium and Low.
func convertToFailsafePriority(weirPriority int) int { return int(priority.High) - weirPriority }

func serveGradient2(l net.Listener, _ *weir.Limiter) error {
	return serveConcurrencyLimits(l, limit.NewDefaultGradient2Limit("backend", limit.NoopLimitLogger{}, limitcore.EmptyMetricRegistryInstance))
}

func serveVegas(l net.Listener, _ *weir.Limiter) error {
	return serveConcurrencyLimits(l, limit.NewDefaultVegasLimit("backend", limit.NoopLimitLogger{}, limitcore.EmptyMetricRegistryInstance))
}

// serveConcurrencyLimits runs algorithm in go-concurrency-limits' middleware, behind its
// default queue.
func serveConcurrencyLimits(l net.Listener, algorithm limitcore.Limit) error {
	// These are the values of NewDefaultLimiterWithDefaults, which accepts no algorithm.
	const windowDuration, minRTT, windowSize = int64(time.Second), int64(100 * time.Microsecond), 100
	delegate, err := limiter.NewDefaultLimiterWithFactory(algorithm, windowDuration, windowDuration, minRTT, windowSize,
		strategy.NewSimpleStrategyFactory(), limit.NoopLimitLogger{}, limitcore.EmptyMetricRegistryInstance)
	if err != nil {
		return err
	}
	return serveReverseProxy(l, limithttp.NewServerMiddleware(
		limithttp.WithLimiter(limiter.NewQueueBlockingLimiterWithDefaults(delegate)),
		// The default handler formats the limiter's state without its locks.
		limithttp.WithLimitExceededHandler(func(w http.ResponseWriter, _ *http.Request, _ limitcore.Limiter) {
			w.WriteHeader(http.StatusServiceUnavailable)
		}),
	))
}
