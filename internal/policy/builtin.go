package policy

import (
	"cmp"
	"errors"
	"iter"
	"net/http"
	"strconv"
	"strings"

	"github.com/weir/weir/internal/policy/body"
	"github.com/weir/weir/internal/policy/urlpath"
)

// This file reads the built-in attributes. Each reader normalizes equivalent encodings
// of a value, so that a client cannot obtain a new counter by re-encoding it, and
// returns an error if backends could disagree on the value.

var errAmbiguousPath = &RequestError{http.StatusBadRequest, "the path can be read in several ways; send it without dot segments, or doubled or escaped slashes"}

func (e *Evaluation) readMethod() string { return strings.ToUpper(e.input.Request.Method()) }

func normalizeHost(host string) string {
	if colonIndex := strings.LastIndexByte(host, ':'); colonIndex > strings.LastIndexByte(host, ']') {
		host = host[:colonIndex]
	}
	return strings.ToLower(strings.TrimSuffix(host, "."))
}

// iterateHostPatterns yields host, and then each wildcard that matches it, most
// specific first.
func iterateHostPatterns(host string) iter.Seq[string] {
	const maxHostLength = 253
	return func(yield func(string) bool) {
		if host == "" || !yield(host) {
			return
		}
		for i := max(len(host)-maxHostLength, 1); i < len(host); i++ {
			if host[i] == '.' && !yield("*"+host[i:]) {
				return
			}
		}
	}
}

func (e *Evaluation) readPath() (string, error) {
	if e.input.Request.Path() == "" {
		return "", nil
	}
	return e.path.Canonical(), nil
}

func (e *Evaluation) readRoute() (string, error) {
	for m := range e.yieldCandidateRoutes {
		switch {
		case e.input.Request.Path() == "":
		case m == nil:
			return "/", nil
		case e.path.HasDotSegments && !m.MatchesAllVariantsFold():
			return "", errAmbiguousPath
		default:
			return m.Name, nil
		}
	}
	return "", nil
}

func (e *Evaluation) yieldCandidateRoutes(yield func(*urlpath.Match) bool) {
	e.iterateCandidateMatches(func(p *urlpath.Pattern) bool { return e.policy.isPatternVisible(p, e.currentLimit) })(yield)
}

// iterateCandidateMatches yields each match that passes filter and is the most specific
// for some backend's path normalization. It yields nil if some backend matches none.
func (e *Evaluation) iterateCandidateMatches(filter func(*urlpath.Pattern) bool) iter.Seq[*urlpath.Match] {
	return func(yield func(*urlpath.Match) bool) {
		for i := range e.pathMatches {
			if m := &e.pathMatches[i]; filter(m.Pattern) && (!yield(m) || m.MatchesAllVariants()) {
				return
			}
		}
		yield(nil)
	}
}

// readParam prefers the current limit's patterns, because another pattern may use name
// for a different segment.
func (e *Evaluation) readParam(name string) (string, error) {
	var result *urlpath.Match
	for i := range e.pathMatches {
		m := &e.pathMatches[i]
		if !m.HasParam(name) || !e.policy.isPatternVisible(m.Pattern, e.currentLimit) {
			continue
		}
		if e.currentLimit != nil && e.currentLimit.when.hasPattern(m.Pattern) {
			result = m
			break
		}
		result = cmp.Or(result, m)
	}
	switch {
	case result == nil:
		return "", nil
	case result.AmbiguousParams:
		return "", errAmbiguousPath
	}
	return result.Param(name), nil
}

// readHeaderLines returns the lines of the header name. The slice is valid until the
// next call.
func (e *Evaluation) readHeaderLines(name string) []string {
	e.headerLines = e.input.Request.AppendHeader(e.headerLines[:0], name)
	return e.headerLines
}

func (e *Evaluation) readHeader(name string) (string, error) {
	var result body.Value
	for i, line := range e.readHeaderLines(name) {
		line = strings.TrimSpace(line)
		switch name {
		case "Authorization":
			line = extractCredential(line)
		case "Upgrade":
			if line = strings.ToLower(line); strings.Contains(line, ",") { // a backend may select any protocol in the list
				return "", body.ErrAmbiguous
			}
		}
		result.Merge(body.Value{Text: line}, i == 0)
	}
	return result.Text, result.Err
}

// extractCredential removes the authentication scheme, which is case-insensitive.
func extractCredential(authorization string) string {
	if end := strings.IndexAny(authorization, " \t"); end >= 0 {
		return strings.TrimSpace(authorization[end:])
	}
	if strings.EqualFold(authorization, "Bearer") || strings.EqualFold(authorization, "Basic") {
		return ""
	}
	return authorization
}

