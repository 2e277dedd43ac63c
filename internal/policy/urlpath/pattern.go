package urlpath

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// A Pattern matches a path and, unless Exact is set, all its subpaths.
type Pattern struct {
	// ID is the pattern's zero-based index in its Set.
	ID int
	// Text is the source text without a trailing slash.
	Text string
	// Name is the Text of the first pattern in the Set that differs from this one
	// at most in letter case and in the names of its parameters.
	Name  string
	Exact bool

	segments []segment
}

type segment struct {
	text       string // a literal, or the parameter's name
	isWildcard bool
}

// Len returns the number of segments.
func (p *Pattern) Len() int { return len(p.segments) }

// HasParam reports whether the pattern has a {name} segment.
func (p *Pattern) HasParam(name string) bool { return p.findParamIndex(name) >= 0 }

func (p *Pattern) findParamIndex(name string) int {
	return slices.Index(p.segments, segment{name, true})
}

// Covers reports whether every path that matches other matches p.
func (p *Pattern) Covers(other *Pattern) bool {
	if p.Len() > other.Len() || p.Exact && (!other.Exact || p.Len() != other.Len()) {
		return false
	}
	for i, s := range p.segments {
		if !s.isWildcard && s != other.segments[i] {
			return false
		}
	}
	return true
}

// Compare returns a negative number if p is more specific than other. The criteria, in
// order, are more segments, an earlier literal segment, and Exact.
func (p *Pattern) Compare(other *Pattern) int {
	rankSpecificity := func(specific bool) int {
		if specific {
			return -1
		}
		return 0
	}
	return cmp.Or(
		other.Len()-p.Len(),
		slices.CompareFunc(p.segments, other.segments, func(a, b segment) int { return rankSpecificity(!a.isWildcard) - rankSpecificity(!b.isWildcard) }),
		rankSpecificity(p.Exact)-rankSpecificity(other.Exact),
	)
}

var (
	parameterRegexp = regexp.MustCompile(`^\{([\pL\d_-]+)\}$`)
	pathListRegexp  = regexp.MustCompile(`[,\s]/`)
)

func parsePattern(text string) ([]segment, error) {
	if !strings.HasPrefix(text, "/") {
		return nil, errors.New("must start with /")
	}
	if strings.ContainsAny(text, "?#") {
		return nil, errors.New("has a query or a fragment; match those with query.NAME")
	}
	if pathListRegexp.MatchString(text) {
		return nil, errors.New("looks like several paths; write a list such as [/a, /b]")
	}
	var segments []segment
	for part := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == '/' }) {
		switch name := parameterRegexp.FindStringSubmatch(part); {
		case part == "*":
			segments = append(segments, segment{isWildcard: true})
		case name != nil && slices.Contains(segments, segment{name[1], true}):
			return nil, fmt.Errorf("has %s twice; rename one", part)
		case name != nil:
			segments = append(segments, segment{name[1], true})
		case part[0] == ':':
			return nil, errors.New("has a :parameter; write it as {name}")
		case strings.ContainsAny(part, "{}*"):
			return nil, errors.New("has a partial wildcard; {name} and * match a whole segment, and a path also matches its subpaths")
		case isDotSegment(Unescape(part)):
			return nil, errors.New("has a dot segment; remove it")
		default:
			segments = append(segments, segment{text: Unescape(part)})
		}
	}
	return segments, nil
}
