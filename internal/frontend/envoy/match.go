package envoy

import (
	"encoding/binary"
	"strings"

	common "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
)

type entry = common.RateLimitDescriptor_Entry

// A node is a domain, or one of the descriptors under it.
type node struct {
	// name is the path from the domain, as envoyproxy/ratelimit names it in metrics.
	name string
	file string // the file that defines a domain; empty for a descriptor
	rule *rule

	// children is indexed by descriptor key, or by key and value joined with "_".
	children  map[string]*node
	wildcards []*node // in definition order

	value   string
	pattern []string // for a wildcard, the literals between its asterisks
	shared  bool     // all values that match the wildcard share one counter
}

// addChild adds child, and returns false if n already has a child with that id.
func (n *node) addChild(id string, child *node) bool {
	if n.children[id] != nil {
		return false
	}
	if n.children == nil {
		n.children = make(map[string]*node)
	}
	n.children[id] = child
	if strings.Contains(id, "*") {
		child.pattern, n.wildcards = strings.Split(id, "*"), append(n.wildcards, child)
	}
	return true
}

// findChild prefers the exact value, then the first wildcard, then the key alone.
func (n *node) findChild(e *entry) *node {
	var buffer [128]byte
	id := append(append(append(buffer[:0], e.GetKey()...), '_'), e.GetValue()...)
	if exact := n.children[string(id)]; exact != nil {
		return exact
	}
	if len(n.wildcards) > 0 {
		text := string(id)
		for _, wildcard := range n.wildcards {
			if wildcard.matchesWildcard(text) {
				return wildcard
			}
		}
	}
	return n.children[e.GetKey()]
}

func (n *node) matchesWildcard(id string) bool {
	last := len(n.pattern) - 1
	id, ok := strings.CutPrefix(id, n.pattern[0])
	for _, part := range n.pattern[1:last] {
		if ok {
			_, id, ok = strings.Cut(id, part)
		}
	}
	return ok && strings.HasSuffix(id, n.pattern[last])
}

// findRule returns the rule of the node that entries match, or nil, and appends the
// counter's identity to key. It does not backtrack.
func (n *node) findRule(key []byte, entries []*entry) (*rule, []byte) {
	for _, e := range entries {
		if n = n.findChild(e); n == nil {
			return nil, key
		}
		value := e.GetValue()
		if n.shared {
			value = n.value
		}
		key = appendParts(key, e.GetKey(), value)
	}
	return n.rule, key
}

// appendParts appends each part with a length prefix, so that the encoding is unambiguous.
func appendParts(key []byte, parts ...string) []byte {
	for _, part := range parts {
		key = append(binary.AppendUvarint(key, uint64(len(part))), part...)
	}
	return key
}
