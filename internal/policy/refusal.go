package policy

import (
	"net/http"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/transport/httpheader"
)

// Refusal is the response to a request that a limit refuses. Body and the header
// values may contain the placeholders {{retry_after}} and {{limit}}.
type Refusal struct {
	Status  int
	Body    string
	HasBody bool
	// JSON reports whether Body is valid JSON after placeholder substitution.
	JSON    bool
	Headers []httpheader.Field
}

// NewDefaultRefusal returns the refusal of a limit that has no "on_exceeded".
func NewDefaultRefusal() Refusal { return Refusal{Status: http.StatusTooManyRequests} }

// A Ban refuses all requests of a key for Duration.
//
// It is stored as a negative balance in a token bucket of capacity 1 that refills one
// token per millisecond. The duration is therefore a cost, not a period, and
// changing it does not end active bans.
type Ban struct {
	Duration             time.Duration
	checkRule, startRule *weir.Rule
}

func newBan(limitName string, duration time.Duration, onFailure weir.FailurePolicy) *Ban {
	limit := weir.TokenBucket(1, time.Millisecond).Named(limitName + "\x00ban")
	limit.OnFailure = onFailure
	b := &Ban{Duration: duration}
	b.checkRule, _ = limit.Compile()
	b.startRule, _ = limit.WithCapacity(duration.Milliseconds() + 1).Compile()
	b.startRule.Replicated = true
	return b
}

// NewStatusCheck returns the check that is refused while key is banned.
func (b *Ban) NewStatusCheck(key string) weir.Check { return weir.Check{Rule: b.checkRule, Key: key} }

// NewStartCheck returns the check that bans key. It is admitted only if the bucket has no
// usage, so an active ban is never extended.
func (b *Ban) NewStartCheck(key string) weir.Check {
	return weir.Check{Rule: b.startRule, Key: key, Cost: b.startRule.Capacity()}
}

// RemainingDuration returns the time until the ban ends. c is a decided check from
// NewStatusCheck or NewStartCheck.
func (b *Ban) RemainingDuration(c *weir.Check) time.Duration {
	return max(c.Decision().ResetAfter-time.Millisecond, 0)
}
