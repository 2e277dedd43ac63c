package replay

import (
	"fmt"
	"time"

	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/offline/accesslog"
	"github.com/weir/weir/internal/policy"
)

// A Report is the result of a replay. docs/replay.md documents its JSON encoding.
type Report struct {
	accesslog.Stats
	RequestCount int64     `json:"requests"`
	StartTime    time.Time `json:"from"`
	EndTime      time.Time `json:"to"`
	// PeakOffered is the highest request rate before limiting.
	PeakOffered Peak `json:"peak_offered"`
	Outcome
	Comparison  *Comparison           `json:"compare,omitempty"`
	Algorithms  []AlgorithmComparison `json:"algorithms,omitempty"`
	Suggestions []Suggestion          `json:"suggestions,omitempty"`
	// Warnings describe possible inaccuracies in the results.
	Warnings []string `json:"warnings,omitempty"`

	offeredSeries timeSeries
}

// An Outcome summarizes the decisions of one policy.
type Outcome struct {
	Policy       string `json:"policy"`
	AllowedCount int64  `json:"allowed"`
	RefusedCount int64  `json:"refused"`
	// InvalidCount counts the requests that the engine would reject with status 400.
	InvalidCount int64 `json:"invalid"`
	// DelayedCount is a subset of AllowedCount.
	DelayedCount int64 `json:"delayed"`
	// PeakAllowed is the highest request rate at the backend.
	PeakAllowed Peak    `json:"peak_allowed"`
	Limits      []Limit `json:"limits"`

	allowedSeries timeSeries
}

// A Peak is the maximum request count in one wall-clock second.
type Peak struct {
	PerSecond int64     `json:"per_second"`
	At        time.Time `json:"at,omitzero"`
}

// A Limit is the result for one limit of a policy.
type Limit struct {
	Name string `json:"name"`
	Mode string `json:"mode"`
	// SkipReason is the reason why LimitStats is nil, or "".
	SkipReason string `json:"not_evaluated,omitempty"`
	*LimitStats
}

// LimitStats counts the decisions of a limit, including those in shadow mode. A
// request that exceeds several limits is counted in each.
type LimitStats struct {
	MatchedCount   int64 `json:"matched"`
	RefusedCount   int64 `json:"refused"`
	ClientsRefused int   `json:"clients_refused"`
	// BannedCount is a subset of RefusedCount.
	BannedCount  int64    `json:"banned"`
	DelayedCount int64    `json:"delayed"`
	TopClients   []Client `json:"top_clients,omitempty"`
	// Timeline lists the time steps that have at least one refusal.
	Timeline    []TimelinePoint `json:"timeline,omitempty"`
	StepSeconds int64           `json:"timeline_step_sec"`

	refusalSeries timeSeries
}

// A Client is one key that a limit refused. Its times are truncated to seconds.
type Client struct {
	Client           string    `json:"client"`
	RefusedCount     int64     `json:"refused"`
	FirstRefusalTime time.Time `json:"first"`
	LastRefusalTime  time.Time `json:"last"`
}

// A TimelinePoint is the refusal count of the time step that starts at At.
type TimelinePoint struct {
	At           time.Time `json:"at"`
	RefusedCount int64     `json:"refused"`
}

func (r *Report) addWarning(format string, args ...any) {
	r.Warnings = append(r.Warnings, fmt.Sprintf(format, args...))
}

func (r *Report) summarizeLog(primary *engineRun, horizon time.Duration) {
	primary.offeredRate.flushSecond()
	r.RequestCount, r.StartTime, r.EndTime = r.LineCount-r.SkippedCount, convertMicrosToTime(primary.firstTime), convertMicrosToTime(primary.now.Load())
	r.PeakOffered, r.offeredSeries = getPeak(&primary.offeredRate), primary.offeredRate.timeSeries
	if r.LateCount > 0 {
		r.addWarning("%s came over %v out of order and had to be replayed late, which can add refusals. Pass each file as a separate argument, or increase --horizon.",
			formatCount(r.LateCount, "line"), horizon)
	}
	if primary.untrustedProxyCount > 0 {
		r.addWarning("%s with X-Forwarded-For counted under the private peer address. If that peer is your proxy, add it to trusted_proxies.",
			formatCount(primary.untrustedProxyCount, "request"))
	}
}

