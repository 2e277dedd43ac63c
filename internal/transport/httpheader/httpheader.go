// Package httpheader holds HTTP header fields as a list, which keeps their order
// and letter case. Names are compared case-insensitively.
package httpheader

import (
	"slices"
	"strings"
)

// A Header is a mutable header section. [List] and [net/http.Header] implement it.
type Header interface {
	Get(name string) string
	Set(name, value string)
	Add(name, value string)
	Del(name string)
}

// A Field is one header line.
type Field struct{ Name, Value string }

// Is reports whether f has that name. Names are ASCII, so the lengths must be equal.
func (f Field) Is(name string) bool {
	return len(f.Name) == len(name) && strings.EqualFold(f.Name, name)
}

// A List is a [Header] that is a slice of fields.
type List []Field

// Get implements [Header].
func (l *List) Get(name string) string {
	if i := l.findIndex(name); i >= 0 {
		return (*l)[i].Value
	}
	return ""
}

// AppendValues appends the value of each field of that name to dst.
func (l *List) AppendValues(dst []string, name string) []string {
	for _, f := range *l {
		if f.Is(name) {
			dst = append(dst, f.Value)
		}
	}
	return dst
}

// Set implements [Header].
func (l *List) Set(name, value string) {
	l.Del(name)
	l.Add(name, value)
}

// Add implements [Header].
func (l *List) Add(name, value string) { *l = append(*l, Field{Name: name, Value: value}) }

// Del implements [Header].
func (l *List) Del(name string) {
	if l.findIndex(name) >= 0 {
		*l = slices.DeleteFunc(*l, func(f Field) bool { return f.Is(name) })
	}
}

// maxRetainedFields bounds the capacity that Reset keeps.
const maxRetainedFields = 64

// Reset returns l emptied for the next message, or nil if it is too large to keep. The result
// refers to none of l's strings.
func (l *List) Reset() List {
	if cap(*l) > maxRetainedFields {
		return nil
	}
	clear((*l)[:cap(*l)])
	return (*l)[:0]
}

func (l *List) findIndex(name string) int {
	for i, f := range *l {
		// Names of one length often share a prefix, so the last letters are compared first.
		if n := len(name); len(f.Name) == n && (n == 0 || (f.Name[n-1]^name[n-1])&^('a'-'A') == 0) && f.Is(name) {
			return i
		}
	}
	return -1
}
