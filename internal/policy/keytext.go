package policy

import (
	"encoding/base64"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/weir/weir/internal/policy/urlpath"
)

// A Key is a counter key in the form that operators use.
type Key struct {
	// Digest identifies the key in the store.
	Digest string `json:"digest"`
	// Text is the key's parts, in the syntax of [Policy.ParseKey]. If a part may be a
	// secret, Text is "digest:" and the digest, followed by the visible parts. It is
	// client-controlled and must be escaped for display.
	Text string `json:"text"`
}

// Operator input is a literal value unless it starts with one of these prefixes.
const (
	digestPrefix  = "digest:"
	addressPrefix = "ip:" // the client address, substituted for an absent value
	valuePrefix   = "value:"

	redactedPart        = "*"
	maxVisiblePartBytes = 100
)

// FormatKey returns [Key.Text] for m, which must be one of e.Matches.
func (e *Evaluation) FormatKey(m *Match) string { return e.formatKey(m.Limit, m.Limit.key, m.Key) }

// FormatFairByKey returns [Key.Text] for digest, which must be the non-empty [Flow.Key] of m.
func (e *Evaluation) FormatFairByKey(m *Match, digest string) string {
	return e.formatKey(m.Limit, m.Limit.Queue.FairBy, digest)
}

func (e *Evaluation) formatKey(l *Limit, k *KeyExtractor, digest string) string {
	e.currentLimit = l
	formattedParts := make([]string, len(k.parts))
	for i, part := range k.parts {
		value, _ := e.readAttribute(part)
		if formattedParts[i] = formatKeyPart(part, value); value == "" {
			address, _ := e.readAttribute(k.address)
			formattedParts[i] = addressPrefix + address
		}
	}
	if len(k.parts) > 0 && e.isPreflight {
		return fmt.Sprintf("%s%s (preflight %s)", digestPrefix, digest, strings.Join(formattedParts, " "))
	}
	return strings.Clone(formatKeyText(digest, formattedParts))
}

func formatKeyPart(part *Attribute, value string) string {
	hasPrefix := func(prefix string) bool { return strings.HasPrefix(value, prefix) }
	switch {
	case !part.isVisible() || len(value) > maxVisiblePartBytes || strings.ContainsFunc(value, func(r rune) bool { return !unicode.IsPrint(r) }):
		return redactedPart
	case slices.ContainsFunc([]string{digestPrefix, addressPrefix, valuePrefix, redactedPart}, hasPrefix):
		return valuePrefix + value // prevents a client from spoofing another key in a listing
	}
	return value
}

func formatKeyText(digest string, parts []string) string {
	isRedacted := func(part string) bool { return part == redactedPart }
	switch {
	case len(parts) == 0:
		return "global"
	case allMatch(parts, isRedacted):
		return digestPrefix + digest
	case slices.ContainsFunc(parts, isRedacted):
		return digestPrefix + digest + " (" + strings.Join(parts, " ") + ")"
	}
	return strings.Join(parts, " ")
}

// ParseKey parses a key of l from operator input: its parts in order, or "digest:" and
// the digest. A part that is absent from requests is "ip:" and the client address.
// Errors never quote a part, because a part may be a secret.
func (p *Policy) ParseKey(l *Limit, parts []string) (Key, error) {
	if len(parts) == 1 && strings.HasPrefix(parts[0], digestPrefix) {
		return ParseDigest(parts[0])
	}
	if len(l.key.parts) == 0 && slices.Equal(parts, []string{"global"}) {
		parts = nil
	}
	if len(parts) != len(l.key.parts) {
		return Key{}, fmt.Errorf("the key of %s is %s, and %d parts were given; give each part in that order, or %sDIGEST", l.Name, l.key, len(parts), digestPrefix)
	}

	var digestInput []byte
	formattedParts := make([]string, len(parts))
	for i, part := range l.key.parts {
		text, isAddress := strings.CutPrefix(strings.TrimSpace(parts[i]), addressPrefix)
		if !isAddress && part != l.key.address {
			value := part.normalizeOperatorInput(strings.TrimPrefix(text, valuePrefix))
			if value == "" {
				return Key{}, fmt.Errorf("%s is empty; for requests that lack it, give %sADDRESS", part.name, addressPrefix)
			}
			digestInput, formattedParts[i] = appendPart(digestInput, tagValue, value), formatKeyPart(part, value)
			continue
		}
		value, ok := p.ParseClient(text)
		if !ok {
			return Key{}, fmt.Errorf("part %d of the key is not one client's address, such as 203.0.113.7", i+1)
		}
		if part == l.key.address {
			digestInput, formattedParts[i] = appendPart(digestInput, tagValue, value), value
		} else {
			digestInput, formattedParts[i] = appendPart(digestInput, tagAddress, value), addressPrefix+value
		}
	}
	digest := string(appendDigest(nil, digestInput))
	return Key{digest, formatKeyText(digest, formattedParts)}, nil
}

// ParseDigest parses a [Key.Text] that starts with "digest:".
func ParseDigest(text string) (Key, error) {
	text, _, _ = strings.Cut(text, " ")
	digest, ok := strings.CutPrefix(text, digestPrefix)
	if sum, err := base64.RawURLEncoding.Strict().DecodeString(digest); !ok || err != nil || len(sum) != digestBytes {
		return Key{}, fmt.Errorf("that is not a key's digest; copy %q and the 22 characters after it", digestPrefix)
	}
	return Key{digest, text}, nil
}

// normalizeOperatorInput is NormalizeValue, and also canonicalizes a path.
func (a *Attribute) normalizeOperatorInput(text string) string {
	var path urlpath.Path
	if a.name == "path" && path.Parse(text) == nil {
		return path.Canonical()
	}
	return a.NormalizeValue(text)
}
