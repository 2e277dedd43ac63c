package body

import "strconv"

// arrayState is the position of a documentSplitter in a body that is one JSON array.
type arrayState struct {
	depth             int // 1 directly inside the top-level array
	elementIndex      int
	inString, escaped bool
}

// scanArray treats each element of the array as a document.
func (s *documentSplitter) scanArray(chunk string) {
	array, start := &s.array, 0
	for i := range len(chunk) {
		switch b := chunk[i]; {
		case array.escaped:
			array.escaped = false
		case array.inString:
			array.inString, array.escaped = b != '"', b == '\\'
		case b == '"':
			array.inString = true
		case b == '{' || b == '[':
			array.depth++
		case array.depth > 1:
			if b == '}' || b == ']' {
				array.depth--
			}
		case b == ',' || b == ']':
			s.document.scanChunk(chunk[start:i])
			s.finishDocument()
			array.elementIndex, start = array.elementIndex+1, i+1
			if b == ']' {
				s.format, s.hasFinalEvent = formatIgnored, true
				return
			}
			s.resolveElementFields()
		}
	}
	s.document.scanChunk(chunk[start:])
}

func (s *documentSplitter) resolveElementFields() {
	for i, field := range s.fields {
		matcher := &s.document.matchers[i]
		matcher.path, matcher.applies = s.array.resolveField(field)
	}
}

// resolveField returns the path of field within the current element. A field that
// starts with an index applies only to that element; other fields apply to every element.
func (a *arrayState) resolveField(field Field) (path Field, applies bool) {
	if first := field[0]; first == "" || first[0] < '0' || first[0] > '9' {
		return field, true
	}
	return field[1:], field[0] == strconv.Itoa(a.elementIndex)
}
