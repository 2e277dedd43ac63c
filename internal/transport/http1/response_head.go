package http1

import (
	"bufio"
	"bytes"
	"errors"
	"iter"
	"net/textproto"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/weir/weir/internal/zerocopy"
)

// The capacities that [ResponseHead.Shrink] retains, so that typical heads do not allocate.
const (
	maxRetainedHeadBytes = 8 << 10
	maxRetainedFields    = 128
)

var (
	errInvalidStatusLine    = errors.New("invalid status line")
	errInvalidContentLength = errors.New("the Content-Length is not a decimal number")
	errUnequalContentLength = errors.New("the Content-Length values differ")
	errUnsupportedCoding    = errors.New("the Transfer-Encoding is not chunked")
)

// A ResponseHead is the status line and header section of a response. If the body's length is
// unambiguous, it accepts the same deviations as curl: bare LF, folded lines, and a repeated
// Content-Length or Transfer-Encoding. The slices that it returns are valid until the next
// Read. The zero value is ready for use.
type ResponseHead struct {
	section         fieldSection
	statusCode      int
	statusMessage   []byte
	contentLength   int
	connectionClose bool
}

// StatusCode returns the three-digit status.
func (h *ResponseHead) StatusCode() int { return h.statusCode }

// StatusMessage returns the reason phrase, which may be empty.
func (h *ResponseHead) StatusMessage() []byte { return h.statusMessage }

// ContentLength returns a byte count, [LengthChunked] or [LengthUntilClose], regardless
// of whether the status and the request's method allow a body.
func (h *ResponseHead) ContentLength() int { return h.contentLength }

// ConnectionClose reports whether the head forbids reusing the connection.
func (h *ResponseHead) ConnectionClose() bool { return h.connectionClose }

// All yields the fields in their original order and case. It omits invalid names and
// Transfer-Encoding, and yields Content-Length at most once, and never for a chunked body.
// Repeated Content-Encoding fields are joined.
func (h *ResponseHead) All() iter.Seq2[[]byte, []byte] {
	return func(yield func(name, value []byte) bool) {
		for _, f := range h.section.fields {
			if f.nameEnd > f.nameStart && !yield(h.section.getName(f), h.section.getValue(f)) {
				return
			}
		}
	}
}

// Shrink releases the memory of an unusually large head, whose fields and status message
// are then empty. Slices that were returned earlier stay valid.
func (h *ResponseHead) Shrink() {
	if cap(h.section.text) > maxRetainedHeadBytes || cap(h.section.fields) > maxRetainedFields {
		h.section, h.statusMessage = fieldSection{}, nil
	}
}

// Read parses the next head, of at most [MaxHeadBytes], from reader.
func (h *ResponseHead) Read(reader *bufio.Reader) error {
	*h = ResponseHead{section: fieldSection{text: h.section.text[:0], fields: h.section.fields[:0], remainingBytes: MaxHeadBytes}}
	isHTTP11, err := h.readStatusLine(reader)
	if err != nil {
		return err
	}
	if err := h.section.readFields(reader); err != nil {
		return err
	}
	return h.interpretFields(isHTTP11)
}

func (h *ResponseHead) readStatusLine(reader *bufio.Reader) (isHTTP11 bool, err error) {
	var line []byte
	for len(line) == 0 { // some servers send CRLF after a body
		if line, err = h.section.readLine(reader); err != nil {
			return false, err
		}
	}
	version, rest, _ := bytes.Cut(line, []byte(" "))
	code, message, _ := bytes.Cut(trimWhitespace(rest), []byte(" "))
	statusCode, err := strconv.ParseUint(zerocopy.String(code), 10, 16)
	if isHTTP11 = string(version) == "HTTP/1.1"; err != nil || len(code) != 3 || !isHTTP11 && string(version) != "HTTP/1.0" {
		return false, errInvalidStatusLine
	}
	if h.statusCode = int(statusCode); httpguts.ValidHeaderFieldValue(zerocopy.String(message)) {
		h.statusMessage = message
	}
	return isHTTP11, nil
}

