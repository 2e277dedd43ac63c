package replay

import (
	"context"
	"log/slog"
	"math"
	"net/http"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/offline/accesslog"
	"github.com/weir/weir/internal/policy"
)

// statusClientClosed is logged by nginx and Weir if the client disconnected before the response.
const statusClientClosed = 499

// An engineRun is one pass of one engine, with its own store, over the log.
type engineRun struct {
	policy  *policy.Policy
	engine  *engine.Engine
	now     atomic.Int64 // Unix microseconds; also read by the store's sweeper goroutine
	request *requestAdapter
	// inspect, if not nil, is called with each admission before its response is settled.
	inspect    func(*engine.Admission, *accesslog.Entry)
	aggregator *denialAggregator

	// decisions has one element per entry of the last call to decideEntries.
	decisions   []decision
	counters    []limitCounters
	offeredRate rateCounter
	backend     backendLoad

	firstTime, delayedCount int64
	// untrustedProxyCount counts the requests that have X-Forwarded-For but were
	// attributed to a private or loopback peer, which is probably a proxy.
	untrustedProxyCount int64
}

type decision struct {
	client  netip.Addr
	refused bool
}

// limitCounters holds the statistics of one limit. It retains only refused keys, so
// that its size does not depend on the number of allowed clients.
type limitCounters struct {
	matchedCount, refusedCount, bannedCount, delayedCount int64

	refusalSeries timeSeries
	// clients is written by the aggregator's goroutine. It is allocated separately to
	// avoid false sharing.
	clients *refusedClients
}

func (r *replayer) newRun(p *policy.Policy) *engineRun {
	run := &engineRun{policy: p, request: newRequestAdapter(p, r.Log.ExtraFields), counters: make([]limitCounters, len(p.Limits))}
	run.aggregator = &denialAggregator{policy: p, request: newRequestAdapter(p, r.Log.ExtraFields)}
	for i := range run.counters {
		run.counters[i].clients = &refusedClients{topN: r.TopN}
	}
	// With unbounded MaxKeys the store evicts only expired keys, which affects no decision.
	store := weir.NewMemoryStore(weir.MemoryOptions{MaxKeys: math.MaxInt, Clock: func() time.Time { return time.UnixMicro(run.now.Load()) }})
	limiter, _ := weir.New(weir.WithStore(store)) // New cannot fail without limits
	run.engine = engine.New(p, limiter, slog.New(slog.DiscardHandler))
	return run
}

func (r *engineRun) decideEntries(entries []accesslog.Entry) {
	if r.decisions == nil {
		r.firstTime = entries[0].Time
	}
	r.decisions = r.decisions[:0]
	for i := range entries {
		r.decideEntry(&entries[i])
	}
	r.aggregator.swapBuffers()
}

func (r *engineRun) decideEntry(e *accesslog.Entry) {
	if e.Time != r.now.Load() {
		r.now.Store(e.Time)
	}
	admission := r.engine.DecideInput(context.Background(), r.request.buildInput(e))
	defer admission.Finish()
	r.decisions = append(r.decisions, decision{admission.Client, admission.Outcome() == engine.Refused})
	r.offeredRate.addRequest(e.Time)
	if e.ForwardedFor != "" && admission.Client == e.Address && (e.Address.IsPrivate() || e.Address.IsLoopback()) {
		r.untrustedProxyCount++
	}
	r.updateCounters(admission, e)
	if r.inspect != nil {
		r.inspect(admission, e)
	}
	if admission.Status != 0 {
		return
	}
	if r.backend.admitRequest(e.Time, admission.Delay()); admission.Delay() > 0 {
		r.delayedCount++
	}
	if e.Status == statusClientClosed {
		return // there is no upstream status, so Finish settles the charges as for a truncated response
	}
	if e.Status != 0 {
		admission.ObserveResponse(e.Status, http.Header(nil))
	}
	admission.Settle()
}

// updateCounters counts the request once per matched limit, even if the limit has
// several rates.
func (r *engineRun) updateCounters(admission *engine.Admission, e *accesslog.Entry) {
	for results := admission.Results; len(results) > 0; {
		m, banned := results[0].Match, results[0].Banned
		refused, delayed := false, false
		for ; len(results) > 0 && results[0].Match == m; results = results[1:] {
			refused, delayed = refused || !results[0].Allowed, delayed || results[0].Delay > 0
		}
		counters := &r.counters[m.Limit.Index]
		if counters.matchedCount++; banned {
			counters.bannedCount++
		}
		if refused {
			counters.refusedCount++
			counters.refusalSeries.addSample(e.Time/microsPerSecond, 1)
			r.aggregator.recordRefusal(e, m, counters.clients)
		} else if delayed && admission.Status == 0 {
			counters.delayedCount++
		}
	}
}
