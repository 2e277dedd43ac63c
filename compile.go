package weir

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/weir/weir/internal/limiter/algorithm"
	"github.com/weir/weir/store"
)

const (
	maxRatePerSecond = 1e9
	minPeriod        = time.Millisecond
	maxPeriod        = 366 * day
	maxDelay         = time.Hour
	// firstMonday is the offset from the Unix epoch to the start of a week.
	firstMonday = 4 * day
	// Lease times are rounded to 1/leaseSteps of the period, so that a counter's entry
	// count is bounded regardless of its lease count.
	leaseSteps = 8
)

var calendarLengths = [...]struct{ days, months int }{Day: {days: 1}, Week: {days: 7}, Month: {months: 1}, Year: {months: 12}}

// Compile validates the limit and returns its rule.
func (l Limit) Compile() (rule *Rule, err error) {
	if err := l.validate(); err != nil {
		return nil, err
	}
	p := store.Params{Capacity: int64(l.Rate), Period: l.Window().Microseconds(), Resolution: 1}
	switch l.Algorithm {
	case AlgorithmTokenBucket:
		if p, err = algorithm.NewBucketParams(l.Rate, l.Window(), l.Capacity, l.MaxDelay); err != nil {
			return nil, err
		}
	case AlgorithmFixedWindow:
		p.Kind = store.FixedWindow
	case AlgorithmSlidingWindowCounter:
		p.Kind = store.SlidingCounter
	case AlgorithmSlidingWindowLog:
		p.Kind = store.SlidingLog
	case AlgorithmConcurrency:
		p.Kind, p.Resolution = store.SlidingLog, p.Period/leaseSteps
	}
	if l.Rate == 0 {
		p.Capacity = store.DenyAll
	}
	if l.Calendar == Week {
		p.WindowOffset = firstMonday.Microseconds()
	}
	rule = &Rule{
		ID: l.computeID(), Params: p, Interpret: algorithm.Interpret,
		Name: l.Name, OnFailure: l.OnFailure, Leased: l.Algorithm == AlgorithmConcurrency, Refundable: l.MaxDelay > 0,
	}
	if length := calendarLengths[l.Calendar]; length.months > 0 || l.Location != nil {
		rule.CalendarParams = (&algorithm.Calendar{Base: p, Days: length.days, Months: length.months, Location: cmp.Or(l.Location, time.UTC)}).ParamsAt
	}
	return rule, nil
}

// computeID hashes the fields that identify the limit's counters. It is part of
// the stored format.
func (l Limit) computeID() [2]uint64 {
	if l.Calendar == Day { // a UTC calendar day is the same window as a Period of 24 hours
		l.Calendar, l.Period = 0, day
	}
	sum := sha256.Sum256(fmt.Appendf(nil, "%s %d %d %s", l.Algorithm, l.Calendar, l.Period.Microseconds(), l.Name))
	return [2]uint64{binary.BigEndian.Uint64(sum[:]), binary.BigEndian.Uint64(sum[8:])}
}

func (l Limit) validate() error {
	isBucket, window := l.Algorithm == AlgorithmTokenBucket, l.Window()
	switch {
	case l.Algorithm > AlgorithmConcurrency:
		return fmt.Errorf("invalid Limit.Algorithm %d; must be 0 to %d", l.Algorithm, AlgorithmConcurrency)
	case l.Calendar > Year:
		return fmt.Errorf("invalid Limit.Calendar %d; must be 0 to %d", l.Calendar, Year)
	case l.OnFailure > FailClosed:
		return fmt.Errorf("invalid Limit.OnFailure %d; must be 0 to %d", l.OnFailure, FailClosed)
	case l.Calendar != 0 && l.Period != 0:
		return errors.New("both Limit.Period and Limit.Calendar are set; set one")
	case window < minPeriod || window > maxPeriod || window%time.Microsecond != 0:
		return fmt.Errorf("the period %v is out of range; use whole microseconds, from 1ms to a year", window)
	case l.Location != nil && l.Calendar == 0:
		return errors.New("a time zone needs a period of day, week or month")
	case (l.Calendar >= Month || l.Location != nil) && l.Algorithm != AlgorithmFixedWindow:
		return fmt.Errorf("a calendar month or year, or a time zone, needs fixed_window, not %s", l.Algorithm)
	case !(l.Rate >= 0 && l.Rate <= store.MaxUnits):
		return fmt.Errorf("the rate %g is out of range; use 0 to 10^12", l.Rate)
	case l.Rate*float64(time.Second/time.Microsecond) > maxRatePerSecond*float64(window.Microseconds()):
		return fmt.Errorf("the rate %g per %v is too high; use at most 10^9 a second", l.Rate, window)
	case !isBucket && l.Rate != math.Trunc(l.Rate):
		return fmt.Errorf("only token_bucket takes a fractional rate; use a whole number and a longer period for %s", l.Algorithm)
	case !isBucket && (l.Capacity != 0 || l.MaxDelay != 0):
		return fmt.Errorf("only token_bucket takes a capacity or a delay, not %s", l.Algorithm)
	case l.Capacity < 0 || l.Capacity > store.MaxUnits:
		return fmt.Errorf("the capacity %d is out of range; use 1 to 10^12", l.Capacity)
	case l.MaxDelay < 0 || l.MaxDelay > maxDelay:
		return fmt.Errorf("the delay %v is out of range; use at most %v", l.MaxDelay, maxDelay)
	}
	return nil
}
