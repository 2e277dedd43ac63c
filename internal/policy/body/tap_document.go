package body

import (
	"slices"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/weir/weir/internal/jsonscan"
)

const (
	byteOrderMark = "\ufeff"
	doneMarker    = "[DONE]"
)

var finalEventTypes = []string{"message_stop", "response.completed", "response.incomplete", "response.failed"}

// A documentScanner finds fields in one JSON document at a time, with the same results
// as [FindJSON], and buffers none of it.
type documentScanner struct {
	stream   jsonscan.Stream
	matchers []fieldMatcher
	documentState
}

type documentState struct {
	// hasContent is set by the first byte after any byte order mark.
	hasContent bool
	bomLength  int
	// doneLength counts the bytes of doneMarker matched so far. It is -1 after a mismatch.
	doneLength int
	// The first member called "type" identifies an event.
	isInType, hasType, hasFinalType bool
}

// A fieldMatcher is findField as a state machine.
type fieldMatcher struct {
	path    Field
	applies bool
	// openCount is the number of open values that are on path, including the root.
	openCount int
	// results[n] merges the results of the values at depth n within their parent.
	results []mergedValue
}

type mergedValue struct {
	Value
	isSet bool
}

func (d *documentScanner) setFields(fields []Field) {
	d.stream.Visitor, d.matchers = d, make([]fieldMatcher, len(fields))
	for i, field := range fields {
		d.matchers[i] = fieldMatcher{path: field, applies: true, results: make([]mergedValue, len(field)+1)}
	}
}

func (d *documentScanner) scanChunk(chunk string) {
	for ; !d.hasContent && chunk != ""; chunk = chunk[1:] {
		if d.bomLength == len(byteOrderMark) || chunk[0] != byteOrderMark[d.bomLength] {
			d.hasContent = true
			d.scanChunk(byteOrderMark[:d.bomLength%len(byteOrderMark)]) // an incomplete byte order mark is content
			break
		}
		d.bomLength++
	}
	for i := 0; i < len(chunk) && d.doneLength >= 0; i++ {
		switch c := chunk[i]; {
		case d.doneLength < len(doneMarker) && c == doneMarker[d.doneLength]:
			d.doneLength++
		case d.doneLength%len(doneMarker) != 0 || c != ' ' && (c < '\t' || c > '\r'):
			d.doneLength = -1
		}
	}
	d.stream.Scan(chunk)
}

// finishDocument stores the fields of a valid document in values, and resets the
// scanner. It reports whether the document is the last event of an OpenAI or Anthropic
// stream, on which a client may disconnect without waiting for EOF.
func (d *documentScanner) finishDocument(values []string) (isFinalEvent bool) {
	isValid := d.stream.End()
	for i := range d.matchers {
		if text := d.matchers[i].results[0].Text; isValid && text != "" {
			values[i] = text
		}
	}
	isFinalEvent = isValid && d.hasFinalType || d.doneLength == len(doneMarker)
	d.reset()
	return isFinalEvent
}

func (d *documentScanner) reset() {
	d.stream.Reset()
	d.documentState = documentState{}
	for i := range d.matchers {
		d.matchers[i].openCount, d.matchers[i].results[0] = 0, mergedValue{}
	}
}

// EnterValue implements [jsonscan.Visitor].
func (d *documentScanner) EnterValue(depth int, name string) (isSelected bool) {
	for i := range d.matchers {
		m := &d.matchers[i]
		if m.applies && m.openCount == depth && depth <= len(m.path) && (depth == 0 || strings.EqualFold(name, m.path[depth-1])) {
			if m.openCount, isSelected = depth+1, true; depth < len(m.path) {
				m.results[depth+1] = mergedValue{}
			}
		}
	}
	if depth == 1 && !d.hasType && name == "type" {
		d.isInType, d.hasType, isSelected = true, true, true
	}
	return isSelected
}

// LeaveValue implements [jsonscan.Visitor].
func (d *documentScanner) LeaveValue(depth int, scalar string) {
	for i := range d.matchers {
		m := &d.matchers[i]
		if m.openCount != depth+1 {
			continue
		}
		value := Value{Err: ErrNotScalar}
		if depth < len(m.path) {
			value = m.results[depth+1].Value
		} else if scalar != "" {
			value = normalizeScalar(gjson.Parse(scalar))
			value.Text = strings.Clone(value.Text)
		}
		m.results[depth].Merge(value, !m.results[depth].isSet)
		m.results[depth].isSet, m.openCount = true, depth
	}
	if depth == 1 && d.isInType {
		if d.isInType = false; strings.HasPrefix(scalar, `"`) {
			eventType := jsonscan.Unquote(scalar)
			d.hasFinalType = slices.Contains(finalEventTypes, eventType)
		}
	}
}
