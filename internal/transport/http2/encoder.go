package http2

import (
	"bytes"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/net/http2/hpack"

	"github.com/weir/weir/internal/transport/httpheader"
)

const (
	cacheSetCount = 31
	cacheWays     = 3
	// maxCachedFieldSize bounds the name and value of a cachedField.
	maxCachedFieldSize = 512
)

// A headerEncoder encodes header and trailer sections without HPACK's dynamic table, as nginx
// does. A field's encoding is then the same on every connection, and can be cached. A table
// for each connection missed the CPU cache, and cost a tenth of a request's time.
type headerEncoder struct {
	hpack  *hpack.Encoder // writes to block
	block  bytes.Buffer
	status cachedField
	fields [cacheSetCount]cacheSet // indexed by a hash of the name
}

type cacheSet struct {
	entries      [cacheWays]cachedField
	lastInserted int
}

type cachedField struct {
	name, lowerName string
	value, encoded  []byte
}

var encoderPool = sync.Pool{New: func() any {
	e := new(headerEncoder)
	e.hpack = hpack.NewEncoder(&e.block)
	e.disableTable()
	_ = e.hpack.WriteField(hpack.HeaderField{}) // flushes the size update
	return e
}}

// disableTable makes the next field start with an update of the table's size to 0.
func (e *headerEncoder) disableTable() { e.hpack.SetMaxDynamicTableSize(0) }

// release returns e to the pool, unless a large section has grown its buffers.
func (e *headerEncoder) release() {
	if e.block.Cap() <= maxFrameSize {
		encoderPool.Put(e)
	}
}

// encodeSection returns a block that is valid until release. status is 0 for trailers. A
// connection's first block declares an empty table, which is valid for any table size that
// the client sets.
func (e *headerEncoder) encodeSection(status int, fields httpheader.List, isFirstBlock bool) []byte {
	e.block.Reset()
	switch {
	case isFirstBlock:
		e.disableTable()
		_ = e.hpack.WriteField(hpack.HeaderField{Name: ":status", Value: formatStatus(status)})
	case status != 0:
		e.encodeField(&e.status, ":status", formatStatus(status))
	}
	for _, f := range fields {
		e.encodeField(e.findCacheEntry(f.Name), f.Name, f.Value)
	}
	return e.block.Bytes()
}

// findCacheEntry returns the entry for name, or else the one to replace. That is the least
// recently inserted of cacheWays entries, so a few names with one hash do not evict each other.
func (e *headerEncoder) findCacheEntry(name string) *cachedField {
	hash := len(name)
	for _, letter := range []byte(name[max(len(name)-3, 0):]) { // names often share a prefix
		hash = 5*hash + int(letter)
	}
	set := &e.fields[hash%len(e.fields)]
	for i := range set.entries {
		if set.entries[i].name == name {
			return &set.entries[i]
		}
	}
	set.lastInserted = (set.lastInserted + 1) % cacheWays
	return &set.entries[set.lastInserted]
}

func (e *headerEncoder) encodeField(cached *cachedField, name, value string) {
	switch {
	case len(name)+len(value) > maxCachedFieldSize:
		_ = e.hpack.WriteField(hpack.HeaderField{Name: strings.ToLower(name), Value: value})
		return
	case name != cached.name:
		cached.name = strings.Clone(name)
		cached.lowerName = strings.ToLower(cached.name)
	case value == string(cached.value) && len(cached.encoded) > 0:
		e.block.Write(cached.encoded)
		return
	}
	start := e.block.Len()
	_ = e.hpack.WriteField(hpack.HeaderField{Name: cached.lowerName, Value: value})
	cached.value, cached.encoded = append(cached.value[:0], value...), append(cached.encoded[:0], e.block.Bytes()[start:]...)
}

func formatStatus(status int) string {
	switch status { // constants avoid an allocation for the most common statuses
	case 200:
		return "200"
	case 429:
		return "429"
	}
	return strconv.Itoa(status)
}
