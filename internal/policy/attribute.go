package policy

import (
	"slices"
	"strings"

	"github.com/weir/weir/internal/policy/urlpath"
)

// An Attribute is a string property of a request. The empty string means absent.
type Attribute struct {
	name      string
	id        int
	readValue func(*Evaluation) (string, error)
	dependencies

	// declared is set for an entry of "attributes". AttributeSpec documents the fields below it.
	declared                 bool
	lookup                   *Lookup
	lowercase, trusted, show bool
	// isCredential is set if a request header sends the value as a credential.
	isCredential bool
	record       *recordAttribute // set if lookup returns records
}

// dependencies describes the inputs of an attribute, a key or a limit.
type dependencies struct {
	// sources are the attributes that are read directly from the request or the caller.
	sources []string
	// offlineSources is sources, with each field of a service's record in place of the
	// attributes that the service looks up.
	offlineSources []string
	services       serviceSet
	// variesByLimit is set if the value depends on the limit being evaluated, as params.* does.
	variesByLimit bool
	// clientControlled is set if a client can send arbitrary values.
	clientControlled bool
	// evaluationCost orders the terms of a clause, so that an expensive attribute is
	// read only if all other terms match.
	evaluationCost int
}

const (
	evaluationCostToken = iota + 1
	evaluationCostService
	evaluationCostBody
)

func (d *dependencies) mergeDependencies(other dependencies) {
	d.sources, d.offlineSources = appendMissing(d.sources, other.sources), appendMissing(d.offlineSources, other.offlineSources)
	d.services |= other.services
	d.variesByLimit = d.variesByLimit || other.variesByLimit
	d.clientControlled = d.clientControlled || other.clientControlled
	d.evaluationCost = max(d.evaluationCost, other.evaluationCost)
}

func appendMissing(names, others []string) []string {
	for _, name := range others {
		if !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

// newSourceDependencies returns the dependencies of a value that is read directly.
func newSourceDependencies(name string) dependencies {
	return dependencies{sources: []string{name}, offlineSources: []string{name}}
}

// IsClientControlled reports whether a client can send arbitrary values.
func (d *dependencies) IsClientControlled() bool { return d.clientControlled }

// Name returns the canonical name, such as "headers.X-Api-Key".
func (a *Attribute) Name() string { return a.name }

// Namespace returns the first segment of the name: "headers" for headers.X, "ip" for ip.
func (a *Attribute) Namespace() string {
	if end := strings.IndexAny(a.name, ".["); end >= 0 {
		return a.name[:end]
	}
	return a.name
}

// RequiresTrustedPeer reports whether the attribute is declared with "trusted: true".
func (a *Attribute) RequiresTrustedPeer() bool { return a.trusted }

// NormalizeValue converts value to the form in which evaluation reads the attribute.
func (a *Attribute) NormalizeValue(value string) string {
	switch {
	case a.name == "method":
		return strings.ToUpper(value)
	case a.name == "host":
		return normalizeHost(value)
	case a.name == "headers.Authorization":
		return extractCredential(value)
	case a.Namespace() == "params":
		return urlpath.ParamValue(value)
	case a.name == "path", a.name == "headers.Upgrade", a.lowercase && a.lookup == nil:
		return strings.ToLower(value)
	}
	return value
}

// isVisible reports whether the attribute's value may be displayed to operators. A
// lookup result is visible if it comes from the operator's own file.
func (a *Attribute) isVisible() bool { return a.show || a.lookup != nil && a.lookup.service == nil }

// RedactValue returns value, which comes from the policy file, or "(hidden)" if it
// may be a credential.
func (a *Attribute) RedactValue(value string) string {
	if !a.isVisible() && a.clientControlled && a.evaluationCost == 0 {
		return "(hidden)"
	}
	return value
}

// readDeclared reads the first of sources that is present, and applies the case
// conversion and lookup of a.
func (e *Evaluation) readDeclared(a *Attribute, sources []*Attribute) (value string, err error) {
	if a.trusted && !e.PeerTrusted {
		return "", nil
	}
	for _, source := range sources {
		if value, err = e.readAttribute(source); value != "" || err != nil {
			break
		}
	}
	if a.lowercase {
		value = strings.ToLower(value)
	}
	if a.lookup != nil && value != "" {
		value = a.lookup.findValue(value)
	}
	return value, err
}
