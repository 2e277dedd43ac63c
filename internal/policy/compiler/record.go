package compiler

import (
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/config/suggest"
	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/record"
)

// serviceFields are the fields of an attribute that require lookup_url.
var serviceFields = []string{"lookup_headers", "lookup_timeout", "cache", "cache_size", "on_failure"}

// compileService compiles the attribute name, whose fields include lookup_url.
func (c *compiler) compileService(name string, fields yamlfile.Fields) *policy.Lookup {
	n := fields["lookup_url"]
	service := &record.Service{
		Name: name, URL: n.NonEmptyString(), Header: make(http.Header),
		TTL:           config.ReadDuration(fields["cache"], time.Millisecond, 24*time.Hour, 30*time.Second),
		Timeout:       config.ReadDuration(fields["lookup_timeout"], time.Millisecond, time.Minute, 3*time.Second),
		MaxCacheBytes: config.ReadByteSize(fields["cache_size"], 64<<20),
	}
	// The URL may contain a secret, so the messages do not quote it.
	switch u, err := url.Parse(service.URL); {
	case strings.Contains(service.URL, "{{"):
		n.Errorf(`a lookup_url takes no placeholder; the service receives {"value": "..."} in a POST`)
	case err != nil || u.Hostname() == "" || u.Scheme != "http" && u.Scheme != "https" || u.Port() != "" && !config.IsPort(u.Port()):
		n.Errorf("the value is not an http or https URL; write one such as http://accounts.internal/resolve")
	case len(c.result.Services) >= policy.MaxServices:
		n.Errorf("a policy can have at most %d attributes with a lookup_url", policy.MaxServices)
	}
	fields["lookup"].Errorf("an attribute takes lookup or lookup_url, not both; keep one")
	for _, entry := range readHeaderEntries(fields["lookup_headers"]) {
		if strings.Contains(entry.Value.Source(), "{{") {
			entry.Value.Errorf("lookup_headers takes no placeholder, because all requests share a cached record; use text or ${VARIABLE}")
		}
		service.Header.Set(entry.Name, validateHeaderText(entry.Value, entry.Value.NonEmptyString()))
	}
	return policy.NewServiceLookup(service)
}

// compileRecordField returns the field of parent that segments name. Problems are recorded with n.
func (c *compiler) compileRecordField(parent *policy.Attribute, segments []string, n yamlfile.Node) *policy.Attribute {
	if parent == invalidAttribute {
		return parent
	}
	if !parent.HasFields() {
		n.ReportInvalid("has subfields, but %s has none; remove them", parent.Name())
		return invalidAttribute
	}
	field, table := c.builder.AddRecordField(parent, segments), c.lookupTables[parent]
	if _, isKnown := c.lookupResults[field]; isKnown || table == nil || len(table.fieldPaths) == 0 {
		return field
	}
	if path := record.JoinPath(segments...); table.fieldPaths[path] {
		c.lookupResults[field] = newLookupResults(field.ListLookupResults())
	} else {
		c.lookupResults[field] = nil
		c.addWarningf(n, "no record of %s has the field %.80q, so it is always absent; %s", parent.Name(), path, suggest.FormatHint(path, slices.Sorted(maps.Keys(table.fieldPaths))))
	}
	return field
}

// readRecord returns the record for the map at n, and adds its fields to t.fieldPaths.
func (t *lookupTable) readRecord(n yamlfile.Node) string {
	var builder record.Builder
	walkRecordFields(n, nil, func(path, value string) {
		t.fieldPaths[path] = true
		builder.AddField(path, value)
	})
	return buildRecord(&builder, n)
}

// walkRecordFields calls visitField for each scalar in n, whose own path is segments.
func walkRecordFields(n yamlfile.Node, segments []string, visitField func(path, value string)) {
	switch {
	case n.IsMap():
		for _, entry := range n.Entries() {
			walkRecordFields(entry.Value, append(segments, entry.Name), visitField)
		}
	case n.IsList():
		for i, item := range n.Items() {
			walkRecordFields(item, append(segments, strconv.Itoa(i)), visitField)
		}
	case n.IsNull():
		visitField(record.JoinPath(segments...), "")
	default:
		visitField(record.JoinPath(segments...), strings.TrimSpace(n.Text()))
	}
}

// compileTestAttribute returns the values that an entry of a test's "attributes" supplies.
func (c *compiler) compileTestAttribute(entry yamlfile.Entry) []policy.AttributeValue {
	if !c.result.HasAttribute(entry.Name) {
		entry.Key.ReportInvalid("is not in \"attributes\"; declare it there")
	}
	a := c.builder.FindAttribute(entry.Name)
	switch hasFields := a != nil && a.HasFields(); {
	case hasFields && entry.Value.IsMap():
		values := []policy.AttributeValue{{Name: entry.Name, Value: "{}", IsObject: true}}
		walkRecordFields(entry.Value, nil, func(path, value string) {
			values = append(values, policy.AttributeValue{Name: entry.Name + "." + path, Value: value})
		})
		return values
	case hasFields && c.lookupTables[a] == nil:
		entry.Value.Errorf("a test calls no lookup_url; give the record, such as {id: acme}")
	}
	return []policy.AttributeValue{{Name: entry.Name, Value: entry.Value.Text()}}
}

func buildRecord(builder *record.Builder, n yamlfile.Node) string {
	r, err := builder.Build()
	if err != nil {
		n.Errorf("%v", err)
	}
	return string(r)
}
