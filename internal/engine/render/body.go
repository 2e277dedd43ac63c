package render

import (
	"cmp"
	"encoding/json/jsontext"
	"net/http"
	"strconv"
	"time"
)

// FormatErrorBody returns the JSON body of an error that no limit caused. reason may be empty.
func FormatErrorBody(status int, reason string) []byte { return AppendBody(nil, status, "", reason, 0) }

// AppendBody appends the default JSON body of a refusal. It omits limitName, reason
// and retryAfter if they are zero.
func AppendBody(dst []byte, status int, limitName, reason string, retryAfter time.Duration) []byte {
	dst = append(append(dst, `{"error":"`...), cmp.Or(http.StatusText(status), "Refused")...) // no status text needs escaping
	dst = append(dst, '"')
	if limitName != "" {
		dst = AppendJSON(append(dst, `,"limit":`...), limitName)
	}
	if reason != "" {
		dst = AppendJSON(append(dst, `,"reason":`...), reason)
	}
	if retryAfter > 0 {
		dst = strconv.AppendInt(append(dst, `,"retry_after_sec":`...), CeilSeconds(retryAfter), 10)
	}
	return append(dst, '}')
}

// AppendJSON appends text as a JSON string. It replaces invalid UTF-8 with U+FFFD.
func AppendJSON(dst []byte, text string) []byte {
	dst, _ = jsontext.AppendQuote(dst, text) // the only possible error is invalid UTF-8
	return dst
}

// CeilSeconds returns d in seconds, rounded up so that a client never retries too early.
func CeilSeconds(d time.Duration) int64 { return int64((d + time.Second - 1) / time.Second) }

// CeilMilliseconds returns d in milliseconds, rounded up.
func CeilMilliseconds(d time.Duration) int64 {
	return int64((d + time.Millisecond - 1) / time.Millisecond)
}
