package demo

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/control/kvstore"
	"github.com/weir/weir/internal/server"
	"github.com/weir/weir/store"
)

var errDisconnected = fmt.Errorf("the demo is simulating an outage, so the call was %w", store.ErrNotApplied)

// A faultInjector simulates a store outage. While disconnected is set, every store call
// fails without reaching the store, and the gateways apply their failure policy.
type faultInjector struct {
	disconnected atomic.Bool
	// memoryStore is shared by the gateways if no Redis is configured.
	memoryStore server.Store
	stores      []weir.Store
}

func newFaultInjector() *faultInjector {
	return &faultInjector{memoryStore: server.Store{Kind: "memory", Counters: weir.NewMemoryStore(weir.MemoryOptions{}), KV: new(kvstore.Memory)}}
}

// wrapStore returns store with fault injection. If store has no Counters, it wraps
// f.memoryStore instead.
func (f *faultInjector) wrapStore(store server.Store) server.Store {
	if store.Counters == nil {
		store = f.memoryStore
	}
	f.stores = append(f.stores, store.Counters)
	wrapper := &faultInjectingStore{Store: store.Counters, kv: store.KV, disconnected: &f.disconnected}
	return server.Store{Kind: store.Kind, Counters: wrapper, KV: wrapper, DecisionCount: wrapper.decisionCount.Load}
}

// checkConnectivity returns an error if Redis is unreachable. A gateway would start
// without Redis, but in the demo the likely cause is a mistyped address.
func (f *faultInjector) checkConnectivity() error {
	for _, store := range f.stores {
		if err := store.Err(); err != nil {
			return fmt.Errorf("cannot reach Redis: %w; start it, or omit --redis", err)
		}
	}
	return nil
}

// A faultInjectingStore wraps one gateway's counter store and key-value store.
type faultInjectingStore struct {
	weir.Store
	kv            kvstore.Store
	disconnected  *atomic.Bool
	decisionCount atomic.Uint64
}

func (s *faultInjectingStore) Decide(ctx context.Context, checks []weir.Check) error {
	if s.disconnected.Load() {
		return errDisconnected
	}
	s.decisionCount.Add(1)
	return s.Store.Decide(ctx, checks)
}

func (s *faultInjectingStore) Err() error {
	if s.disconnected.Load() {
		return errDisconnected
	}
	return s.Store.Err()
}

func (s *faultInjectingStore) Put(ctx context.Context, table string, record kvstore.Record) (bool, error) {
	if s.disconnected.Load() {
		return false, errDisconnected
	}
	// Limit the expiry to one hour, so that no record stays in the user's Redis. Running
	// gateways rewrite records that expire.
	if maxExpiry := time.Now().Add(time.Hour); record.ExpiresAt.After(maxExpiry) {
		record.ExpiresAt = maxExpiry
	}
	return s.kv.Put(ctx, table, record)
}

func (s *faultInjectingStore) Read(ctx context.Context, table, cursor string) (kvstore.Page, error) {
	if s.disconnected.Load() {
		return kvstore.Page{}, errDisconnected
	}
	return s.kv.Read(ctx, table, cursor)
}
