package weir

import (
	"fmt"
	"time"
)

// Algorithm is a rate limiting algorithm.
type Algorithm uint8

// The algorithms. Each is documented on the constructor of the same name.
const (
	AlgorithmTokenBucket Algorithm = iota
	AlgorithmFixedWindow
	AlgorithmSlidingWindowCounter
	AlgorithmSlidingWindowLog
	// AlgorithmConcurrency is the algorithm of "concurrent" in a policy file: a
	// semaphore whose permits are leases. A lease that is neither renewed nor released
	// expires in the last eighth of the Period.
	AlgorithmConcurrency
)

// algorithmNames are hashed into rule IDs, so they are part of the stored format.
var algorithmNames = [...]string{"token_bucket", "fixed_window", "sliding_window_counter", "sliding_window_log", "leases"}

// String returns the algorithm's name in a policy file.
func (a Algorithm) String() string {
	if int(a) < len(algorithmNames) {
		return algorithmNames[a]
	}
	return fmt.Sprintf("Algorithm(%d)", a)
}

// Calendar is a window that is aligned to calendar dates.
type Calendar uint8

// The calendar windows. A week starts on Monday.
const (
	Day Calendar = iota + 1
	Week
	Month
	Year
)

// A Limit allows Rate units per period, under an algorithm.
//
// A counter is identified by Name, Algorithm, the period and the key. Limits that
// differ only in Rate or Capacity share their counters.
type Limit struct {
	// Name distinguishes the limit from others in the same store.
	Name      string
	Algorithm Algorithm
	// Rate is at most 10¹², and at most 10⁹ per second. Only a token bucket accepts a
	// fractional rate. A rate of 0 refuses every request.
	Rate float64
	// Period is from a millisecond to a year. Windows are aligned to the Unix
	// epoch.
	Period time.Duration
	// Calendar is an alternative to Period. Month and Year require a fixed window.
	Calendar Calendar
	// Location is the time zone of a fixed window's Calendar; nil means UTC.
	Location *time.Location
	// Capacity is the size of a token bucket; 0 means Rate, rounded up.
	Capacity int64
	// MaxDelay, at most an hour, lets an empty token bucket allow a request whose tokens
	// are refilled within that duration. The caller must wait for the decision's Delay.
	MaxDelay time.Duration
	// OnFailure overrides the limiter's policy for this limit.
	OnFailure FailurePolicy
}

const day = 24 * time.Hour

// Window returns the length of the limit's period, counting a day as 24 hours, a
// month as 30 days and a year as 365.
func (l Limit) Window() time.Duration {
	switch l.Calendar {
	case Day:
		return day
	case Week:
		return 7 * day
	case Month:
		return 30 * day
	case Year:
		return 365 * day
	}
	return l.Period
}

// TokenBucket allows n per period, in bursts of up to n. It starts full and
// refills continuously.
func TokenBucket(n int64, period time.Duration) Limit {
	return Limit{Algorithm: AlgorithmTokenBucket, Rate: float64(n), Period: period}
}

// FixedWindow allows n in each window. Up to 2n can be admitted around a window boundary.
func FixedWindow(n int64, period time.Duration) Limit {
	return Limit{Algorithm: AlgorithmFixedWindow, Rate: float64(n), Period: period}
}

// SlidingWindowCounter allows n in the last period, assuming that the previous
// window's charges were evenly distributed.
func SlidingWindowCounter(n int64, period time.Duration) Limit {
	return Limit{Algorithm: AlgorithmSlidingWindowCounter, Rate: float64(n), Period: period}
}

// SlidingWindowLog allows n in any interval of one period. It keeps an entry for
// each charge.
func SlidingWindowLog(n int64, period time.Duration) Limit {
	return Limit{Algorithm: AlgorithmSlidingWindowLog, Rate: float64(n), Period: period}
}

// Named returns a copy of the limit with Name set.
func (l Limit) Named(name string) Limit {
	l.Name = name
	return l
}

// WithCapacity returns a copy of the token bucket that allows bursts of n.
func (l Limit) WithCapacity(n int64) Limit {
	l.Capacity = n
	return l
}
