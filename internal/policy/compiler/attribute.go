package compiler

import (
	"maps"
	"net/textproto"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/config/suggest"
	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/policy"
)

var (
	scalarNames  = []string{"ip", "method", "host", "path", "route", "body_bytes"}
	namespaces   = []string{"params", "headers", "query", "cookies", "body", "jwt"}
	builtinNames = slices.Concat(scalarNames, namespaces)
	// reservedNames are keywords in the positions where an attribute name is allowed.
	reservedNames = slices.Concat(builtinNames, []string{"global", "has", "exact", "response"})

	nameSyntax    = regexp.MustCompile(`^[A-Za-z_][\w-]*`)
	segmentSyntax = regexp.MustCompile(`^(?:\.([^.\[\]\s]+)|\[ *'([^']+)' *\]|\[ *"([^"]+)" *\]|\[(\d+)\])`)
)

// splitReference splits a.b, a['b'] or a[0] into its segments.
func splitReference(text string) (segments []string, ok bool) {
	firstSegment := nameSyntax.FindString(text)
	segments, text = []string{firstSegment}, text[len(firstSegment):]
	for text != "" {
		match := segmentSyntax.FindStringSubmatch(text)
		if match == nil {
			return nil, false
		}
		segments, text = append(segments, strings.Join(match[1:], "")), text[len(match[0]):]
	}
	return segments, firstSegment != ""
}

// joinReference returns the canonical text of a result of splitReference.
func joinReference(segments []string) string {
	var text strings.Builder
	text.WriteString(segments[0])
	for _, segment := range segments[1:] {
		switch {
		case !strings.ContainsAny(segment, ".[]") && !strings.ContainsFunc(segment, unicode.IsSpace):
			text.WriteString("." + segment)
		case strings.Contains(segment, "'"):
			text.WriteString(`["` + segment + `"]`)
		default:
			text.WriteString("['" + segment + "']")
		}
	}
	return text.String()
}

// invalidAttribute is the placeholder for an invalid reference, so that compilation can continue.
var invalidAttribute = new(policy.Attribute)

func (c *compiler) compileAttribute(n yamlfile.Node) *policy.Attribute {
	return c.resolveAttribute(n.NonEmptyString(), n)
}

// resolveAttribute returns the attribute that reference names, and adds it to the
// policy on first use. Problems are recorded with n.
func (c *compiler) resolveAttribute(reference string, n yamlfile.Node) *policy.Attribute {
	a := c.resolveAttributeOrRecord(reference, n)
	if table := c.lookupTables[a]; a.HasFields() && (table == nil || table.hasRecords) {
		n.ReportInvalid("is a record, which only \"has\" can test; name one of its fields, such as %s.id", a.Name())
	}
	return a
}

// resolveAttributeOrRecord is resolveAttribute, but also accepts a whole record.
func (c *compiler) resolveAttributeOrRecord(reference string, n yamlfile.Node) *policy.Attribute {
	segments, ok := splitReference(reference)
	if !ok {
		n.ReportInvalid("is not an attribute; write one such as ip, headers.X-API-Key or body['user']['id']")
		return invalidAttribute
	}
	prefix, name := segments[0], joinReference(segments)
	switch isNamespace := slices.Contains(namespaces, prefix); {
	case isNamespace && len(segments) == 1:
		n.ReportInvalid("needs a name; write %s.NAME", prefix)
		return invalidAttribute
	case !isNamespace && !slices.Contains(scalarNames, prefix) && !c.declarations[prefix].Key.Present():
		validNames := slices.Concat(builtinNames, slices.Sorted(maps.Keys(c.declarations)))
		n.Errorf("unknown attribute %.80q; %s", prefix, suggest.FormatHint(prefix, validNames))
		return invalidAttribute
	case !isNamespace && len(segments) > 1 && c.declarations[prefix].Key.Present():
		return c.compileRecordField(c.resolveAttributeOrRecord(prefix, n), segments[1:], n)
	case !isNamespace && len(segments) > 1:
		n.ReportInvalid("has subfields, but %s has none; remove them", prefix)
		return invalidAttribute
	case prefix == "jwt" && c.result.JWT == nil:
		n.ReportInvalid("needs verified tokens; add a jwt section with jwks_url")
		return invalidAttribute
	case isNamespace && prefix != "body" && prefix != "jwt": // other namespaces do not nest, so a dot is part of the name
		segments = []string{prefix, c.normalizeFlatName(prefix, strings.Join(segments[1:], "."), n)}
		name = strings.Join(segments, ".")
	}

	switch existing := c.builder.FindAttribute(name); {
	case existing != nil:
		return existing
	case slices.Contains(builtinNames, prefix):
		return c.builder.AddBuiltinAttribute(name, segments)
	case c.resolving[name]:
		n.ReportInvalid("is a circular reference; break the cycle")
		return invalidAttribute
	}
	c.resolving[name] = true
	defer delete(c.resolving, name)
	return c.compileDeclaration(name, c.declarations[name].Value)
}

