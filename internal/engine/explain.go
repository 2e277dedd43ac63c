package engine

import (
	"context"
	"strings"

	"github.com/weir/weir/internal/control/overrides"
	"github.com/weir/weir/internal/policy"
)

// An Explanation describes how a request would be decided now, and why.
type Explanation struct {
	Allowed bool `json:"allowed"`
	// Status, RefusedBy, Reason and RetryAfter are zero if the request is allowed.
	Status     int     `json:"status,omitempty"`
	RefusedBy  string  `json:"refused_by,omitempty"`
	Reason     string  `json:"reason,omitempty"`
	RetryAfter float64 `json:"retry_after_sec,omitempty"`

	Route      string            `json:"route,omitempty"`
	Attributes map[string]string `json:"attributes"`
	Matched    []MatchedLimit    `json:"matched"`
	Skipped    []SkippedLimit    `json:"skipped"`
	// RequestHeaders has an empty value for a header that is only removed.
	RequestHeaders map[string]string `json:"request_headers,omitempty"`
}

// A MatchedLimit is a limit that applies to the request.
type MatchedLimit struct {
	Name      string              `json:"name"`
	Mode      string              `json:"mode"`
	Key       policy.Key          `json:"key"`
	Tier      string              `json:"tier,omitempty"`
	Override  *overrides.Override `json:"override,omitempty"`
	Cost      int64               `json:"cost"`
	SettledBy string              `json:"settled_by,omitempty"` // empty unless Cost is a reservation
	Banned    bool                `json:"banned"`
	Quotas    []QuotaState        `json:"quotas"`
	// Queue is set if the limit has one. The request would wait in it instead of being refused at once.
	Queue *QueueFlow `json:"queue,omitempty"`
	// Usage is set for a metered limit, unless the store is failing.
	Usage *Usage `json:"usage,omitempty"`
}

// A QueueFlow describes how a queue would order the request.
type QueueFlow struct {
	FairBy   string  `json:"fair_by"`
	Priority string  `json:"priority"`
	Weight   float64 `json:"weight"`
}

// A QuotaState is the state of one rate or concurrency limit before the request.
type QuotaState struct {
	// Rate is a rate such as "100/min", "concurrent" or "adaptive".
	Rate       string  `json:"rate"`
	Allowed    bool    `json:"allowed"`
	Capacity   int64   `json:"limit"`
	Remaining  int64   `json:"remaining"`
	RetryAfter float64 `json:"retry_after_sec,omitempty"`
	ResetAfter float64 `json:"reset_after_sec"`
	// BillingAnchor is when each period starts, such as "day 31 at 09:00:00".
	BillingAnchor string `json:"billing_anchor,omitempty"`
	// Degraded is set if the store is failing and the values are local to this node.
	Degraded bool `json:"degraded,omitempty"`
}

// A SkippedLimit is a limit that does not apply to the request.
type SkippedLimit struct {
	Name   string `json:"name"`
	Reason string `json:"why"`
}

// Explain evaluates a request without charging it.
func (e *Engine) Explain(ctx context.Context, in policy.Input) Explanation {
	admission := e.DryRun(ctx, in)
	defer admission.Finish()
	explanation := Explanation{
		Allowed: admission.Status == 0, Status: admission.Status, RefusedBy: admission.RefusedBy, Reason: admission.Reason, RetryAfter: admission.RetryAfter.Seconds(),
		Attributes: admission.evaluation.ListVisibleAttributes(), Matched: []MatchedLimit{}, Skipped: []SkippedLimit{},
	}
	explanation.RequestHeaders = admission.evaluation.ListVisibleRequestHeaders()
	if admission.Route != nil {
		explanation.Route = admission.Route.Pattern
	}
	matches := make(map[*policy.Limit]*policy.Match)
	for i := range admission.evaluation.Matches {
		matches[admission.evaluation.Matches[i].Limit] = &admission.evaluation.Matches[i]
	}
	for _, l := range admission.policy.Limits {
		if m := matches[l]; m != nil {
			explanation.Matched = append(explanation.Matched, admission.explainMatch(m))
		} else {
			explanation.Skipped = append(explanation.Skipped, SkippedLimit{l.Name, admission.evaluation.DescribeSkipReason(l)})
		}
	}
	return explanation
}

func (a *Admission) explainMatch(m *policy.Match) MatchedLimit {
	explanation := MatchedLimit{
		Name: m.Limit.Name, Mode: m.Mode.String(), Override: a.engine.findOverride(m), Cost: m.Cost, Quotas: []QuotaState{},
		Key:  policy.Key{Digest: strings.Clone(m.Key), Text: a.evaluation.FormatKey(m)},
		Tier: a.evaluation.DescribeTier(m.Limit), Usage: a.findUsage(m),
	}
	if queue := m.Limit.Queue; queue != nil {
		flow := a.evaluation.ResolveFlow(m)
		explanation.Queue = &QueueFlow{FairBy: queue.FairBy.String(), Priority: flow.Priority.String(), Weight: flow.Weight}
	}
	if m.Settle != nil {
		explanation.SettledBy = m.Settle.Describe()
	}
	for _, r := range a.Results {
		if r.Match != m {
			continue
		}
		rate := "concurrent"
		if !r.isLease() {
			rate = policy.FormatRate(r.Quota.Limit)
		} else if m.IsAdaptive() {
			rate = "adaptive"
		}
		explanation.Banned = r.Banned
		explanation.Quotas = append(explanation.Quotas, QuotaState{
			Rate: rate, Allowed: r.Allowed, Capacity: r.Capacity, Remaining: r.Remaining,
			RetryAfter: r.RetryAfter.Seconds(), ResetAfter: r.ResetAfter.Seconds(), Degraded: r.Degraded, BillingAnchor: r.Quota.DescribePeriodStart(),
		})
	}
	return explanation
}
