package policy

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"net/http"
)

// A KeyExtractor lists the attributes that distinguish a limit's counters. The global
// key has none. Limits with equal keys share an extractor, so each request computes
// the digest once.
type KeyExtractor struct {
	id      int
	parts   []*Attribute
	address *Attribute
	dependencies
}

// A request is counted under the digest of its key parts, each encoded as a tag, a
// length and a value. The encoding is injective, and leaves the process only as a
// meter's name. It is part of the stored format and must not change.
const (
	tagValue     = 'v'
	tagAddress   = 'a' // the client address, substituted for an absent value
	tagPreflight = 'p'
	digestBytes  = 16
)

var errNoAddress = &RequestError{http.StatusBadRequest, "the request has neither a limit's key nor a client address"}

func (k *KeyExtractor) String() string {
	if len(k.parts) == 0 {
		return "global"
	}
	return joinFormatted(k.parts, " and ", func(a *Attribute) string { return a.name })
}

// computeKeyDigest returns the digest that the request is counted under.
func (e *Evaluation) computeKeyDigest(k *KeyExtractor) (string, error) {
	entry := &e.cache[e.policy.attributeCount+k.id]
	if entry.cached && !k.variesByLimit {
		return entry.text, nil
	}
	digestInput, err := e.encodeKeyParts(k)
	if err != nil {
		return "", err
	}
	start := len(e.textBuffer)
	e.textBuffer = appendDigest(e.textBuffer, digestInput)
	e.cacheValue(e.policy.attributeCount+k.id, e.getBufferedText(start), nil)
	return entry.text, nil
}

// encodeKeyParts returns the input of k's digest, which is valid until the next call.
func (e *Evaluation) encodeKeyParts(k *KeyExtractor) ([]byte, error) {
	digestInput := e.digestInput[:0]
	// A CORS preflight has no credentials and is sent automatically by the browser, so
	// it uses a separate counter instead of the client's.
	if len(k.parts) > 0 && e.isPreflight {
		digestInput = append(digestInput, tagPreflight)
	}
	for _, part := range k.parts {
		tag := byte(tagValue)
		value, err := e.readAttribute(part)
		if err != nil {
			return nil, err
		}
		if value == "" {
			if value, _ = e.readAttribute(k.address); value == "" {
				return nil, errNoAddress
			}
			tag = tagAddress
		}
		digestInput = appendPart(digestInput, tag, value)
	}
	e.digestInput = digestInput
	return digestInput, nil
}

func appendPart(dst []byte, tag byte, value string) []byte {
	return append(binary.AppendUvarint(append(dst, tag), uint64(len(value))), value...)
}

func appendDigest(dst, digestInput []byte) []byte {
	sum := sha256.Sum256(digestInput)
	return base64.RawURLEncoding.AppendEncode(dst, sum[:digestBytes])
}
