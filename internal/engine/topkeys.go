package engine

import (
	"slices"

	"github.com/weir/weir/internal/policy"
)

// The top-K sketches of all limits share a budget of maxTrackedKeys.
const (
	maxTrackedKeys = 1 << 16
	maxSketchSize  = 4096
	minSketchSize  = 64
)

// TrackKeys starts counting the most frequent, most refused and most shed keys.
func (e *Engine) TrackKeys() { e.tracksKeys.Store(true) }

// invalidFairByKey represents the requests whose fair_by, priority or weight is invalid. No
// request has its digest, and a client's value that starts with "*" is escaped.
var invalidFairByKey = policy.Key{Digest: "AAAAAAAAAAAAAAAAAAAAAA", Text: "* (invalid value)"}

func (a *Admission) getSketchSize() int {
	return min(max(maxTrackedKeys/len(a.policy.Limits), minSketchSize), maxSketchSize)
}

func (a *Admission) trackKey(counters *limitCounters, m *policy.Match, isRefused bool) {
	size := a.getSketchSize()
	formatKey := func() string { return a.evaluation.FormatKey(m) }
	counters.topByRequests.Add(m.Key, size, formatKey)
	if isRefused {
		counters.topByRefusals.Add(m.Key, size, formatKey)
	}
}

func (a *Admission) trackShedKey(counters *limitCounters, c *gateClaim) {
	if c.fairByDigest == "" {
		counters.topByShed.Add(invalidFairByKey.Digest, a.getSketchSize(), func() string { return invalidFairByKey.Text })
	} else {
		counters.topByShed.Add(c.fairByDigest, a.getSketchSize(), func() string { return a.evaluation.FormatFairByKey(c.match, c.fairByDigest) })
	}
}

// A LimitKey is a key, with the name of the limit that counted it.
type LimitKey struct {
	Limit string     `json:"limit"`
	Key   policy.Key `json:"key"`
}

// KeyStats counts one key's requests to one limit. RefusedCount includes requests that a
// limit in shadow mode would have refused.
type KeyStats struct {
	LimitKey
	RequestCount uint64 `json:"requests"`
	RefusedCount uint64 `json:"refused"`
}

// ListTopKeys returns each limit's n most frequent and n most refused keys, over the
// current and the previous window.
func (e *Engine) ListTopKeys(n int) (keys []KeyStats) {
	current := e.current.Load()
	for i, counters := range current.counters {
		startIndex := len(keys)
		for _, c := range slices.Concat(counters.topByRequests.TopN(n), counters.topByRefusals.TopN(n)) {
			if slices.ContainsFunc(keys[startIndex:], func(k KeyStats) bool { return k.Key.Digest == c.Key }) {
				continue
			}
			refusedCount := counters.topByRefusals.Count(c.Key)
			keys = append(keys, KeyStats{
				LimitKey:     LimitKey{current.Limits[i].Name, policy.Key{Digest: c.Key, Text: c.Text}},
				RequestCount: max(counters.topByRequests.Count(c.Key), refusedCount), RefusedCount: refusedCount,
			})
		}
	}
	return keys
}

// ShedKeyStats counts the requests of one fair_by key that a limit's queue has shed. The key
// is not one of the limit's own keys, so no override or reset applies to it.
type ShedKeyStats struct {
	LimitKey
	ShedCount uint64 `json:"shed"`
}

// ListShedKeys returns each limit's n most shed fair_by keys, over the current and the
// previous window.
func (e *Engine) ListShedKeys(n int) (keys []ShedKeyStats) {
	current := e.current.Load()
	for i, counters := range current.counters {
		for _, c := range counters.topByShed.TopN(n) {
			keys = append(keys, ShedKeyStats{LimitKey{current.Limits[i].Name, policy.Key{Digest: c.Key, Text: c.Text}}, c.Count})
		}
	}
	return keys
}

// RotateTopKeys starts a new window, and discards the older of the two retained windows.
func (e *Engine) RotateTopKeys() {
	for _, counters := range e.current.Load().counters {
		counters.topByRequests.Rotate()
		counters.topByRefusals.Rotate()
		counters.topByShed.Rotate()
	}
}
