package policy

import (
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/policy/record"
)

// This file evaluates the attributes whose lookup, in a file or a service, returns records.

// MaxServices is the maximum number of attributes with a lookup_url in one policy.
const MaxServices = 16

// A serviceSet has a bit for each element of [Policy.Services].
type serviceSet uint16

// recordPresent is the value of a record attribute itself, which only "has" reads.
const recordPresent = "(record)"

// ErrLookupUnavailable is the error of a request that needs a record which its service has
// not provided, under "on_failure: closed" or [Input.PrefetchesRecords].
var ErrLookupUnavailable = &RequestError{http.StatusServiceUnavailable, "the lookup service is unavailable"}

// A recordAttribute is an entry of "attributes" that has fields.
type recordAttribute struct {
	// presence is the entry itself. lookupKey and content have no name in the policy: they
	// cache the value to look up and the resulting [record.Record].
	presence, lookupKey, content *Attribute
	fields                       []*Attribute
	from                         []*Attribute
	serviceIndex                 int
	// onFailure is 0 if each limit's own failure policy applies.
	onFailure weir.FailurePolicy
}

// HasFields reports whether a is an entry of "attributes" whose lookup returns records.
func (a *Attribute) HasFields() bool { return a.record != nil }

// IsRecordField reports whether a is a field of a record, such as account.id.
func (a *Attribute) IsRecordField() bool { return a.lookup != nil && a.lookup.fieldPath != "" }

// AddRecordAttribute is AddDeclaredAttribute for a spec.Lookup that returns records.
// onFailure applies if the lookup is a service, of which there are at most [MaxServices].
func (b *Builder) AddRecordAttribute(name string, spec AttributeSpec, onFailure weir.FailurePolicy) *Attribute {
	a, p := b.AddDeclaredAttribute(name, spec), b.policy
	r := &recordAttribute{presence: a, from: spec.From, serviceIndex: len(p.Services), onFailure: onFailure}
	a.record, p.records = r, append(p.records, r)
	if service := spec.Lookup.service; service != nil {
		a.services |= 1 << r.serviceIndex
		a.evaluationCost, a.offlineSources = max(a.evaluationCost, evaluationCostService), []string{name + ".id"}
		p.Services = append(p.Services, service)
	}
	r.lookupKey = &Attribute{name: name, id: p.attributeCount, dependencies: a.dependencies, lowercase: a.lowercase, trusted: a.trusted}
	r.content = &Attribute{name: name, id: p.attributeCount + 1, dependencies: a.dependencies}
	p.attributeCount += 2
	r.lookupKey.readValue = func(e *Evaluation) (string, error) { return e.readDeclared(r.lookupKey, r.from) }
	r.content.readValue = func(e *Evaluation) (string, error) { return e.readRecord(r) }
	a.readValue = func(e *Evaluation) (string, error) {
		if content, err := e.readAttribute(r.content); content == "" {
			return "", err
		}
		return recordPresent, nil
	}
	return a
}

// AddRecordField returns the field of parent that segments name, and adds it if it is new.
func (b *Builder) AddRecordField(parent *Attribute, segments []string) *Attribute {
	name, r := parent.name+"."+strings.Join(segments, "."), parent.record
	if existing := b.FindAttribute(name); existing != nil {
		return existing
	}
	a, path := b.addAttribute(name), record.JoinPath(segments...)
	a.mergeDependencies(parent.dependencies)
	if a.lookup, a.show = parent.lookup.selectField(path), parent.show; a.lookup.service != nil {
		a.offlineSources = []string{name}
	}
	a.readValue = func(e *Evaluation) (string, error) {
		content, err := e.readAttribute(r.content)
		return record.Record(content).FindField(path), err
	}
	r.fields = append(r.fields, a)
	return a
}

func (e *Evaluation) readRecord(r *recordAttribute) (string, error) {
	value, err := e.readAttribute(r.lookupKey)
	switch lookup := r.presence.lookup; {
	case value == "":
		return "", err
	case lookup.service == nil:
		return lookup.findValue(value), nil
	case e.input.Offline || e.input.RecordCaches == nil:
		return "", nil
	}
	query := record.Query{Value: value, Client: e.identifyConnection(), Prefetch: e.input.PrefetchesRecords}
	content, ok := e.input.RecordCaches.GetCache(r.serviceIndex).FindRecord(query)
	if ok {
		return string(content), nil
	}
	if e.failedServices |= 1 << r.serviceIndex; r.onFailure == weir.FailClosed || query.Prefetch {
		return "", ErrLookupUnavailable
	}
	return "", nil
}

