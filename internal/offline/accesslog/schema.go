package accesslog

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Indexes of the standard fields. Those of [Options.ExtraFields] follow.
const (
	fieldTime = iota
	fieldAddress
	fieldRequest // the method and target, as in an HTTP request line
	fieldStatus
	fieldMethod
	fieldHost
	fieldPath
	fieldQuery
	fieldForwardedFor
)

// StandardFields lists the fields that are read from every line, in index order.
var StandardFields = []string{"time", "ip", "request", "status", "method", "host", "path", "query", "headers.X-Forwarded-For"}

// defaultKeys lists the JSON keys of each field in descending priority. They cover
// Caddy, Traefik, Envoy (as configured by Istio and Envoy Gateway), Weir, and nginx's
// variables. No key has conflicting meanings among these formats, so no format
// detection is needed.
var defaultKeys = map[string][]string{
	"time": {"StartUTC", "StartLocal", "start_time", "ts", "time", "timestamp", "@timestamp", "time_iso8601", "time_local"},
	"ip": {
		"request.client_ip", "request.remote_ip", "request.remote_addr", "ClientHost", "ClientAddr",
		"downstream_remote_address", "ip", "client_ip", "remote_addr", "x_forwarded_for", "x-forwarded-for",
	},
	"request": {"request"},
	"status":  {"DownstreamStatus", "response_code", "status"},
	"method":  {"request.method", "RequestMethod", "method", "request_method"},
	"host":    {"request.host", "RequestHost", "authority", ":authority", "host"},
	"path":    {"request.uri", "RequestPath", "x-envoy-origin-path", "request_uri", "path", "uri"},
}

func listHeaderKeys(name string) []string {
	underscoredName := strings.ReplaceAll(name, "-", "_")
	return []string{"request.headers." + name, "request_" + name, name, underscoredName, "http_" + underscoredName}
}

// A schema lists the fields to read and their JSON keys.
type schema struct {
	fieldNames []string
	keys       keyTree
	// Field indexes of the headers that text formats include; -1 if not requested.
	refererIndex, userAgentIndex int
}

func newSchema(extraFields []string, mapping map[string]string) (*schema, error) {
	const maxDots = 8
	s := &schema{fieldNames: slices.Concat(StandardFields, extraFields)}
	s.refererIndex, s.userAgentIndex = s.findFieldIndex("headers.Referer"), s.findFieldIndex("headers.User-Agent")
	for _, name := range slices.Sorted(maps.Keys(mapping)) {
		if key := mapping[name]; key == "" || strings.Count(key, ".") > maxDots {
			return nil, fmt.Errorf("field %s requires a non-empty JSON key with at most %d dots, such as %s=request.%[1]s", name, maxDots, name)
		}
	}
	mappedKeys := slices.Collect(maps.Values(mapping))
	for field, name := range s.fieldNames {
		keys := defaultKeys[name]
		if key, mapped := mapping[name]; mapped {
			keys = []string{key}
		} else if header, isHeader := strings.CutPrefix(name, "headers."); isHeader {
			keys = listHeaderKeys(header)
		}
		for i, key := range keys {
			// A key that appears in mapping is not used as a default key.
			if key == mapping[name] || !slices.Contains(mappedKeys, key) {
				s.keys.addPath(key, fieldBinding{fieldIndex: field, priority: len(keys) - i})
			}
		}
	}
	return s, nil
}

func (s *schema) findFieldIndex(name string) int { return slices.Index(s.fieldNames, name) }

// A keyTree is a case-insensitive tree of the JSON keys to extract.
type keyTree struct {
	key      string
	bindings []fieldBinding
	// children is indexed by key length, so that most lookups compare no strings.
	children [][]*keyTree
}

// A fieldBinding assigns a JSON value to a field. The value with the highest priority
// is used; among equal priorities, the first value is used.
type fieldBinding struct{ fieldIndex, priority int }

// addPath adds binding at path. Each dot is treated both as part of a key and as a
// nesting separator, because logs encode "http.method" in both ways.
func (t *keyTree) addPath(path string, binding fieldBinding) {
	leaf := t.getOrCreateChild(path)
	leaf.bindings = append(leaf.bindings, binding)
	for i := range len(path) {
		if path[i] == '.' {
			t.getOrCreateChild(path[:i]).addPath(path[i+1:], binding)
		}
	}
}

func (t *keyTree) getOrCreateChild(key string) *keyTree {
	child := t.findChild(key)
	if child == nil {
		for len(t.children) <= len(key) {
			t.children = append(t.children, nil)
		}
		child = &keyTree{key: key}
		t.children[len(key)] = append(t.children[len(key)], child)
	}
	return child
}

func (t *keyTree) findChild(key string) *keyTree {
	if len(key) >= len(t.children) {
		return nil
	}
	for _, child := range t.children[len(key)] {
		if child.key == key || strings.EqualFold(child.key, key) {
			return child
		}
	}
	return nil
}
