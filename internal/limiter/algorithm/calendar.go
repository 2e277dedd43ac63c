package algorithm

import (
	"cmp"
	"sync/atomic"
	"time"

	"github.com/weir/weir/store"
)

const day = 24 * time.Hour

// A Calendar computes the parameters of a fixed window whose length varies: a
// month, a year, or a day or week in a time zone.
//
// From the middle of one window to the middle of the next, it describes both as a
// plain fixed window whose offset is the boundary between them and whose period is
// the length of the second. The window end is then correct on both sides of the boundary,
// so a store needs no calendar, and its clock may differ from this process's by hours.
type Calendar struct {
	// Base supplies the parameters other than WindowOffset, Period and Rate.
	Base store.Params
	// Days is 1 for a day, 7 for a week from Monday, and 0 for a window of Months.
	Days int
	// Months is 1 for a month and 12 for a year.
	Months int
	// Anchor, unless it is zero, is when a month or year starts.
	Anchor   Anchor
	Location *time.Location

	latest atomic.Pointer[calendarParams]
}

// An Anchor is the local date and time at which each month or year starts. Its JSON
// encoding is part of a reservation.
type Anchor struct {
	// Month is ignored for a monthly window. Day is the last day of a month that is shorter.
	Month uint8 `json:"m"`
	Day   uint8 `json:"d"`
	// Second is the wall clock time, in seconds since midnight.
	Second int32 `json:"s,omitzero"`
}

// IsZero reports whether a is no anchor.
func (a Anchor) IsZero() bool { return a == Anchor{} }

type calendarParams struct {
	validFrom, validUntil int64
	params                store.Params
}

// ParamsAt implements [store.Rule.CalendarParams].
func (c *Calendar) ParamsAt(now int64) *store.Params {
	cached := c.latest.Load()
	if cached != nil && cached.validFrom <= now && now < cached.validUntil {
		return &cached.params
	}
	t, index := time.UnixMicro(now).In(c.Location), 0
	previous, boundary, next := c.getWindowStart(t, -1), c.getWindowStart(t, 0), c.getWindowStart(t, 1)
	for ; now < (previous+boundary)/2; index-- {
		previous, boundary, next = c.getWindowStart(t, index-2), previous, boundary
	}
	for ; now >= (boundary+next)/2; index++ {
		previous, boundary, next = boundary, next, c.getWindowStart(t, index+2)
	}
	cached = &calendarParams{validFrom: (previous + boundary) / 2, validUntil: (boundary + next) / 2, params: c.Base}
	// Where a time zone skipped a whole date, one window is empty and the next is a day.
	cached.params.WindowOffset, cached.params.Period = boundary, cmp.Or(next-boundary, day.Microseconds())
	if !c.Anchor.IsZero() {
		cached.params.Rate = boundary - previous
	}
	c.latest.Store(cached)
	return &cached.params
}

// getWindowStart returns the start of the window that starts in the nth day, week, month or
// year after that of t.
func (c *Calendar) getWindowStart(t time.Time, n int) int64 {
	year, month, date := t.Date()
	switch c.Days {
	case 1:
		date += n
	case 7:
		date += 7*n - int(t.Weekday()+6)%7
	default:
		if c.Months > 1 {
			month = time.Month(max(c.Anchor.Month, 1))
		}
		month += time.Month(n * c.Months)
		lastDate := time.Date(year, month+1, 0, 0, 0, 0, 0, time.UTC).Day()
		date = min(int(max(c.Anchor.Day, 1)), lastDate)
	}
	return findFirstInstant(time.Date(year, month, date, 0, 0, int(c.Anchor.Second), 0, time.UTC), c.Location).UnixMicro()
}

// findFirstInstant returns the first instant at which the time in location is at least
// wallClock, whose fields are given in UTC. Where a zone's offset changes, a local time
// occurs twice or not at all, and time.Date may return a time on either side of the change.
func findFirstInstant(wallClock time.Time, location *time.Location) time.Time {
	if location == time.UTC {
		return wallClock
	}
	getOffset := func(t time.Time) time.Duration {
		_, seconds := t.In(location).Zone()
		return time.Duration(seconds) * time.Second
	}
	offsetBefore := getOffset(wallClock.Add(-day))
	for _, offset := range [...]time.Duration{offsetBefore, getOffset(wallClock.Add(day))} {
		if t := wallClock.Add(-offset); getOffset(t) == offset {
			return t
		}
	}
	transition, _ := wallClock.Add(-offsetBefore).In(location).ZoneBounds()
	return transition
}

// GetWindow returns the bounds of the window of rule that contains t.
func GetWindow(rule *store.Rule, t int64) (start, end int64) {
	p := ParamsAt(rule, t)
	end = p.GetWindowEnd(t)
	if rule.CalendarParams == nil || t >= p.WindowOffset || p.isAnchored() {
		return p.getWindowStart(t), end
	}
	// The parameters of the window's first half have its start as their offset.
	return ParamsAt(rule, end-p.Period*3/4).WindowOffset, end
}

func (p *Params) isAnchored() bool { return p.Kind == store.FixedWindow && p.Rate > 0 }

// getWindowStart returns the start of the window that contains t. Before the WindowOffset of
// a Calendar, it is exact only if that has an Anchor.
func (p *Params) getWindowStart(t int64) int64 {
	if t < p.WindowOffset && p.isAnchored() {
		return p.WindowOffset - p.Rate
	}
	return p.GetWindowEnd(t) - p.Period
}

// IsRealigned reports whether advanced, the result of [Params.Advance] for stored, has usage
// that a changed anchor moved to another window. It must then be stored even if nothing is
// charged, or a refused key's usage would expire with the old window.
func (p *Params) IsRealigned(stored, advanced store.State) bool {
	return p.isAnchored() && advanced.Used > 0 && advanced.Expires != stored.Expires
}
