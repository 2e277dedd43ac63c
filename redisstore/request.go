package redisstore

import (
	"bytes"
	"context"
	"encoding/binary"
	"math"
	"slices"
	"sync"

	"github.com/redis/rueidis"

	"github.com/weir/weir/store"
)

const keyFilterBits = 4096

// A request is the encoded input of one script call. Requests are pooled.
type request struct {
	keys     []batchKey
	records  []byte // the encoded checks of all groups
	features featureSet
	// minimaCounters holds the indexes in keys of the counters whose minima keys are sent.
	minimaCounters []int
	// meterIndexes and meterLabels have an element for each meter that may be written.
	meterIndexes []counter
	meterLabels  []byte

	buffer   []byte   // the key names, followed by the script argument
	keyNames []string // substrings of buffer

	// keyFilter is a Bloom filter of keys, which spares most keys the linear search.
	keyFilter [keyFilterBits / 64]uint64
}

type batchKey struct {
	counter
	lastGroup int  // 1 + the index of the last group whose first check has this key, or 0
	hasMinima bool // whether it is in minimaCounters
	hasLabel  bool // whether it is in meterLabels
}

var requestPool = sync.Pool{New: func() any { return new(request) }}

func (r *request) returnToPool() {
	clear(r.keyFilter[:])
	r.keys, r.records, r.minimaCounters, r.features = r.keys[:0], r.records[:0], r.minimaCounters[:0], 0
	r.meterIndexes, r.meterLabels = r.meterIndexes[:0], r.meterLabels[:0]
	requestPool.Put(r)
}

// appendGroup encodes the checks of one decision.
func (r *request) appendGroup(checks []store.Check, counters []counter, now int64) checkGroup {
	group := checkGroup{keyIndex: r.getOrAddKey(counters[0]), start: len(r.records), checkCount: len(checks), decisionCount: 1}
	for i, key := 0, group.keyIndex; i < len(checks); i++ {
		keyIndex, nextKeyDelta := key, noNextKey
		if i+1 < len(checks) {
			nextKeyDelta = r.getOrAddKey(counters[i+1]) - key
			key += nextKeyDelta
			r.features |= multipleChecksFeature
		}
		c := &checks[i]
		refund, cost := c.Amounts()
		params := c.Rule.ParamsAt(now)
		if r.features |= 1 << params.Kind; !c.Mode.CanRefuse() {
			r.features |= otherModesFeature
		}
		if params.Kind == store.TokenBucket && (c.Rule.Refundable || refund > 0) {
			if r.features |= minimaFeature; c.Rule.Refundable && !r.keys[keyIndex].hasMinima {
				r.keys[keyIndex].hasMinima, r.minimaCounters = true, append(r.minimaCounters, keyIndex)
			}
		}
		rate := params.Rate
		if writesMeter(c) {
			r.addMeterLabel(c, keyIndex)
			rate = -(c.Rule.Meter.Quota + quotaCodeOffset)
		}
		r.records = append(appendUint16s(r.records, nextKeyDelta), byte(c.Mode), byte(params.Kind))
		r.records = appendNumbers(r.records, cost, params.Capacity, params.Period, rate, params.Resolution, params.WindowOffset, params.MaxDelay)
		if c.Mode == store.Force || c.Mode == store.Renew {
			r.records = appendNumbers(r.records, refund, c.ChargedAt)
		}
	}
	group.end = len(r.records)
	return group
}

// omitMinimaKeys leaves only counters in the request. During a slot migration, Redis
// rejects a script with several keys if one is absent. The script detects later that the
// minima key is stale.
func (r *request) omitMinimaKeys() { r.minimaCounters = r.minimaCounters[:0] }

// shareRecords reports whether the records of newest equal those of other. If so, it
// removes the duplicate and points newest at the records of other.
func (r *request) shareRecords(newest, other *checkGroup) bool {
	if !bytes.Equal(r.records[newest.start:], r.records[other.start:other.end]) {
		return false
	}
	r.records, newest.start, newest.end = r.records[:newest.start], other.start, other.end
	return true
}

