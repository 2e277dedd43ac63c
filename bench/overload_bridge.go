package main

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/weir/weir/internal/testutil/overloadsim"
	"github.com/weir/weir/internal/transport/rawconn"
)

const (
	// The simulation follows the wall clock with a resolution of the mean service time over
	// ticksPerServiceTime, within these bounds. A tick costs a wake-up, and a long one would
	// group the arrivals into bursts.
	ticksPerServiceTime = 25
	minTickInterval     = time.Millisecond
	maxTickInterval     = 4 * time.Millisecond
	// A run is invalid if the simulation is ever late by ClientTimeout/maxLagDivisor.
	maxLagDivisor = 8

	requestIDHeader = "X-Request-Number"
	tenantHeader    = "X-Tenant"
)

// A bridge runs a simulation in real time, with real proxies as its limiters. It sends each
// simulated arrival to a proxy over HTTP, and is also that proxy's upstream, which passes the
// request to the simulated backend. The arrivals, deadlines, backend and statistics are thus
// those of the tests on the virtual clock.
//
// Other goroutines affect the simulation only through postEvent.
type bridge struct {
	ctx          context.Context
	hasStreams   bool
	allowedLag   time.Duration
	tickInterval time.Duration
	clients      sync.WaitGroup
	// pendingExchanges maps the requestIDHeader of each request that the upstream expects to its *exchange.
	pendingExchanges sync.Map

	eventsMu sync.Mutex
	events   []bridgeEvent // in order of time

	// Only the simulation's goroutine uses the following fields.
	startedAt    time.Time
	pending      map[*exchange]struct{}
	requestCount int
	maxLag       time.Duration
	hasStopped   bool
	err          error // why the run is invalid
}

type bridgeEvent struct {
	at  time.Time
	run func()
}

// An exchange is one simulated request, and its HTTP request.
type exchange struct {
	id      string
	request *overloadsim.Request
	node    *overloadsim.Node
	// ctx ends when the client has its response, or leaves.
	ctx    context.Context
	cancel context.CancelFunc
	// The upstream's handler waits for responded, which expectedStatus precedes, and for ended.
	responded, ended        chan struct{}
	expectedStatus          int
	isForwarded, isCanceled bool
}

// measureOverload runs w through proxies from startProxy, and records one sample.
func (h *harness) measureOverload(w overloadWorkload, startProxy startProxyFunc) {
	b := &bridge{
		ctx: h.ctx, pending: map[*exchange]struct{}{},
		hasStreams: slices.ContainsFunc(w.Phases, func(p overloadsim.Phase) bool { return p.HasStreams }),
		allowedLag: w.ClientTimeout / maxLagDivisor, tickInterval: min(max(w.Latency/ticksPerServiceTime, minTickInterval), maxTickInterval),
	}
	proxies := b.startServers(h, w, startProxy)
	if !h.waitForRound() {
		h.Fatalf("interrupted")
	}
	var result overloadsim.Result
	utilization := h.measureUtilization(func() { result = b.runSimulation(w, proxies) })
	h.requireNoError(cmp.Or(h.ctx.Err(), b.err))
	s := newOverloadSample(w.Scenario, result)
	s[metricMaxLag] = 1e3 * b.maxLag.Seconds()
	maps.Copy(s, utilization)
	h.recordSample(s)
}

// startupMu keeps concurrent runs from choosing the same port before either has bound it.
var startupMu sync.Mutex

// startServers starts the upstream, and a proxy for each node.
func (b *bridge) startServers(h *harness, w overloadWorkload, startProxy startProxyFunc) (proxies []*proxyClient) {
	startupMu.Lock()
	defer startupMu.Unlock()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	h.requireNoError(err)
	h.Cleanup(func() { l.Close() })
	go b.serveUpstream(rawconn.WrapListener(l))

	for range w.NodeShares {
		proxy := &proxyClient{addr: startProxy(h, w, l.Addr().String()), timeout: w.ClientTimeout + waitTimeout}
		h.Cleanup(proxy.closeIdleConns)
		proxies = append(proxies, proxy)
	}
	return proxies
}

func (b *bridge) runSimulation(w overloadWorkload, proxies []*proxyClient) overloadsim.Result {
	var loadDuration time.Duration
	for _, phase := range w.Phases {
		loadDuration += phase.Duration
	}
	b.startedAt = time.Now()
	nodeCount := 0
	result := overloadsim.Run(w.Scenario, w.seed, func(node *overloadsim.Node) overloadsim.Limiter {
		if nodeCount++; nodeCount == 1 {
			b.scheduleTick(node, loadDuration)
		}
		return &proxyLimiter{b, node, proxies[nodeCount-1]}
	})
	for x := range b.pending {
		b.cancelExchange(x)
	}
	b.clients.Wait()
	b.runEvents(time.Now()) // Verify the last responses.
	return result
}

