package store

// A Rule is a compiled limit, as returned by weir.Limit.Compile. It must not be
// modified, and is then safe for concurrent use.
type Rule struct {
	// ID is shared by the rules that share counters. It is part of the stored format.
	ID [2]uint64
	// Params applies at all times, unless CalendarParams is set.
	Params Params
	// CalendarParams is set if the windows differ in length. It returns the
	// parameters that apply within half a window of now.
	CalendarParams func(now int64) *Params
	// Interpret computes [Check.Decision].
	Interpret func(*Check) Decision
	// Meter is nil unless the rule's counters are meters. It changes the form of a check's
	// Key; see [Check.CounterKey].
	Meter *Meter

	Name string
	// OnFailure is 0 if the rule follows its limiter's policy.
	OnFailure FailurePolicy
	// Leased is set for a concurrency limit, whose charges are expiring leases.
	Leased bool
	// Refundable is set if the rule's charges may be refunded long after they are made.
	Refundable bool
	// Global is set if all clients share one counter, whose limit is divided among the
	// nodes while the store is failing.
	Global bool
	// Replicated is set if each charge must be replicated to every node's fallback, as for a ban.
	Replicated bool
	// KeyIsDigest is set if a check's Key is the SHA-256 of the key, as in a write that
	// was saved to a file. Only a store that holds keys by that digest supports it.
	KeyIsDigest bool
}

// ParamsAt returns the parameters that apply at now.
func (r *Rule) ParamsAt(now int64) *Params {
	if r.CalendarParams != nil {
		return r.CalendarParams(now)
	}
	return &r.Params
}

// Capacity returns the maximum number of units that the rule admits at once.
func (r *Rule) Capacity() int64 { return max(r.Params.Capacity, 0) }

// Kind selects an algorithm. Its values are part of the script protocol of package
// redisstore.
type Kind uint8

// The algorithms. A concurrency limit is a SlidingLog of leases.
const (
	TokenBucket Kind = iota
	FixedWindow
	SlidingCounter
	SlidingLog
)

// DenyAll is the [Params.Capacity] of a rule that refuses even a cost of 0.
const DenyAll = -1

// Params are a rule's integer parameters. Durations are in microseconds.
type Params struct {
	Kind Kind
	// Capacity is the maximum number of units in use at once.
	Capacity int64
	// Period is the window length, or the time in which a bucket drains Rate tokens.
	Period int64
	// Rate, for a fixed window, is 0 unless the windows start at a billing anchor. It is then
	// the length of the window that ends at WindowOffset. Since an anchor can change, such a
	// counter expires with the current window, and is empty if its first charge precedes that.
	Rate int64
	// Resolution, for a bucket, sets the unit of a token fraction to
	// 1/(Period×Resolution). That product must not depend on the rate, so that a
	// stored fraction keeps its value when the rate changes. Rate×Resolution must fit
	// an int64, which holds for up to 2,000 tokens per microsecond. For a log, charge
	// times are rounded down to a multiple of Resolution.
	Resolution int64
	// WindowOffset is the start time of an arbitrary window, which aligns all windows.
	WindowOffset int64
	// MaxDelay lets a bucket admit a request whose tokens are refilled within that duration.
	MaxDelay int64
}

// State is a counter's usage. The zero State is a counter that was never charged.
type State struct {
	// At is the time that the state describes.
	At int64
	// Expires is the time at which the usage reaches zero, as set by the last write.
	Expires int64
	// Used is the number of whole units in use. For a SlidingCounter, it covers only
	// the current window.
	Used int64
	// Extra depends on the algorithm:
	//
	//	TokenBucket     the token fraction in use beyond Used
	//	FixedWindow     the time of the window's first charge
	//	SlidingCounter  the units used in the previous window
	//	SlidingLog      the time of the charge whose expiry admits the check's cost or,
	//	                if that is within the limit, of the oldest charge
	Extra int64
}

// FailurePolicy selects how a limit is decided while its store is failing.
type FailurePolicy uint8

// The failure policies, which package weir documents.
const (
	FailLocal FailurePolicy = iota + 1
	FailOpen
	FailClosed
)

// String returns the policy's name in a policy file.
func (p FailurePolicy) String() string {
	switch p {
	case FailOpen:
		return "open"
	case FailClosed:
		return "closed"
	}
	return "local"
}
