package redisstore

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/weir/weir/store"
)

const (
	// receiptWindow is the time after a call is sent within which Redis accepts it, and
	// within which an absent receipt proves that it was not applied.
	receiptWindow = 5 * time.Minute
	// receiptTTL covers the window even if the estimate of Redis's time is off by
	// receiptWindow.
	receiptTTL = 2 * receiptWindow
	// maxReceiptSlots bounds the receipt keys of one batcher: maxInFlight calls in flight,
	// and as many that are unresolved.
	maxReceiptSlots = 2 * maxInFlight
	nodeIDLength    = 16
)

var errCallExpired = wrapNotApplied(errors.New("the call reached Redis too late to be applied"))

// requiresReceipt reports whether the limiter must determine the outcome of c even if the
// reply is lost. For other checks, assuming the wrong outcome miscounts only one request's
// units.
func requiresReceipt(c *store.Check) bool {
	return c.Mode == store.Reserve || c.Mode > store.Peek || (c.Rule.Leased || c.Rule.Meter != nil) && c.Mode != store.Peek
}

// A receipt identifies the Redis key in which a call stores its reply, so that its
// outcome can be read after the connection is lost. Its slot, and so its key, is reused
// only when that outcome is no longer pending.
type receipt struct {
	store    *Store
	key      string
	tag      uint8
	slot     int
	sequence int64
	created  time.Time
	sentAt   atomic.Int64 // the result of Store.estimateRedisTime
	// isResumed is set for another process's receipt, which has no slot in this one.
	isResumed bool
}

// receiptFormat is part of the state file's format.
const receiptFormat = "%q %d %d %d %d" // key, tag, sequence, sentAt, created in Unix ms

func (r *receipt) encode() string {
	return fmt.Sprintf(receiptFormat, r.key, r.tag, r.sequence, r.sentAt.Load(), r.created.UnixMilli())
}

// decodeReceipt returns the receipt that text encodes, or nil if text is malformed.
func (s *Store) decodeReceipt(text string) *receipt {
	var sentAt, created int64
	r := &receipt{store: s, isResumed: true}
	if _, err := fmt.Sscanf(text, receiptFormat, &r.key, &r.tag, &r.sequence, &sentAt, &created); err != nil || r.tag >= tagCount {
		return nil
	}
	r.created = time.UnixMilli(created)
	r.sentAt.Store(sentAt)
	return r
}

// receiptSlots allocates the receipts of one batcher, under its mutex.
type receiptSlots struct {
	usedBits     uint64
	lastSequence int64
}

// acquireReceipt returns a receipt in the lowest free slot, or nil if none is free.
func (b *batcher) acquireReceipt() *receipt {
	slots := &b.receiptSlots
	slot := bits.TrailingZeros64(^slots.usedBits)
	if slot >= maxReceiptSlots {
		return nil
	}
	slots.usedBits |= 1 << slot
	slots.lastSequence++
	return b.store.newReceipt(b.tag, slot, slots.lastSequence)
}

func (b *batcher) releaseReceipt(r *receipt) { b.receiptSlots.usedBits &^= 1 << r.slot }

// newReceipt returns the receipt with the key <prefix>:1:{<tag>}receipt:<node ID>:<slot>.
func (s *Store) newReceipt(tag uint8, slot int, sequence int64) *receipt {
	key := string(appendTag(nil, s.opts.Prefix, tag)) + "receipt:" + s.nodeID + ":" + strconv.Itoa(slot)
	r := &receipt{store: s, key: key, tag: tag, slot: slot, sequence: sequence, created: time.Now()}
	r.sentAt.Store(s.estimateRedisTime())
	return r
}

// estimateRedisTime returns Redis's time in Unix milliseconds, or 0 if scripts must not read it.
func (s *Store) estimateRedisTime() int64 {
	if s.opts.Clock != nil {
		return 0
	}
	return time.Now().UnixMilli() + s.redisClockOffset.Load()
}

// runDecideScript runs decide.lua, and stores its reply in r.
func (r *receipt) runDecideScript(ctx context.Context, client *client, features featureSet, keys, args []string) ([]byte, error) {
	reply, redisTime, err := r.runScript(ctx, client, features, keys, args)
	if redisTime != 0 { // the clocks differ by more than receiptWindow, and nothing was applied
		r.store.redisClockOffset.Store(redisTime - time.Now().UnixMilli())
		r.sentAt.Store(redisTime)
		reply, _, err = r.runScript(ctx, client, features, keys, args)
	}
	if err == nil && reply == nil {
		err = errCallExpired
	}
	return reply, err
}

// queryOutcome returns the outcome of r's call and, if it was applied, its reply. After
// OutcomeNotApplied, Redis rejects the call.
func (r *receipt) queryOutcome(ctx context.Context, client *client) (store.Outcome, []byte, error) {
	reply, redisTime, err := r.runScript(ctx, client, 0, nil, nil)
	switch {
	case err != nil:
		return store.OutcomePending, nil, err
	case reply != nil:
		return store.OutcomeApplied, reply, nil
	case redisTime != 0, r.sentAt.Load() == 0 && time.Since(r.created) > receiptWindow:
		return store.OutcomeUnknown, nil, nil
	}
	return store.OutcomeNotApplied, nil, nil
}

// runScript runs receipt.lua, and returns its result, which is a string or an integer.
func (r *receipt) runScript(ctx context.Context, client *client, features featureSet, keys, args []string) (reply []byte, redisTime int64, err error) {
	arg := string(appendNumbers(nil, r.sequence, r.sentAt.Load()))
	message, err := client.runVariant(ctx, features|receiptFeature, r.tag, append(slices.Clip(keys), r.key), append(slices.Clip(args), arg)).ToMessage()
	switch {
	case err != nil:
	case message.IsInt64():
		redisTime, err = message.ToInt64()
	default:
		reply, err = message.AsBytes()
	}
	return reply, redisTime, err
}
