// Package record holds the records that lookups return, and fetches them from an HTTP
// service through a cache.
//
// A [Cache] has at most one call in flight for each value, and returns a fresh record
// without a lock or an allocation. Values that have no record share neither memory nor
// calls with those that do. A looked-up value may be a credential: it is sent only to
// the service, and never appears in a log or an error.
package record

import (
	"encoding/binary"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/weir/weir/internal/policy/body"
)

const (
	// MaxBytes bounds a record's JSON document, and separately the total of its field
	// paths and values.
	MaxBytes = 1<<16 - 1
	maxDepth = 32
)

var (
	errTooLarge  = errors.New("the record is larger than 64 KiB")
	errTooDeep   = fmt.Errorf("the record nests more than %d deep", maxDepth)
	errNotObject = errors.New("the record is not a JSON object")
)

// A Record is an immutable set of fields. The empty string means that there is no record.
//
// It is one marker byte, followed by each field's path and value, each prefixed by a
// 16-bit length. So it has no pointers to scan, and reading a field parses no JSON.
type Record string

// JoinPath returns the path of the field that segments name. Paths ignore letter case.
func JoinPath(segments ...string) string { return strings.ToLower(strings.Join(segments, ".")) }

// FindField returns the value at path, a result of [JoinPath], or "" if there is none.
func (r Record) FindField(path string) string {
	for rest := string(r[min(len(r), 1):]); rest != ""; {
		var fieldPath, value string
		fieldPath, rest = cutPrefixedText(rest)
		if value, rest = cutPrefixedText(rest); fieldPath == path {
			return value
		}
	}
	return ""
}

func cutPrefixedText(encoded string) (text, rest string) {
	end := 2 + int(encoded[0])<<8 + int(encoded[1])
	return encoded[2:end], encoded[end:]
}

// A Builder constructs a [Record]. The zero Builder has no fields.
type Builder struct {
	encoded   []byte
	textBytes int
	err       error
}

// AddField adds a field, unless value is empty. path is a result of [JoinPath]. If it
// is repeated, the first value is used.
func (b *Builder) AddField(path, value string) {
	if value == "" {
		return
	}
	if b.textBytes += len(path) + len(value); b.textBytes > MaxBytes {
		b.err = errTooLarge
		return
	}
	for _, text := range [...]string{path, value} {
		b.encoded = append(binary.BigEndian.AppendUint16(b.encoded, uint16(len(text))), text...)
	}
}

// Build returns the record, or an error if its fields exceed [MaxBytes].
func (b *Builder) Build() (Record, error) {
	if b.err != nil {
		return "", b.err
	}
	return Record("{" + string(b.encoded)), nil
}

// ParseJSON returns the record of a JSON object. Nested members and list elements have
// paths such as "limits.rpm" and "teams.0". Errors never quote document.
func ParseJSON(document string) (Record, error) {
	if len(document) > MaxBytes {
		return "", errTooLarge
	}
	root := gjson.Parse(document)
	if !root.IsObject() || !gjson.Valid(document) {
		return "", errNotObject
	}
	var b Builder
	b.addJSONMembers("", root, 1)
	return b.Build()
}

func (b *Builder) addJSONMembers(pathPrefix string, parent gjson.Result, depth int) {
	if depth > maxDepth {
		b.err = errTooDeep
		return
	}
	parent.ForEach(func(key, child gjson.Result) bool {
		name := key.Str
		if key.Type == gjson.Number {
			name = strconv.Itoa(int(key.Num))
		}
		if path := pathPrefix + JoinPath(name); child.Type == gjson.JSON {
			b.addJSONMembers(path+".", child, depth+1)
		} else {
			b.AddField(path, body.FindJSON(child.Raw, nil).Text)
		}
		return b.err == nil
	})
}