// interpretFields sets contentLength and connectionClose, and clears the span of each
// field that must not be forwarded.
func (h *ResponseHead) interpretFields(isHTTP11 bool) error {
	var lengthField *fieldSpan
	isChunked, hasKeepAlive, encodingCount := false, false, 0
	h.contentLength = LengthUntilClose
	for i := range h.section.fields {
		f := &h.section.fields[i]
		name, value := zerocopy.String(h.section.getName(*f)), zerocopy.String(h.section.getValue(*f))
		switch {
		case !httpguts.ValidHeaderFieldName(name):
			*f, h.connectionClose = fieldSpan{}, true
		case isSameToken(name, "Content-Length"):
			digitCount, err := h.mergeContentLength(value)
			if err != nil {
				return err
			}
			if lengthField == nil {
				lengthField, f.valueEnd = f, f.valueStart+int32(digitCount)
			} else {
				*f = fieldSpan{}
			}
		case isSameToken(name, "Transfer-Encoding"):
			for coding := range strings.SplitSeq(value, ",") {
				if coding = textproto.TrimString(coding); isSameToken(coding, "chunked") {
					isChunked = true // a repetition does not mean that the body was chunked twice
				} else if coding != "" && !isSameToken(coding, "identity") {
					return errUnsupportedCoding
				}
			}
			*f = fieldSpan{}
		case isSameToken(name, "Connection") && value == "keep-alive":
			hasKeepAlive = true
		case isSameToken(name, "Connection"):
			h.connectionClose = h.connectionClose || httpguts.HeaderValuesContainsToken([]string{value}, "close")
			hasKeepAlive = hasKeepAlive || !isHTTP11 && httpguts.HeaderValuesContainsToken([]string{value}, "keep-alive")
		case isSameToken(name, "Trailer"):
			h.removeForbiddenTrailerNames(f)
		case isSameToken(name, "Content-Encoding"):
			encodingCount++
		}
	}
	if encodingCount > 1 {
		h.joinContentEncodings()
	}
	// RFC 9112 section 6.1: after conflicting framing, the next response's offset is ambiguous.
	if !isHTTP11 && (isChunked || !hasKeepAlive) || isChunked && lengthField != nil {
		h.connectionClose = true
	}
	if isChunked {
		if h.contentLength = LengthChunked; lengthField != nil {
			*lengthField = fieldSpan{}
		}
	}
	return nil
}

// mergeContentLength sets contentLength from list, whose elements must equal each other
// and any earlier value. digitCount is the length of the first element.
func (h *ResponseHead) mergeContentLength(list string) (digitCount int, err error) {
	for element := range strings.SplitSeq(list, ",") {
		if element = textproto.TrimString(element); element == "" && digitCount > 0 {
			continue
		}
		length, err := strconv.ParseUint(element, 10, strconv.IntSize-1)
		if err != nil {
			return 0, errInvalidContentLength
		}
		if h.contentLength >= 0 && h.contentLength != int(length) {
			return 0, errUnequalContentLength
		}
		if h.contentLength = int(length); digitCount == 0 {
			digitCount = len(element)
		}
	}
	return digitCount, nil
}

// joinContentEncodings replaces the Content-Encoding fields with one list, so that a
// caller that reads only the first field can decode the body.
func (h *ResponseHead) joinContentEncodings() {
	s := &h.section
	var firstField *fieldSpan
	listStart := len(s.text)
	for i, f := range s.fields {
		if !isSameToken(zerocopy.String(s.getName(f)), "Content-Encoding") {
			continue
		}
		if codings := bytes.Trim(s.getValue(f), ", \t"); len(codings) > 0 {
			if len(s.text) > listStart {
				s.text = append(s.text, ", "...)
			}
			s.text = append(s.text, codings...)
		}
		if firstField == nil {
			firstField = &s.fields[i]
		} else {
			s.fields[i] = fieldSpan{}
		}
	}
	firstField.valueStart, firstField.valueEnd = int32(listStart), int32(len(s.text))
}

// removeForbiddenTrailerNames rewrites the Trailer field f in place. net/http's client
// fails a response that announces Content-Length as a trailer.
func (h *ResponseHead) removeForbiddenTrailerNames(f *fieldSpan) {
	value := h.section.getValue(*f)
	retained := value[:0]
	for element := range bytes.SplitSeq(value, []byte(",")) {
		if !isAllowedTrailer(zerocopy.String(trimWhitespace(element))) {
			continue
		}
		if len(retained) == 0 {
			retained = append(retained, trimWhitespace(element)...)
		} else {
			retained = append(append(retained, ','), element...)
		}
	}
	if f.valueEnd = f.valueStart + int32(len(trimWhitespace(retained))); len(retained) == 0 {
		*f = fieldSpan{}
	}
}
