package compiler

import (
	"regexp"
	"slices"
	"strings"

	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/transport/httpheader"
)

// A header's value may be a credential, so no message in this file quotes one.

const maxHeaderEntries = 64

var credentialHeaderSyntax = regexp.MustCompile(`(?i)auth|key|token|secret|password|credential|cookie|signature`)

// readHeaderEntries returns the entries of the map at n, and validates their names.
func readHeaderEntries(n yamlfile.Node) []yamlfile.Entry {
	entries := n.Entries()
	if len(entries) > maxHeaderEntries {
		n.Errorf("there are %d headers; the maximum is %d", len(entries), maxHeaderEntries)
		return nil
	}
	for i, entry := range entries {
		isAlias := func(name string) bool { return httpheader.IsAlias(name, entry.Name) }
		switch {
		case !policy.IsHTTPToken(entry.Name):
			entry.Key.Errorf("this is not a header name; use letters, digits and dashes, then a colon and a space")
			entries[i].Value = yamlfile.Node{} // its path has the name, which may include the value
		case slices.ContainsFunc(reservedHeaders, isAlias) || slices.ContainsFunc([]string{"Trailer", "Proxy-Connection", "Expect"}, isAlias):
			entry.Key.ReportInvalid("controls routing, framing or the connection, and cannot be set; remove it")
		case slices.ContainsFunc(entries[:i], func(earlier yamlfile.Entry) bool { return isAlias(earlier.Name) }):
			entry.Key.ReportInvalid("is another spelling of an earlier header; keep one")
		case entry.Value.IsMap():
			entry.Value.Errorf("expected text, found a map; put it in double quotes")
		}
	}
	return entries
}

func validateHeaderText(n yamlfile.Node, text string) string {
	if !policy.IsValidHeaderValue(text) {
		n.Errorf("a header's value must be one line of UTF-8 text")
	}
	return text
}

func (c *compiler) compileRequestHeaders(n yamlfile.Node) (headers []policy.RequestHeader) {
	for _, entry := range readHeaderEntries(n) {
		isCredential := credentialHeaderSyntax.MatchString(entry.Name)
		header := policy.RequestHeader{Name: entry.Name, IsSecret: isCredential || strings.Contains(entry.Value.Source(), "${")}
		if !entry.Value.IsNull() {
			header.Parts = c.compileHeaderTemplate(entry.Value)
		}
		for _, part := range header.Parts {
			if isCredential && part.Attribute != nil && part.Attribute != invalidAttribute {
				c.builder.HideInExplanations(part.Attribute)
			}
		}
		headers = append(headers, header)
	}
	return headers
}

// compileHeaderTemplate finds the placeholders before it expands variables, so that a
// variable's value is always literal text.
func (c *compiler) compileHeaderTemplate(n yamlfile.Node) (parts []policy.TemplatePart) {
	if n.IsList() {
		n.Errorf("expected text, found a list; separate the values with commas, in double quotes")
	}
	for rest := n.Source(); rest != ""; {
		literal, afterLiteral, hasPlaceholder := strings.Cut(rest, "{{")
		text := n.WithSource(literal).Text()
		if len(parts) == 0 {
			text = strings.TrimLeft(text, " \t\r\n")
		}
		if !hasPlaceholder {
			text = strings.TrimRight(text, " \t\r\n") // a secret that was read from a file often ends in a line break
		}
		if text != "" {
			parts = append(parts, policy.TemplatePart{Text: validateHeaderText(n, text)})
		}
		if !hasPlaceholder {
			break
		}
		reference, afterPlaceholder, isClosed := strings.Cut(afterLiteral, "}}")
		if !isClosed {
			n.Errorf("a placeholder has no closing braces; write one such as {{account.id}}")
			break
		}
		reference = strings.TrimSpace(reference)
		parts, rest = append(parts, policy.TemplatePart{Attribute: c.resolveAttribute(reference, n.WithSource(reference))}), afterPlaceholder
	}
	return parts
}
