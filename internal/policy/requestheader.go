package policy

import (
	"errors"
	"net/http"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/weir/weir/internal/transport/httpheader"
)

// maxRequestHeaderBytes bounds an attribute's value in a request header. Many servers
// refuse a longer line.
const maxRequestHeaderBytes = 8 << 10

// A RequestHeader is an entry of "request_headers".
type RequestHeader struct {
	Name string
	// Parts are concatenated. A header with none is only removed.
	Parts []TemplatePart
	// IsSecret is set if the value may be a credential, and must not be displayed.
	IsSecret bool
}

// A TemplatePart is the value of Attribute or, if that is nil, Text.
type TemplatePart struct {
	Text      string
	Attribute *Attribute
}

// IsValidHeaderValue reports whether text is UTF-8 without control characters other than tab.
func IsValidHeaderValue(text string) bool {
	for i := range len(text) {
		if text[i] < ' ' || text[i] > '~' {
			return utf8.ValidString(text) && !strings.ContainsFunc(text, func(r rune) bool { return r != '\t' && unicode.IsControl(r) })
		}
	}
	return true
}

// SetRequestHeaders sets the top-level headers. It must be called before AddRoute.
func (b *Builder) SetRequestHeaders(headers []RequestHeader) {
	b.policy.requestHeaders = headers
	b.policy.addRequestHeaderNames(headers)
}

// HideInExplanations keeps the value of a, which is sent as a credential, out of explanations.
func (b *Builder) HideInExplanations(a *Attribute) { a.isCredential = true }

// setRouteHeaders gives route its own headers, and the top-level headers of other names.
func (p *Policy) setRouteHeaders(route *Route, entry *patternEntry, ownHeaders []RequestHeader) {
	p.addRequestHeaderNames(ownHeaders)
	for _, header := range p.requestHeaders {
		if !slices.ContainsFunc(ownHeaders, func(own RequestHeader) bool { return httpheader.IsAlias(own.Name, header.Name) }) {
			route.requestHeaders = append(route.requestHeaders, header)
		}
	}
	route.requestHeaders, route.ownHeaderCount = append(route.requestHeaders, ownHeaders...), len(ownHeaders)
	for _, header := range ownHeaders {
		entry.requestHeaderNames = append(entry.requestHeaderNames, header.Name)
	}
}

func (p *Policy) addRequestHeaderNames(headers []RequestHeader) {
	for _, header := range headers {
		if !p.SetsRequestHeader(header.Name) {
			p.requestHeaderNames = append(p.requestHeaderNames, header.Name)
		}
	}
}

// HasRequestHeaders reports whether the policy or any of its routes has "request_headers".
func (p *Policy) HasRequestHeaders() bool { return p.requestHeaderNames != nil }

// SetsRequestHeader reports whether name is an alias of a header in any "request_headers".
func (p *Policy) SetsRequestHeader(name string) bool {
	return slices.ContainsFunc(p.requestHeaderNames, func(other string) bool { return httpheader.IsAlias(name, other) })
}

// IsSecretRequestHeader reports whether any "request_headers" gives name a value that may be a secret.
func (p *Policy) IsSecretRequestHeader(name string) bool {
	isSecret := func(h RequestHeader) bool { return h.IsSecret && httpheader.IsAlias(h.Name, name) }
	return slices.ContainsFunc(p.requestHeaders, isSecret) ||
		slices.ContainsFunc(p.routes, func(r *Route) bool { return slices.ContainsFunc(r.requestHeaders, isSecret) })
}

func (e *Evaluation) listRequestHeaders() []RequestHeader {
	if e.Route != nil {
		return e.Route.requestHeaders
	}
	return e.policy.requestHeaders
}

// evaluateRequestHeaders fills in e.RequestHeaders, starting with listRequestHeaders in order.
func (e *Evaluation) evaluateRequestHeaders() error {
	e.currentLimit = nil
	for _, header := range e.listRequestHeaders() {
		value, err := e.expandTemplate(header.Parts)
		if err != nil && !errors.Is(err, errBodyDeferred) && !errors.Is(err, errNoBody) {
			return err
		}
		if header.IsSecret && strings.EqualFold(e.input.Request.Method(), http.MethodTrace) {
			value = "" // the response to TRACE echoes the request to the client
		}
		e.RequestHeaders.Add(header.Name, value)
	}
	// A backend may read a path such as /API or /x/../api as one that another route serves,
	// and would then trust the client's copy of that route's header.
	for i := range e.pathMatches {
		m := &e.pathMatches[i]
		for _, name := range e.policy.patternEntries[m.ID].requestHeaderNames {
			if !m.MatchesAllVariants() && !e.RequestHeaders.HasAlias(name) {
				e.RequestHeaders.Add(name, "")
			}
		}
	}
	return nil
}

// expandTemplate returns "" if an attribute in parts is absent, or is not valid in a header.
func (e *Evaluation) expandTemplate(parts []TemplatePart) (string, error) {
	// Reading an attribute may append to textBuffer, so all are read before the first is copied.
	texts := make([]string, 0, 8)
	for _, part := range parts {
		text := part.Text
		if part.Attribute != nil {
			var err error
			if text, err = e.readAttribute(part.Attribute); text == "" || len(text) > maxRequestHeaderBytes || !IsValidHeaderValue(text) {
				return "", err
			}
		}
		texts = append(texts, text)
	}
	if len(texts) == 1 {
		return strings.Trim(texts[0], " \t"), nil
	}
	start := len(e.textBuffer)
	for _, text := range texts {
		e.textBuffer = append(e.textBuffer, text...)
	}
	return strings.Trim(e.getBufferedText(start), " \t"), nil
}

// ListVisibleRequestHeaders returns e.RequestHeaders by name. A value that may be a secret
// is replaced by "(hidden)", and that of a header that is only removed is empty.
func (e *Evaluation) ListVisibleRequestHeaders() map[string]string {
	values, headers := make(map[string]string), e.listRequestHeaders()
	isHidden := func(part TemplatePart) bool {
		return part.Attribute != nil && (!part.Attribute.isVisible() || part.Attribute.isCredential)
	}
	for i, field := range e.RequestHeaders {
		values[field.Name] = strings.Clone(field.Value)
		if field.Value != "" && (headers[i].IsSecret || slices.ContainsFunc(headers[i].Parts, isHidden)) {
			values[field.Name] = "(hidden)"
		}
	}
	return values
}