// scheduleTick blocks the simulation at every tickInterval until the wall clock has reached
// it. The ticks stop once loadDuration has passed and no request is pending.
func (b *bridge) scheduleTick(node *overloadsim.Node, loadDuration time.Duration) {
	node.AfterFunc(b.tickInterval, func() {
		tickTime := b.startedAt.Add(node.Elapsed())
		time.Sleep(time.Until(tickTime))
		if b.maxLag = max(b.maxLag, time.Since(tickTime)); b.maxLag > b.allowedLag {
			b.err = fmt.Errorf("the load generator was late by %v, expected at most %v; the machine is too busy", b.maxLag, b.allowedLag)
		}
		// A simulation that is late must not run an event before the event's time.
		b.runEvents(tickTime.Add(b.tickInterval))
		if b.hasStopped = b.ctx.Err() != nil || b.err != nil || node.Elapsed() > loadDuration && len(b.pending) == 0; !b.hasStopped {
			b.scheduleTick(node, loadDuration)
		}
	})
}

// postEvent makes the simulation's goroutine call run.
func (b *bridge) postEvent(run func()) {
	b.eventsMu.Lock()
	defer b.eventsMu.Unlock()
	b.events = append(b.events, bridgeEvent{time.Now(), run})
}

// runEvents runs the events that were posted until deadline.
func (b *bridge) runEvents(deadline time.Time) {
	b.eventsMu.Lock()
	dueCount := 0
	for dueCount < len(b.events) && !b.events[dueCount].at.After(deadline) {
		dueCount++
	}
	dueEvents := b.events[:dueCount]
	b.events = b.events[dueCount:]
	b.eventsMu.Unlock()
	for _, event := range dueEvents {
		event.run()
	}
}

// handleResponse reports a refusal to the simulation, and verifies that any other response is
// the one that the backend sent.
func (b *bridge) handleResponse(x *exchange, status int, err error) {
	switch {
	case x.isCanceled, err == nil && status == x.expectedStatus:
	case err != nil:
		b.err = cmp.Or(b.err, err)
	case x.isForwarded:
		b.err = cmp.Or(b.err, fmt.Errorf("a forwarded request received status %d, expected the backend's response", status))
	case status != http.StatusTooManyRequests && status != http.StatusServiceUnavailable:
		b.err = cmp.Or(b.err, fmt.Errorf("a request that was not forwarded received status %d, expected 429 or 503", status))
	default:
		b.removeExchange(x)
		x.node.Shed(x.request)
	}
}

func (b *bridge) removeExchange(x *exchange) {
	delete(b.pending, x)
	b.pendingExchanges.Delete(x.id)
}

// cancelExchange closes the client's connection.
func (b *bridge) cancelExchange(x *exchange) {
	x.isCanceled = true
	x.cancel()
	b.removeExchange(x)
}

// A proxyLimiter is the [overloadsim.Limiter] of one proxy.
type proxyLimiter struct {
	*bridge
	node   *overloadsim.Node
	client *proxyClient
}

func (l *proxyLimiter) Arrive(r *overloadsim.Request) {
	if l.hasStopped {
		l.node.Shed(r)
		return
	}
	l.requestCount++
	x := &exchange{id: strconv.Itoa(l.requestCount), request: r, node: l.node, responded: make(chan struct{}), ended: make(chan struct{})}
	x.ctx, x.cancel = context.WithCancel(l.ctx)
	r.LimiterState, l.pending[x] = x, struct{}{}
	l.pendingExchanges.Store(x.id, x)
	l.clients.Go(func() {
		defer x.cancel()
		status, err := l.client.sendRequest(x)
		l.postEvent(func() { l.handleResponse(x, status, err) })
	})
}

func (l *proxyLimiter) Leave(r *overloadsim.Request) { l.cancelExchange(r.LimiterState.(*exchange)) }

func (l *proxyLimiter) Respond(r *overloadsim.Request, outcome overloadsim.Outcome) {
	x := r.LimiterState.(*exchange)
	if outcome == overloadsim.Abandoned {
		l.cancelExchange(x)
		return
	}
	if x.expectedStatus = http.StatusOK; outcome == overloadsim.Failed {
		x.expectedStatus = http.StatusServiceUnavailable
	}
	close(x.responded)
}

func (l *proxyLimiter) Release(r *overloadsim.Request) {
	x := r.LimiterState.(*exchange)
	close(x.ended)
	l.removeExchange(x)
}
