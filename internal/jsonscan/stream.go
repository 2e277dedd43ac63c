package jsonscan

import (
	"strconv"
	"strings"
)

// MaxTokenSize is the size in bytes of the longest name or scalar that a [Stream] reports.
const MaxTokenSize = 4 << 10

// A Visitor receives the values that it selects from a [Stream]. Its string arguments
// are valid only during the call.
type Visitor interface {
	// EnterValue reports whether to select a value. It is called for the root, whose depth
	// is 0, and for each child of a selected value. name is a member's decoded name or an
	// element's decimal index.
	EnterValue(depth int, name string) bool
	// LeaveValue ends a selected value. scalar is its JSON text, or "" for an object, an
	// array or a scalar of over MaxTokenSize bytes.
	LeaveValue(depth int, scalar string)
}

type streamState uint8

const (
	stateValue streamState = iota
	stateFirstElement
	stateFirstName
	stateName
	stateColon
	stateAfterValue
	// Whitespace is skipped in the states above.
	stateString
	stateEscape
	stateHexDigits
	stateLiteral
	stateInvalid
	// The states below are within a number.
	stateMinus
	stateZero
	stateInteger
	statePoint
	stateFraction
	stateExponentMark
	stateExponentSign
	stateExponent
)

// A Stream validates one JSON document that arrives in chunks, with the same result as
// [Valid]. Its memory is bounded by MaxTokenSize and the nesting limit, whereas
// encoding/json/jsontext buffers each string in full, even to skip it.
type Stream struct {
	Visitor Visitor

	state       streamState
	closerStack []byte
	// childCounts has an entry for each open container that is selected.
	childCounts []int
	// isSelected applies to the current value, or to the value after the current name.
	isSelected, isName bool
	literalSuffix      string
	hexDigitCount      int

	// While isCapturing, the current token is tokenPrefix and then the chunk from tokenOffset.
	isCapturing bool
	tokenPrefix []byte
	tokenOffset int
}

// Reset starts a new document.
func (s *Stream) Reset() {
	*s = Stream{Visitor: s.Visitor, closerStack: s.closerStack[:0], childCounts: s.childCounts[:0], tokenPrefix: s.tokenPrefix[:0]}
}

// End reports whether the chunks since Reset are one valid document.
func (s *Stream) End() bool {
	s.Scan(" ") // whitespace terminates a trailing number
	return s.state == stateAfterValue && len(s.closerStack) == 0
}

// Scan consumes the next chunk, and does not retain it.
func (s *Stream) Scan(chunk string) {
	for offset := 0; offset < len(chunk); {
		c := chunk[offset]
		if c <= ' ' && s.state <= stateAfterValue && (c == ' ' || c == '\n' || c == '\t' || c == '\r') {
			offset++
			continue
		}
		switch s.state {
		case stateString:
			offset = s.scanString(chunk, offset)
			continue
		case stateValue, stateFirstElement:
			s.startValue(c, offset)
		case stateFirstName, stateName:
			s.startName(c, offset)
		case stateColon:
			s.advanceIf(c == ':', stateValue)
		case stateAfterValue:
			s.scanDelimiter(c)
		case stateEscape:
			if s.advanceIf(strings.IndexByte(`"\/bfnrt`, c) >= 0, stateString); c == 'u' {
				s.state, s.hexDigitCount = stateHexDigits, 0
			}
		case stateHexDigits:
			if s.hexDigitCount++; s.hexDigitCount == 4 || !isHexDigit(c) {
				s.advanceIf(isHexDigit(c), stateString)
			}
		case stateLiteral:
			if c != s.literalSuffix[0] {
				s.state = stateInvalid
			} else if s.literalSuffix = s.literalSuffix[1:]; s.literalSuffix == "" {
				s.endScalar(chunk, offset+1)
			}
		case stateInvalid:
			s.isCapturing = false
			return
		default:
			if s.state = advanceNumber(s.state, c); s.state == stateAfterValue {
				s.endScalar(chunk, offset)
				continue
			}
		}
		offset++
	}
	if s.isCapturing {
		s.appendToken(chunk[s.tokenOffset:])
		s.tokenOffset = 0
	}
}

func (s *Stream) advanceIf(isValid bool, next streamState) {
	if s.state = next; !isValid {
		s.state = stateInvalid
	}
}

func (s *Stream) startName(c byte, offset int) {
	if c == '}' && s.state == stateFirstName {
		s.closeContainer()
		return
	}
	s.advanceIf(c == '"', stateString)
	s.isName, s.isCapturing, s.tokenOffset = true, len(s.childCounts) == len(s.closerStack), offset
}

func (s *Stream) startValue(c byte, offset int) {
	depth := len(s.closerStack)
	switch {
	case c == ']' && s.state == stateFirstElement:
		s.closeContainer()
		return
	case len(s.childCounts) < depth:
		s.isSelected = false
	case depth == 0:
		s.isSelected = s.Visitor.EnterValue(0, "")
	case s.closerStack[depth-1] == ']':
		s.isSelected = s.Visitor.EnterValue(depth, strconv.Itoa(s.childCounts[depth-1]))
		s.childCounts[depth-1]++
	}
	switch c {
	case '{', '[':
		s.openContainer(c)
		return
	case '"':
		s.state, s.isName = stateString, false
	case 't':
		s.state, s.literalSuffix = stateLiteral, "true"[1:]
	case 'f':
		s.state, s.literalSuffix = stateLiteral, "false"[1:]
	case 'n':
		s.state, s.literalSuffix = stateLiteral, "null"[1:]
	case '-':
		s.state = stateMinus
	default:
		s.state = advanceNumber(stateMinus, c)
	}
	s.isCapturing, s.tokenOffset = s.isSelected, offset
}

func (s *Stream) openContainer(opener byte) {
	next := stateFirstElement
	if opener == '{' {
		next = stateFirstName
	}
	s.closerStack = append(s.closerStack, opener+(']'-'['))
	if s.advanceIf(len(s.closerStack) <= maxDepth, next); s.isSelected {
		s.childCounts = append(s.childCounts, 0)
	}
}

func (s *Stream) closeContainer() {
	depth := len(s.closerStack) - 1
	if s.state, s.closerStack = stateAfterValue, s.closerStack[:depth]; len(s.childCounts) > depth {
		s.childCounts = s.childCounts[:depth]
		s.Visitor.LeaveValue(depth, "")
	}
}

func (s *Stream) scanDelimiter(c byte) {
	if len(s.closerStack) == 0 {
		s.state = stateInvalid
		return
	}
	switch closer := s.closerStack[len(s.closerStack)-1]; {
	case c == closer:
		s.closeContainer()
	case closer == '}':
		s.advanceIf(c == ',', stateName)
	default:
		s.advanceIf(c == ',', stateValue)
	}
}
