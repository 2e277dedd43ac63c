package policy

import (
	"errors"
	"net/url"
	"slices"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/policy/body"
	"github.com/weir/weir/internal/policy/urlpath"
)

// A Builder constructs a [Policy]. It assigns the IDs that evaluation uses as slice
// indexes, so an attribute, key or pattern is valid only with the Builder that
// returned it. The caller validates the input. A Builder is not safe for concurrent
// use, and nothing may be added after Build.
type Builder struct {
	policy     *Policy
	keysByName map[string]*KeyExtractor
}

// NewBuilder returns a Builder with an empty policy. IPv6 clients are grouped by
// their first ipv6Prefix bits, and at most maxBodySize bytes of a body are read.
func NewBuilder(ipv6Prefix int, maxBodySize int64) *Builder {
	return &Builder{
		policy:     &Policy{ipv6Prefix: ipv6Prefix, maxBodySize: maxBodySize, attributes: make(map[string]*Attribute)},
		keysByName: make(map[string]*KeyExtractor),
	}
}

// Policy returns the policy under construction, so that the caller can query it and
// set its exported fields other than Limits. It must not be evaluated before Build.
func (b *Builder) Policy() *Policy { return b.policy }

// Build indexes the limits and returns the finished policy.
func (b *Builder) Build() *Policy {
	b.policy.buildIndex()
	return b.policy
}

// FindAttribute returns the attribute that was added under name, or nil.
func (b *Builder) FindAttribute(name string) *Attribute { return b.policy.attributes[name] }

// SetTokenAttribute sets the attribute that contains the JWT. It is required if the
// policy has a jwt.* attribute.
func (b *Builder) SetTokenAttribute(a *Attribute) { b.policy.tokenAttribute = a }

func (b *Builder) addAttribute(name string) *Attribute {
	a := &Attribute{name: name, id: b.policy.attributeCount}
	b.policy.attributes[name] = a
	b.policy.attributeCount++
	return a
}

// AddBuiltinAttribute adds an attribute that is read directly from the request. name
// is its canonical name and must be new; segments are the parts of name, such as
// {"ip"} or {"body", "user", "id"}.
func (b *Builder) AddBuiltinAttribute(name string, segments []string) *Attribute {
	a, p := b.addAttribute(name), b.policy
	a.dependencies = newSourceDependencies(name)
	lastSegment := segments[len(segments)-1]
	switch segments[0] {
	case "ip":
		a.readValue, a.show = (*Evaluation).readAddress, true
	case "method":
		a.readValue, a.show = func(e *Evaluation) (string, error) { return e.readMethod(), nil }, true
	case "host":
		a.readValue = func(e *Evaluation) (string, error) { return normalizeHost(e.input.Request.Host()), nil }
		a.show, a.clientControlled = true, true
	case "path":
		a.readValue, a.show, a.clientControlled = (*Evaluation).readPath, true, true
		p.readsPath = true
	case "route":
		a.readValue, a.show, a.variesByLimit = (*Evaluation).readRoute, true, true
		p.readsPath = true
	case "params":
		a.readValue = func(e *Evaluation) (string, error) { return e.readParam(lastSegment) }
		a.show, a.clientControlled, a.variesByLimit = true, true, true
	case "headers":
		a.readValue, a.clientControlled = func(e *Evaluation) (string, error) { return e.readHeader(lastSegment) }, true
	case "query":
		a.readValue, a.clientControlled = func(e *Evaluation) (string, error) { return e.readQuery(lastSegment) }, true
	case "cookies":
		a.readValue, a.clientControlled = func(e *Evaluation) (string, error) { return e.readCookie(lastSegment) }, true
	case "jwt":
		a.readValue, a.evaluationCost = func(e *Evaluation) (string, error) { return e.readClaim(segments[1:]) }, evaluationCostToken
	case "body_bytes":
		a.readValue, a.show, a.clientControlled, a.evaluationCost = (*Evaluation).readBodySize, true, true, evaluationCostBody
	case "body":
		fieldIndex := len(p.requestFields)
		p.requestFields = append(p.requestFields, body.Field(segments[1:]))
		a.readValue = func(e *Evaluation) (string, error) { return e.readBodyField(fieldIndex) }
		a.clientControlled, a.evaluationCost = true, evaluationCostBody
	}
	return a
}

