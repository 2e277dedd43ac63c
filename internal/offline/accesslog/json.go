package accesslog

import (
	"strings"

	"github.com/tidwall/gjson"

	"github.com/weir/weir/internal/jsonscan"
)

// This file extracts selected values from a JSON line in one pass. It builds no tree,
// does not validate skipped values, and retains the values that precede a truncation.
// readObject and readValue take the offset of a value, and return the offset after
// it, or -1 if the line is truncated or malformed.

func (p *parser) readObject(line string, offset int, filter *keyTree) int {
	for offset++; ; {
		if offset = jsonscan.SkipSeparators(line, offset); offset == len(line) {
			return -1
		} else if line[offset] == '}' {
			return offset + 1
		} else if line[offset] != '"' {
			return -1
		}
		end := jsonscan.FindClosingQuote(line, offset+1)
		if end < 0 {
			return -1
		}
		if offset = p.readValue(line, jsonscan.SkipSeparators(line, end+1), filter.findChild(line[offset+1:end])); offset < 0 {
			return -1
		}
	}
}

func (p *parser) readValue(line string, offset int, filter *keyTree) int {
	if offset == len(line) {
		return -1
	}
	if line[offset] == '{' && filter != nil && filter.children != nil {
		return p.readObject(line, offset, filter)
	}
	end := jsonscan.SkipValue(line, offset)
	if end < 0 || filter == nil {
		return end
	}
	value := strings.TrimSpace(decodeValue(line[offset:end]))
	for _, binding := range filter.bindings {
		if binding.priority > p.priorities[binding.fieldIndex] && p.setField(binding.fieldIndex, value) {
			p.priorities[binding.fieldIndex] = binding.priority
		}
	}
	return end
}

// decodeValue returns the JSON value raw as text. Array elements, which Caddy uses
// for header values, are joined with ", ".
func decodeValue(raw string) string {
	if strings.HasPrefix(raw, `["`) && jsonscan.FindClosingQuote(raw, 2) == len(raw)-2 {
		raw = raw[1 : len(raw)-1]
	}
	switch {
	case raw == "" || raw == "null" || raw[0] == '{':
		return ""
	case raw[0] == '[':
		var items []string
		for _, item := range gjson.Parse(raw).Array() {
			items = append(items, item.String())
		}
		return strings.Join(items, ", ")
	case raw[0] != '"':
		return raw
	}
	return jsonscan.Unquote(raw)
}
