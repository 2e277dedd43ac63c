package httpheader

import (
	"maps"
	"slices"
	"strings"
)

// IsAlias reports whether some backend reads the field names a and b as the same. CGI-style
// servers ignore letter case and replace "-" by "_"; some replace all other punctuation too.
func IsAlias(a, b string) bool {
	if len(a) != len(b) {
		return false
	}
	for i := range len(a) {
		if foldNameByte(a[i]) != foldNameByte(b[i]) {
			return false
		}
	}
	return true
}

func foldNameByte(b byte) byte {
	switch {
	case 'A' <= b && b <= 'Z':
		return b + 'a' - 'A'
	case 'a' <= b && b <= 'z', '0' <= b && b <= '9':
		return b
	}
	return '-'
}

// HasAlias reports whether the name of one of l's fields is an alias of name.
func (l *List) HasAlias(name string) bool {
	return slices.ContainsFunc(*l, func(f Field) bool { return IsAlias(f.Name, name) })
}

// ReplaceFields removes every alias of the names in replacements, and then adds the
// replacements whose value is not empty.
func (l *List) ReplaceFields(replacements List) {
	if len(replacements) == 0 {
		return
	}
	*l = slices.DeleteFunc(*l, func(f Field) bool { return replacements.HasAlias(f.Name) })
	for _, f := range replacements {
		if f.Value != "" {
			*l = append(*l, f)
		}
	}
}

// ReplaceInMap is [List.ReplaceFields] for a map, such as an HTTP header or gRPC metadata,
// whose keys are results of formatName. It copies the values, so the map may outlive them.
func ReplaceInMap(header map[string][]string, replacements List, formatName func(string) string) {
	maps.DeleteFunc(header, func(name string, _ []string) bool { return replacements.HasAlias(name) })
	for _, f := range replacements {
		if f.Value != "" {
			header[formatName(f.Name)] = []string{strings.Clone(f.Value)}
		}
	}
}
