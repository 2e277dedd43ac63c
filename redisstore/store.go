// Package redisstore stores a limiter's usage in Redis or Valkey, so that any
// number of processes enforce one limit.
//
//	store, err := redisstore.New("redis://localhost:6379", redisstore.Options{})
//	defer store.Close()
//	lim, err := weir.New(weir.TokenBucket(100, time.Minute), weir.WithStore(store))
//
// Every decision is made by one atomic script call, which is never resent if it may
// have been applied. Decisions that arrive while calls are in flight are batched
// into the next call; a decision on an idle store is sent immediately.
//
// A decision that fails either wraps [store.ErrNotApplied] or returns a
// [store.IncompleteError], whose outcome comes from the call's late reply or from a
// receipt that the call stored in Redis.
package redisstore

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/rueidis"

	"github.com/weir/weir/internal/control/kvstore"
	"github.com/weir/weir/internal/limiter/clock"
	"github.com/weir/weir/store"
)

// The defaults of [Options].
const (
	DefaultTimeout  = 100 * time.Millisecond
	DefaultPrefix   = "weir"
	DefaultMaxQueue = 32768
)

// closeGracePeriod is how long Close waits for the outcomes of earlier decisions.
const closeGracePeriod = 250 * time.Millisecond

// Options configure a [Store]. A zero field selects its default.
type Options struct {
	// Timeout is the maximum time to wait for a reply, at least 1 ms. Time during
	// which this process is too busy to read the reply is not counted.
	Timeout time.Duration
	// Prefix is prepended to every Redis key. It must not contain braces.
	Prefix string
	// Password, if set, replaces the URL's password. It is called for each new
	// connection, so a rotated password needs no restart. An error or a wrong password
	// is an outage, even at startup. It must be safe for concurrent use, and is not
	// used for sentinels.
	Password func() (string, error)
	// Clock replaces Redis's clock, for services that forbid TIME in scripts. The
	// clocks of the processes that share limits should differ by at most a minute.
	Clock func() time.Time
	// MaxQueue is the maximum number of decisions waiting to be sent. Further
	// decisions fail with [weir.ErrOverloaded].
	MaxQueue int
	// Logger receives warnings. The default is [slog.Default].
	Logger *slog.Logger
	// Observe is called after each script call with the number of decisions in it
	// and its duration. It must not block.
	Observe func(decisionCount int, elapsed time.Duration)
}

// Store is a [weir.Store] on a single Redis, a Sentinel group or a Cluster.
type Store struct {
	kvHandle

	opts         Options
	clientOption rueidis.ClientOption
	clock        clock.Clock
	hotKey       hotKeyCache
	nodeID       string // distinguishes this store's receipts

	client       atomic.Pointer[client] // set before any batcher is healthy
	batcherCount atomic.Int32
	tickCount    atomic.Int64
	// redisClockOffset is Redis's time minus the local time in milliseconds, or 0 until
	// they differ by receiptWindow.
	redisClockOffset atomic.Int64

	// Padding separates the cache lines that decisions read from those that they write.
	_ [64]byte

	batchers        [tagCount]batcher
	queuedCount     atomic.Int64 // decisions queued in all batchers
	inFlightWeight  atomic.Int64
	senderRequests  chan *batcher
	idleSenderCount atomic.Int32

	evictionWarning    sync.Once
	corruptionLoggedAt atomic.Int64

	closing    context.Context
	closeOnce  func()
	background sync.WaitGroup
}

