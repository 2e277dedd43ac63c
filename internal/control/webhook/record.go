package webhook

import (
	"context"
	"slices"
	"time"

	"github.com/weir/weir/internal/limiter/metering"
	"github.com/weir/weir/store"
)

// This file converts queued readings to messages in the outbox.

const (
	// maxReadingsPerPoll and maxChecksPerCall bound the load on the store.
	maxReadingsPerPoll = 2048
	maxChecksPerCall   = 128
	// writeBackTimeout is how long stale readings wait for the write-back buffer to empty.
	writeBackTimeout = 10 * time.Second
)

// recordReadings records up to maxReadingsPerPoll readings, and returns their number. After
// an error, the rest stay in the queue.
func (n *Notifier) recordReadings(ctx context.Context) (recordedCount int) {
	readings := n.queue.takeReadings(maxReadingsPerPoll, !n.isAwaitingWriteBack())
	for chunk := range slices.Chunk(readings, maxChecksPerCall) {
		if err := n.recordChunk(ctx, chunk); err != nil {
			if n.queue.returnReadings(readings[recordedCount:]); ctx.Err() == nil {
				n.opts.Log.Warn("cannot write to the webhook outbox; the write is retried", "error", err.Error())
			}
			break
		}
		recordedCount += len(chunk)
	}
	return recordedCount
}

// isAwaitingWriteBack reports whether a total that is read now may lack a charge of this
// node whose call is incomplete. A read flushes a counter's other buffered charges.
func (n *Notifier) isAwaitingWriteBack() bool {
	if remote := n.opts.Engine.Limiter().Distributed(); remote == nil || remote.Stats().Pending == 0 {
		n.writeBackStart = time.Time{}
		return false
	}
	if n.writeBackStart.IsZero() {
		n.writeBackStart = time.Now()
	}
	return time.Since(n.writeBackStart) < writeBackTimeout
}

func (n *Notifier) recordChunk(ctx context.Context, readings []Reading) error {
	if err := n.refreshReadings(ctx, readings); err != nil {
		return err
	}
	var (
		messages []message
		markers  []store.Check
		now      = n.opts.Engine.Limiter().Now()
	)
	for i := range readings {
		r := &readings[i]
		if notify := n.findNotify(r.Meter.Limit); notify != nil {
			for _, share := range notify.ListReachedShares(r.Used, r.Meter.Quota) {
				m := newMessage(r, share)
				messages, markers = append(messages, m), append(markers, m.newMarkerCheck(store.Peek, now))
			}
		}
	}
	if err := n.readCounters(ctx, markers); err != nil {
		return err
	}
	for i, m := range messages {
		if _, isPending := n.outbox[m.id]; isPending || markers[i].Usage.Used > 0 {
			continue
		}
		// The first revision replaces no record, so concurrent nodes write one message.
		if _, err := n.opts.KV.Put(ctx, OutboxTable, m.toRecord()); err != nil {
			return err
		}
	}
	return nil
}

// refreshReadings reads the totals of the stale readings from the store.
func (n *Notifier) refreshReadings(ctx context.Context, readings []Reading) error {
	var (
		staleReadings []*Reading
		checks        []store.Check
	)
	for i := range readings {
		if r := &readings[i]; r.IsStale {
			staleReadings, checks = append(staleReadings, r), append(checks, store.Check{Rule: metering.NewRule(r.Meter), Key: string(r.Key), Mode: store.Peek})
		}
	}
	if err := n.readCounters(ctx, checks); err != nil {
		return err
	}
	for i, r := range staleReadings {
		r.Used, r.IsStale = max(r.Used, checks[i].Usage.Used), false
	}
	return nil
}

// readCounters sets the results of checks, whose Mode is store.Peek. It returns an error
// instead of a result from the fallback.
func (n *Notifier) readCounters(ctx context.Context, checks []store.Check) error {
	for chunk := range slices.Chunk(checks, maxChecksPerCall) {
		if decision, err := n.opts.Engine.Limiter().Decide(ctx, chunk); err != nil {
			return err
		} else if decision.Degraded {
			return store.ErrUnavailable
		}
	}
	return nil
}
