package yamlfile

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"

	"github.com/weir/weir/internal/config/suggest"
)

// A Node is a value in a file. The zero Node is an absent value: its accessors return
// zero values and record no problems.
type Node struct {
	file *File
	yaml *yaml.Node
	path string
}

// An Entry is a key-value pair of a map.
type Entry struct {
	Name       string
	Key, Value Node
}

// Fields maps validated field names to their values.
type Fields map[string]Node

func resolveAlias(n *yaml.Node) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		return n.Alias
	}
	return n
}

func isNull(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.ShortTag() == "!!null" }

// Present reports whether the value is in the file.
func (n Node) Present() bool { return n.yaml != nil }

// IsMap reports whether the value is a map.
func (n Node) IsMap() bool { return n.Present() && n.yaml.Kind == yaml.MappingNode }

// IsList reports whether the value is a list.
func (n Node) IsList() bool { return n.Present() && n.yaml.Kind == yaml.SequenceNode }

// IsNull reports whether the value is present and null, as in "name:".
func (n Node) IsNull() bool { return n.Present() && isNull(n.yaml) }

// IsBoolOrFloat reports whether YAML resolves the value to a Boolean or a float.
func (n Node) IsBoolOrFloat() bool {
	return n.Present() && (n.yaml.ShortTag() == "!!bool" || n.yaml.ShortTag() == "!!float")
}

// IsSet reports whether the value was assigned by [File.Set].
func (n Node) IsSet() bool { return n.Present() && n.file.origins[n.yaml] != "" }

// HasError reports whether a problem has been recorded for this node, excluding its children.
func (n Node) HasError() bool { return n.Present() && n.file.hasError[n.yaml] }

// Line returns the line on which the value starts.
func (n Node) Line() int { return n.yaml.Line }

// Problem returns a problem located at n without recording it.
func (n Node) Problem(format string, args ...any) Problem {
	message := fmt.Sprintf(format, args...)
	if origin, ok := n.file.origins[n.yaml]; ok {
		return Problem{Source: origin, Message: message}
	}
	if n.path != "" {
		message = suggest.QuoteUnprintable(n.path) + ": " + message
	}
	return Problem{n.file.name, n.yaml.Line, message}
}

// Errorf records a problem at n. Only the first problem per node is kept, because later
// problems are usually caused by the first.
func (n Node) Errorf(format string, args ...any) {
	if !n.Present() || n.HasError() {
		return
	}
	if n.file.hasError == nil {
		n.file.hasError = make(map[*yaml.Node]bool)
	}
	n.file.hasError[n.yaml] = true
	n.file.problems = append(n.file.problems, n.Problem(format, args...))
}

// ReportInvalid records a problem prefixed with the unexpanded source text of n, so that the
// values of environment variables never appear in the message.
func (n Node) ReportInvalid(format string, args ...any) {
	if n.Present() {
		n.Errorf("%.80q %s", n.yaml.Value, fmt.Sprintf(format, args...))
	}
}

// Items returns the elements of a list. Any other value is treated as a one-element list.
func (n Node) Items() []Node {
	if !n.Present() {
		return nil
	}
	if !n.IsList() {
		return []Node{n}
	}
	items := make([]Node, len(n.yaml.Content))
	for i, item := range n.yaml.Content {
		items[i] = Node{n.file, resolveAlias(item), n.path}
	}
	return items
}

// NonEmptyItems is Items for a list that must not be empty.
func (n Node) NonEmptyItems() []Node {
	items := n.Items()
	if len(items) == 0 {
		n.Errorf("the list is empty; add a value or remove it")
	}
	return items
}

// Entries returns a map's entries in order, followed by the entries of any merge key.
func (n Node) Entries() []Entry {
	if !n.IsMap() {
		n.Errorf("expected a map, found %s; write it as {name: value}, or as such lines indented below", n.describeKind())
		return nil
	}
	var merged []Entry
	entries, lines := make([]Entry, 0, len(n.yaml.Content)/2), make(map[string]int, len(n.yaml.Content)/2)
	for pair := range slices.Chunk(n.yaml.Content, 2) {
		key, value := Node{n.file, resolveAlias(pair[0]), n.path}, resolveAlias(pair[1])
		name := key.yaml.Value
		switch line, isDuplicate := lines[name]; {
		case key.yaml.Kind != yaml.ScalarNode:
			key.Errorf("a name must be text; put one that has braces or brackets in double quotes")
		case key.yaml.ShortTag() == "!!merge":
			for _, source := range (Node{n.file, value, n.path}).Items() {
				merged = append(merged, source.Entries()...)
			}
		case isDuplicate:
			key.Errorf("this name is already on line %d; keep one, or rename it", line)
		default:
			lines[name] = key.yaml.Line
			entries = append(entries, Entry{name, key, Node{n.file, value, strings.TrimPrefix(n.path+"."+name, ".")}})
		}
	}
	for _, entry := range merged {
		if _, overridden := lines[entry.Name]; !overridden {
			lines[entry.Name] = entry.Key.Line()
			entries = append(entries, entry)
		}
	}
	return entries
}

// Fields returns a map's values by name, and records a problem for each name that is
// not in knownNames. Top-level names that start with "x-" are allowed, to define anchors.
func (n Node) Fields(knownNames ...string) Fields {
	if !n.IsMap() {
		n.checkSpaceAfterColon(knownNames)
		n.Errorf("expected a map, found %s; give it fields such as {%s: ...}", n.describeKind(), knownNames[0])
	}
	fields := make(Fields)
	for _, entry := range n.Entries() {
		switch {
		case slices.Contains(knownNames, entry.Name):
			fields[entry.Name] = entry.Value
		case n.path != "" || !strings.HasPrefix(entry.Name, "x-"):
			entry.Key.checkSpaceAfterColon(knownNames)
			hint, hasHint := n.file.Hints[strings.ToLower(entry.Name)]
			if !hasHint || slices.Contains(knownNames, strings.ToLower(entry.Name)) {
				hint = suggest.FormatHint(entry.Name, knownNames)
				// Use the value for the closest known field, to avoid a cascading missing-field error.
				if closestName := suggest.FindClosest(entry.Name, knownNames); closestName != "" && !fields[closestName].Present() {
					fields[closestName] = entry.Value
				}
			}
			entry.Key.Errorf("unknown field %.80q; %s", entry.Name, hint)
		}
	}
	return fields
}

// checkSpaceAfterColon reports a field written as name:value, which YAML parses as one scalar.
func (n Node) checkSpaceAfterColon(knownNames []string) {
	if !n.Present() {
		return
	}
	if name, _, found := strings.Cut(n.yaml.Value, ":"); found && slices.Contains(knownNames, name) {
		n.Errorf("%q needs a space after its colon", name+":")
	}
}

// JSON returns the value as a JSON document.
func (n Node) JSON() []byte {
	var value any
	err := n.yaml.Decode(&value)
	document, jsonErr := json.Marshal(value)
	if err != nil || jsonErr != nil {
		n.Errorf("cannot be written as JSON; use only text for names")
	}
	return document
}

// RedactName returns the entry's value with its name omitted from problem messages, for a
// map whose names may be secrets.
func (e Entry) RedactName() Node {
	e.Value.path = e.Key.path
	return e.Value
}

func (n Node) describeKind() string {
	switch {
	case !n.Present() || n.IsNull():
		return "nothing"
	case n.IsMap():
		return "a map"
	case n.IsList():
		return "a list"
	}
	return "a single value"
}