// getOrAddKey returns the index of c in r.keys, and appends c if it is absent.
func (r *request) getOrAddKey(c counter) int {
	word, bits := &r.keyFilter[c.digest.hi%uint64(len(r.keyFilter))], uint64(1)<<(c.digest.lo%64)|1<<(c.digest.lo>>6%64)
	if *word&bits == bits {
		if index := slices.IndexFunc(r.keys, func(k batchKey) bool { return k.counter == c }); index >= 0 {
			return index
		}
	}
	*word |= bits
	r.keys = append(r.keys, batchKey{counter: c})
	return len(r.keys) - 1
}

// runScript runs decide.lua and returns its reply. A now of 0 selects Redis's clock.
// The request must not be used afterwards.
func (r *request) runScript(ctx context.Context, client *client, receipt *receipt, groups []checkGroup, prefix string, now int64) (reply []byte, err error) {
	// Strings that alias buffer remain valid when append reallocates it.
	buffer, keyNames := r.buffer[:0], r.keyNames[:0]
	sliceAppended := func(extended []byte) (added string) {
		added, buffer = rueidis.BinaryString(extended[len(buffer):]), extended
		return added
	}
	for i := range r.keys {
		keyNames = append(keyNames, sliceAppended(r.keys[i].appendKey(buffer, prefix)))
	}
	for _, index := range r.meterIndexes {
		keyNames = append(keyNames, sliceAppended(index.appendMeterIndexKey(buffer, prefix)))
	}
	for _, i := range r.minimaCounters {
		keyNames = append(keyNames, sliceAppended(r.keys[i].appendMinimaKey(buffer, prefix)))
	}
	arguments := append(make([]string, 0, 2), sliceAppended(r.appendRuns(r.appendHeader(buffer, now), groups)))
	if len(r.meterIndexes) > 0 {
		arguments = append(arguments, sliceAppended(append(appendUint16s(buffer, len(r.keys)), r.meterLabels...)))
	}

	if receipt != nil {
		reply, err = receipt.runDecideScript(ctx, client, r.features, keyNames, arguments)
	} else {
		reply, err = client.runVariant(ctx, r.features, r.keys[0].tag, keyNames, arguments).AsBytes()
	}
	if err == nil { // after an error, the client may still be reading buffer
		r.buffer, r.keyNames = buffer, keyNames
		r.returnToPool()
	}
	return reply, err
}

func (r *request) appendHeader(dst []byte, now int64) []byte {
	dst = appendUint16s(appendNumbers(dst, now), len(r.minimaCounters))
	for _, i := range r.minimaCounters {
		dst = appendUint16s(dst, i+1)
	}
	return dst
}

// appendRuns run-length encodes consecutive groups that differ only in their keys, so
// that the script decodes their checks once.
func (r *request) appendRuns(dst []byte, groups []checkGroup) []byte {
	for len(groups) > 0 {
		first, runLength := &groups[0], 1
		for runLength < len(groups) && groups[runLength].start == first.start && groups[runLength].decisionCount == first.decisionCount && groups[runLength].keyIndex == first.keyIndex+runLength*first.checkCount {
			runLength++
		}
		dst = appendUint16s(dst, first.decisionCount, first.keyIndex+1, groups[runLength-1].keyIndex+1, first.checkCount)
		dst, groups = append(dst, r.records[first.start:first.end]...), groups[runLength:]
	}
	return dst
}

func appendUint16s(dst []byte, values ...int) []byte {
	for _, n := range values {
		dst = binary.LittleEndian.AppendUint16(dst, uint16(n))
	}
	return dst
}

func appendNumbers(dst []byte, numbers ...int64) []byte {
	for _, n := range numbers {
		dst = binary.LittleEndian.AppendUint64(dst, math.Float64bits(float64(n)))
	}
	return dst
}