// An AttributeSpec defines an entry of "attributes".
type AttributeSpec struct {
	// From lists the source attributes; the first that is present is used. If it is
	// empty, only the caller of an evaluation can supply the value.
	From []*Attribute
	// Lookup, if not nil, maps the value after any conversion to lower case.
	Lookup    *Lookup
	Lowercase bool
	// Trusted makes the attribute absent unless the peer is trusted.
	Trusted bool
	// Show allows the value to be displayed to operators.
	Show bool
}

// AddDeclaredAttribute adds an entry of "attributes". name must be new.
func (b *Builder) AddDeclaredAttribute(name string, spec AttributeSpec) *Attribute {
	a, sources := b.addAttribute(name), spec.From
	a.declared, a.lookup, a.lowercase, a.trusted, a.show = true, spec.Lookup, spec.Lowercase, spec.Trusted, spec.Show
	for _, source := range sources {
		a.mergeDependencies(source.dependencies)
	}
	if len(sources) == 0 {
		a.dependencies = newSourceDependencies(name)
	}
	a.clientControlled = a.clientControlled && !a.trusted && a.lookup == nil
	a.readValue = func(e *Evaluation) (string, error) { return e.readDeclared(a, sources) }
	return a
}

// AddKey returns the extractor for the key that consists of parts; the global key
// has none. Equal keys share one extractor. The "ip" attribute must have been added.
func (b *Builder) AddKey(parts []*Attribute) *KeyExtractor {
	k := &KeyExtractor{id: b.policy.keyCount, parts: parts, address: b.FindAttribute("ip")}
	name := k.String()
	if existing := b.keysByName[name]; existing != nil {
		return existing
	}
	for _, part := range parts {
		k.mergeDependencies(part.dependencies)
	}
	b.keysByName[name] = k
	b.policy.keyCount++
	return k
}

// AddPattern returns the policy's pattern for text, and adds it if it is new. An
// error message is a predicate to append to the quoted text.
func (b *Builder) AddPattern(text string, exact bool) (*urlpath.Pattern, error) {
	pattern, err := b.policy.patterns.Add(text, exact)
	if err == nil && pattern.ID == len(b.policy.patternEntries) {
		b.policy.patternEntries = append(b.policy.patternEntries, patternEntry{pattern: pattern})
	}
	return pattern, err
}

// SharePattern makes pattern a source of the route and params attributes for every limit.
func (b *Builder) SharePattern(pattern *urlpath.Pattern) {
	b.policy.patternEntries[pattern.ID].shared = true
}

// HasParam reports whether a pattern that is visible to l defines the parameter
// name. If l is nil, every pattern is considered.
func (b *Builder) HasParam(name string, l *Limit) bool {
	return slices.ContainsFunc(b.policy.patternEntries, func(entry patternEntry) bool {
		return entry.pattern.HasParam(name) && (l == nil || b.policy.isPatternVisible(entry.pattern, l))
	})
}

// A RouteSpec defines a [Route].
type RouteSpec struct {
	Pattern *urlpath.Pattern
	// Hosts and Methods are sorted. Nil matches any host or method.
	Hosts, Methods           []string
	Upstreams                []*url.URL
	StripPrefix, RewriteHost bool
	RequestHeaders           []RequestHeader
}

// AddRoute adds a route. It returns false if, for one of spec.Hosts, an earlier route
// has the same pattern and methods; the earlier route then takes precedence.
func (b *Builder) AddRoute(spec RouteSpec) (unique bool) {
	p := b.policy
	route := &Route{Pattern: spec.Pattern.Text, Upstreams: spec.Upstreams, RewriteHost: spec.RewriteHost, methods: spec.Methods}
	route.upstreamID = joinFormatted(spec.Upstreams, " ", (*url.URL).String)
	if spec.StripPrefix {
		route.stripSegmentCount = spec.Pattern.Len()
	}
	p.routes = append(p.routes, route)
	entry := &p.patternEntries[spec.Pattern.ID]
	p.setRouteHeaders(route, entry, spec.RequestHeaders)
	if spec.Hosts == nil {
		return entry.insertRoute("", route)
	}
	p.routesByHost, unique = true, true
	for _, host := range spec.Hosts {
		unique = entry.insertRoute(host, route) && unique
	}
	return unique
}

