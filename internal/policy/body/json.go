// Package body extracts fields from request and response bodies.
//
// A request field that backends could parse differently is an error, so a client
// cannot make a limit and the backend read different values. Memory use and
// decompression work are bounded.
package body

import (
	"errors"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"
)

// A Field is the path to a value. Each segment is an object name or an array index.
type Field []string

// A Value is the result of a field lookup. Text is empty if the field is absent.
type Value struct {
	Text string
	Err  error
}

var (
	// ErrAmbiguous is the error of a field that has conflicting values.
	ErrAmbiguous = errors.New("is sent more than once, with different values")
	// ErrNotScalar is the error of a field whose value is an array or an object.
	ErrNotScalar = errors.New("must be a single value, not a list or an object")
)

// Merge records one occurrence of the field. If isFirst is set, v becomes other.
// Otherwise v becomes ErrAmbiguous unless it equals other.
func (v *Value) Merge(other Value, isFirst bool) {
	switch {
	case isFirst:
		*v = other
	case *v != other:
		*v = Value{Err: ErrAmbiguous}
	}
}

// FindJSON returns the value of field in document, which must be valid JSON. Names
// match case-insensitively, as in Go's and .NET's decoders. Backends differ on which
// duplicate name takes precedence, so duplicates must have the same value.
func FindJSON(document string, field Field) Value {
	return findField(gjson.Parse(document), field)
}

func findField(node gjson.Result, field Field) (found Value) {
	if len(field) == 0 {
		return normalizeScalar(node)
	}
	if node.Type != gjson.JSON {
		return Value{}
	}
	isFirst := true
	node.ForEach(func(key, child gjson.Result) bool {
		name := key.Str
		if key.Type == gjson.Number {
			name = strconv.Itoa(int(key.Num))
		}
		if strings.EqualFold(name, field[0]) {
			found.Merge(findField(child, field[1:]), isFirst)
			isFirst = false
		}
		return true
	})
	return found
}

// normalizeScalar returns the same text for equivalent encodings of a value.
func normalizeScalar(node gjson.Result) Value {
	switch node.Type {
	case gjson.Null:
		return Value{}
	case gjson.JSON:
		return Value{Err: ErrNotScalar}
	case gjson.Number:
		if strings.ContainsAny(node.Raw, ".eE") {
			return Value{Text: strconv.FormatFloat(node.Num, 'f', -1, 64)}
		}
		return Value{Text: node.Raw}
	}
	return Value{Text: strings.TrimSpace(node.String())}
}
