package main

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-redis/redis_rate/v10"
	"github.com/redis/go-redis/v9"
	"github.com/sethvargo/go-limiter/memorystore"
	"github.com/throttled/throttled/v2"
	"github.com/throttled/throttled/v2/store/memstore"
	ulule "github.com/ulule/limiter/v3"
	ululeredis "github.com/ulule/limiter/v3/drivers/store/redis"
	"golang.org/x/time/rate"

	"github.com/weir/weir"
	limitermemstore "github.com/weir/weir/internal/limiter/memstore"
	"github.com/weir/weir/redisstore"
)

// background has no Done channel, so no library spends time on cancellation.
var background = context.Background()

var errDegraded = errors.New("the store failed, and Weir fell back to local counting")

var weirLibrary = newLibraryImplementation("Weir", startWeir)

func startWeir(h *harness, w workload, b redisBackend) requestFunc {
	options := []weir.Option{h.newStoreOption(w, b, nil)}
	for i := range max(w.limitCount, 1) {
		options = append(options, weir.Limit{Name: fmt.Sprint("limit-", i), Algorithm: w.algorithm, Rate: float64(w.limit), Period: limitPeriod})
	}
	return h.newWeirCaller(options...)
}

func (h *harness) newWeirCaller(options ...weir.Option) requestFunc {
	lim, err := weir.New(append(options, weir.WithLogger(slog.New(slog.DiscardHandler)))...)
	h.requireNoError(err)
	return func(key string) (bool, error) {
		d, err := lim.Allow(background, key)
		if d.Degraded {
			err = errDegraded
		}
		return d.Allowed, err
	}
}

// newStoreOption returns a store with default settings, except that MaxKeys is at least
// twice w.keyCount. If clock is nil, the store uses its default clock.
func (h *harness) newStoreOption(w workload, b redisBackend, clock func() time.Time) weir.Option {
	if b.nodes == nil {
		return weir.WithStore(weir.NewMemoryStore(weir.MemoryOptions{MaxKeys: max(limitermemstore.DefaultMaxKeys, 2*w.keyCount), Clock: clock}))
	}
	store, err := redisstore.New(b.url, redisstore.Options{Timeout: h.storeTimeout, Clock: clock})
	h.requireNoError(err)
	h.Cleanup(store.Close)
	return weir.WithStore(store)
}

// newGoRedisClient returns a client with one connection per caller. With the default pool
// size, callers would wait for a connection.
func (h *harness) newGoRedisClient(w workload, b redisBackend) redis.UniversalClient {
	client := redis.NewClient(&redis.Options{Addr: b.addr, PoolSize: w.callerCount})
	h.Cleanup(func() { client.Close() })
	if !w.pipelined {
		return client
	}
	pipeliner, err := client.AutoPipelineWithOptions(&redis.AutoPipelineOptions{MaxConcurrentBatches: 2, Unordered: true})
	h.requireNoError(err)
	return pipeliner
}

// newPipelinedVariant returns peer with go-redis's automatic pipelining. That mode is
// experimental and may run a command twice after a dropped connection, but it is the
// peer's fastest configuration.
func newPipelinedVariant(peer implementation) implementation {
	return peer.newVariant(peer.name+", pipelined", func(w *workload) { w.pipelined = true })
}

var ululeLimiter = newLibraryImplementation("ulule/limiter", func(h *harness, w workload, b redisBackend) requestFunc {
	store, err := ululeredis.NewStore(h.newGoRedisClient(w, b))
	h.requireNoError(err)
	lim := ulule.New(store, ulule.Rate{Limit: w.limit, Period: limitPeriod})
	return func(key string) (bool, error) {
		state, err := lim.Get(background, key)
		return !state.Reached, err
	}
})

var redisRate = newLibraryImplementation("redis_rate", func(h *harness, w workload, b redisBackend) requestFunc {
	lim := redis_rate.NewLimiter(h.newGoRedisClient(w, b))
	limit := redis_rate.Limit{Rate: int(w.limit), Burst: int(w.limit), Period: limitPeriod}
	return func(key string) (bool, error) {
		state, err := lim.Allow(background, key, limit)
		return err == nil && state.Allowed > 0, err
	}
})

//go:embed peers/sorted-set.lua
var sortedSetScript string

var sortedSet = newLibraryImplementation("sorted-set script", startSortedSet)

func startSortedSet(h *harness, w workload, b redisBackend) requestFunc {
	client, script := h.newGoRedisClient(w, b), redis.NewScript(sortedSetScript)
	var member atomic.Int64
	return func(key string) (bool, error) {
		allowedCount, err := script.Run(background, client, []string{key}, w.limit, limitPeriod.Milliseconds(), member.Add(1)).Int()
		return allowedCount == 1, err
	}
}

var goLimiter = newLibraryImplementation("sethvargo/go-limiter", func(h *harness, w workload, _ redisBackend) requestFunc {
	store, err := memorystore.New(&memorystore.Config{Tokens: uint64(w.limit), Interval: limitPeriod})
	h.requireNoError(err)
	h.Cleanup(func() { store.Close(background) })
	return func(key string) (bool, error) {
		_, _, _, allowed, err := store.Take(background, key)
		return allowed, err
	}
})

var throttledGCRA = newLibraryImplementation("throttled", func(h *harness, w workload, _ redisBackend) requestFunc {
	store, err := memstore.NewCtx(0) // 0 is unbounded, which disables the LRU list.
	h.requireNoError(err)
	lim, err := throttled.NewGCRARateLimiterCtx(store, throttled.RateQuota{MaxRate: throttled.PerDuration(int(w.limit), limitPeriod), MaxBurst: int(w.limit) - 1})
	h.requireNoError(err)
	lim.SetMaxCASAttemptsLimit(math.MaxInt) // Retry under contention instead of failing.
	return func(key string) (bool, error) {
		limited, _, err := lim.RateLimitCtx(background, key, 1)
		return !limited, err
	}
})

var timeRate = newLibraryImplementation("x/time/rate in a sync.Map", func(_ *harness, w workload, _ redisBackend) requestFunc {
	var limiters sync.Map
	return func(key string) (bool, error) {
		lim, ok := limiters.Load(key)
		if !ok {
			lim, _ = limiters.LoadOrStore(key, rate.NewLimiter(rate.Limit(float64(w.limit)/limitPeriod.Seconds()), int(w.limit)))
		}
		return lim.(*rate.Limiter).Allow(), nil
	}
})