// A LimitSpec defines a [Limit]. Key is required, and so is Rates or Concurrency.
type LimitSpec struct {
	Name string
	// Origin is the limit's position in the file, with the field path as the prefix
	// in Message. It is nil for a limit defined in Go.
	Origin *yamlfile.Problem
	Mode   Mode

	When, Unless Condition
	// PrivatePatterns supply the route and params attributes to this limit only.
	PrivatePatterns []*urlpath.Pattern
	Key             *KeyExtractor

	Rates                 *Selector[*RateSet]
	Capacity, Concurrency *Selector[int64]
	Cost                  *CostExpression
	// SelectorAttributes lists the attributes that Rates, Capacity, Concurrency and Cost read.
	SelectorAttributes []*Attribute

	// If HasAlgorithm is false, each rate uses the default algorithm for its period.
	Algorithm    weir.Algorithm
	HasAlgorithm bool
	Location     *time.Location
	// BillingAnchor is nil if months follow the calendar and a year is 365 days.
	BillingAnchor *BillingAnchor
	OnFailure     weir.FailurePolicy

	Queue   *Queue
	Notify  *Notify
	Count   *Count
	Refusal Refusal
	Headers bool
	Meter   bool
	// MaxDelay and BanDuration are 0 if the limit does not delay or ban.
	MaxDelay, BanDuration time.Duration
}

// AddLimit adds a limit and compiles its rate sets. It also returns the error of each
// set that does not compile; the policy must not be built if there is one.
func (b *Builder) AddLimit(spec *LimitSpec) (*Limit, map[*RateSet]error) {
	l := &Limit{
		Index: len(b.policy.Limits), Name: spec.Name, Mode: spec.Mode, Headers: spec.Headers, Count: spec.Count, Refusal: spec.Refusal,
		key: spec.Key, when: spec.When, unless: spec.Unless, privatePatterns: spec.PrivatePatterns,
		rates: spec.Rates, capacity: spec.Capacity, concurrency: spec.Concurrency, cost: spec.Cost,
		template:     weir.Limit{Name: spec.Name, Algorithm: spec.Algorithm, Location: spec.Location, OnFailure: spec.OnFailure, MaxDelay: spec.MaxDelay},
		hasAlgorithm: spec.HasAlgorithm, origin: spec.Origin, anchor: spec.BillingAnchor, Notify: spec.Notify,
	}
	b.policy.Limits = append(b.policy.Limits, l)
	if l.Queue = spec.Queue; l.Queue != nil {
		if b.policy.HasQueues = true; spec.Concurrency == nil {
			l.template.MaxDelay = l.Queue.Timeout // the head of the queue waits in the bucket's debt
		}
	}
	if spec.BanDuration > 0 {
		l.Ban = newBan(spec.Name, spec.BanDuration, spec.OnFailure)
	}
	l.settlesCost = l.cost != nil && l.cost.settles
	l.collectDependencies(spec.SelectorAttributes)
	errorsBySet := l.compileRateSets()
	if spec.Meter || spec.Notify != nil {
		l.enableMeter(!spec.Meter)
		b.policy.HasMeters = true
	}
	return l, errorsBySet
}

// AddQuota adds limit, with its own algorithm and capacity, to the rates of l. l must
// have a fixed rate set.
func (b *Builder) AddQuota(l *Limit, limit weir.Limit) error {
	quota, err := l.newQuota(limit)
	if err != nil {
		return err
	}
	set := l.rates.fixed
	if slices.ContainsFunc(set.quotas, func(q *Quota) bool { return q.Rule.ID == quota.Rule.ID }) {
		return errors.New("another limit has the same name, algorithm and period; give each its own name")
	}
	if limit.Algorithm == weir.AlgorithmConcurrency {
		return errors.New("AlgorithmConcurrency is not a rate; use \"concurrent\" in a policy file")
	}
	set.rates, set.quotas = append(set.rates, limit), append(set.quotas, quota)
	l.hasMultipleRates = len(set.quotas) > 1
	for _, q := range set.quotas {
		l.assignLabel(q)
	}
	return nil
}
