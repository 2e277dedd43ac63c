package upstream

import (
	"net/http"
	"sync"
	"time"

	"github.com/weir/weir/internal/limiter/clock"
)

// A RotatingTransport gives net/http's connections a maximum age, by replacing its
// [http.Transport] as often as the pool replaces a connection. Requests in flight finish
// on the previous transport, whose connections then close within [IdleConnTimeout].
type RotatingTransport struct {
	newTransport func() *http.Transport

	mu        sync.Mutex
	current   *http.Transport // nil before the first request
	expiresAt time.Duration   // process uptime
}

// NewRotatingTransport returns a RotatingTransport over the results of newTransport, in
// which it sets IdleConnTimeout.
func NewRotatingTransport(newTransport func() *http.Transport) *RotatingTransport {
	return &RotatingTransport{newTransport: newTransport}
}

// RoundTrip implements [http.RoundTripper].
func (t *RotatingTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	return t.getTransport().RoundTrip(req)
}

func (t *RotatingTransport) getTransport() *http.Transport {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.current != nil {
		if clock.GetUptime() < t.expiresAt {
			return t.current
		}
		go t.current.CloseIdleConnections() // closing a TLS connection can block
	}
	t.current, t.expiresAt = t.newTransport(), computeConnExpiry()
	t.current.IdleConnTimeout = IdleConnTimeout
	return t.current
}

// CloseIdleConnections closes the idle connections of the current transport.
func (t *RotatingTransport) CloseIdleConnections() {
	t.mu.Lock()
	current := t.current
	t.mu.Unlock()
	if current != nil {
		current.CloseIdleConnections()
	}
}