func (e *Evaluation) readQuery(name string) (string, error) {
	result, isFirst := body.Value{}, true
	for pair := range strings.SplitSeq(e.input.Request.Query(), "&") {
		if key, value, _ := strings.Cut(pair, "="); strings.EqualFold(body.UnescapeForm(key), name) {
			result.Merge(body.Value{Text: strings.TrimSpace(body.UnescapeForm(value))}, isFirst)
			isFirst = false
		}
	}
	return result.Text, result.Err
}

func (e *Evaluation) readCookie(name string) (string, error) {
	result, isFirst := body.Value{}, true
	for _, line := range e.readHeaderLines("Cookie") {
		for pair := range strings.SplitSeq(line, ";") {
			if key, value, _ := strings.Cut(pair, "="); strings.TrimSpace(key) == name {
				result.Merge(body.Value{Text: urlpath.Unescape(strings.Trim(value, "\" \t"))}, isFirst)
				isFirst = false
			}
		}
	}
	return result.Text, result.Err
}

func (e *Evaluation) readClaim(field body.Field) (string, error) {
	if !e.claimsRead {
		token, err := e.readAttribute(e.policy.tokenAttribute)
		if err != nil {
			return "", err
		}
		if e.claims, e.claimsRead = e.input.Claims, true; e.claims == "" && token != "" && e.input.Verifier != nil {
			e.claims = e.input.Verifier.Claims(token)
		}
	}
	// The issuer determines the claim types, so a non-scalar claim is absent, not a client error.
	return body.FindJSON(e.claims, field).Text, nil
}

func (e *Evaluation) readBodySize() (string, error) {
	size := e.input.Request.ContentLength()
	encoding, err := e.readHeader("Content-Encoding")
	if size < 0 || e.input.FrontEnd.Unsupported&CapabilityBody != 0 || err != nil || body.IsEncoded(encoding) {
		if err := e.readBody(); err != nil {
			return "", err
		}
		size = e.body.size
	}
	return strconv.FormatInt(size, 10), nil
}

func (e *Evaluation) readBodyField(i int) (string, error) {
	if err := e.readBody(); err != nil {
		return "", err
	}
	return e.body.fields[i].Text, e.body.fields[i].Err
}

// readBody reads the body once, and extracts all of the policy's request fields.
func (e *Evaluation) readBody() error {
	if e.input.FrontEnd.Unsupported&CapabilityBody != 0 {
		return errNoBody
	}
	if e.body.loaded {
		return e.body.err
	}
	if e.input.DefersLargeBody {
		if length := e.input.Request.ContentLength(); length < 0 || length > body.LargeSize {
			e.IsBodyDeferred = true
			return errBodyDeferred
		}
	}
	e.body.loaded = true
	contentType, typeErr := e.readHeader("Content-Type")
	encoding, encodingErr := e.readHeader("Content-Encoding")
	if typeErr != nil || encodingErr != nil {
		e.body.err = &RequestError{http.StatusBadRequest, "Content-Type or Content-Encoding " + body.ErrAmbiguous.Error()}
		return e.body.err
	}
	rawBody, err := e.input.Request.Body(e.policy.maxBodySize)
	if err != nil && !errors.Is(err, ErrBodyTooLarge) && !errors.Is(err, body.ErrMemoryBudgetExceeded) {
		err = errors.New("the body could not be read to its end")
	}
	if err == nil {
		request := body.Request{Raw: rawBody, ContentType: contentType, Encoding: encoding, Account: e.MemoryAccount()}
		e.body.fields, e.body.size, err = request.Read(e.policy.requestFields, e.policy.maxBodySize)
	}
	if err == nil {
		err = e.reserveBodyFields()
	}
	switch {
	case errors.Is(err, ErrBodyTooLarge), errors.Is(err, body.ErrTooLarge):
		e.body.err = &RequestError{http.StatusRequestEntityTooLarge, "the body is larger than " + strconv.FormatInt(e.policy.maxBodySize, 10) + " bytes"}
	case errors.Is(err, body.ErrCompressionRatio):
		e.body.err = &RequestError{http.StatusRequestEntityTooLarge, err.Error()}
	case errors.Is(err, body.ErrMemoryBudgetExceeded):
		e.body.err = &RequestError{http.StatusServiceUnavailable, err.Error()}
	case errors.Is(err, body.ErrUnknownEncoding):
		e.body.err = &RequestError{http.StatusUnsupportedMediaType, err.Error()}
	case err != nil:
		e.body.err = &RequestError{http.StatusBadRequest, err.Error()}
	}
	return e.body.err
}
