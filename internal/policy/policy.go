// Package policy holds the compiled form of a policy file and evaluates it against
// a request: which limits apply, under which keys and at what cost.
//
// A [Policy] is constructed by a [Builder] and is immutable afterwards. The package
// reads no YAML nodes (see package compiler), keeps no usage and opens no connection.
// Key digests and counter names are part of the stored format. docs/policy.md is
// the reference for the file, and the public package policy exposes the subset
// that Go programs need.
package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/config/suggest"
	"github.com/weir/weir/internal/policy/body"
	"github.com/weir/weir/internal/policy/record"
	"github.com/weir/weir/internal/policy/urlpath"
)

// A Policy is a validated and compiled policy file. It is immutable and safe for
// concurrent use.
type Policy struct {
	JWT            *config.JWT
	TrustedProxies []netip.Prefix
	// ClientIPHeader is the canonical form of client_ip_header, or empty if it is not set.
	ClientIPHeader string
	// CORSOrigins are serialized as browsers send them in Origin.
	CORSOrigins []string
	// XRateLimit and IETFRateLimit enable the two families of response headers.
	XRateLimit, IETFRateLimit bool
	// MaxWaiters is the maximum number of requests that wait on one node, in queues and delays.
	MaxWaiters int
	// HasQueues is set if any limit has a queue.
	HasQueues bool
	// HasMeters is set if any limit is metered, or has thresholds.
	HasMeters bool
	// UsagePath is the path at which the proxy reports a client's usage, or empty.
	UsagePath string
	// Services has an element for each attribute with a lookup_url.
	Services []*record.Service
	// StoreFailsClosed is set if "closed" is the default of a limit's on_failure.
	StoreFailsClosed bool

	// Limits are in file order.
	Limits []*Limit
	// Path is the path of the policy file, or empty if there is none.
	Path string
	// Hash is equal for policies that were loaded from the same text.
	Hash string

	ipv6Prefix  int
	maxBodySize int64

	attributes     map[string]*Attribute
	attributeCount int
	tokenAttribute *Attribute // contains the JWT
	keyCount       int
	requestFields  []body.Field
	responseFields []body.Field
	records        []*recordAttribute

	requestHeaders     []RequestHeader // those at the top level
	requestHeaderNames []string        // those at the top level and of every route

	patterns       urlpath.Set
	patternEntries []patternEntry // indexed by pattern ID
	routes         []*Route
	// routesByHost and readsPath let evaluation skip host matching and path parsing.
	routesByHost, readsPath bool
	index                   limitIndex
}

// Limit returns the limit called name, or nil.
func (p *Policy) Limit(name string) *Limit {
	if i := slices.IndexFunc(p.Limits, func(l *Limit) bool { return l.Name == name }); i >= 0 {
		return p.Limits[i]
	}
	return nil
}

// FindLimit is like [Policy.Limit], but returns an error that suggests a similar
// name if there is no such limit.
func (p *Policy) FindLimit(name string) (*Limit, error) {
	if l := p.Limit(name); l != nil {
		return l, nil
	}
	if len(p.Limits) == 0 {
		return nil, errors.New("the policy has no limits")
	}
	names := make([]string, len(p.Limits))
	for i, l := range p.Limits {
		names[i] = l.Name
	}
	return nil, fmt.Errorf("there is no limit %.80q; %s", name, suggest.FormatHint(name, names))
}
