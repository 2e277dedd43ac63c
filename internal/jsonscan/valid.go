package jsonscan

import (
	"encoding/binary"
	"math/bits"
	"strings"
)

const (
	maxDepth      = 10_000 // the nesting limit of encoding/json
	invalidOffset = -1
)

// Valid reports whether text is valid JSON, with the same result as
// [encoding/json.Valid]. That function takes up to 2.4 times as long and is recursive, so
// a few kilobytes of brackets use megabytes of stack.
func Valid(text string) bool {
	closerStack := make([]byte, 0, 32)
	for offset := 0; ; offset++ { // offset precedes a value or a member name
		if len(closerStack) > 0 && closerStack[len(closerStack)-1] == '}' {
			offset = skipMemberName(text, offset)
		}
		offset = skipWhitespace(text, offset)
		if c := peekByte(text, offset); c != '{' && c != '[' {
			offset = skipWhitespace(text, skipScalar(text, offset))
		} else {
			closer := c + (']' - '[')
			if closerStack = append(closerStack, closer); len(closerStack) > maxDepth {
				return false
			}
			contentOffset := skipWhitespace(text, offset+1)
			if peekByte(text, contentOffset) != closer {
				continue
			}
			offset = contentOffset
		}
		for len(closerStack) > 0 && peekByte(text, offset) == closerStack[len(closerStack)-1] {
			closerStack, offset = closerStack[:len(closerStack)-1], skipWhitespace(text, offset+1)
		}
		if len(closerStack) == 0 || peekByte(text, offset) != ',' {
			return len(closerStack) == 0 && offset == len(text)
		}
	}
}

// Each skip function returns the offset after the token that starts at offset, or
// invalidOffset on a syntax error.

// skipMemberName skips an object member's name and the following colon.
func skipMemberName(text string, offset int) int {
	if offset = skipWhitespace(text, skipString(text, skipWhitespace(text, offset))); peekByte(text, offset) != ':' {
		return invalidOffset
	}
	return offset + 1
}

func skipScalar(text string, offset int) int {
	switch peekByte(text, offset) {
	case '"':
		return skipString(text, offset)
	case 't':
		return skipLiteral(text, offset, "true")
	case 'f':
		return skipLiteral(text, offset, "false")
	case 'n':
		return skipLiteral(text, offset, "null")
	}
	return skipNumber(text, offset)
}

func skipLiteral(text string, offset int, literal string) int {
	if !strings.HasPrefix(text[offset:], literal) {
		return invalidOffset
	}
	return offset + len(literal)
}

func skipString(text string, offset int) int {
	if peekByte(text, offset) != '"' {
		return invalidOffset
	}
	for offset++; ; offset++ {
		switch offset = skipUnescapedText(text, offset); peekByte(text, offset) {
		case '"':
			return offset + 1
		case '\\':
			switch offset++; peekByte(text, offset) {
			case '"', '\\', '/', 'b', 'f', 'n', 'r', 't':
			case 'u':
				for range 4 {
					if offset++; !isHexDigit(peekByte(text, offset)) {
						return invalidOffset
					}
				}
			default:
				return invalidOffset
			}
		default:
			if peekByte(text, offset) < ' ' {
				return invalidOffset
			}
		}
	}
}

// skipUnescapedText scans 8 bytes per iteration. It returns the offset of the first
// double quote, backslash or control character, or the offset at which fewer than 8 bytes
// remain. Each subtraction sets the high bit of the first byte that is less than the
// subtrahend's byte.
func skipUnescapedText(text string, offset int) int {
	const lowBits = 0x0101010101010101
	for ; offset+8 <= len(text); offset += 8 {
		word := binary.LittleEndian.Uint64([]byte(text[offset : offset+8]))
		quoteDiff, backslashDiff := word^'"'*lowBits, word^'\\'*lowBits // a matching byte becomes 0
		if matchBits := ((quoteDiff - lowBits) | (backslashDiff - lowBits) | (word - ' '*lowBits)) &^ word & (0x80 * lowBits); matchBits != 0 {
			return offset + bits.TrailingZeros64(matchBits)/8
		}
	}
	return offset
}

func skipNumber(text string, offset int) int {
	if peekByte(text, offset) == '-' {
		offset++
	}
	if peekByte(text, offset) == '0' {
		offset++
	} else {
		offset = skipDigits(text, offset)
	}
	if peekByte(text, offset) == '.' {
		offset = skipDigits(text, offset+1)
	}
	if c := peekByte(text, offset); c == 'e' || c == 'E' {
		if offset++; peekByte(text, offset) == '+' || peekByte(text, offset) == '-' {
			offset++
		}
		offset = skipDigits(text, offset)
	}
	return offset
}

func skipDigits(text string, start int) int {
	offset := start
	for isDigit(peekByte(text, offset)) {
		offset++
	}
	if offset == start {
		return invalidOffset
	}
	return offset
}

func skipWhitespace(text string, offset int) int {
	const whitespaceSet uint64 = 1<<' ' | 1<<'\t' | 1<<'\n' | 1<<'\r'
	for whitespaceSet>>peekByte(text, offset)&1 != 0 {
		offset++
	}
	return offset
}

// peekByte returns text[offset], or 0 if offset is out of range. Valid JSON never
// contains a 0 byte.
func peekByte(text string, offset int) byte {
	if uint(offset) < uint(len(text)) {
		return text[offset]
	}
	return 0
}

func isDigit(c byte) bool    { return '0' <= c && c <= '9' }
func isHexDigit(c byte) bool { return isDigit(c) || 'a' <= c && c <= 'f' || 'A' <= c && c <= 'F' }
