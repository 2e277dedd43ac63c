package policy

import (
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir/internal/overload/adaptive"
)

// A Priority orders the waiters of a queue. The lowest value is served first.
type Priority int

// The priorities.
const (
	HighPriority Priority = iota
	NormalPriority
	LowPriority
)

// DefaultQueueTimeout is the timeout of a queue that is not for an adaptive limit.
const DefaultQueueTimeout = time.Second

// MaxWeight bounds a flow's weight, and its reciprocal.
const MaxWeight = 1e6

var priorityNames = []string{"high", "normal", "low"}

// ListPriorityNames returns the names of the priorities, indexed by [Priority].
func ListPriorityNames() []string { return slices.Clone(priorityNames) }

func (p Priority) String() string { return priorityNames[p] }

// A Queue makes requests wait for a limit's slots or, if it has none, for its tokens.
type Queue struct {
	// Timeout is 0 if an adaptive limit derives it from the backend's latency.
	Timeout  time.Duration
	FairBy   *KeyExtractor
	Priority *Selector[Priority]
	Weight   *Selector[float64]
	// Adaptive is nil unless the limit's concurrency is adaptive.
	Adaptive *adaptive.Options
}

// The selector kinds of a queue.
var (
	PriorityKind = SelectorKind[Priority]{func(p Priority) float64 { return float64(p) }, convertPriority}
	WeightKind   = SelectorKind[float64]{func(weight float64) float64 { return 1 / weight }, convertWeight}
)

func convertPriority(text string, _ int64, _ Priority) (Priority, bool) {
	index := slices.Index(priorityNames, strings.ToLower(text))
	return Priority(index), index >= 0
}

func convertWeight(text string, divisor int64, _ float64) (float64, bool) {
	weight, err := strconv.ParseFloat(text, 64)
	weight /= float64(divisor)
	return weight, err == nil && weight >= 1/MaxWeight && weight <= MaxWeight
}

// ParseWeight parses a fixed weight.
func ParseWeight(text string) (weight float64, ok bool) { return convertWeight(text, 1, 0) }

// IsAdaptive reports whether the limit finds its concurrency from the backend's responses.
func (l *Limit) IsAdaptive() bool { return l.Queue != nil && l.Queue.Adaptive != nil }

// IsAdaptive reports whether the request needs a slot of the limit's adaptive concurrency.
// m.Concurrent then only describes it, and is not in the store.
func (m *Match) IsAdaptive() bool { return m.Limit.IsAdaptive() && !m.Overridden }

// A Flow determines the order of a request in a queue.
type Flow struct {
	// Key is the digest of fair_by. It is valid until the evaluation is reset.
	Key      string
	Priority Priority
	Weight   float64
}

// ResolveFlow returns the request's flow in the queue of m. Only a request that waits needs
// it. Requests with an invalid value share one flow of low priority.
func (e *Evaluation) ResolveFlow(m *Match) Flow {
	queue := m.Limit.Queue
	e.currentLimit = m.Limit
	key, keyErr := e.computeKeyDigest(queue.FairBy)
	priority, priorityErr := queue.Priority.resolveValue(e)
	weight, weightErr := queue.Weight.resolveValue(e)
	if keyErr != nil && !errors.Is(keyErr, errNoAddress) || priorityErr != nil || weightErr != nil {
		return Flow{Priority: LowPriority, Weight: 1}
	}
	return Flow{key, priority, weight}
}

// ClassifyRequest returns a number that is equal for requests that probably have similar
// latency: a hash of the method and of the first path segments, except those that look like IDs.
func (e *Evaluation) ClassifyRequest() uint32 {
	const maxSegments, maxSegmentBytes, fnvOffset, fnvPrime = 5, 64, 2166136261, 16777619
	hash := uint32(fnvOffset)
	addText := func(text string) {
		for i := range len(text) {
			hash = (hash ^ uint32(text[i])) * fnvPrime
		}
	}
	addText(e.input.Request.Method())
	segmentCount := 0
	for segment := range strings.SplitSeq(e.input.Request.Path(), "/") {
		if addText("/"); len(segment) <= maxSegmentBytes && !strings.ContainsAny(segment, "0123456789%") {
			addText(segment)
		}
		if segmentCount++; segmentCount > maxSegments {
			break
		}
	}
	return hash ^ hash>>16
}
