package jsonscan

import "github.com/weir/weir/internal/zerocopy"

// scanString consumes a string up to its next escape or its end, and returns the next offset.
func (s *Stream) scanString(chunk string, offset int) int {
	for offset = skipUnescapedText(chunk, offset); offset < len(chunk); offset++ {
		switch c := chunk[offset]; {
		case c == '"' && s.isName:
			if s.state = stateColon; s.isCapturing {
				name := s.takeToken(chunk, offset+1)
				s.isSelected = name != "" && s.Visitor.EnterValue(len(s.closerStack), Unquote(name))
			}
		case c == '"':
			s.endScalar(chunk, offset+1)
		case c == '\\' || c < ' ':
			s.advanceIf(c == '\\', stateEscape)
		default:
			continue
		}
		return offset + 1
	}
	return offset
}

// advanceNumber returns the state after c, or stateAfterValue if the number ends before c.
func advanceNumber(state streamState, c byte) streamState {
	isIntegerComplete := state == stateZero || state == stateInteger
	switch {
	case c == '0' && state == stateMinus:
		return stateZero
	case isDigit(c) && (state == stateMinus || state == stateInteger):
		return stateInteger
	case isDigit(c) && (state == statePoint || state == stateFraction):
		return stateFraction
	case isDigit(c) && state >= stateExponentMark:
		return stateExponent
	case c == '.' && isIntegerComplete:
		return statePoint
	case (c == 'e' || c == 'E') && (isIntegerComplete || state == stateFraction):
		return stateExponentMark
	case (c == '+' || c == '-') && state == stateExponentMark:
		return stateExponentSign
	case isIntegerComplete || state == stateFraction || state == stateExponent:
		return stateAfterValue
	}
	return stateInvalid
}

func (s *Stream) endScalar(chunk string, end int) {
	if s.state = stateAfterValue; s.isCapturing {
		s.Visitor.LeaveValue(len(s.closerStack), s.takeToken(chunk, end))
	}
}

// appendToken keeps one byte more than MaxTokenSize, which marks the token as too long.
func (s *Stream) appendToken(text string) {
	s.tokenPrefix = append(s.tokenPrefix, text[:min(len(text), MaxTokenSize+1-len(s.tokenPrefix))]...)
}

// takeToken returns the captured token that ends at offset end, or "" if it is too long.
func (s *Stream) takeToken(chunk string, end int) string {
	token := chunk[s.tokenOffset:end]
	if len(s.tokenPrefix) > 0 {
		s.appendToken(token)
		token, s.tokenPrefix = zerocopy.String(s.tokenPrefix), s.tokenPrefix[:0]
	}
	if s.isCapturing = false; len(token) > MaxTokenSize {
		return ""
	}
	return token
}
