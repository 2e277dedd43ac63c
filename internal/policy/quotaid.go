package policy

import (
	"time"

	"github.com/weir/weir"
)

// A QuotaID identifies a quota of a limit across nodes and policy reloads.
type QuotaID struct {
	// Counter is the first word of the rule ID. It changes if the limit uses a different counter.
	Counter  uint64        `json:"i"`
	Rate     float64       `json:"r"`
	Period   time.Duration `json:"p,omitzero"`
	Calendar weir.Calendar `json:"w,omitzero"`
	Capacity int64         `json:"c,omitzero"`
	Anchor   Anchor        `json:"a,omitzero"`
}

// ID returns the identifier that [Limit.FindQuota] accepts.
func (q *Quota) ID() QuotaID {
	limit := q.Limit
	return QuotaID{q.Rule.ID[0], limit.Rate, limit.Period, limit.Calendar, limit.Capacity, q.Anchor}
}

// FindQuota returns the quota with that ID, or nil if the limit has no such counter.
func (l *Limit) FindQuota(id QuotaID) *Quota {
	if l.concurrency != nil {
		if q := l.getConcurrencyQuota(int64(id.Rate)); q.ID() == id {
			return q
		}
	}
	rate := weir.Limit{Rate: id.Rate, Period: id.Period, Calendar: id.Calendar}
	if q := l.findRateQuota(id, rate); q != nil {
		return q
	}
	return l.findRateQuota(id, l.adaptAttributeRate(rate))
}

// findRateQuota returns the quota of rate, or nil if its ID is not id.
func (l *Limit) findRateQuota(id QuotaID, rate weir.Limit) *Quota {
	quotas, err := l.compileRates([]weir.Limit{rate}, id.Capacity)
	if err != nil {
		return nil
	}
	q := quotas[0]
	if l.anchor != nil && l.anchor.Attribute != nil {
		q = q.withAnchor(id.Anchor)
	}
	if id.Anchor = q.Anchor; q.ID() != id { // a reload may have changed a fixed anchor, which keeps the counter
		return nil
	}
	return q
}