// New returns a store for the Redis at url:
//
//	redis://user:password@host:6379/0                      one server
//	redis://a:6379?addr=b:6379&addr=c:6379                 a Cluster, by any of its nodes
//	redis://s1:26379?addr=s2:26379&master_set=name         a Sentinel group
//	rediss://host?ca_file=F&cert_file=F&key_file=F         any of them over TLS
//
// An invalid URL, wrong credentials and missing permissions are errors. An
// unreachable Redis is not: the store connects in the background, and until it
// succeeds [Store.Err] returns the connection error.
func New(url string, opts Options) (*Store, error) {
	option, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	opts.Timeout = cmp.Or(opts.Timeout, DefaultTimeout)
	opts.Prefix = cmp.Or(opts.Prefix, DefaultPrefix)
	opts.MaxQueue = cmp.Or(opts.MaxQueue, DefaultMaxQueue)
	opts.Logger = cmp.Or(opts.Logger, slog.Default())
	switch {
	case opts.Timeout < time.Millisecond:
		return nil, fmt.Errorf("redisstore: Options.Timeout is %v; must be >= 1ms", opts.Timeout)
	case opts.MaxQueue < 0:
		return nil, fmt.Errorf("redisstore: Options.MaxQueue is %d; must be >= 0", opts.MaxQueue)
	case strings.ContainsAny(opts.Prefix, "{}"):
		return nil, fmt.Errorf("redisstore: Options.Prefix is %q; must not contain braces, which delimit a Cluster hash tag", opts.Prefix)
	}
	option.ConnWriteTimeout = opts.Timeout + lateReplyTimeout // also the read timeout
	if opts.Password != nil {
		setPasswordFunc(&option, opts.Password)
	}

	s := &Store{opts: opts, clientOption: option, clock: clock.New(opts.Clock), nodeID: rand.Text()[:nodeIDLength], senderRequests: make(chan *batcher)}
	s.kvHandle = kvstore.NewHandle(redisKV{s})
	s.batcherCount.Store(1)
	for i := range s.batchers {
		b := &s.batchers[i]
		b.store, b.tag = s, uint8(i)
		b.markFailed(errNotConnected)
	}
	var cancel context.CancelFunc
	s.closing, cancel = context.WithCancel(context.Background())
	s.closeOnce = sync.OnceFunc(func() { s.drainBatchers(); cancel(); s.releaseResources() })
	s.background.Go(s.runWatchdog)
	if err := s.diagnoseStartupError(s.connectClient()); err != nil {
		s.Close()
		return nil, err
	}
	s.background.Go(s.runReconnectLoop)
	return s, nil
}

// Close waits up to 250 ms for pending decisions, and then closes the store's connections
// and stops its goroutines. Remaining and later decisions fail with [weir.ErrClosed].
func (s *Store) Close() { s.closeOnce() }

func (s *Store) drainBatchers() {
	for deadline := time.Now().Add(closeGracePeriod); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		isDrained := true
		for i := range s.batchers {
			isDrained = s.batchers[i].drain() && isDrained
		}
		if isDrained {
			return
		}
	}
}

func (s *Store) releaseResources() {
	s.background.Wait()
	for i := range s.batchers {
		s.batchers[i].close()
	}
	if client := s.client.Load(); client != nil {
		client.Close()
	}
}

// Decide implements [weir.Store].
func (s *Store) Decide(ctx context.Context, checks []store.Check) error {
	if len(checks) == 0 {
		return nil
	} else if len(checks) > store.MaxChecks {
		return wrapNotApplied(fmt.Errorf("%d checks in one decision; the maximum is %d", len(checks), store.MaxChecks))
	}
	var inlineCounters [4]counter
	counters, keyErr := s.hotKey.appendCounters(inlineCounters[:0], checks)
	if keyErr != nil {
		return wrapNotApplied(keyErr)
	}
	b := &s.batchers[0]
	if s.batcherCount.Load() > 1 {
		b = &s.batchers[counters[0].tag]
	}

	err := b.submitDecision(ctx, checks, counters, false)
	// During a slot migration, Redis rejects a script with TRYAGAIN, before any write,
	// unless all its keys are on one node. A single key is rejected only if it has
	// just expired. A meter is never a single key, since it is written with its index.
	for retryCount := 0; err != nil && isTryAgain(err) && retryCount < 3; retryCount++ {
		if len(checks) > 1 || writesMeter(&checks[0]) {
			return errCrossSlot
		}
		err = b.submitDecision(ctx, checks, counters, true)
	}
	return err
}

// Partition implements [weir.Store]. On a sharded Redis it is the key's hash tag.
func (s *Store) Partition(key string) int {
	if s.batcherCount.Load() == 1 {
		return 0
	}
	return int(s.hotKey.getHash(key).tag)
}

// Err implements [weir.Store].
func (s *Store) Err() error {
	batchers := s.getActiveBatchers()
	for i := range batchers {
		if failure := batchers[i].failure.Load(); failure != nil {
			return *failure
		}
	}
	return nil
}

// Now implements [weir.Store].
func (s *Store) Now() time.Time { return time.UnixMicro(s.clock.Now()) }

func (s *Store) getActiveBatchers() []batcher { return s.batchers[:s.batcherCount.Load()] }

// getScriptTime returns the time of Options.Clock in Unix microseconds, or 0, which
// makes the script use Redis's clock.
func (s *Store) getScriptTime() int64 {
	if s.opts.Clock == nil {
		return 0
	}
	return s.opts.Clock().UnixMicro()
}

// logCorruptValue logs at most one warning per minute.
func (s *Store) logCorruptValue() {
	now, last := time.Now().Unix(), s.corruptionLoggedAt.Load()
	if now-last >= 60 && s.corruptionLoggedAt.CompareAndSwap(last, now) {
		s.opts.Logger.Warn("a key in Redis held a corrupt or foreign value and was reset; check that no other program uses the prefix",
			"prefix", s.opts.Prefix)
	}
}
