package policy

import (
	"net/url"
	"slices"

	"github.com/weir/weir/internal/policy/urlpath"
)

// A Route specifies the upstreams of the requests that match it.
type Route struct {
	// Pattern is the route's path as written, or "/" for the top-level upstream.
	Pattern string
	// Upstreams each have a scheme (http, https, or h2c for cleartext HTTP/2), a host and
	// an optional base path, or the scheme unix and a socket's path in Opaque. Routes that
	// specify none share the top-level list, which may be empty.
	Upstreams []*url.URL
	// RewriteHost sends the upstream's host name as Host instead of the client's value.
	RewriteHost bool

	upstreamID        string
	methods           []string
	stripSegmentCount int // leading path segments to remove
	// requestHeaders has the top-level headers that apply, and then ownHeaderCount of the route's own.
	requestHeaders []RequestHeader
	ownHeaderCount int
}

// GetUpstreamID returns a text that is equal for routes with the same upstreams. r may be nil.
func (r *Route) GetUpstreamID() string {
	if r == nil {
		return ""
	}
	return r.upstreamID
}

// A patternEntry has the routes and limits of one path pattern.
type patternEntry struct {
	// routesByHost is keyed by a host name or a wildcard such as "*.example.com".
	routesByHost  map[string][]*Route
	anyHostRoutes []*Route
	// limits can match only if this pattern, or another of their patterns, matches.
	limits []*Limit
	// shared is set if the pattern supplies route and params to every limit. A pattern
	// that only a shadow limit uses must not change the keys of other limits.
	shared  bool
	pattern *urlpath.Pattern
	// requestHeaderNames has the names in the "request_headers" of the pattern's routes.
	requestHeaderNames []string
}

// getRoutes returns the routes for host, or those for any host if host is empty.
func (p *patternEntry) getRoutes(host string) []*Route {
	if host == "" {
		return p.anyHostRoutes
	}
	return p.routesByHost[host]
}

// insertRoute adds route for host, before any route that matches every method. It
// returns false, and adds nothing, if an existing route has the same methods.
func (p *patternEntry) insertRoute(host string, route *Route) bool {
	routes := p.getRoutes(host)
	if slices.ContainsFunc(routes, func(other *Route) bool { return slices.Equal(other.methods, route.methods) }) {
		return false
	}
	index := slices.IndexFunc(routes, func(other *Route) bool { return other.methods == nil })
	if index < 0 {
		index = len(routes)
	}
	if routes = slices.Insert(routes, index, route); host == "" {
		p.anyHostRoutes = routes
		return true
	}
	if p.routesByHost == nil {
		p.routesByHost = make(map[string][]*Route)
	}
	p.routesByHost[host] = routes
	return true
}

// Routes returns every route, with the top-level upstream's route last.
func (p *Policy) Routes() []*Route { return p.routes }

// HasUpstream reports whether any route has an upstream.
func (p *Policy) HasUpstream() bool {
	return slices.ContainsFunc(p.routes, func(r *Route) bool { return len(r.Upstreams) > 0 })
}

// ForwardPath returns rawPath without the prefix that the route strips.
func (r *Route) ForwardPath(rawPath string) string {
	return urlpath.StripSegments(rawPath, r.stripSegmentCount)
}

// isPatternVisible reports whether pattern can supply route and params to l, which may be nil.
func (p *Policy) isPatternVisible(pattern *urlpath.Pattern, l *Limit) bool {
	return p.patternEntries[pattern.ID].shared || l != nil && slices.Contains(l.privatePatterns, pattern)
}

// findRoute selects the most specific host that has a route for the request, and then
// the most specific path.
func (e *Evaluation) findRoute() error {
	if e.policy.routesByHost {
		for host := range iterateHostPatterns(normalizeHost(e.input.Request.Host())) {
			if err := e.findRouteForHost(host); e.Route != nil {
				return err
			}
		}
	}
	return e.findRouteForHost("")
}

func (e *Evaluation) findRouteForHost(host string) error {
	for i := range e.pathMatches {
		m := &e.pathMatches[i]
		for _, route := range e.policy.patternEntries[m.ID].getRoutes(host) {
			if !m.MatchesResolvedPath() || route.methods != nil && !slices.Contains(route.methods, e.readMethod()) {
				continue
			}
			// If the path is rewritten for the upstream, its segments must correspond
			// one-to-one to those that the limits were matched against.
			e.Route = route
			hasBasePath := func(u *url.URL) bool { return len(u.Path) > 1 }
			if route.stripSegmentCount > 0 && !m.IsStrippable() || e.path.HasDotSegments && slices.ContainsFunc(route.Upstreams, hasBasePath) {
				return errAmbiguousPath
			}
			return nil
		}
	}
	return nil
}
