package httplimit

import (
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// maxServerDelay caps a delay from a response, so that an invalid value cannot block the
// client indefinitely.
const maxServerDelay = 24 * time.Hour

// A rateLimitInfo is the parsed rate limit headers of a response.
type rateLimitInfo struct {
	responded bool
	// hasQuota is set if the fields below are valid.
	hasQuota   bool
	remaining  int64
	resetAfter time.Duration // the time until remaining increases
	retryDelay time.Duration // the time for which no request may be sent
}

func parseRateLimitInfo(resp *http.Response, attempt int) rateLimitInfo {
	h := resp.Header
	a := parseIETFHeader(h)
	for _, prefix := range [...]string{"X-RateLimit-", "RateLimit-"} {
		// The IETF field is preferred, since the prefixed headers give the time to a full
		// refill. They take precedence if their remaining count is lower, as when they come
		// from an upstream behind a proxy.
		if n, ok := parseNumber(h.Get(prefix + "Remaining")); ok && (!a.hasQuota || int64(n) < a.remaining) {
			a.hasQuota, a.remaining, a.resetAfter = true, int64(n), parseDelay(h, h.Get(prefix+"Reset"))
		}
	}
	a.responded = true
	if a.hasQuota && a.resetAfter == 0 {
		a.resetAfter = probeInterval
	}
	retryDelay := parseDelay(h, h.Get("Retry-After"))
	switch {
	case resp.StatusCode >= http.StatusBadRequest && retryDelay > 0: // Retry-After takes precedence
	case !isRetryable(resp):
		return a
	case a.hasQuota && a.remaining == 0:
		retryDelay = a.resetAfter
	default:
		retryDelay = time.Second << min(attempt, 5)
	}
	return rateLimitInfo{responded: true, hasQuota: true, retryDelay: retryDelay}
}

var quotedString = regexp.MustCompile(`"(\\.|[^"\\])*"`)

// parseIETFHeader returns the most restrictive item of the RateLimit header
// (draft-ietf-httpapi-ratelimit-headers-10).
func parseIETFHeader(h http.Header) (mostRestrictive rateLimitInfo) {
	for _, line := range h.Values("RateLimit") {
		for item := range strings.SplitSeq(quotedString.ReplaceAllString(line, ""), ",") {
			var a rateLimitInfo
			for parameter := range strings.SplitSeq(item, ";") {
				name, value, _ := strings.Cut(strings.TrimSpace(parameter), "=")
				switch n, ok := parseNumber(value); {
				case ok && name == "r":
					a.hasQuota, a.remaining = true, int64(n)
				case ok && name == "t":
					a.resetAfter = secondsToDuration(n)
				}
			}
			if a.hasQuota && (!mostRestrictive.hasQuota || a.remaining < mostRestrictive.remaining || a.remaining == mostRestrictive.remaining && a.resetAfter > mostRestrictive.resetAfter) {
				mostRestrictive = a
			}
		}
	}
	return mostRestrictive
}

// parseDelay parses a number of seconds, a Unix time in seconds or milliseconds, or an
// HTTP date. An absolute time is measured from the Date header in h, to tolerate clock skew.
func parseDelay(h http.Header, text string) time.Duration {
	const earliestUnixTime = 1e8 // 1973 as a Unix time, and three years as a delay
	n, isNumber := parseNumber(text)
	switch {
	case text == "":
		return 0
	case !isNumber:
		date, _ := http.ParseTime(text) // date is the zero time if text is invalid
		n = float64(date.Unix())
	case n < earliestUnixTime:
		return secondsToDuration(n)
	case n >= 1000*earliestUnixTime:
		n /= 1000
	}
	now, err := http.ParseTime(h.Get("Date"))
	if err != nil {
		now = time.Now()
	}
	return secondsToDuration(max(n-float64(now.UnixMilli())/1000, 0))
}

func parseNumber(text string) (float64, bool) {
	n, err := strconv.ParseFloat(text, 64)
	return min(n, 1e15), err == nil && n >= 0
}

func secondsToDuration(n float64) time.Duration {
	return time.Duration(min(n, maxServerDelay.Seconds()) * float64(time.Second))
}
