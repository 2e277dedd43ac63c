package envoy

import (
	"errors"
	"sync/atomic"
	"time"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"

	"github.com/weir/weir"
)

const day = 24 * time.Hour

// unitLengths holds the duration of each unit in envoyproxy/ratelimit, whose windows are
// aligned to the Unix epoch and not to the calendar.
var unitLengths = [...]time.Duration{
	rls.RateLimitResponse_RateLimit_SECOND: time.Second,
	rls.RateLimitResponse_RateLimit_MINUTE: time.Minute,
	rls.RateLimitResponse_RateLimit_HOUR:   time.Hour,
	rls.RateLimitResponse_RateLimit_DAY:    day,
	rls.RateLimitResponse_RateLimit_WEEK:   7 * day,
	rls.RateLimitResponse_RateLimit_MONTH:  30 * day,
	rls.RateLimitResponse_RateLimit_YEAR:   365 * day,
}

// A rate is a number of requests per multiplier units, as in Envoy's API.
type rate struct {
	requestCount uint32
	unit         rls.RateLimitResponse_RateLimit_Unit
	multiplier   uint32
}

// A rule is a "rate_limit" in a file, or a descriptor's override.
type rule struct {
	name      string
	replaces  []string
	shadow    bool
	quotaMode bool

	// compiled is nil if the rule is unlimited.
	compiled *weir.Rule
	// windowSeconds is the period in seconds, or 0 if the algorithm is not the fixed window.
	windowSeconds int64
	limit         rate

	metricLabel string
	counters    *ruleCounters
}

type ruleCounters struct{ withinLimitCount, overLimitCount atomic.Uint64 }

func (r *rule) setRate(limit rate, algorithm weir.Algorithm) (err error) {
	if limit.unit <= 0 || int(limit.unit) >= len(unitLengths) {
		return errors.New("the limit has no known unit")
	}
	length := unitLengths[limit.unit]
	if int64(limit.multiplier) > int64(366*day/length) {
		return errors.New("unit_multiplier makes the period longer than a year")
	}
	period := length * time.Duration(limit.multiplier)
	if algorithm == weir.AlgorithmFixedWindow {
		r.windowSeconds = int64(period / time.Second)
	}
	r.limit = limit
	// All rules have the same Name because, as in envoyproxy/ratelimit, a counter is identified
	// by the descriptor and the period. The limiter's maximum rate is 10⁹ per second.
	r.compiled, err = weir.Limit{
		Name: "\x00envoy", Algorithm: algorithm, Period: period, Rate: min(float64(limit.requestCount), 1e9*period.Seconds()),
	}.Compile()
	return err
}
