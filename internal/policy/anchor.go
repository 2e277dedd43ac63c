package policy

import (
	"cmp"
	"errors"
	"fmt"
	"hash/maphash"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/limiter/algorithm"
)

// anchorCacheSize is the number of entries in each limit's cache of anchored quotas.
const anchorCacheSize = 8192

// An Anchor is the local date and time at which each month or year starts.
type Anchor = algorithm.Anchor

// A BillingAnchor is the "billing_anchor" of one limit.
type BillingAnchor struct {
	// Fixed applies if Attribute is nil.
	Fixed     Anchor
	Attribute *Attribute

	// cache is direct-mapped. Timestamps yield millions of distinct anchors, so a miss must
	// be cheap: it copies the compiled quotas, and replaces one entry.
	cache *[anchorCacheSize]atomic.Pointer[anchoredQuotas]
}

// anchoredQuotas is an immutable cache entry.
type anchoredQuotas struct {
	anchor           Anchor
	original, quotas []*Quota
}

var anchorSeed = maphash.MakeSeed()

// NewAttributeAnchor returns the billing anchor that is read from attribute.
func NewAttributeAnchor(attribute *Attribute) *BillingAnchor {
	return &BillingAnchor{Attribute: attribute, cache: new([anchorCacheSize]atomic.Pointer[anchoredQuotas])}
}

var errInvalidAnchor = errors.New("is not a date or a time; write one such as 2025-01-31 or 2025-01-31T09:00:00Z, or a day of the month")

// ParseAnchor parses a date, a time as RFC 3339 or SQL writes it, a Unix time in seconds or
// milliseconds, or a day of the month. A time with an offset is converted to location, where
// nil means UTC. An error message is a predicate to append to the quoted text.
func ParseAnchor(text string, location *time.Location) (Anchor, error) {
	t, err := parseAnchorTime(strings.TrimSpace(text), cmp.Or(location, time.UTC))
	if err != nil {
		return Anchor{}, errInvalidAnchor
	}
	_, month, date := t.Date()
	hour, minute, second := t.Clock()
	return Anchor{Month: uint8(month), Day: uint8(date), Second: int32(hour*3600 + minute*60 + second)}, nil
}

// parseAnchorTime returns a time whose wall clock fields are the anchor.
func parseAnchorTime(text string, location *time.Location) (time.Time, error) {
	const dateLength = len(time.DateOnly)
	if !strings.Contains(text, "-") {
		switch n, err := strconv.ParseInt(text, 10, 64); {
		case err != nil:
		case 1 <= n && n <= 31:
			return time.Date(2000, time.January, int(n), 0, 0, 0, 0, time.UTC), nil
		case 1e8 <= n && n < 1e10:
			return time.Unix(n, 0).In(location), nil
		case 1e11 <= n && n < 1e13:
			return time.UnixMilli(n).In(location), nil
		}
		return time.Time{}, errInvalidAnchor
	}
	if len(text) <= dateLength {
		return time.Parse(time.DateOnly, text)
	}
	layouts := &rfc3339Layouts
	if text[dateLength] == ' ' {
		layouts = &sqlLayouts
	}
	if !strings.ContainsAny(text[dateLength:], "Z+-") {
		if strings.Count(text, ":") == 1 {
			return time.Parse(layouts.minutes, text)
		}
		return time.Parse(layouts.seconds, text)
	}
	for _, layout := range layouts.withOffset {
		if t, err := time.Parse(layout, text); err == nil {
			return t.In(location), nil
		}
	}
	return time.Time{}, errInvalidAnchor
}

type timeLayouts struct {
	minutes, seconds string
	withOffset       []string
}

var rfc3339Layouts, sqlLayouts = newTimeLayouts("T"), newTimeLayouts(" ")

func newTimeLayouts(separator string) timeLayouts {
	minutes := time.DateOnly + separator + "15:04"
	seconds := minutes + ":05" // time.Parse also accepts a fraction
	return timeLayouts{minutes, seconds, []string{seconds + "Z07:00", seconds + "Z07", seconds + "Z0700", seconds + " Z0700", minutes + "Z07:00"}}
}

// IsBillingPeriod reports whether a billing anchor applies to the period of rate.
func IsBillingPeriod(rate weir.Limit) bool {
	return rate.Calendar == weir.Month || rate.Window() == weir.Limit{Calendar: weir.Year}.Window()
}

// withAnchor returns a copy of q whose windows start at anchor, or q if it has no month or
// year. The copy shares q's counters.
func (q *Quota) withAnchor(anchor Anchor) *Quota {
	if anchor.IsZero() || q.Limit.Calendar != weir.Month && q.Limit.Calendar != weir.Year {
		return q
	}
	anchored := &struct { // one allocation
		quota    Quota
		rule     weir.Rule
		calendar algorithm.Calendar
	}{*q, *q.Rule, algorithm.Calendar{Base: q.Rule.Params, Months: 1, Anchor: anchor, Location: cmp.Or(q.Limit.Location, time.UTC)}}
	if q.Limit.Calendar == weir.Year {
		anchored.calendar.Months = 12
	}
	anchored.rule.CalendarParams = anchored.calendar.ParamsAt
	anchored.quota.Rule, anchored.quota.Anchor = &anchored.rule, anchor
	if q.Settled != nil {
		anchored.quota.Settled = new(*q.Settled)
		anchored.quota.Settled.CalendarParams = anchored.rule.CalendarParams
	}
	return &anchored.quota
}

// applyAnchor returns quotas, which are l's, as they start at the request's anchor. An absent or
// invalid value selects the calendar: it comes from the operator's data, not from the client.
func (e *Evaluation) applyAnchor(l *Limit, quotas []*Quota) ([]*Quota, error) {
	if l.anchor == nil || l.anchor.Attribute == nil {
		return quotas, nil
	}
	text, err := e.readAttribute(l.anchor.Attribute)
	if text == "" || len(quotas) == 0 {
		return quotas, err
	}
	if anchor, err := ParseAnchor(text, l.template.Location); err == nil {
		quotas = l.anchor.getAnchoredQuotas(quotas, anchor)
	}
	return quotas, nil
}

func (b *BillingAnchor) getAnchoredQuotas(original []*Quota, anchor Anchor) []*Quota {
	if !slices.ContainsFunc(original, func(q *Quota) bool { return q.Limit.Calendar == weir.Year }) {
		anchor.Month = 1 // so that all dates share 31 entries
	}
	type cacheKey struct {
		lastQuota *Quota // an override appends its quota
		anchor    Anchor
	}
	slot := &b.cache[maphash.Comparable(anchorSeed, cacheKey{original[len(original)-1], anchor})%anchorCacheSize]
	if entry := slot.Load(); entry != nil && entry.anchor == anchor && slices.Equal(entry.original, original) {
		return entry.quotas
	}
	quotas := make([]*Quota, len(original))
	for i, q := range original {
		quotas[i] = q.withAnchor(anchor)
	}
	slot.Store(&anchoredQuotas{anchor, original, quotas})
	return quotas
}

// DescribePeriodStart returns when the windows of q start, such as "day 31 at 09:00:00", or ""
// if q has no anchor.
func (q *Quota) DescribePeriodStart() string {
	a := q.Anchor
	if a.IsZero() {
		return ""
	}
	text := fmt.Sprint("day ", a.Day)
	if q.Limit.Calendar == weir.Year {
		text = fmt.Sprint(time.Month(a.Month), " ", a.Day)
	}
	if a.Second != 0 {
		text += " at " + time.Unix(int64(a.Second), 0).UTC().Format(time.TimeOnly)
	}
	return text
}
