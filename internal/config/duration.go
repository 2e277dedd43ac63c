package config

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir"
)

// Day and Year are the fixed-length units that package time lacks.
const (
	Day  = 24 * time.Hour
	Year = 365 * Day
)

// timeUnits are in descending order of length. names[0] is used for formatting.
var timeUnits = []struct {
	length   time.Duration
	calendar weir.Calendar
	names    []string
}{
	{Year, 0, []string{"year", "years", "y", "yr"}},
	{0, weir.Month, []string{"month", "months", "mo"}},
	{7 * Day, weir.Week, []string{"week", "weeks", "w", "wk"}},
	{Day, weir.Day, []string{"day", "days", "d"}},
	{time.Hour, 0, []string{"h", "hr", "hrs", "hour", "hours"}},
	{time.Minute, 0, []string{"min", "mins", "m", "minute", "minutes"}},
	{time.Second, 0, []string{"s", "sec", "secs", "second", "seconds"}},
	{time.Millisecond, 0, []string{"ms", "millisecond", "milliseconds"}},
}

var periodSyntax = regexp.MustCompile(`^(\d+(?:\.\d+)?)? ?([a-z]+)$`)

// ParsePeriod parses the lower-case denominator of a rate. It returns the length and,
// if text is exactly one day, week or month, the calendar window. An error message is
// a predicate to append to the quoted rate.
func ParsePeriod(text string) (time.Duration, weir.Calendar, error) {
	parts := periodSyntax.FindStringSubmatch(text)
	for _, unit := range timeUnits {
		if parts == nil || !slices.Contains(unit.names, parts[2]) {
			continue
		}
		unitCount, _ := strconv.ParseFloat(cmp.Or(parts[1], "1"), 64)
		switch microseconds := math.Round(unitCount * float64(unit.length.Microseconds())); {
		case unitCount == 1:
			return unit.length, unit.calendar, nil
		case unit.calendar == weir.Month:
			return 0, 0, errors.New("has a period of several months; use month, or a number of days")
		case microseconds > float64(2*Year/time.Microsecond):
			return 0, 0, errors.New("has too long a period; use at most a year")
		default:
			return time.Duration(microseconds) * time.Microsecond, 0, nil
		}
	}
	if length, err := time.ParseDuration(text); err == nil { // accepts a compound duration such as 1h30m
		return length, 0, nil
	}
	return 0, 0, errors.New("has an unknown period; use ms, s, min, h, day, week, month or year, as in 100/min or 30/3min")
}

// ParseDuration parses a non-negative duration such as "500ms", "1h30m" or "7 days".
// An error message is a predicate to append to the quoted text.
func ParseDuration(text string) (time.Duration, error) {
	duration, calendar, err := ParsePeriod(strings.ToLower(strings.TrimSpace(text)))
	if err != nil || calendar == weir.Month || duration < 0 {
		return 0, errors.New("is not a duration; write one such as 500ms, 30s, 15min, 1h or 7d")
	}
	return duration, nil
}

// FormatPeriod is the inverse of [ParsePeriod]. It ignores length if calendar is not 0.
func FormatPeriod(length time.Duration, calendar weir.Calendar) string {
	if calendar == weir.Year { // ParsePeriod returns a Year's length; only a billing anchor makes it a calendar year
		return "year"
	}
	for _, unit := range timeUnits {
		if calendar != 0 && calendar == unit.calendar {
			return unit.names[0]
		}
	}
	text := FormatDuration(length)
	if unitName := strings.TrimPrefix(text, "1"); unitName != "" && unitName[0] >= 'a' {
		return unitName
	}
	return text
}

// FormatDuration formats d in the largest unit, up to days, that divides it.
func FormatDuration(d time.Duration) string {
	if d > 0 && d%Day == 0 {
		return fmt.Sprintf("%dd", d/Day)
	}
	for _, unit := range timeUnits {
		if unit.length > 0 && d >= unit.length && d%unit.length == 0 {
			return fmt.Sprintf("%d%s", d/unit.length, unit.names[0])
		}
	}
	return d.String()
}
