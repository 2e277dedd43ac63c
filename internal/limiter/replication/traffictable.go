package replication

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"iter"
	"math"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/control/kvstore"
)

// This file exchanges the nodes' traffic. Every node reads every other node's records, so
// only an empty heartbeat is written often.

// These constants are part of the stored format. A record's name is a node ID and a
// suffix. Its value is a list of big-endian 64-bit entries: a limitID, and then the top
// countBits of a request count as a float32.
const (
	trafficTableName = "traffic"
	heartbeatSuffix  = "alive"  // no entries
	limitsSuffix     = "limits" // the limits that the node has joined, with counts of 0
	countsSuffix     = "counts" // the limits that have recent traffic
	countBits        = 16
	entrySize        = 8
)

const (
	heartbeatInterval = time.Second
	heartbeatTTL      = 10 * time.Second
	// maxMissedPolls is the number of successful reads without a heartbeat after which a
	// node is no longer live. Counting reads rather than time preserves liveness during an
	// outage.
	maxMissedPolls = 14
	// reportTTL is the TTL of the limits and counts records. An unchanged record is
	// rewritten after reportTTL/2.
	reportTTL = 20 * time.Minute
	// maxCountsBytesPerSecond bounds the rate at which counts records are read, summed over
	// all nodes.
	maxCountsBytesPerSecond = 500_000
)

// A nodeReport holds one node's records from the table.
type nodeReport struct {
	limits, counts []byte
	// remainingPolls is positive while the node is live.
	remainingPolls int
	updatedAt      time.Time
}

// A publishedRecord is the last value that this node wrote under one suffix.
type publishedRecord struct {
	value     []byte
	writtenAt time.Time
}

// A trafficTable is this node's copy of the table. It is not safe for concurrent use.
type trafficTable struct {
	kv        kvstore.Store
	reader    *kvstore.Reader
	nodeID    string
	revision  int64
	published map[string]publishedRecord // by suffix
	nodes     map[string]*nodeReport     // by node ID, including this node's
	// peerCount is the number of other live nodes at the last read. Any goroutine may load it.
	peerCount atomic.Int64
}

func newTrafficTable(kv kvstore.Store) *trafficTable {
	return &trafficTable{
		kv: kv, reader: kvstore.NewReader(kv, trafficTableName), nodeID: rand.Text()[:12],
		published: make(map[string]publishedRecord), nodes: make(map[string]*nodeReport),
	}
}

func encodeEntries(entries []uint64) []byte {
	slices.Sort(entries) // so that equal lists have equal encodings
	value, _ := binary.Append(nil, binary.BigEndian, entries)
	return value
}

// decodeEntries yields each limit in value with its count, which is finite and >= 0.
func decodeEntries(value []byte) iter.Seq2[limitID, float64] {
	return func(yield func(limitID, float64) bool) {
		for ; len(value) >= entrySize; value = value[entrySize:] {
			entry := binary.BigEndian.Uint64(value)
			count := float64(math.Float32frombits(uint32(entry) << countBits))
			if count >= 0 && count <= math.MaxFloat32 && !yield(limitID(entry>>countBits), count) {
				return
			}
		}
	}
}

// publishRecords writes those of this node's records that are due.
func (t *trafficTable) publishRecords(ctx context.Context, limits map[string]*sharedLimit) error {
	var joined, active []uint64
	for _, limit := range limits {
		entry := uint64(limit.id) << countBits
		joined = append(joined, entry)
		if count := limit.countRecentRequests(); count > 0 {
			active = append(active, entry|uint64(math.Float32bits(float32(count))>>countBits))
		}
	}
	counts, nodeCount := encodeEntries(active), time.Duration(t.peerCount.Load()+1)
	countsInterval := time.Second / maxCountsBytesPerSecond * nodeCount * nodeCount * time.Duration(len(counts))
	for _, r := range []struct {
		suffix string
		value  []byte
		// The record is rewritten after changeInterval if value has changed, and after
		// refreshInterval in any case.
		changeInterval, refreshInterval, ttl time.Duration
	}{
		{limitsSuffix, encodeEntries(joined), 0, reportTTL / 2, reportTTL},
		{countsSuffix, counts, countsInterval, reportTTL / 2, reportTTL},
		{heartbeatSuffix, nil, 0, heartbeatInterval - pollInterval/2, heartbeatTTL},
	} {
		now, last := time.Now(), t.published[r.suffix]
		if age := now.Sub(last.writtenAt); age < r.refreshInterval && (age < r.changeInterval || bytes.Equal(last.value, r.value)) {
			continue
		}
		t.revision++
		record := kvstore.Record{Name: t.nodeID + " " + r.suffix, Revision: t.revision, ExpiresAt: now.Add(r.ttl), Value: r.value}
		if _, err := t.kv.Put(ctx, trafficTableName, record); err != nil {
			return err
		}
		t.published[r.suffix] = publishedRecord{r.value, now}
	}
	return nil
}

// readChanges updates the nodes' reports and liveness.
func (t *trafficTable) readChanges(ctx context.Context) error {
	changes, isWholeTable, err := t.reader.ReadChanges(ctx)
	if err != nil {
		return err
	}
	for suffix := range t.published {
		if _, exists := changes[t.nodeID+" "+suffix]; isWholeTable && !exists {
			delete(t.published, suffix) // the store lost the record, so publishRecords must rewrite it
		}
	}
	now := time.Now()
	for id, node := range t.nodes {
		if node.remainingPolls--; node.remainingPolls <= 0 && now.Sub(node.updatedAt) > reportTTL {
			delete(t.nodes, id)
		}
	}
	for name, record := range changes {
		id, suffix, _ := strings.Cut(name, " ")
		node := t.nodes[id]
		if node == nil {
			node = new(nodeReport)
			t.nodes[id] = node
		}
		switch node.updatedAt = now; suffix {
		case heartbeatSuffix:
			node.remainingPolls = maxMissedPolls
		case limitsSuffix:
			node.limits = record.Value
		case countsSuffix:
			node.counts = record.Value
		}
	}
	return nil
}

// limitTraffic is the recent traffic of one limit on the live nodes that have joined it.
type limitTraffic struct {
	nodeCount                int
	ownRequests, allRequests float64
}

// sumTraffic returns the traffic of each of limits. It takes this node's counts from the
// table too, so that all nodes divide the same totals.
func (t *trafficTable) sumTraffic(limits map[string]*sharedLimit) map[limitID]*limitTraffic {
	totals, peerCount := make(map[limitID]*limitTraffic, len(limits)), int64(0)
	for _, limit := range limits {
		totals[limit.id] = &limitTraffic{nodeCount: 1}
	}
	for nodeID, node := range t.nodes {
		isPeer := nodeID != t.nodeID
		if isPeer && node.remainingPolls <= 0 {
			continue
		}
		for id, count := range decodeEntries(node.counts) {
			if total := totals[id]; total != nil {
				if total.allRequests += count; !isPeer {
					total.ownRequests += count
				}
			}
		}
		if isPeer {
			peerCount++
			for id := range decodeEntries(node.limits) {
				if total := totals[id]; total != nil {
					total.nodeCount++
				}
			}
		}
	}
	t.peerCount.Store(peerCount)
	return totals
}
