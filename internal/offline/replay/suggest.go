package replay

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v4"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/offline/accesslog"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/store"
)

// A Suggestion is the lowest rate and capacity at which a limit, in isolation, never
// refuses Percent percent of its clients. Both are unset if the limit matched no request.
type Suggestion struct {
	Limit       string  `json:"limit"`
	Percent     float64 `json:"share"`
	ClientCount int     `json:"clients"`
	Algorithm   string  `json:"algorithm,omitempty"`
	Rate        string  `json:"rate,omitempty"`
	Capacity    int64   `json:"capacity,omitempty"`
	YAML        string  `json:"yaml,omitempty"`
	// ClientsRefused and RefusedCount are measured by replaying the suggested rate.
	ClientsRefused int   `json:"clients_refused"`
	RefusedCount   int64 `json:"refused"`
}

// A rateSearch finds the lowest sufficient rate for one limit. Each candidate rate
// costs one pass over the log.
type rateSearch struct {
	*replayer
	limit *policy.Limit
	// rate supplies the algorithm and period, which the search does not vary.
	rate        weir.Limit
	clientCount int
	// err is the first error. Once it is set, replayWithRate does nothing.
	err error
}

func (r *replayer) suggestRate(l *policy.Limit) (Suggestion, error) {
	s := &rateSearch{replayer: r, limit: l}
	s.rate = slices.MinFunc(l.ListRates(), func(a, b weir.Limit) int { return cmp.Compare(a.Window(), b.Window()) })
	s.rate.Capacity, s.rate.MaxDelay = 0, 0
	minimalLimit := s.rate
	if minimalLimit.Algorithm == weir.AlgorithmTokenBucket {
		minimalLimit = s.findMinimalBucket()
	} else {
		minimalLimit.Rate = float64(s.measureRequiredCapacity(maximizeRate(minimalLimit)))
	}
	result := Suggestion{Limit: l.Name, Percent: r.SuggestPercent, ClientCount: s.clientCount}
	if s.clientCount == 0 {
		return result, s.err
	}

	verification := s.replayWithRate(minimalLimit, nil)
	if s.err != nil {
		return result, s.err
	}
	result.Algorithm, result.Rate, result.Capacity = minimalLimit.Algorithm.String(), policy.FormatRate(minimalLimit), minimalLimit.Capacity
	result.ClientsRefused, result.RefusedCount = verification.clients.clientCount, verification.refusedCount
	if s.clientCount-result.ClientsRefused < s.countRequiredClients() {
		return result, fmt.Errorf("the suggested rate %s refused %d of %d clients in verification; the log may have changed between passes", result.Rate, result.ClientsRefused, s.clientCount)
	}
	type limitFields struct {
		Algorithm, Rate string
		Capacity        int64 `yaml:",omitempty"`
	}
	text, err := yaml.Dump(map[string]map[string]limitFields{"limits": {l.Name: {result.Algorithm, result.Rate, result.Capacity}}}, yaml.WithIndent(2))
	result.YAML = string(text)
	return result, err
}

// countRequiredClients returns the minimum number of clients that must have no refusal.
func (s *rateSearch) countRequiredClients() int {
	const roundingError = 1e-7
	return max(int(math.Ceil(float64(s.clientCount)*s.SuggestPercent/100-roundingError)), 1)
}

// replayWithRate replays s.limit in isolation at rate and returns its counters, which
// are valid only if s.err is nil.
func (s *rateSearch) replayWithRate(rate weir.Limit, inspect func(*engine.Admission, *accesslog.Entry)) *limitCounters {
	variant, err := s.limit.WithRate(rate)
	if s.err = cmp.Or(s.err, err); s.err != nil {
		return nil
	}
	candidateRun := s.newIsolatedRun(variant)
	candidateRun.inspect = inspect
	_, s.err = s.replayLog([]*engineRun{candidateRun})
	return &candidateRun.counters[variant.Index]
}

// measureRequiredCapacity replays unboundedLimit, a limit high enough to refuse nothing,
// and returns the lowest capacity that suffices for countRequiredClients clients. A
// client that is never refused has the same usage under any capacity, so its peak
// usage is exactly the capacity that it requires.
func (s *rateSearch) measureRequiredCapacity(unboundedLimit weir.Limit) int64 {
	var peakUsage []int64
	indexByKey := make(map[string]int)
	s.replayWithRate(unboundedLimit, func(admission *engine.Admission, _ *accesslog.Entry) {
		for i := range admission.Results {
			r := &admission.Results[i]
			index, found := indexByKey[r.Match.Key]
			if !found {
				index, peakUsage = len(peakUsage), append(peakUsage, 1)
				indexByKey[strings.Clone(r.Match.Key)] = index
			}
			if peakUsage[index] = max(peakUsage[index], r.Capacity-r.Remaining); !r.Allowed {
				peakUsage[index] = store.MaxUnits
			}
		}
	})
	if s.clientCount = len(peakUsage); s.clientCount == 0 {
		return 1
	}
	slices.Sort(peakUsage)
	return peakUsage[s.countRequiredClients()-1]
}

// findMinimalBucket returns a token bucket in which neither rate nor capacity can be
// reduced. A lower rate can require a higher capacity, so it finds the lowest sufficient
// rate at the default capacity, then minimizes the capacity, then the rate.
func (s *rateSearch) findMinimalBucket() weir.Limit {
	// A bucket of N per period allows all traffic that a sliding log of N allows, and
	// less than 2N in any period. That bounds the search.
	slidingLogRate := s.measureRequiredCapacity(maximizeRate(weir.SlidingWindowLog(1, s.rate.Window())))
	capacities := make(map[int64]int64)
	getCapacity := func(rate int64) int64 {
		if capacities[rate] == 0 {
			const maxRefillTime = 99 * 365 * 24 * time.Hour
			unboundedLimit := s.rate
			unboundedLimit.Rate = float64(rate)
			unboundedLimit.Capacity = int64(min(unboundedLimit.Rate*float64(maxRefillTime/unboundedLimit.Window()), store.MaxUnits))
			capacities[rate] = s.measureRequiredCapacity(unboundedLimit)
		}
		return capacities[rate]
	}
	rate := searchMinimum(max(slidingLogRate/2, 1), slidingLogRate, func(rate int64) bool { return getCapacity(rate) <= rate })
	capacity := getCapacity(rate)
	if capacity == rate { // if capacity < rate, every lower rate is already known to be insufficient
		rate = searchMinimum(1, rate, func(rate int64) bool { return getCapacity(rate) <= capacity })
	}
	minimalLimit := s.rate
	minimalLimit.Rate, minimalLimit.Capacity = float64(rate), capacity
	return minimalLimit
}

// searchMinimum returns the lowest value in [low, high] for which isSufficient is true,
// by binary search. isSufficient(high) must be true.
func searchMinimum(low, high int64, isSufficient func(int64) bool) int64 {
	for low < high {
		if middle := low + (high-low)/2; isSufficient(middle) {
			high = middle
		} else {
			low = middle + 1
		}
	}
	return high
}
