package algorithm

import (
	"cmp"
	"fmt"
	"math"
	"time"

	"github.com/weir/weir/store"
)

// NewBucketParams returns the parameters of a token bucket that refills at rate
// tokens per period, with that ratio reduced to integers in lowest terms. A
// capacity of 0 means rate, rounded up.
func NewBucketParams(rate float64, period time.Duration, capacity int64, maxDelay time.Duration) (store.Params, error) {
	// Token fractions are in units of 1/(period×maxScale), independent of rate.
	maxScale := int64(1)
	for maxScale < 1e9 && period.Microseconds()*maxScale*10 <= MaxOperand {
		maxScale *= 10
	}
	scale := int64(1)
	for math.Round(rate*float64(scale))/float64(scale) != rate {
		if scale *= 10; scale > maxScale || rate*float64(scale) > MaxRate {
			return store.Params{}, fmt.Errorf("the rate %v has too many decimals to be represented exactly; use a whole number and a longer period", rate)
		}
	}
	scaledRate, scaledPeriod := max(int64(math.Round(rate*float64(scale))), 1), period.Microseconds()*scale
	divisor := gcd(scaledRate, scaledPeriod)
	p := store.Params{
		Kind: store.TokenBucket, Capacity: cmp.Or(capacity, int64(math.Ceil(rate))), MaxDelay: maxDelay.Microseconds(),
		Rate: scaledRate / divisor, Period: scaledPeriod / divisor, Resolution: maxScale / scale * divisor,
	}
	if rate > 0 && float64(p.Capacity)*float64(p.Period)/float64(p.Rate) > MaxLifetime {
		return p, fmt.Errorf("a capacity of %d would take over 100 years to refill; lower it or raise the rate", p.Capacity)
	}
	return p, nil
}

func gcd(a, b int64) int64 {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}
