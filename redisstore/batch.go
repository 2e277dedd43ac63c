package redisstore

import (
	"context"
	"encoding/binary"
	"errors"
	"math"

	"github.com/weir/weir/internal/limiter/algorithm"
	"github.com/weir/weir/store"
)

const (
	// A batch of maxWeight blocks Redis for about 1 ms. A check has weight 1, or
	// logWeight if it is on a sliding log or a refundable bucket, which take several commands.
	maxWeight = 384
	logWeight = 3
)

// A batch holds the decisions of one script call. Callers add to it under the
// batcher's mutex, and read their results after done is closed.
type batch struct {
	request     *request
	groups      []checkGroup
	weight      int
	callerCount int
	// singleKey restricts the batch to one key, which Redis serves during a slot migration.
	singleKey bool
	// lastSingle identifies the last group, if that is one check that can be coalesced.
	lastSingle coalesceKey
	// needsReceipt is set if any check satisfies requiresReceipt. receipt is set when the
	// batch is sent.
	needsReceipt bool
	receipt      *receipt

	done         chan struct{}
	err          error
	now          int64 // the local time, until the reply replaces it with the script's
	corruptCount int
	reply        []byte
}

// A checkGroup is the checks of one or more identical decisions. Adjacent groups that
// differ only in their keys share their encoded records.
type checkGroup struct {
	keyIndex                  int // index in request.keys of the first check
	start, end                int // byte range in request.records
	checkCount, decisionCount int
	resultOffset              int // byte offset in batch.reply
}

// A coalesceKey is equal for single-check decisions that are identical.
type coalesceKey struct {
	counter counter
	rule    *store.Rule
	cost    int64
	mode    store.Mode
}

// A resultIndex locates a decision in a batch: its group, and its position in the group.
type resultIndex struct{ group, position int }

func newBatch(sizeHint int, now int64) *batch {
	return &batch{request: requestPool.Get().(*request), groups: make([]checkGroup, 0, sizeHint), now: now, done: make(chan struct{})}
}

// addDecision appends a decision, or coalesces it with an identical one.
func (b *batch) addDecision(checks []store.Check, counters []counter) resultIndex {
	b.callerCount++
	single := coalesceKey{counters[0], checks[0].Rule, checks[0].Cost, checks[0].Mode}
	if len(checks) == 1 && single == b.lastSingle { // fast path for a hot key: no encoding
		return b.coalesceDecision(len(b.groups) - 1)
	}
	weight, canCoalesce := 0, true
	for i := range checks {
		b.needsReceipt = b.needsReceipt || requiresReceipt(&checks[i])
		canCoalesce = canCoalesce && checks[i].Mode <= store.Peek
		if weight++; algorithm.UsesHistory(checks[i].Rule) {
			weight += logWeight - 1
		}
	}
	group := b.request.appendGroup(checks, counters, b.now)
	key := &b.request.keys[group.keyIndex]
	if duplicateIndex := key.lastGroup - 1; canCoalesce && duplicateIndex >= 0 && b.request.shareRecords(&group, &b.groups[duplicateIndex]) {
		return b.coalesceDecision(duplicateIndex)
	}
	if len(b.groups) > 0 {
		b.request.shareRecords(&group, &b.groups[len(b.groups)-1])
	}
	b.groups = append(b.groups, group)
	key.lastGroup = len(b.groups)
	b.weight += weight
	if b.lastSingle = single; len(checks) > 1 || !canCoalesce {
		b.lastSingle.rule = nil
	}
	return resultIndex{group: len(b.groups) - 1}
}

func (b *batch) coalesceDecision(groupIndex int) resultIndex {
	b.groups[groupIndex].decisionCount++
	return resultIndex{groupIndex, b.groups[groupIndex].decisionCount - 1}
}

// runScript sends the batch. It must be called at most once.
func (b *batch) runScript(ctx context.Context, client *client, prefix string, now int64) ([]byte, error) {
	if b.singleKey {
		b.request.omitMinimaKeys()
	}
	return b.request.runScript(ctx, client, b.receipt, b.groups, prefix, now)
}

var errMalformedReply = errors.New("the script's reply does not match its request")

// parseReply validates the length of reply and sets the resultOffset of each group.
func (b *batch) parseReply(reply []byte) error {
	offset := replyHeaderSize
	for i := range b.groups {
		group := &b.groups[i]
		group.resultOffset = offset
		for pendingCount := group.decisionCount; pendingCount > 0; {
			if offset+group.getRoundSize() > len(reply) {
				return errMalformedReply
			}
			pendingCount -= group.getRoundDecisionCount(reply[offset:])
			offset += group.getRoundSize()
		}
	}
	if offset != len(reply) {
		return errMalformedReply
	}
	b.reply, b.now, b.corruptCount = reply, decodeNumber(reply), int(binary.LittleEndian.Uint16(reply[8:]))
	return nil
}

// getRoundSize returns the size in bytes of a round: one result per check, shared by
// consecutive decisions of the group.
func (group *checkGroup) getRoundSize() int {
	if group.decisionCount == 1 {
		return group.checkCount * resultSize
	}
	return group.checkCount*resultSize + decisionCountSize
}

// getRoundDecisionCount returns the number of decisions whose result is round.
func (group *checkGroup) getRoundDecisionCount(round []byte) int {
	if group.decisionCount == 1 {
		return 1
	}
	return int(binary.LittleEndian.Uint16(round[group.checkCount*resultSize:]))
}

// readResults sets the CheckResult of each check of the decision at index. It returns
// store.ErrFull if Redis had no memory for a counter that the decision would create.
func (b *batch) readResults(index resultIndex, checks []store.Check) error {
	group := &b.groups[index.group]
	round := b.reply[group.resultOffset:]
	for index.position >= group.getRoundDecisionCount(round) {
		index.position -= group.getRoundDecisionCount(round)
		round = round[group.getRoundSize():]
	}
	if round[0]&flagFull != 0 {
		return store.ErrFull
	}
	laterCount := int64(group.getRoundDecisionCount(round) - 1 - index.position)
	for i := range checks {
		c, result := &checks[i], round[(len(checks)-1-i)*resultSize:]
		c.WithinLimit, c.Charged, c.Degraded, c.Now = result[0]&flagWithinLimit != 0, result[0]&flagCharged != 0, false, b.now
		usage := store.State{At: decodeNumber(result[1:]), Expires: decodeNumber(result[9:]), Used: decodeNumber(result[17:]), Extra: decodeNumber(result[25:])}
		c.Superseded = laterCount > 0
		// The returned state includes the charges of the later coalesced decisions.
		if c.Charged && laterCount > 0 {
			usage.Used -= (laterCount + 1) * c.Cost
			usage = algorithm.ParamsAt(c.Rule, b.now).Charge(usage, c.Cost)
		}
		c.Usage = usage
	}
	return nil
}

func decodeNumber(b []byte) int64 { return int64(math.Float64frombits(binary.LittleEndian.Uint64(b))) }
