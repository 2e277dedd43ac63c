// Package urlpath matches request paths against patterns under every normalization
// that a common backend might apply. Each distinct result is a variant of the path.
//
// Backends differ on whether %2F and \ separate segments, whether ;x=1 is part of a
// segment, and whether .. is resolved. The backend's behavior is
// unknown, so a limit applies if any variant matches, and an exemption only if all do.
package urlpath

import (
	"errors"
	"math"
	"net/url"
	"slices"
	"strings"
)

const (
	// maxScannedBytes bounds the bytes scanned for one path, summed over its variants.
	maxScannedBytes = 1 << 20
	maxVariants     = 32
)

// ErrTooManyVariants is returned for a path that exceeds maxVariants or maxScannedBytes.
var ErrTooManyVariants = errors.New("the path mixes too many kinds of escapes and dot segments")

// A normalization is a bit set of path transformations that only some backends apply.
type normalization uint8

const (
	splitEscapedSlash normalization = 1 << iota
	splitBackslash
	trimSegments // removes ;parameters (Java) and trailing dots and spaces (Windows)
	mergeSlashesFirst
	resolveEscapedDots
	resolveDots
)

// A Path holds the variants of one request's path. It can be reused.
type Path struct {
	// HasDotSegments reports whether any variant has a . or .. segment.
	HasDotSegments bool

	// variants is ordered from fully normalized to unmodified. An unambiguous path has
	// one variant.
	variants [][]string
	// authorityStrippedMask has a bit for each variant in which //a/b is the host a and
	// the path /b, as for backends that resolve the path as a URL reference (Node.js).
	authorityStrippedMask uint64
	raw                   string
	segmentBuffer         []string // backs the single variant of an unambiguous path
}

// Parse computes the variants of raw, a path that is still percent-encoded.
func (p *Path) Parse(raw string) error {
	p.HasDotSegments, p.variants, p.authorityStrippedMask, p.raw = false, p.variants[:0], 0, raw
	raw = strings.TrimPrefix(raw, "/")
	if p.parseUnambiguous(raw) {
		return nil
	}
	if err := p.addVariants(raw); err != nil {
		return err
	}
	hostAndPath := strings.TrimLeft(raw, `/\`)
	slashIndex := strings.IndexAny(hostAndPath, `/\`)
	if hostAndPath == raw || slashIndex < 0 {
		return nil
	}
	p.authorityStrippedMask = math.MaxUint64 << len(p.variants)
	return p.addVariants(hostAndPath[slashIndex+1:])
}

func (p *Path) addVariants(raw string) error {
	relevant := findRelevantNormalizations(raw)
	for flags, scannedBytes := relevant, 0; ; flags = (flags - 1) & relevant {
		if scannedBytes += len(raw); scannedBytes > maxScannedBytes || len(p.variants) >= maxVariants {
			return ErrTooManyVariants
		}
		p.addVariant(p.normalizeSegments(raw, flags))
		if flags == 0 {
			break
		}
	}
	p.addVariant(splitLiteralSegments(raw))
	return nil
}

// isUnambiguousByte marks the bytes that every backend treats as part of a segment.
// Non-ASCII bytes are excluded because they may encode whitespace.
var isUnambiguousByte = func() (table [256]bool) {
	for c := '!'; c <= '~'; c++ {
		table[c] = !strings.ContainsRune(`/\%;#`, c)
	}
	return table
}()

// parseUnambiguous is the allocation-free fast path. It returns false if backends may
// differ on raw.
func (p *Path) parseUnambiguous(raw string) bool {
	p.segmentBuffer = p.segmentBuffer[:0]
	start := 0
	for i := range len(raw) {
		if isUnambiguousByte[raw[i]] {
			continue
		}
		if raw[i] != '/' || i == start || raw[i-1] == '.' {
			return false
		}
		p.segmentBuffer, start = append(p.segmentBuffer, raw[start:i]), i+1
	}
	if start < len(raw) {
		p.segmentBuffer = append(p.segmentBuffer, raw[start:])
	}
	if strings.HasSuffix(raw, ".") {
		return false
	}
	p.variants = append(p.variants, p.segmentBuffer)
	return true
}

func (p *Path) addVariant(variant []string) {
	if !slices.ContainsFunc(p.variants, func(existing []string) bool { return slices.Equal(existing, variant) }) {
		p.variants = append(p.variants, variant)
	}
}

