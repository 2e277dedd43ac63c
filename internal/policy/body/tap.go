package body

import (
	"strings"

	"github.com/weir/weir/internal/memorybudget"
	"github.com/weir/weir/internal/zerocopy"
)

// tapSize is reserved for a tap's state, including one token that spans two writes.
const tapSize = 8 << 10

// A Tap extracts fields from a streamed response body, in memory that does not depend on
// the body's size. For server-sent events, JSON Lines and a JSON array it keeps each
// field's last value.
type Tap struct {
	splitter    documentSplitter
	decoder     Decoder
	reservation memorybudget.Reservation
}

// NewTap returns a tap for fields that reserves its memory from account, which may be
// nil. The caller must call End.
func NewTap(fields []Field, contentType, encoding string, account *memorybudget.Account) *Tap {
	t := &Tap{splitter: documentSplitter{fields: fields, values: make([]string, len(fields))}, reservation: memorybudget.Reservation{Account: account}}
	switch contentType = strings.ToLower(contentType); {
	case strings.HasPrefix(contentType, "text/event-stream"):
		t.splitter.format = formatEvents
	case strings.Contains(contentType, "ndjson"), strings.Contains(contentType, "jsonl"):
		t.splitter.format = formatLines
	}
	t.splitter.document.setFields(fields)
	if t.decoder = newDecoder(&t.splitter, encoding, account); !t.reservation.Grow(tapSize) {
		t.decoder.isEnded, t.decoder.err = true, ErrMemoryBudgetExceeded
	}
	return t
}

// Write consumes the next bytes of the raw body. It never returns an error.
func (t *Tap) Write(p []byte) (int, error) { return t.decoder.Write(p) }

// End returns each field's value, or "" if it was not found.
func (t *Tap) End() []string {
	t.decoder.End()
	t.splitter.finishLine()
	t.splitter.finishDocument()
	t.reservation.Release()
	return t.splitter.values
}

// IsOutOfMemory reports whether the memory budget prevented the tap from reading the whole
// body, so that its values may not be final. It is valid after End.
func (t *Tap) IsOutOfMemory() bool { return t.decoder.isOutOfMemory() }

// HasFinalEvent ends the tap, and reports whether the body ended with its format's end
// marker. The values are then final, even if the connection closed before EOF.
func (t *Tap) HasFinalEvent() bool {
	t.End()
	return t.splitter.hasFinalEvent
}

type bodyFormat uint8

const (
	formatUndetected bodyFormat = iota // only whitespace has been read
	formatObject
	formatArray
	formatLines
	formatEvents
	formatIgnored // not JSON, or after the end of an array
)

// A documentSplitter splits a body into JSON documents.
type documentSplitter struct {
	fields        []Field
	values        []string
	format        bodyFormat
	hasFinalEvent bool

	document documentScanner
	line     lineState
	afterCR  bool
	array    arrayState
}

func (s *documentSplitter) Write(p []byte) (int, error) {
	chunk := zerocopy.String(p)
	if s.format == formatUndetected {
		chunk = s.detectFormat(chunk)
	}
	switch s.format {
	case formatUndetected, formatObject:
		s.document.scanChunk(chunk)
	case formatArray:
		s.scanArray(chunk)
	case formatLines, formatEvents:
		s.scanLines(chunk)
	case formatIgnored:
	}
	return len(p), nil
}

// detectFormat sets the format from the first byte that is not whitespace or part of a
// BOM, and returns the bytes to scan in that format.
func (s *documentSplitter) detectFormat(chunk string) string {
	for i := range len(chunk) {
		switch b := chunk[i]; {
		case strings.IndexByte(" \t\r\n"+byteOrderMark, b) >= 0:
			continue
		case b == '{':
			s.format = formatObject
		case b == '[':
			s.format, s.array.depth = formatArray, 1
			s.document.reset()
			s.resolveElementFields()
			return chunk[i+1:]
		default:
			s.format = formatIgnored
		}
		break
	}
	return chunk
}

func (s *documentSplitter) finishDocument() {
	isEvent := s.format == formatEvents && s.document.hasContent
	if isFinalEvent := s.document.finishDocument(s.values); isEvent {
		s.hasFinalEvent = isFinalEvent
	}
}
