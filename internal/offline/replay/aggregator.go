package replay

import (
	"slices"
	"sync"

	"github.com/weir/weir/internal/offline/accesslog"
	"github.com/weir/weir/internal/policy"
)

// A denialAggregator attributes the refusals of a run to clients. Decisions are the
// only step of a replay that must be sequential, so the aggregator is double-buffered:
// a goroutine processes the previous page while the run decides the current one.
type denialAggregator struct {
	policy *policy.Policy
	// request and evaluation recompute the display name of a client.
	request    *requestAdapter
	evaluation policy.Evaluation

	pending, processing []refusal
	worker              sync.WaitGroup
}

type refusal struct {
	entry   *accesslog.Entry
	limit   *policy.Limit
	clients *refusedClients
	id      clientID
}

func (a *denialAggregator) recordRefusal(e *accesslog.Entry, m *policy.Match, clients *refusedClients) {
	a.pending = append(a.pending, refusal{e, m.Limit, clients, decodeClientID(m.Key)})
}

// swapBuffers waits until the previous page is processed, then starts processing the
// pending refusals in a goroutine.
func (a *denialAggregator) swapBuffers() {
	a.worker.Wait()
	if a.processing, a.pending = a.pending, a.processing[:0]; len(a.processing) == 0 {
		return
	}
	a.worker.Go(func() {
		for _, r := range a.processing {
			r.clients.addRefusal(r.id, r.entry.Time, func() string { return a.formatClientName(r) })
		}
	})
}

func (a *denialAggregator) formatClientName(r refusal) string {
	input := a.request.buildInput(r.entry)
	_ = a.evaluation.Run(a.policy, &input) // Run cannot fail: the engine has evaluated the same input
	matches := a.evaluation.Matches
	return a.evaluation.FormatKey(&matches[slices.IndexFunc(matches, func(m policy.Match) bool { return m.Limit == r.limit })])
}
