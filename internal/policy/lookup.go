package policy

import (
	"maps"
	"slices"

	"github.com/weir/weir/internal/policy/record"
)

// A Lookup maps the values of one attribute to those of another, or to encoded
// values of [record.Record].
type Lookup struct {
	exact, prefixes map[string]string
	prefixLengths   []int // in descending order
	// service, if not nil, provides the records, and the maps are empty.
	service *record.Service
	// fieldPath is set for a result of selectField.
	fieldPath string
}

// NewLookup returns a lookup that tries the keys of exact, and then the longest
// matching key of prefixes. It retains both maps.
func NewLookup(exact, prefixes map[string]string) *Lookup {
	var lengths []int
	for prefix := range prefixes {
		lengths = append(lengths, len(prefix))
	}
	slices.Sort(lengths)
	slices.Reverse(lengths)
	return &Lookup{exact: exact, prefixes: prefixes, prefixLengths: slices.Compact(lengths)}
}

// NewServiceLookup returns a lookup whose records come from service.
func NewServiceLookup(service *record.Service) *Lookup { return &Lookup{service: service} }

func (l *Lookup) findValue(key string) string {
	if value, ok := l.exact[key]; ok {
		return value
	}
	for _, length := range l.prefixLengths {
		if length <= len(key) {
			if value, ok := l.prefixes[key[:length]]; ok {
				return value
			}
		}
	}
	return ""
}

func (l *Lookup) isEmpty() bool { return l.service == nil && len(l.exact)+len(l.prefixes) == 0 }

// selectField returns a view of l whose results are the field at path of each record.
func (l *Lookup) selectField(path string) *Lookup {
	view := *l
	view.fieldPath = path
	return &view
}

// ListLookupResults returns the distinct results of a's lookup, sorted. It returns none
// if a has no lookup, or a service.
func (a *Attribute) ListLookupResults() []string {
	if a.lookup == nil {
		return nil
	}
	return a.lookup.listResults(a.lookup.exact, a.lookup.prefixes)
}

func (l *Lookup) listResults(tables ...map[string]string) []string {
	results := make(map[string]struct{})
	for _, entries := range tables {
		for _, result := range entries {
			if l.fieldPath != "" {
				result = record.Record(result).FindField(l.fieldPath)
			}
			results[result] = struct{}{}
		}
	}
	delete(results, "")
	return slices.Sorted(maps.Keys(results))
}
