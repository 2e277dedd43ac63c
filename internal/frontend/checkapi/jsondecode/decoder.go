// Package jsondecode adapts [jsontext.Decoder] to reading an in-memory document in
// one pass, without allocating.
//
// It accepts the same documents as [encoding/json.Valid], including duplicate names
// and invalid UTF-8. Returned strings may alias the document. Stack use does not
// depend on the nesting depth.
package jsondecode

import (
	"bytes"
	"encoding/json/jsontext"
	"strings"
	"sync"
	"unicode/utf8"
	"unsafe"

	"github.com/weir/weir/internal/zerocopy"
)

// A Decoder reads one document. After the first syntax error its methods return zero
// values, so a caller only needs to check the result of Finish.
type Decoder struct {
	tokens   jsontext.Decoder
	input    bytes.Buffer // jsontext reads a bytes.Buffer in place
	document string
	err      error
}

var (
	options     = []jsontext.Options{jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true)}
	decoderPool = sync.Pool{New: func() any {
		d := new(Decoder)
		d.reset()
		return d
	}}
)

// NewDecoder returns a pooled decoder for document. The caller must call Release.
func NewDecoder(document string) *Decoder {
	d := decoderPool.Get().(*Decoder)
	d.document, d.input = document, *bytes.NewBuffer(aliasBytes(document))
	return d
}

// Release returns d to the pool. The strings that d returned remain valid.
func (d *Decoder) Release() {
	d.reset()
	decoderPool.Put(d)
}

func (d *Decoder) reset() {
	d.input, d.document, d.err = bytes.Buffer{}, "", nil
	d.tokens.Reset(&d.input, options...)
}

// aliasBytes returns the bytes of text without copying. They must not be modified.
func aliasBytes(text string) []byte { return unsafe.Slice(unsafe.StringData(text), len(text)) }

// PeekKind returns the kind of the next token.
func (d *Decoder) PeekKind() jsontext.Kind {
	if d.err != nil {
		return jsontext.KindInvalid
	}
	return d.tokens.PeekKind()
}

// ConsumeToken consumes the next token if it has the given kind, and reports whether it did.
func (d *Decoder) ConsumeToken(kind jsontext.Kind) bool {
	if d.PeekKind() != kind {
		return false
	}
	_, d.err = d.tokens.ReadToken()
	return d.err == nil
}

// NextMember reports whether the current object or array has another member, which
// the caller must then consume. Otherwise it consumes the closing delimiter.
func (d *Decoder) NextMember() bool {
	if d.err != nil {
		return false
	}
	switch d.tokens.PeekKind() {
	case '}', ']', jsontext.KindInvalid:
		_, d.err = d.tokens.ReadToken()
		return false
	}
	return true
}

// ReadRaw returns the source text of the next name or value.
func (d *Decoder) ReadRaw() string {
	if kind := d.PeekKind(); kind == '{' || kind == '[' {
		// ReadValue recurses, so a few KiB of brackets would use megabytes of stack.
		start := d.tokens.InputOffset()
		if d.SkipValue(); d.err == nil {
			return strings.TrimLeft(d.document[start:d.tokens.InputOffset()], ",: \t\r\n")
		}
	}
	var value jsontext.Value
	if d.err == nil {
		value, d.err = d.tokens.ReadValue()
	}
	return zerocopy.String(value)
}

// ReadText returns the next name or string unquoted, and any other value as its
// source text. An unpaired surrogate escape becomes U+FFFD. Invalid UTF-8 is preserved.
func (d *Decoder) ReadText() string {
	raw := d.ReadRaw()
	switch {
	case raw == "" || raw[0] != '"':
		return raw
	case strings.IndexByte(raw, '\\') < 0:
		return raw[1 : len(raw)-1]
	}
	return zerocopy.String(appendUnquoted(nil, raw))
}

// appendUnquoted is [jsontext.AppendUnquote], except that it copies invalid UTF-8.
// Replacing it would make a value depend on whether the string contains an escape.
func appendUnquoted(dst []byte, quoted string) []byte {
	if utf8.ValidString(quoted) {
		dst, _ = jsontext.AppendUnquote(dst, quoted) // the only possible error is an unpaired surrogate
		return dst
	}
	// Unquote each run of valid UTF-8 separately. An escape is ASCII, so none is split.
	run := []byte{'"'}
	for rest := quoted[1:]; rest != ""; {
		r, size := utf8.DecodeRuneInString(rest)
		if r != utf8.RuneError || size > 1 {
			run = append(run, rest[:size]...)
		} else {
			run = append(run, '"')
			dst, _ = jsontext.AppendUnquote(dst, run)
			dst, run = append(dst, rest[0]), run[:1]
		}
		rest = rest[size:]
	}
	dst, _ = jsontext.AppendUnquote(dst, run)
	return dst
}

// SkipValue validates and discards the next value.
func (d *Decoder) SkipValue() {
	if d.err == nil {
		d.err = d.tokens.SkipValue()
	}
}

// SkipToDepth discards tokens until at most depth objects and arrays are open.
func (d *Decoder) SkipToDepth(depth int) {
	for d.err == nil && d.tokens.StackDepth() > depth {
		_, d.err = d.tokens.ReadToken()
	}
}

// Finish discards the rest of the top-level value, which the caller must have started
// to read, and reports whether the whole document is valid JSON.
func (d *Decoder) Finish() bool {
	d.SkipToDepth(0)
	return d.err == nil && len(bytes.TrimLeft(d.tokens.UnreadBuffer(), " \t\r\n")) == 0
}
