package accesslog

import (
	"math"
	"strconv"
	"strings"
	"time"
)

const (
	commonLayout  = "02/Jan/2006:15:04:05 -0700"
	secondsOffset = len("02/Jan/2006:15:04:")
	// maxTimeMicros, in the year 2200, keeps timestamp arithmetic within the range
	// that the limiter supports.
	maxTimeMicros = 7_258_118_400e6
)

// timeLayouts all accept fractional seconds. The default time zone is UTC.
var timeLayouts = []string{
	time.RFC3339, "2006-01-02T15:04:05Z0700", "2006-01-02T15:04:05",
	"2006-01-02 15:04:05Z07:00", "2006-01-02 15:04:05 -0700", time.DateTime, "2006/01/02 15:04:05",
}

// A minuteCache holds the last parsed minute, so that most Common Log Format
// timestamps need no call to time.Parse.
type minuteCache struct {
	prefix, suffix string // the text before and after the seconds
	startMicros    int64
}

// readTime returns microseconds since the Unix epoch.
func (p *parser) readTime(text string) (micros int64, err error) {
	switch {
	case text == "":
		return 0, errNoTime
	case len(text) >= len(commonLayout) && text[2] == '/':
		micros = p.minuteCache.parseTimestamp(text)
	case len(text) > 4 && (text[4] == '-' || text[4] == '/'):
		micros = parseTime(text, timeLayouts...)
	default:
		micros = parseEpoch(text)
	}
	if micros < 0 || micros >= maxTimeMicros {
		return 0, errTime
	}
	return micros, nil
}

// parseTimestamp, parseTime and parseEpoch return Unix microseconds, or a negative
// value if text is invalid.

func (c *minuteCache) parseTimestamp(text string) int64 {
	prefix, seconds, suffix := text[:secondsOffset], text[secondsOffset:secondsOffset+2], text[secondsOffset+2:]
	if !isDigits(seconds) || seconds[0] > '5' {
		return -1
	}
	offsetMicros := int64((seconds[0]-'0')*10+seconds[1]-'0') * 1e6
	if prefix != c.prefix || suffix != c.suffix {
		micros := parseTime(text, commonLayout)
		if micros < 0 {
			return micros
		}
		*c = minuteCache{prefix, suffix, micros - offsetMicros}
	}
	return c.startMicros + offsetMicros
}

func parseTime(text string, layouts ...string) int64 {
	for _, layout := range layouts {
		if t, err := time.Parse(layout, text); err == nil {
			return t.UnixMicro()
		}
	}
	return -1
}

// parseEpoch parses a Unix time in seconds, milliseconds, microseconds or nanoseconds.
// The magnitude determines the unit, which is unambiguous for dates since 1974.
func parseEpoch(text string) int64 {
	n, err := strconv.ParseFloat(text, 64)
	if err != nil || !(n >= 0 && n < 1e19) || strings.ContainsAny(text, "xX") {
		return -1
	}
	switch {
	case n < 1e11:
		n *= 1e6
	case n < 1e14:
		n *= 1e3
	case n >= 1e17:
		n /= 1e3
	}
	return int64(math.Round(n))
}
