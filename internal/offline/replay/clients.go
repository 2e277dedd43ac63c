package replay

import (
	"cmp"
	"encoding/base64"
	"encoding/binary"
	"maps"
	"math"
	"slices"
)

// refusedClients counts the distinct keys that a limit refused and finds the topN by
// refusal count. Any key can recur, so each has a small, pointer-free record. Only the
// candidates for the top list store a display name.
type refusedClients struct {
	topN, clientCount int
	refusalCount      int64
	// shards is indexed by the first byte of a clientID and keyed by the other eight. A
	// uint64 key uses the map's fast path, and takes 4 bytes less per slot than a clientID.
	// Measured memory is 20 to 38 bytes per client, for 100,000 to 1,000,000 clients.
	shards []map[uint64]clientRecord
	// A key's count increases only in addRefusal, where its name is available. An
	// evicted candidate is therefore reinserted once its count exceeds threshold.
	candidates map[clientID]*topCandidate
	threshold  int64
}

// A clientID is the first 72 bits of a key's digest.
type clientID [9]byte

func decodeClientID(digest string) (id clientID) {
	_, _ = base64.RawURLEncoding.Decode(id[:], []byte(digest[:len(id)/3*4]))
	return id
}

type topCandidate struct {
	Client
	// lastSequence is the sequence number of the last refusal. It breaks ties.
	lastSequence int64
}

// addRefusal counts a refusal of id at timeMicros. It calls formatName only if the
// client becomes a candidate.
func (c *refusedClients) addRefusal(id clientID, timeMicros int64, formatName func() string) {
	if c.shards == nil {
		c.shards, c.candidates = make([]map[uint64]clientRecord, 1<<8), make(map[clientID]*topCandidate)
	}
	if c.shards[id[0]] == nil {
		c.shards[id[0]] = make(map[uint64]clientRecord)
	}
	shard, key := c.shards[id[0]], binary.LittleEndian.Uint64(id[1:])
	record := shard[key]
	if record.refusedCount == 0 {
		record.firstSecond = uint32(min(timeMicros/microsPerSecond, math.MaxUint32))
		c.clientCount++
	}
	record.refusedCount = min(record.refusedCount, math.MaxUint32-1) + 1
	shard[key] = record
	if c.refusalCount++; c.topN == 0 || int64(record.refusedCount) <= min(c.threshold, math.MaxUint32-1) {
		return
	}
	candidate := c.candidates[id]
	if candidate == nil {
		candidate = &topCandidate{Client: Client{Client: formatName(), RefusedCount: int64(record.refusedCount) - 1, FirstRefusalTime: convertMicrosToTime(int64(record.firstSecond) * microsPerSecond)}}
		c.candidates[id] = candidate
	}
	candidate.RefusedCount, candidate.LastRefusalTime, candidate.lastSequence = candidate.RefusedCount+1, convertMicrosToTime(timeMicros-timeMicros%microsPerSecond), c.refusalCount
	if len(c.candidates) > 2*c.topN {
		cutoff := c.sortCandidates()[c.topN-1]
		maps.DeleteFunc(c.candidates, func(_ clientID, candidate *topCandidate) bool { return compareCandidates(candidate, cutoff) > 0 })
		c.threshold = cutoff.RefusedCount
	}
}

func (c *refusedClients) sortCandidates() []*topCandidate {
	return slices.SortedFunc(maps.Values(c.candidates), compareCandidates)
}

// listTopClients returns up to topN clients in descending order of refusals. In a tie,
// the client that reached the count first ranks higher.
func (c *refusedClients) listTopClients() (clients []Client) {
	for _, candidate := range c.sortCandidates()[:min(len(c.candidates), c.topN)] {
		clients = append(clients, candidate.Client)
	}
	return clients
}

func compareCandidates(a, b *topCandidate) int {
	return cmp.Or(cmp.Compare(b.RefusedCount, a.RefusedCount), cmp.Compare(a.lastSequence, b.lastSequence))
}

type clientRecord struct {
	firstSecond  uint32 // Unix time of the first refusal
	refusedCount uint32 // saturates at MaxUint32, unlike topCandidate.RefusedCount
}
