package store

import "time"

// A Decision is the result of a request. With several limits, its fields describe
// the most restrictive: the refusing limit with the longest RetryAfter or, if none
// refuses, the limit with the lowest ratio of Remaining to Capacity.
type Decision struct {
	Allowed bool
	// Never reports that retrying cannot succeed: the rate is 0, or the cost exceeds
	// Capacity.
	Never bool
	// Degraded reports that the store failed and a failure policy set the decision.
	Degraded bool
	// Limit is the name of the limit that the other fields describe.
	Limit string
	// Capacity is the maximum number of units that the limit admits at once.
	Capacity int64
	// Remaining is the number of whole units available.
	Remaining int64
	// RetryAfter, for a refusal, is the time until the same request is within every
	// limit, assuming no other requests.
	RetryAfter time.Duration
	// ResetAfter is the time until Remaining equals Capacity.
	ResetAfter time.Duration
	// Delay is how long an allowed request must wait before it proceeds. It is 0
	// unless a limit has a MaxDelay.
	Delay time.Duration
}
