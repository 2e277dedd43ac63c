package http1

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/weir/weir/internal/zerocopy"
)

// No error quotes the input, which may contain a cookie.
var (
	errSectionTooLarge   = errors.New("the head or trailer section is too large")
	errBareLF            = errors.New("a line ends in LF, not CRLF")
	errFoldedLine        = errors.New("a field line starts with whitespace")
	errAmbiguousTrailer  = errors.New("a trailer has an invalid name, or is a framing field")
	errMissingColon      = errors.New("a field line has no colon")
	errInvalidFieldValue = errors.New("a field value contains a control character")
)

// A fieldSection parses a response's header section or any trailer section. fasthttp's
// parser is not used for these, because it rejects messages that clients accept and
// discards repeated fields. Lines are copied, so they need not fit in the reader's buffer.
type fieldSection struct {
	text           []byte // the lines, without terminators
	fields         []fieldSpan
	remainingBytes int  // the input bytes allowed before errSectionTooLarge
	isStrict       bool // reject bare LF and folded lines
}

// A fieldSpan holds the offsets of one field in fieldSection.text.
type fieldSpan struct{ nameStart, nameEnd, valueStart, valueEnd int32 }

func (s *fieldSection) getName(f fieldSpan) []byte  { return s.text[f.nameStart:f.nameEnd] }
func (s *fieldSection) getValue(f fieldSpan) []byte { return s.text[f.valueStart:f.valueEnd] }

// readLine appends the next line to s.text, and returns it without its terminator.
func (s *fieldSection) readLine(reader *bufio.Reader) ([]byte, error) {
	start := len(s.text)
	for {
		fragment, err := reader.ReadSlice('\n')
		if s.remainingBytes -= len(fragment); s.remainingBytes < 0 {
			return nil, errSectionTooLarge
		}
		if s.text = append(s.text, fragment...); err == nil {
			break
		}
		if !errors.Is(err, bufio.ErrBufferFull) {
			return nil, convertEOF(err)
		}
	}
	end := len(s.text) - 1
	if end > start && s.text[end-1] == '\r' {
		end--
	} else if s.isStrict {
		return nil, errBareLF
	}
	s.text = s.text[:end]
	return s.text[start:], nil
}

// readFields reads up to and including the empty line. It validates values, not names.
func (s *fieldSection) readFields(reader *bufio.Reader) error {
	for {
		start := len(s.text)
		line, err := s.readLine(reader)
		if err != nil || len(line) == 0 {
			return err
		}
		if !isValidFieldLine(line) {
			return errInvalidFieldValue
		}
		if isFoldedLine(line) {
			if s.isStrict || len(s.fields) == 0 {
				return errFoldedLine
			}
			s.extendLastValue(trimWhitespace(line))
			continue
		}
		beforeColon, afterColon, hasColon := bytes.Cut(line, []byte(":"))
		if !hasColon {
			return errMissingColon
		}
		// RFC 9112 requires a proxy to remove whitespace before the colon.
		name, value := trimWhitespace(beforeColon), trimWhitespace(afterColon)
		valueStart := start + len(line) - len(trimLeadingWhitespace(afterColon))
		s.fields = append(s.fields, fieldSpan{int32(start), int32(start + len(name)), int32(valueStart), int32(valueStart + len(value))})
	}
}

// isValidFieldLine reports whether line has no control character except tab. It skips
// printable ASCII eight bytes at a time.
func isValidFieldLine(line []byte) bool {
	const lowBits, highBits = 0x0101010101010101, 0x8080808080808080
	for ; len(line) >= 8; line = line[8:] {
		// A byte below 0x20 sets its high bit in the difference, and 0x7f sets its high bit in the sum.
		if word := binary.LittleEndian.Uint64(line); (word|(word-0x20*lowBits)|(word+lowBits))&highBits != 0 {
			break
		}
	}
	return httpguts.ValidHeaderFieldValue(zerocopy.String(line))
}

// extendLastValue appends the content of a folded line to the last field's value.
func (s *fieldSection) extendLastValue(continuation []byte) {
	last := &s.fields[len(s.fields)-1]
	s.text = s.text[:last.valueEnd]
	if len(continuation) > 0 && last.valueEnd > last.valueStart {
		s.text = append(s.text, ' ')
	}
	s.text = append(s.text, continuation...)
	last.valueEnd = int32(len(s.text))
}

// trimWhitespace removes spaces and tabs, without the set that bytes.Trim builds per call.
func trimWhitespace(text []byte) []byte {
	text = trimLeadingWhitespace(text)
	for len(text) > 0 && isWhitespace(text[len(text)-1]) {
		text = text[:len(text)-1]
	}
	return text
}

func trimLeadingWhitespace(text []byte) []byte {
	for len(text) > 0 && isWhitespace(text[0]) {
		text = text[1:]
	}
	return text
}

func isWhitespace(b byte) bool { return b == ' ' || b == '\t' }

// isAllowedTrailer reports whether the field name may be forwarded in a trailer section.
// A recipient that merges trailers into the header would apply the disallowed fields.
func isAllowedTrailer(name string) bool {
	switch name = strings.ToLower(name); name {
	case "cookie", "set-cookie", "location", "upgrade", "forwarded", "x-real-ip":
		return false
	}
	return httpguts.ValidHeaderFieldName(name) && httpguts.ValidTrailerHeader(name) && !strings.HasPrefix(name, "x-forwarded")
}

// isAmbiguousTrailer reports whether a downstream proxy may have found the end of a
// request with a trailer of this name at a different offset.
func isAmbiguousTrailer(name string) bool {
	return !httpguts.ValidHeaderFieldName(name) || isSameToken(name, "Content-Length") || isSameToken(name, "Transfer-Encoding")
}