// findRelevantNormalizations returns the normalizations that can change raw.
func findRelevantNormalizations(raw string) normalization {
	raw = strings.ToLower(raw)
	containsAny := func(parts ...string) bool {
		return slices.ContainsFunc(parts, func(part string) bool { return strings.Contains(raw, part) })
	}
	flags := trimSegments
	if containsAny("%2f") {
		flags |= splitEscapedSlash
	}
	if containsAny(`\`, "%5c") {
		flags |= splitBackslash
	}
	if containsAny(".", "%2e") {
		flags |= resolveDots
	}
	if containsAny("%2e") {
		flags |= resolveEscapedDots
	}
	if containsAny("..", "%2e") {
		flags |= mergeSlashesFirst
	}
	return flags
}

var (
	escapedSlashReplacer = strings.NewReplacer("%2f", "/", "%2F", "/")
	backslashReplacer    = strings.NewReplacer(`\`, "/", "%5c", "/", "%5C", "/")
)

func (p *Path) normalizeSegments(raw string, flags normalization) (segments []string) {
	if flags&splitEscapedSlash != 0 {
		raw = escapedSlashReplacer.Replace(raw)
	}
	if flags&splitBackslash != 0 {
		raw = backslashReplacer.Replace(raw)
	}
	if flags&trimSegments != 0 {
		raw, _, _ = strings.Cut(raw, "#")
	}
	for escaped := range strings.SplitSeq(raw, "/") {
		segment := Unescape(escaped)
		if flags&trimSegments != 0 {
			if end := strings.IndexAny(segment, ";\x00"); end >= 0 {
				segment = segment[:end]
			}
			if segment = strings.TrimSpace(segment); !isDotSegment(segment) {
				segment = strings.TrimRight(segment, ". ")
			}
		}
		p.HasDotSegments = p.HasDotSegments || isDotSegment(segment)
		resolved := flags&resolveDots != 0 && (flags&resolveEscapedDots != 0 || strings.HasPrefix(escaped, segment))
		switch {
		case resolved && segment == "..":
			segments = segments[:max(len(segments)-1, 0)]
		case resolved && segment == ".", segment == "" && flags&mergeSlashesFirst != 0:
		default:
			segments = append(segments, segment)
		}
	}
	return slices.DeleteFunc(segments, func(segment string) bool { return segment == "" })
}

func isDotSegment(segment string) bool { return segment == "." || segment == ".." }

// splitLiteralSegments returns the variant for a router that compares the raw path. It
// keeps empty segments, and decodes a segment only if all its escapes are required.
func splitLiteralSegments(raw string) []string {
	segments := strings.Split(strings.TrimSuffix(raw, "/"), "/")
	for i, escaped := range segments {
		if segment := Unescape(escaped); strings.EqualFold(url.PathEscape(segment), escaped) {
			segments[i] = segment
		}
	}
	return segments
}

// Unescape decodes percent-encoding. It keeps a malformed escape unchanged and decodes
// the valid escapes, like most servers that accept malformed escapes.
func Unescape(text string) string {
	if strings.IndexByte(text, '%') < 0 {
		return text
	}
	var decoded strings.Builder
	for {
		before, _, found := strings.Cut(text, "%")
		decoded.WriteString(before)
		if !found {
			return decoded.String()
		}
		escape := text[len(before):min(len(before)+3, len(text))]
		char, err := url.PathUnescape(escape)
		if err != nil {
			escape, char = "%", "%"
		}
		decoded.WriteString(char)
		text = text[len(before)+len(escape):]
	}
}

// Canonical returns the fully normalized, case-folded path.
func (p *Path) Canonical() string {
	return "/" + foldCase(strings.Join(p.variants[0], "/"))
}

// foldCase returns the same string for all case variants of text.
func foldCase(text string) string {
	for i := range len(text) {
		if text[i] >= 0x80 {
			return strings.ToLower(strings.ToUpper(text)) // ToLower alone does not map ſ to s or ı to i
		}
	}
	return strings.ToLower(text)
}

// StripSegments removes the first n segments of the percent-encoded path raw.
func StripSegments(raw string, n int) string {
	for range n {
		raw = strings.TrimLeft(raw, "/")
		end := strings.IndexByte(raw, '/')
		if end < 0 {
			return "/"
		}
		raw = raw[end:]
	}
	return raw
}
