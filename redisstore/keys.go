package redisstore

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"unsafe"

	"github.com/weir/weir/store"
)

// Everything in this file is part of the stored format. A key is
//
//	<prefix>:<version>:{<tag>}<digest>
//
// and a refundable bucket has a second key, with minimaSuffix appended.
const (
	formatVersion = "1"
	minimaSuffix  = ":m"
	tagCount      = 64
	tagLength     = 2
)

// hashTags concatenates the hash tags. Tag n hashes to the middle of the nth 64th of
// a Cluster's slots, so nodes with equal slot ranges hold equal numbers of keys.
const hashTags = "mmI49iLY8DJ9BlZ5HbkvJBiVYCzWIOxwnCMWlcOwmN6R9JK7KL91Ilm5HAkUJaiu" +
	"Oik0MI8yLdopNDx1jfIrhFKRikXSygZsLGoSNgms7BBr5bi3iHXpyDO1jEIQheKq"

// A counter identifies the usage of one rule by one client key.
type counter struct {
	digest digest
	// tag depends only on the client key, so all counters of a key are in one slot.
	tag uint8
}

// A digest is the XOR of the SHA-256 of the client key and that of the rule, truncated
// to 128 bits. Redis receives a client key only as a meter's name, and a client cannot construct a
// collision with another client's counter.
type digest struct{ hi, lo uint64 }

// A keyHash is the client key's part of a counter.
type keyHash counter

func hashKey(key string) keyHash {
	return newKeyHash(sha256.Sum256(unsafe.Slice(unsafe.StringData(key), len(key))))
}

func newKeyHash(sum [sha256.Size]byte) keyHash {
	return keyHash{digest{binary.BigEndian.Uint64(sum[:]), binary.BigEndian.Uint64(sum[8:])}, sum[16] % tagCount}
}

func (h keyHash) getCounter(rule *store.Rule) counter {
	id := rule.ID
	return counter{digest{h.digest.hi ^ id[0], h.digest.lo ^ id[1]}, h.tag}
}

// appendKey appends the counter's Redis key, whose length depends only on prefix.
func (c counter) appendKey(dst []byte, prefix string) []byte {
	var sum [16]byte
	return base64.RawURLEncoding.AppendEncode(appendTag(dst, prefix, c.tag), c.digest.appendBytes(sum[:0]))
}

func (d digest) appendBytes(dst []byte) []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(dst, d.hi), d.lo)
}

// appendMinimaKey appends the Redis key of a bucket's usage minima.
func (c counter) appendMinimaKey(dst []byte, prefix string) []byte {
	return append(c.appendKey(dst, prefix), minimaSuffix...)
}

func appendTag(dst []byte, prefix string, tag uint8) []byte {
	dst = append(dst, prefix...)
	dst = append(dst, ":"+formatVersion+":{"...)
	dst = append(dst, hashTags[tagLength*int(tag):][:tagLength]...)
	return append(dst, '}')
}
