package http1

import (
	"bytes"
	"strings"

	"github.com/weir/weir/internal/zerocopy"
)

// CheckFraming inspects the raw header section of a request that fasthttp has parsed.
// ok is false if it has a line that does not end in CRLF, a folded line, a
// Transfer-Encoding other than chunked, or both that field and Content-Length. fasthttp
// accepts these, but a downstream proxy may have found the request's end at a different offset.
func CheckFraming(rawHeader []byte) (hasTransferEncoding, ok bool) {
	hasContentLength := false
	for line := range bytes.Lines(rawHeader) {
		if !bytes.HasSuffix(line, []byte("\r\n")) || isFoldedLine(line) {
			return false, false
		}
		hasContentLength = hasContentLength || hasFieldName(line, "Content-Length")
		if hasFieldName(line, "Transfer-Encoding") {
			coding := bytes.Trim(line[len("Transfer-Encoding:"):], " \t\r\n")
			if hasTransferEncoding = true; !isSameToken(zerocopy.String(coding), "chunked") {
				return true, false
			}
		}
	}
	return hasTransferEncoding, !hasContentLength || !hasTransferEncoding
}

// IsValidFieldName reports whether name, which fasthttp has parsed, contains no space.
// fasthttp accepts spaces in field names; RFC 9110 does not.
func IsValidFieldName(name string) bool { return strings.IndexByte(name, ' ') < 0 }

// isFoldedLine reports whether the non-empty line continues the previous field
// (obs-fold in RFC 9112).
func isFoldedLine(line []byte) bool { return line[0] == ' ' || line[0] == '\t' }

// hasFieldName reports whether line starts with name, in any case, and a colon.
func hasFieldName(line []byte, name string) bool {
	return len(line) > len(name) && line[len(name)] == ':' && strings.EqualFold(zerocopy.String(line[:len(name)]), name)
}

// isSameToken reports whether text equals the ASCII token, in any case.
func isSameToken(text, token string) bool {
	return len(text) == len(token) && (text == token || strings.EqualFold(text, token))
}