// buildOutcome summarizes run, which evaluated the evaluable limits of p.
func (r *replayer) buildOutcome(p *policy.Policy, run *engineRun) Outcome {
	run.backend.flushAll()
	requests := run.engine.Stats().Requests
	o := Outcome{
		Policy:       "the policy",
		AllowedCount: int64(requests[engine.Allowed]), RefusedCount: int64(requests[engine.Refused]), InvalidCount: int64(requests[engine.Invalid]),
		DelayedCount: run.delayedCount, PeakAllowed: getPeak(&run.backend.rateCounter), Limits: []Limit{}, allowedSeries: run.backend.timeSeries,
	}
	if p.Path != "" {
		o.Policy = p.Path
	}
	for i, l := range p.Limits {
		limit := Limit{Name: l.Name, Mode: l.Mode.String(), SkipReason: r.findSkipReason(l)}
		if limit.SkipReason == "" {
			limit.LimitStats = run.counters[i].buildStats(r.report.buildAxis())
		}
		o.Limits = append(o.Limits, limit)
	}
	if run.backend.peakWaiters > p.MaxWaiters {
		r.report.addWarning("Under %s, %s waited concurrently. A node refuses requests beyond max_waiters (%d); the replay does not enforce that maximum.",
			o.Policy, formatCount(run.backend.peakWaiters, "request"), p.MaxWaiters)
	}
	return o
}

func (c *limitCounters) buildStats(a timeAxis) *LimitStats {
	stats := &LimitStats{
		MatchedCount: c.matchedCount, RefusedCount: c.refusedCount, ClientsRefused: c.clients.clientCount, BannedCount: c.bannedCount, DelayedCount: c.delayedCount,
		TopClients: c.clients.listTopClients(), StepSeconds: a.step, refusalSeries: c.refusalSeries,
	}
	for i, n := range a.sumByColumn(c.refusalSeries) {
		if n > 0 {
			stats.Timeline = append(stats.Timeline, TimelinePoint{a.getColumnTime(i), n})
		}
	}
	return stats
}

func getPeak(counter *rateCounter) Peak {
	if counter.peak == 0 {
		return Peak{}
	}
	return Peak{counter.peak, convertMicrosToTime(counter.peakSecond * microsPerSecond)}
}

func convertMicrosToTime(micros int64) time.Time { return time.UnixMicro(micros).UTC() }

// A timeAxis divides the log's time range into chart columns.
type timeAxis struct {
	start, step int64 // start is in Unix seconds, and step in seconds
	columnCount int
}

const maxColumns = 180

func (r *Report) buildAxis() timeAxis {
	for level := 0; ; level++ {
		step := getStepSeconds(level)
		first, last := r.StartTime.Unix()/step, r.EndTime.Unix()/step
		if last-first < maxColumns {
			return timeAxis{first * step, step, int(last-first) + 1}
		}
	}
}

func (a timeAxis) getColumnTime(column int) time.Time {
	return time.Unix(a.start+int64(column)*a.step, 0).UTC()
}

// getColumnIndex returns the column of p. Requests delayed past the end of the log
// are clamped to the last column.
func (a timeAxis) getColumnIndex(p point) int {
	return min(max(int((p.start-a.start)/a.step), 0), a.columnCount-1)
}

func (a timeAxis) sumByColumn(s timeSeries) []int64 {
	values := make([]int64, a.columnCount)
	for _, p := range s.points {
		values[a.getColumnIndex(p)] += p.sum
	}
	return values
}

func (a timeAxis) maxByColumn(s timeSeries) []int64 {
	values := make([]int64, a.columnCount)
	for _, p := range s.points {
		values[a.getColumnIndex(p)] = max(values[a.getColumnIndex(p)], p.peak)
	}
	return values
}
