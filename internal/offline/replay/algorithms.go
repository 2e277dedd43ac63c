package replay

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/offline/accesslog"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/store"
)

// An AlgorithmComparison holds the results of one limit, in isolation, under each algorithm.
type AlgorithmComparison struct {
	Limit   string            `json:"limit"`
	Results []AlgorithmResult `json:"results"`
	// CounterError is nil unless both sliding windows were evaluated.
	CounterError *CounterError `json:"counter_error,omitempty"`
}

// An AlgorithmResult is the result of a limit under one algorithm.
type AlgorithmResult struct {
	Algorithm string `json:"algorithm"`
	// SkipReason is the reason why the algorithm does not support the limit's rate, or "".
	SkipReason string `json:"not_evaluated,omitempty"`
	*AlgorithmStats
}

// AlgorithmStats counts the decisions of one algorithm.
type AlgorithmStats struct {
	RefusedCount   int64 `json:"refused"`
	ClientsRefused int   `json:"clients_refused"`
	// MaxBursts has one element per distinct period of the limit.
	MaxBursts []Burst `json:"worst_bursts"`
}

// A Burst is the maximum cost allowed for one key in any interval of Seconds.
type Burst struct {
	AllowedCost int64   `json:"allowed"`
	Seconds     float64 `json:"within_sec"`
}

// CounterError counts the requests for which the sliding window counter and the exact
// sliding window log made different decisions.
type CounterError struct {
	WronglyAllowed int64 `json:"wrongly_allowed"`
	WronglyRefused int64 `json:"wrongly_refused"`
	// MatchedCount is the number of requests that the limit matched.
	MatchedCount int64 `json:"of"`
}

const algorithmCount = weir.AlgorithmSlidingWindowLog + 1

type algorithmComparer struct {
	limit         *policy.Limit
	algorithmRuns [algorithmCount]algorithmRun
	counterError  CounterError
}

// An algorithmRun has either an engineRun or, if the algorithm is unsupported, an err.
type algorithmRun struct {
	*engineRun
	err    error
	meters []burstMeter
}

// A burstMeter measures bursts with a sliding window log whose rate is never reached.
type burstMeter struct {
	rule     *weir.Rule
	maxBurst int64
}

func (r *replayer) newAlgorithmComparer(l *policy.Limit) *algorithmComparer {
	c := &algorithmComparer{limit: l}
	for algorithm := range algorithmCount {
		run := &c.algorithmRuns[algorithm]
		variant, err := l.WithAlgorithm(algorithm)
		if run.err = err; err != nil {
			continue
		}
		run.engineRun = r.newIsolatedRun(variant)
		run.inspect = run.measureBurst
		for _, period := range listPeriods(l) {
			// The rule is unnamed, so it shares no counters with a limit. Compile cannot
			// fail, because period comes from a compiled limit.
			rule, _ := maximizeRate(weir.SlidingWindowLog(1, period)).Compile()
			run.meters = append(run.meters, burstMeter{rule: rule})
		}
	}
	return c
}

func listPeriods(l *policy.Limit) (periods []time.Duration) {
	for _, rate := range l.ListRates() {
		periods = append(periods, rate.Window())
	}
	slices.Sort(periods)
	return slices.Compact(periods)
}

// maximizeRate returns limit with the maximum valid rate for its period.
func maximizeRate(limit weir.Limit) weir.Limit {
	limit.Rate = float64(min(limit.Window().Nanoseconds(), store.MaxUnits))
	return limit
}

func (run *algorithmRun) measureBurst(admission *engine.Admission, entry *accesslog.Entry) {
	if admission.Status != 0 || len(admission.Results) == 0 {
		return
	}
	m := admission.Results[0].Match
	if count := m.Limit.Count; count != nil && entry.Status != 0 && !count.CountsStatus(entry.Status) {
		return
	}
	for i := range run.meters {
		meter := &run.meters[i]
		check := [...]weir.Check{{Rule: meter.rule, Key: m.Key, Cost: m.Cost}}
		d, _ := run.engine.Limiter().Decide(context.Background(), check[:]) // Decide cannot fail: the engine has decided the same key and cost
		meter.maxBurst = max(meter.maxBurst, d.Capacity-d.Remaining)
	}
}

func (c *algorithmComparer) listRuns() (runs []*engineRun) {
	for _, run := range c.algorithmRuns {
		if run.engineRun != nil {
			runs = append(runs, run.engineRun)
		}
	}
	return runs
}

func (c *algorithmComparer) getSlidingWindowRuns() (counter, log *algorithmRun, ok bool) {
	counter, log = &c.algorithmRuns[weir.AlgorithmSlidingWindowCounter], &c.algorithmRuns[weir.AlgorithmSlidingWindowLog]
	return counter, log, cmp.Or(counter.err, log.err) == nil
}

func (c *algorithmComparer) compareDecisions() {
	counter, log, ok := c.getSlidingWindowRuns()
	if !ok {
		return
	}
	for i, exact := range log.decisions {
		switch estimate := counter.decisions[i]; {
		case exact.refused && !estimate.refused:
			c.counterError.WronglyAllowed++
		case estimate.refused && !exact.refused:
			c.counterError.WronglyRefused++
		}
	}
}

func (c *algorithmComparer) buildComparison() AlgorithmComparison {
	result := AlgorithmComparison{Limit: c.limit.Name}
	for algorithm, run := range c.algorithmRuns {
		algorithmResult := AlgorithmResult{Algorithm: weir.Algorithm(algorithm).String()}
		if run.err != nil {
			algorithmResult.SkipReason = run.err.Error()
		} else {
			counters := &run.counters[c.limit.Index]
			algorithmResult.AlgorithmStats = &AlgorithmStats{RefusedCount: counters.refusedCount, ClientsRefused: counters.clients.clientCount}
			for _, m := range run.meters {
				algorithmResult.MaxBursts = append(algorithmResult.MaxBursts, Burst{m.maxBurst, float64(m.rule.Params.Period) / 1e6})
			}
		}
		result.Results = append(result.Results, algorithmResult)
	}
	if _, log, ok := c.getSlidingWindowRuns(); ok {
		counterError := c.counterError
		counterError.MatchedCount, result.CounterError = log.counters[c.limit.Index].matchedCount, &counterError
	}
	return result
}
