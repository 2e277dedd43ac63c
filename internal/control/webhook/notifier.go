// Package webhook sends a Standard Webhooks message when a key's settled usage reaches a
// share of its quota.
//
// Detection is level-triggered. A request only adds its meter's total to a queue in memory.
// In the background, each reached share without a delivery marker is written to the outbox, a
// table that all nodes share. Any node may lease a message from it and attempt the delivery.
//
// A message's ID depends only on its limit, key, period and share. It is delivered once while
// the store and the nodes are healthy, and otherwise at least once. The URL and the secret
// are read from the current policy for each attempt, and are never stored or logged.
package webhook

import (
	"context"
	"log/slog"
	"math"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/control/kvstore"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/store"
)

const (
	// pollInterval is how often the queue is recorded and the outbox is read.
	pollInterval = 250 * time.Millisecond
	// shutdownTimeout is how long a stopping node waits for the attempts in flight.
	shutdownTimeout = 2 * time.Second
)

// Options configure a [Notifier]. Only Transport is optional.
type Options struct {
	Engine *engine.Engine
	KV     kvstore.Store
	// Log must be throttled, since it receives a record for each failed attempt.
	Log       *slog.Logger
	Transport http.RoundTripper
}

// A Notifier is one node's part in detecting thresholds and delivering their messages.
type Notifier struct {
	opts   Options
	client *http.Client
	queue  readingQueue

	// Only Run, and then Flush, access these fields.
	outboxReader *kvstore.Reader
	outbox       map[string]message // the undelivered messages, by ID
	// writeBackStart is when the write-back buffer was first seen to be non-empty, or zero.
	writeBackStart time.Time

	// activeLimits has the name of each limit for which a round of attempts is running.
	activeLimits sync.Map
	rounds       sync.WaitGroup

	pendingCount                               atomic.Int64
	deliveredCount, failureCount, expiredCount atomic.Uint64
}

// New returns a notifier, and makes it the usage observer of opts.Engine.
func New(opts Options) *Notifier {
	n := &Notifier{
		opts: opts, outboxReader: kvstore.NewReader(opts.KV, OutboxTable), outbox: make(map[string]message),
		client: &http.Client{
			Transport: opts.Transport, Timeout: attemptTimeout,
			// A redirect would turn the POST into a GET, whose success would lose the message.
			CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		},
	}
	opts.Engine.SetUsageObserver(&n.queue)
	return n
}

// Run records and delivers messages until ctx is done. It does not call the store unless the
// policy has "notify".
func (n *Notifier) Run(ctx context.Context) {
	attemptCtx, cancelAttempts := context.WithCancel(context.WithoutCancel(ctx))
	defer cancelAttempts()
	for ticks := time.Tick(pollInterval); ; {
		select {
		case <-ctx.Done():
			defer time.AfterFunc(shutdownTimeout, cancelAttempts).Stop()
			n.rounds.Wait()
			return
		case <-ticks:
		}
		if !slices.ContainsFunc(n.opts.Engine.Policy().Limits, func(l *policy.Limit) bool { return l.Notify != nil }) {
			continue
		}
		if n.opts.Engine.Limiter().Degraded() {
			n.writeBackStart = time.Time{}
			continue
		}
		n.recordReadings(ctx)
		if err := n.readOutbox(ctx); err == nil {
			n.startRounds(ctx, attemptCtx)
		} else if ctx.Err() == nil {
			n.opts.Log.Warn("cannot read the webhook outbox; the read is retried", "error", err.Error())
		}
	}
}

// Flush records the queued readings after Run has returned, and returns those that remain
// when the store fails or ctx is done.
func (n *Notifier) Flush(ctx context.Context) []Reading {
	for ctx.Err() == nil && !n.opts.Engine.Limiter().Degraded() && n.recordReadings(ctx) > 0 {
	}
	return n.queue.takeReadings(math.MaxInt, true)
}

// Import queues the readings that Flush returned in an earlier process.
func (n *Notifier) Import(readings []Reading) {
	for _, r := range readings {
		if len(r.Key) >= store.MeterKeyLength {
			n.queue.addReading(r)
		}
	}
}

// findNotify returns the current "notify" of the named limit, or nil.
func (n *Notifier) findNotify(limitName string) *policy.Notify {
	if l := n.opts.Engine.Policy().Limit(limitName); l != nil {
		return l.Notify
	}
	return nil
}

// Stats are a notifier's metrics.
type Stats struct {
	// QueuedCount is the number of readings that this node has yet to record, and
	// PendingCount that of the undelivered messages of all nodes.
	QueuedCount, PendingCount int64
	// DeliveredCount and FailureCount count this node's attempts.
	DeliveredCount, FailureCount uint64
	// DroppedCount counts the readings that the full queue rejected, and ExpiredCount the
	// messages that were not accepted within their lifetime.
	DroppedCount, ExpiredCount uint64
}

// Stats returns the current metrics.
func (n *Notifier) Stats() Stats {
	return Stats{
		QueuedCount: int64(n.queue.getLength()), PendingCount: n.pendingCount.Load(),
		DeliveredCount: n.deliveredCount.Load(), FailureCount: n.failureCount.Load(),
		DroppedCount: n.queue.droppedCount.Load(), ExpiredCount: n.expiredCount.Load(),
	}
}
