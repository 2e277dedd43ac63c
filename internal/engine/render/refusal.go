package render

import (
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/transport/httpheader"
)

// The OpenAI and Anthropic SDKs read retry-after-ms and x-should-retry. Unless
// x-should-retry is false, they sleep for the whole delay, even if it is several weeks.
const maxAutomaticRetryDelay = time.Minute

// WriteRefusal sets the headers of a refusal or an error, after Write and with the same noCopy.
// limit is the limit that refused the request, or nil. retryAfter is 0 if a retry cannot succeed.
func (w *QuotaHeaders) WriteRefusal(header httpheader.Header, limit *policy.Limit, retryAfter time.Duration, noCopy bool) {
	h, names := selectNames(header)
	if retryAfter > 0 {
		start := len(w.buffer)
		w.buffer = strconv.AppendInt(w.buffer, CeilSeconds(retryAfter), 10)
		secondsLength := len(w.buffer) - start
		w.buffer = strconv.AppendInt(w.buffer, CeilMilliseconds(retryAfter), 10)
		text := convertToString(w.buffer[start:], noCopy)
		h.Set("Retry-After", text[:secondsLength])
		h.Set(names.retryAfterMillis, text[secondsLength:])
	}
	h.Set("Cache-Control", "no-store")
	h.Set("Content-Type", "application/json")
	if limit == nil {
		return
	}
	if retryAfter == 0 || retryAfter > maxAutomaticRetryDelay {
		h.Set(names.shouldRetry, "false")
	}
	refusal := &limit.Refusal
	if refusal.HasBody && !refusal.JSON {
		h.Set("Content-Type", "text/plain; charset=utf-8")
	}
	if slices.ContainsFunc(refusal.Headers, func(f httpheader.Field) bool { return f.Is("Retry-After") }) {
		h.Del(names.retryAfterMillis) // clients would prefer retry-after-ms to the policy's value
	}
	for _, field := range refusal.Headers {
		header.Set(field.Name, expandTemplate(field.Value, limit.Name, retryAfter))
	}
}

// AppendRefusalBody appends the body of limit's refusal: its response_body, or else
// the default JSON.
func AppendRefusalBody(dst []byte, limit *policy.Limit, reason string, retryAfter time.Duration) []byte {
	refusal, name := &limit.Refusal, limit.Name
	if !refusal.HasBody {
		return AppendBody(dst, refusal.Status, name, reason, retryAfter)
	}
	if refusal.JSON && strings.Contains(refusal.Body, "{{limit}}") {
		quoted := AppendJSON(nil, name)
		name = string(quoted[1 : len(quoted)-1])
	}
	return append(dst, expandTemplate(refusal.Body, name, retryAfter)...)
}

func expandTemplate(template, limitName string, retryAfter time.Duration) string {
	if !strings.Contains(template, "{{") {
		return template
	}
	template = strings.ReplaceAll(template, "{{retry_after}}", strconv.FormatInt(CeilSeconds(retryAfter), 10))
	return strings.ReplaceAll(template, "{{limit}}", limitName)
}