// normalizeFlatName validates and canonicalizes a name in a namespace that does not nest.
func (c *compiler) normalizeFlatName(namespace, name string, n yamlfile.Node) string {
	switch namespace {
	case "headers":
		if name = textproto.CanonicalMIMEHeaderKey(name); !policy.IsHTTPToken(name) {
			n.ReportInvalid("does not name a header; use letters, digits and dashes")
		}
	case "params":
		c.paramReferences = append(c.paramReferences, paramReference{name, n, c.currentLimit})
	}
	return name
}

// declareAttributes registers all names before it compiles any entry, so that an entry
// can refer to a later one.
func (c *compiler) declareAttributes(n yamlfile.Node) {
	var validEntries []yamlfile.Entry
	for _, entry := range n.Entries() {
		switch {
		case slices.Contains(reservedNames, entry.Name):
			entry.Key.ReportInvalid("is a reserved name; choose another name")
		case entry.Name == "" || nameSyntax.FindString(entry.Name) != entry.Name:
			entry.Key.ReportInvalid("is not a name; use letters, digits, _ and -")
		default:
			c.declarations[entry.Name], validEntries = entry, append(validEntries, entry)
		}
	}
	for _, entry := range validEntries {
		c.resolveAttributeOrRecord(entry.Name, entry.Key)
	}
}

func (c *compiler) compileDeclaration(name string, n yamlfile.Node) *policy.Attribute {
	var fields yamlfile.Fields
	if !n.IsNull() {
		fields = n.Fields(slices.Concat([]string{"from", "lookup", "lookup_url", "lowercase", "trusted", "show"}, serviceFields)...)
	}
	spec := policy.AttributeSpec{Lowercase: fields["lowercase"].Bool(false), Trusted: fields["trusted"].Bool(false), Show: fields["show"].Bool(false)}
	for _, item := range fields["from"].NonEmptyItems() {
		spec.From = append(spec.From, c.compileAttribute(item))
	}
	if spec.From == nil {
		fields["lookup"].Errorf("a lookup needs a value to look up; add from")
		fields["lookup_url"].Errorf("a lookup needs a value to look up; add from")
	}
	if fields["lookup_url"].Present() {
		spec.Lookup = c.compileService(name, fields)
		return c.builder.AddRecordAttribute(name, spec, config.ReadFailurePolicy(fields["on_failure"]))
	}
	for _, field := range serviceFields {
		fields[field].Errorf("%s requires lookup_url; add one, or remove it", field)
	}
	if spec.From != nil && fields["lookup"].Present() {
		return c.compileLookupAttribute(name, spec, fields["lookup"])
	}
	return c.builder.AddDeclaredAttribute(name, spec)
}

func (c *compiler) readClientAddress(n yamlfile.Node) string {
	address, ok := c.result.ParseClient(n.NonEmptyString())
	if !ok {
		n.ReportInvalid("is not one client's address; for a range, use \"when: {ip: ...}\"")
	}
	return address
}

func (c *compiler) compileKey(n yamlfile.Node) *policy.KeyExtractor {
	address := c.resolveAttribute("ip", n) // every key substitutes ip for an absent part
	if !n.Present() {
		return c.builder.AddKey([]*policy.Attribute{address})
	}
	var parts []*policy.Attribute
	items := n.NonEmptyItems()
	for _, item := range items {
		if !strings.EqualFold(item.NonEmptyString(), "global") {
			parts = append(parts, c.compileAttribute(item))
		} else if len(items) > 1 {
			item.ReportInvalid("is one counter for all clients, and cannot be part of a key; remove it")
		}
	}
	return c.builder.AddKey(parts)
}

// A paramReference is a use of params.NAME, which is validated after all patterns are known.
type paramReference struct {
	name  string
	node  yamlfile.Node
	owner *limitState // nil for a reference in "attributes"
}

func (c *compiler) validateParamReferences() {
	if c.hasInvalidPattern { // the invalid pattern may be the one that defines the parameter
		return
	}
	for _, reference := range c.paramReferences {
		var l *policy.Limit
		if reference.owner != nil {
			l = reference.owner.limit
		}
		if !c.builder.HasParam(reference.name, l) {
			reference.node.Errorf("no path in the file has {%s}; add a route or a \"when\" path that does", reference.name)
		}
	}
}
