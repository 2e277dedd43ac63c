// Package httplimit provides rate limiting middleware for net/http.
//
// [PerClient] applies limits to each client address. [New] applies a policy with any
// limiter, and decides as the Weir gateway does: with the same keys, costs, headers
// and refusals.
//
// A refused request never reaches the wrapped handler. The handler's ResponseWriter is
// an [http.Flusher] and an [http.Hijacker], and works with [http.ResponseController].
//
// [Transport] is for clients: it keeps requests within a server's limits.
package httplimit

import (
	"log/slog"
	"net/http"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/frontend/httpadapter"
	compiled "github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/transport/httpheader"
	"github.com/weir/weir/policy"
)

// PerClient returns middleware that applies all of the limits to each client address,
// with counters in this process's memory.
//
// The address is the request's RemoteAddr. Behind a proxy, call [New] with a policy
// that has trusted_proxies. To share the limits among processes, call it with
// [policy.CompileLimits] and a limiter on Redis.
func PerClient(limits ...weir.Limit) (func(http.Handler) http.Handler, error) {
	return newMemoryMiddleware("ip", limits)
}

// PerKey is [PerClient] for the key that the function key returns. A request whose key is
// empty is counted by its address. To share the limits, use [policy.ForLimitsBy].
func PerKey(key func(*http.Request) string, limits ...weir.Limit) (func(http.Handler) http.Handler, error) {
	return newMemoryMiddleware("key", limits, func(c *config) {
		c.attributes = func(r *http.Request) []compiled.AttributeValue {
			return []compiled.AttributeValue{{Name: "key", Value: key(r)}}
		}
	})
}

func newMemoryMiddleware(key string, limits []weir.Limit, opts ...Option) (func(http.Handler) http.Handler, error) {
	p, err := policy.ForLimitsBy(key, limits...)
	if err != nil {
		return nil, err
	}
	lim, err := weir.New()
	if err != nil {
		return nil, err
	}
	return New(p, lim, opts...), nil
}

// New returns middleware that applies p's limits, with counters in lim's store.
// Handlers wrapped by the same middleware share counters. The policy's upstreams and
// server settings are ignored. Its request_headers are set on the request before the
// handler is called.
func New(p *policy.Policy, lim *weir.Limiter, opts ...Option) func(http.Handler) http.Handler {
	c := config{log: slog.Default()}
	for _, opt := range opts {
		opt(&c)
	}
	e := engine.New(compiled.Unwrap(p), lim, c.log)
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			in := compiled.Input{Request: httpadapter.Request{HTTP: r, Writer: w}}
			if c.attributes != nil {
				in.Attributes = c.attributes(r)
			}
			serveRequest(e.DecideInput(r.Context(), in), next, w, r)
		})
	}
}

// An Option configures [New].
type Option func(*config)

type config struct {
	log        *slog.Logger
	attributes func(*http.Request) []compiled.AttributeValue
}

// WithAttributes supplies values for the policy's attributes, such as the user that
// earlier middleware put in the request's context. A request fails if getAttributes
// returns a name that the policy does not define.
func WithAttributes(getAttributes func(*http.Request) map[string]string) Option {
	return func(c *config) {
		c.attributes = func(r *http.Request) []compiled.AttributeValue { return compiled.AttributesFromMap(getAttributes(r)) }
	}
}

// WithLogger sends the middleware's warnings to log instead of [slog.Default].
func WithLogger(log *slog.Logger) Option {
	return func(c *config) { c.log = log }
}

func serveRequest(admission *engine.Admission, next http.Handler, w http.ResponseWriter, r *http.Request) {
	admission.Wait(r.Context())
	response := httpadapter.NewResponse(w, r, admission)
	defer response.Finish()
	if admission.Status != 0 {
		response.Refuse(r) // if the context's deadline expired, the client may still be connected
		return
	}
	setRequestHeaders(r, admission.RequestHeaders())
	response.Serve(next, r)
}

// setRequestHeaders modifies r instead of a copy, because a framework's adapter may pass the
// original request to the handler, which would then trust the client's values.
func setRequestHeaders(r *http.Request, fields httpheader.List) {
	if len(fields) == 0 {
		return
	}
	if r.Header == nil {
		r.Header = make(http.Header)
	}
	httpheader.ReplaceInMap(r.Header, fields, http.CanonicalHeaderKey)
}
