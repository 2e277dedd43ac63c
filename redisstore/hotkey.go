package redisstore

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"sync/atomic"

	"github.com/weir/weir/store"
)

// hotKeyThreshold is the number of coalesced decisions at which their key is cached.
const hotKeyThreshold = 16

// A hotKeyCache caches the hash of the most recent hot key. Coalesced decisions share
// the cost of the script, so hashing would be an eighth of the cost of each.
type hotKeyCache struct{ last atomic.Pointer[hashedKey] }

type hashedKey struct {
	key  string
	hash keyHash
}

func (h *hotKeyCache) getHash(key string) keyHash {
	if last := h.last.Load(); last != nil && last.key == key {
		return last.hash
	}
	return hashKey(key)
}

// appendCounters appends the counter of each check to dst.
func (h *hotKeyCache) appendCounters(dst []counter, checks []store.Check) ([]counter, error) {
	var hash keyHash
	for i := range checks {
		switch c := &checks[i]; {
		case c.Rule.KeyIsDigest && len(c.Key) != sha256.Size:
			return nil, fmt.Errorf("the Key of check %d has %d bytes; must have %d, since Rule.KeyIsDigest is set", i, len(c.Key), sha256.Size)
		case c.Rule.KeyIsDigest:
			hash = newKeyHash([sha256.Size]byte([]byte(c.Key)))
		case i == 0 || c.CounterKey() != checks[i-1].CounterKey() || checks[i-1].Rule.KeyIsDigest:
			hash = h.getHash(c.CounterKey())
		}
		dst = append(dst, hash.getCounter(checks[i].Rule))
	}
	return dst, nil
}

func (h *hotKeyCache) setKey(key string) {
	if last := h.last.Load(); last == nil || last.key != key {
		h.last.Store(&hashedKey{strings.Clone(key), hashKey(key)})
	}
}
