// Package render formats decisions for clients: rate limit headers and refusal bodies.
//
// Wait times are rounded up, so that a client that honors them never retries too early.
// Headers can be written without allocating.
package render

import (
	"net/http"
	"strconv"
	"time"

	"github.com/weir/weir/internal/limiter/algorithm"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/transport/httpheader"
	"github.com/weir/weir/internal/zerocopy"
	"github.com/weir/weir/store"
)

// A Quota is a quota that appears in response headers, with its result.
type Quota struct {
	*policy.Quota
	Decision *store.Decision
	Check    *store.Check
}

// QuotaHeaders writes the X-RateLimit and IETF RateLimit headers, and those of a refusal. It is reused
// between requests.
type QuotaHeaders struct {
	Quotas []Quota
	buffer []byte
}

type headerNames struct{ limit, remaining, reset, policy, state, retryAfterMillis, shouldRetry string }

var (
	standardNames = headerNames{"X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset", "RateLimit-Policy", "RateLimit", "retry-after-ms", "x-should-retry"}
	// An http.Header would allocate to canonicalize each of standardNames.
	canonicalNames = headerNames{"X-Ratelimit-Limit", "X-Ratelimit-Remaining", "X-Ratelimit-Reset", "Ratelimit-Policy", "Ratelimit", "Retry-After-Ms", "X-Should-Retry"}
)

// A canonicalHeader is an http.Header whose methods require canonical names.
type canonicalHeader http.Header

func (h canonicalHeader) Set(name, value string) { h[name] = []string{value} }
func (h canonicalHeader) Add(name, value string) { h[name] = append(h[name], value) }
func (h canonicalHeader) Del(name string)        { delete(h, name) }

func (h canonicalHeader) Get(name string) string {
	if values := h[name]; len(values) > 0 {
		return values[0]
	}
	return ""
}

// Write adds the headers that p enables to h. If noCopy is set, the values alias a
// buffer that the next Write overwrites; otherwise they share one new string.
func (w *QuotaHeaders) Write(h httpheader.Header, p *policy.Policy, noCopy bool) {
	if w.buffer = w.buffer[:0]; len(w.Quotas) == 0 {
		return
	}
	q := &w.Quotas[0] // the most restrictive quota
	for i := 1; i < len(w.Quotas); i++ {
		if algorithm.MoreRestrictive(w.Quotas[i].Decision, q.Decision) {
			q = &w.Quotas[i]
		}
	}
	resetTime := time.Duration(q.Check.Now)*time.Microsecond + q.Decision.ResetAfter
	var endOffsets [4]int
	b := w.buffer
	for i, n := range [...]int64{q.Decision.Capacity, q.Decision.Remaining, CeilSeconds(resetTime)} {
		b = strconv.AppendInt(b, n, 10)
		endOffsets[i] = len(b)
	}
	if p.IETFRateLimit {
		b = appendList(b, w.Quotas, appendPolicy)
		endOffsets[3] = len(b)
		b = appendList(b, w.Quotas, appendState)
	}
	w.buffer = b
	text := convertToString(b, noCopy)
	h, names := selectNames(h)
	if p.XRateLimit && !keepUpstreamHeaders(h, names, q.Decision.Remaining) {
		h.Set(names.limit, text[:endOffsets[0]])
		h.Set(names.remaining, text[endOffsets[0]:endOffsets[1]])
		h.Set(names.reset, text[endOffsets[1]:endOffsets[2]])
	}
	if p.IETFRateLimit { // the IETF fields are lists, so the upstream's items are kept
		h.Add(names.policy, text[endOffsets[2]:endOffsets[3]])
		h.Add(names.state, text[endOffsets[3]:])
	}
}

func convertToString(b []byte, noCopy bool) string {
	if noCopy {
		return zerocopy.String(b)
	}
	return string(b)
}

// selectNames returns a view of h, and the names with which to access it.
func selectNames(h httpheader.Header) (httpheader.Header, *headerNames) {
	if header, ok := h.(http.Header); ok {
		return canonicalHeader(header), &canonicalNames
	}
	return h, &standardNames
}

// keepUpstreamHeaders reports whether h has an X-RateLimit-Remaining below
// remaining, and if so reduces each X-RateLimit header to its first value.
func keepUpstreamHeaders(h httpheader.Header, names *headerNames, remaining int64) bool {
	upstreamRemaining := h.Get(names.remaining)
	if upstreamRemaining == "" {
		return false
	}
	if n, err := strconv.ParseFloat(upstreamRemaining, 64); err != nil || !(n < float64(remaining)) {
		return false
	}
	for _, name := range [...]string{names.limit, names.remaining, names.reset} {
		if value := h.Get(name); value != "" {
			h.Set(name, value)
		}
	}
	return true
}
