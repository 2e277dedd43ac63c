package render

import (
	"math"
	"net/url"
	"strconv"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/limiter/algorithm"
)

// This file formats the fields of draft-ietf-httpapi-ratelimit-headers-10.

func appendList(b []byte, quotas []Quota, appendParameters func([]byte, *Quota) []byte) []byte {
	for i := range quotas {
		if i > 0 {
			b = append(b, ", "...)
		}
		b = appendParameters(appendName(b, quotas[i].Label), &quotas[i])
	}
	return b
}

// appendName appends a structured field string, which allows only ASCII, so other
// bytes are percent-encoded.
func appendName(b []byte, name string) []byte {
	b = append(b, '"')
	for i := range len(name) {
		if c := name[i]; c > '~' || c == '"' || c == '\\' {
			b = append(b, url.PathEscape(name[i:i+1])...)
		} else {
			b = append(b, c)
		}
	}
	return append(b, '"')
}

// appendPolicy appends the parameters of a RateLimit-Policy item. A bucket's window
// is its refill time, so that q/w is its rate.
func appendPolicy(b []byte, q *Quota) []byte {
	capacity := q.Decision.Capacity
	b = strconv.AppendInt(append(b, ";q="...), capacity, 10)
	if q.Rule.Leased {
		return append(b, `;qu="concurrent-requests"`...)
	}
	window := q.Limit.Window()
	if q.Limit.Algorithm == weir.AlgorithmTokenBucket && q.Limit.Rate > 0 && float64(capacity) != q.Limit.Rate {
		window = time.Duration(math.Round(float64(window) * float64(capacity) / q.Limit.Rate))
	}
	if window < time.Second { // w is a whole number of seconds
		return b
	}
	return strconv.AppendInt(append(b, ";w="...), CeilSeconds(window), 10)
}

// appendState appends the parameters of a RateLimit item.
func appendState(b []byte, q *Quota) []byte {
	d := q.Decision
	b = strconv.AppendInt(append(b, ";r="...), d.Remaining, 10)
	refillAfter := d.RetryAfter
	if d.Never || q.Rule.Leased && d.Allowed {
		return b
	} else if d.Allowed {
		refillAfter = algorithm.RefillAfter(q.Check)
	}
	return strconv.AppendInt(append(b, ";t="...), CeilSeconds(refillAfter), 10)
}