// identifyConnection returns the client's address or IPv6 network, and the peer's port or 0.
func (e *Evaluation) identifyConnection() netip.AddrPort {
	address := e.Client
	if address.Is6() {
		network, _ := address.Prefix(e.policy.ipv6Prefix)
		address = network.Addr()
	}
	if request, ok := e.input.Request.(interface{ PeerPort() uint16 }); ok {
		return netip.AddrPortFrom(address, request.PeerPort())
	}
	return netip.AddrPortFrom(address, 0)
}

// checkFailedLookups returns an error if a limit with "on_failure: closed" reads a record
// that is unavailable, and might apply if it were available.
func (e *Evaluation) checkFailedLookups() error {
	failed := e.failedServices
	for _, r := range e.policy.records {
		if r.onFailure != 0 { // only an attribute with a service has one
			failed &^= 1 << r.serviceIndex
		}
	}
	mightHold := func(t Term) bool {
		holds, _ := e.evaluateTerm(&t, false)
		return holds || t.collectDependencies().services&failed != 0
	}
	for _, l := range e.policy.Limits {
		failsClosed := l.template.OnFailure == weir.FailClosed || l.template.OnFailure == 0 && e.policy.StoreFailsClosed
		if l.dependencies.services&failed == 0 || !failsClosed || e.input.Overrides.Mode(l) != Enforce {
			continue
		}
		e.currentLimit = l
		if !slices.ContainsFunc(l.listWhenClauses(), func(c Clause) bool { return allMatch(c, mightHold) }) {
			continue
		}
		if isExempt, _ := e.evaluateCondition(l.unless, true); !isExempt {
			return ErrLookupUnavailable
		}
	}
	return nil
}

// isExemptWithoutService reports whether a clause of l.unless that reads neither a service
// nor the body is true. Such a request must not wait for a record that "when" reads.
func (e *Evaluation) isExemptWithoutService(l *Limit) bool {
	for i, clause := range l.unless {
		if clause[len(clause)-1].getEvaluationCost() < evaluationCostService { // terms are sorted by cost
			if isExempt, _ := e.evaluateCondition(l.unless[i:i+1], true); isExempt {
				return true
			}
		}
	}
	return false
}

// findRecordAttribute returns the record attribute that name is, or is a field of, or nil.
func (p *Policy) findRecordAttribute(name string) (r *recordAttribute, fieldPath string) {
	if len(p.records) == 0 {
		return nil, ""
	}
	name, fieldPath, _ = strings.Cut(name, ".")
	if a := p.attributes[name]; a != nil {
		return a.record, fieldPath
	}
	return nil, ""
}

// applySuppliedRecord caches a supplied field, record or value to look up. Text is never
// parsed as a record, because a front end such as RLS may copy it from the client.
func (e *Evaluation) applySuppliedRecord(r *recordAttribute, fieldPath string, supplied AttributeValue) error {
	switch {
	case supplied.IsObject && fieldPath != "":
		return newNotStringError(supplied.Name)
	case supplied.IsObject:
		content, err := record.ParseJSON(supplied.Value)
		if err != nil {
			return fmt.Errorf("attributes.%s: %w", supplied.Name, err)
		}
		e.supplyValue(r.content, string(content))
	case fieldPath == "" && r.presence.lookup.isEmpty(): // its results may be text once it has entries
		e.supplyValue(r.presence, supplied.Value)
	case fieldPath == "":
		e.supplyValue(r.lookupKey, r.lookupKey.NormalizeValue(supplied.Value))
	default:
		for _, field := range r.fields {
			if strings.EqualFold(field.lookup.fieldPath, fieldPath) {
				e.supplyValue(field, supplied.Value)
			}
		}
		if supplied.Value != "" {
			e.supplyValue(r.presence, recordPresent)
		}
	}
	return nil
}
