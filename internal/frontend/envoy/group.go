package envoy

import (
	"net/http"
	"slices"
	"sync"

	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"

	"github.com/weir/weir/internal/policy"
)

// A descriptorGroup is the descriptors that describe one request. Envoy sends several
// per request, and a limit that reads none of their entries must be charged only once.
type descriptorGroup struct {
	cost              int64
	hasDescriptorCost bool

	// These buffers are reused between calls.
	descriptorIndexes []int
	entries           []*entry
	valuesBySource    map[string]string // keyed by attribute name, for detecting conflicts with later descriptors
	request           policy.StaticRequest
	attributes        []policy.AttributeValue
}

var groupPool = sync.Pool{New: func() any {
	return &descriptorGroup{valuesBySource: make(map[string]string), request: policy.StaticRequest{Header: make(http.Header)}}
}}

func (group *descriptorGroup) release() {
	const maxPooledEntries = 100 // clearing larger maps would slow down every later use
	if len(group.entries) > maxPooledEntries {
		return
	}
	clear(group.valuesBySource)
	clear(group.request.Header)
	group.descriptorIndexes, group.entries, group.attributes = group.descriptorIndexes[:0], group.entries[:0], group.attributes[:0]
	group.request = policy.StaticRequest{Header: group.request.Header}
	groupPool.Put(group)
}

// conflictsWith reports whether the group has a different value for e's attribute.
func (group *descriptorGroup) conflictsWith(e *entry) bool {
	value, found := group.valuesBySource[getAttributeName(e.GetKey())]
	return found && value != e.GetValue()
}

// dropSupersededEntries keeps only the last entry for each attribute.
func dropSupersededEntries(entries []*entry) []*entry {
	if len(entries) < 2 {
		return entries
	}
	last := make(map[string]*entry)
	for _, e := range entries {
		last[getAttributeName(e.GetKey())] = e
	}
	if len(last) == len(entries) {
		return entries
	}
	return slices.DeleteFunc(slices.Clone(entries), func(e *entry) bool { return last[getAttributeName(e.GetKey())] != e })
}

// groupDescriptors appends req's groups to groups. A descriptor joins the first group
// that has the same cost and no conflicting entry.
func groupDescriptors(groups []*descriptorGroup, req *rls.RateLimitRequest) []*descriptorGroup {
	for i, d := range req.Descriptors {
		cost, isDescriptorCost := getCost(req, d)
		entries := dropSupersededEntries(d.GetEntries())
		index := slices.IndexFunc(groups, func(group *descriptorGroup) bool {
			return group.cost == cost && group.hasDescriptorCost == isDescriptorCost && !slices.ContainsFunc(entries, group.conflictsWith)
		})
		if index < 0 {
			index, groups = len(groups), append(groups, groupPool.Get().(*descriptorGroup))
		}
		group := groups[index]
		group.descriptorIndexes, group.cost, group.hasDescriptorCost = append(group.descriptorIndexes, i), cost, isDescriptorCost
		group.entries = append(group.entries, entries...)
		if i < len(req.Descriptors)-1 {
			for _, e := range entries {
				group.valuesBySource[getAttributeName(e.GetKey())] = e.GetValue()
			}
		}
	}
	return groups
}

func (group *descriptorGroup) toInput() policy.Input {
	in := policy.Input{Request: &group.request, Attributes: group.attributes, Trusted: true, FrontEnd: FrontEnd}
	// Envoy's default hits_addend is 1, so a request-level cost of 1 does not override the
	// policy's cost.
	if group.hasDescriptorCost || group.cost != 1 {
		in.Cost = &group.cost
	}
	return in
}
