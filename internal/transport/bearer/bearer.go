// Package bearer reads and compares the tokens that authenticate requests to Weir's own
// listeners.
package bearer

import (
	"crypto/sha256"
	"crypto/subtle"
	"strings"
)

// ParseHeader returns the token of an Authorization header value, or "" if its
// scheme is not Bearer.
func ParseHeader(authorization string) string {
	scheme, token, _ := strings.Cut(authorization, " ")
	if !strings.EqualFold(scheme, "Bearer") {
		return ""
	}
	return strings.TrimSpace(token)
}

// Equal reports whether two tokens are equal. It compares their digests, so that
// its duration reveals neither the content nor the length of expected.
func Equal(actual, expected string) bool {
	actualDigest, expectedDigest := sha256.Sum256([]byte(actual)), sha256.Sum256([]byte(expected))
	return subtle.ConstantTimeCompare(actualDigest[:], expectedDigest[:]) == 1
}
