package body

import "strings"

const dataPrefix = "data:"

// lineState is the position of a documentSplitter in a line of an event stream.
type lineState struct {
	// bomLength and prefixLength count the matched bytes of byteOrderMark and dataPrefix.
	bomLength, prefixLength int
	isIgnored               bool
}

func (s *documentSplitter) scanLines(chunk string) {
	newlineOffset := -1 // cached, so that lines that end in CR take linear time
	for offset := 0; offset < len(chunk); {
		if s.afterCR && chunk[offset] == '\n' {
			offset++
		}
		if s.afterCR = false; newlineOffset < offset {
			newlineOffset = offset + findByteOrEnd(chunk[offset:], '\n')
		}
		end := offset + findByteOrEnd(chunk[offset:newlineOffset], '\r')
		if s.scanLinePart(chunk[offset:end]); end == len(chunk) {
			return
		}
		s.finishLine()
		s.afterCR, offset = chunk[end] == '\r', end+1
	}
}

func findByteOrEnd(text string, c byte) int {
	if offset := strings.IndexByte(text, c); offset >= 0 {
		return offset
	}
	return len(text)
}

// scanLinePart passes a line of JSON Lines, or the content of a "data:" line, to the document.
func (s *documentSplitter) scanLinePart(part string) {
	line := &s.line
	for ; s.format == formatEvents && part != "" && !line.isIgnored && line.prefixLength < len(dataPrefix); part = part[1:] {
		switch {
		case line.bomLength%len(byteOrderMark) == 0 && part[0] == dataPrefix[line.prefixLength]:
			line.prefixLength++
		case line.prefixLength == 0 && line.bomLength < len(byteOrderMark) && part[0] == byteOrderMark[line.bomLength]:
			line.bomLength++
		default:
			line.isIgnored = true
		}
	}
	if !line.isIgnored && part != "" {
		s.document.scanChunk(part)
	}
}

// finishLine ends an event at an empty line. In JSON Lines, every line ends a document.
func (s *documentSplitter) finishLine() {
	switch line := s.line; {
	case line.prefixLength == len(dataPrefix):
		s.document.scanChunk("\n")
	case !line.isIgnored && line.prefixLength == 0 && line.bomLength%len(byteOrderMark) == 0:
		s.finishDocument()
	}
	s.line = lineState{}
}
