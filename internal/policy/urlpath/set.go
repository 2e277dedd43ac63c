package urlpath

import (
	"cmp"
	"slices"
	"strings"
)

// A Set is a trie of patterns. Lookup time does not depend on the number of patterns.
// The zero Set is empty.
type Set struct {
	root         trieNode
	patternCount int
}

type trieNode struct {
	literals map[string]*trieNode // keyed by case-folded segment
	wildcard *trieNode
	patterns []*Pattern
}

// Len returns the number of patterns.
func (s *Set) Len() int { return s.patternCount }

// Add returns the pattern for text, and adds it if it is new. An error message is a
// predicate whose subject is text, such as "must start with /".
func (s *Set) Add(text string, exact bool) (*Pattern, error) {
	segments, err := parsePattern(text)
	if err != nil {
		return nil, err
	}
	n := &s.root
	for _, segment := range segments {
		n = n.getOrCreateChild(segment)
	}
	p := &Pattern{ID: s.patternCount, Text: "/" + strings.Trim(text, "/"), Exact: exact, segments: segments}
	p.Name = p.Text
	for _, existing := range n.patterns {
		if existing.Exact == exact && slices.Equal(existing.segments, segments) {
			return existing, nil
		}
		p.Name = existing.Name
	}
	n.patterns = append(n.patterns, p)
	s.patternCount++
	return p, nil
}

func (n *trieNode) getOrCreateChild(s segment) *trieNode {
	if s.isWildcard {
		if n.wildcard == nil {
			n.wildcard = new(trieNode)
		}
		return n.wildcard
	}
	if n.literals == nil {
		n.literals = make(map[string]*trieNode)
	}
	text := foldCase(s.text)
	if n.literals[text] == nil {
		n.literals[text] = new(trieNode)
	}
	return n.literals[text]
}

// A Match is a pattern that matches at least one variant of a path, case-insensitively.
type Match struct {
	*Pattern
	// AmbiguousParams reports whether dot segments or a leading // give a parameter
	// different values in different variants.
	AmbiguousParams bool

	path        *Path
	variantMask uint64 // bit i is set if path.variants[i] matches
	segments    []string
}

// Match appends the patterns that match the path to dst, the most specific first.
func (s *Set) Match(dst []Match, path *Path) []Match {
	for i, variant := range path.variants {
		dst = s.root.appendMatches(dst, Match{path: path, variantMask: 1 << i, segments: variant}, variant)
	}
	slices.SortStableFunc(dst, func(a, b Match) int { return a.Compare(b.Pattern) })
	return dst
}

func (n *trieNode) appendMatches(dst []Match, m Match, rest []string) []Match {
	if len(rest) > 0 && n.literals != nil {
		if next := n.literals[foldCase(rest[0])]; next != nil {
			dst = next.appendMatches(dst, m, rest[1:])
		}
	}
	if len(rest) > 0 && n.wildcard != nil {
		dst = n.wildcard.appendMatches(dst, m, rest[1:])
	}
	for _, m.Pattern = range n.patterns {
		if m.Exact && len(rest) > 0 {
			continue
		}
		if i := slices.IndexFunc(dst, func(existing Match) bool { return existing.Pattern == m.Pattern }); i >= 0 {
			dst[i].variantMask |= m.variantMask
			segmentsShifted := m.path.HasDotSegments || m.variantMask&m.path.authorityStrippedMask != 0
			dst[i].AmbiguousParams = dst[i].AmbiguousParams || segmentsShifted && !dst[i].hasSameParams(m.segments)
		} else {
			dst = append(dst, m)
		}
	}
	return dst
}

func (m *Match) hasSameParams(variant []string) bool {
	for i, s := range m.Pattern.segments {
		if other := Unescape(variant[i]); s.isWildcard && !isDotSegment(other) && ParamValue(other) != ParamValue(m.segments[i]) {
			return false
		}
	}
	return true
}

// Param returns the normalized value of the parameter name, or "" if there is none.
func (m *Match) Param(name string) string {
	if i := m.findParamIndex(name); i >= 0 {
		return ParamValue(m.segments[i])
	}
	return ""
}

// ParamValue normalizes segment so that identifiers that most backends treat as equal
// are equal: it folds case, and removes leading zeros from a number.
func ParamValue(segment string) string {
	if len(segment) > 1 && segment[0] == '0' && strings.Trim(segment, "0123456789") == "" {
		return cmp.Or(strings.TrimLeft(segment, "0"), "0")
	}
	return foldCase(segment)
}

// MatchesAllVariantsFold reports whether every variant matches, case-insensitively.
func (m *Match) MatchesAllVariantsFold() bool { return m.variantMask == 1<<len(m.path.variants)-1 }

// MatchesAllVariants reports whether every variant matches, with literals compared
// case-sensitively, so that the path matches for every backend.
func (m *Match) MatchesAllVariants() bool {
	for i, s := range m.Pattern.segments {
		if !s.isWildcard && s.text != m.segments[i] {
			return false
		}
	}
	return m.MatchesAllVariantsFold()
}

// MatchesResolvedPath reports whether the whole path matches once its dot segments are resolved.
func (m *Match) MatchesResolvedPath() bool {
	return m.variantMask&1 != 0 || !m.path.HasDotSegments && m.variantMask&^m.path.authorityStrippedMask != 0
}

// IsStrippable reports whether the pattern matches the leading segments of the raw path,
// so that StripSegments removes exactly those segments.
func (m *Match) IsStrippable() bool {
	remainingSegments := m.Pattern.segments
	for rawSegment := range strings.SplitSeq(m.path.raw, "/") {
		if rawSegment == "" || len(remainingSegments) == 0 {
			continue
		}
		if s := remainingSegments[0]; !s.isWildcard && !strings.EqualFold(s.text, Unescape(rawSegment)) {
			return false
		}
		remainingSegments = remainingSegments[1:]
	}
	return len(remainingSegments) == 0 && !m.path.HasDotSegments
}
