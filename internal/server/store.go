package server

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/control/kvstore"
	"github.com/weir/weir/internal/control/membership"
	"github.com/weir/weir/internal/control/overrides"
	"github.com/weir/weir/internal/control/webhook"
	"github.com/weir/weir/redisstore"
)

// A Store holds the state that a node shares with other nodes.
type Store struct {
	Kind string
	KV   kvstore.Store
	// Counters and DecisionCount are nil if the node keeps usage in its own memory.
	Counters weir.Store
	// DecisionCount returns the number of decisions that this node has sent to Counters.
	DecisionCount func() uint64
}

func (s *Server) openStore(settings config.Store) (Store, error) {
	if settings.URL == "" {
		if settings.PasswordFile != "" {
			s.log.Warn("store.password_file is ignored, because no Redis is set; add --redis URL")
		}
		if err := s.openStateFile(); err != nil || s.stateFile == nil {
			return Store{Kind: "memory", KV: new(kvstore.Memory)}, err
		}
		return Store{Kind: "memory", KV: s.stateFile.KV()}, nil
	}
	var storeDecisionCount atomic.Uint64
	options := redisstore.Options{
		Timeout:  settings.Timeout,
		Prefix:   settings.Prefix,
		MaxQueue: settings.MaxQueue,
		Logger:   s.trafficLog,
		Observe: func(decisionCount int, elapsed time.Duration) {
			storeDecisionCount.Add(uint64(decisionCount))
			s.metrics.ObserveStore(decisionCount, elapsed)
		},
	}
	if settings.UseCallerClock {
		options.Clock = time.Now
	}
	if settings.PasswordFile != "" {
		options.Password = func() (string, error) { return readPasswordFile(settings.PasswordFile) }
		if _, err := options.Password(); err != nil {
			return Store{}, err
		}
	}
	var err error
	if s.redis, err = redisstore.New(settings.URL, options); err != nil {
		return Store{}, err
	}
	return Store{Kind: "redis", KV: kvstore.Unwrap(s.redis), Counters: s.redis, DecisionCount: storeDecisionCount.Load}, nil
}

func (s *Server) newLimiter(settings config.Store) (_ *weir.Limiter, err error) {
	if s.store, err = s.openStore(settings); err != nil {
		return nil, err
	}
	if s.opts.WrapStore != nil {
		s.store = s.opts.WrapStore(s.store)
	}
	counters := s.store.Counters
	if s.stateFile != nil {
		counters = s.stateFile.Counters()
	}
	// The limiter uses the unthrottled log, since it logs only the start and the end of
	// an outage.
	return weir.New(
		weir.WithStore(counters), weir.WithFailurePolicy(settings.OnFailure),
		weir.WithMaxKeys(settings.MaxKeys), weir.WithLogger(s.log),
	)
}

// getStoreErr returns the cause of the current store outage, or nil if there is none.
func (s *Server) getStoreErr() error {
	if s.store.Counters == nil {
		return nil
	}
	return s.store.Counters.Err()
}

// initControlPlane creates the webhook notifier, the heartbeat reporter and the override
// syncer, which loads the active overrides before the first request.
func (s *Server) initControlPlane() {
	s.notifier = webhook.New(webhook.Options{Engine: s.engine, KV: s.store.KV, Log: s.trafficLog})
	s.metrics.AddWebhooks(s.notifier)
	s.reporter = membership.NewReporter(membership.Options{
		Engine: s.engine, KV: s.store.KV, Version: s.opts.Version,
		StoreKind: s.store.Kind, StoreErr: s.getStoreErr, StoreDecisionCount: s.store.DecisionCount,
	})
	s.syncer = overrides.NewSyncer(context.Background(), overrides.SyncerOptions{
		KV: s.store.KV, Log: s.log, StoreErr: s.getStoreErr, OnChange: s.engine.SetOverrides,
	})
}
