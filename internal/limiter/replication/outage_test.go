package replication_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/control/kvstore"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/store"
)

// A failingStore holds counters and tables in memory. Its calls fail once failure is set.
type failingStore struct {
	store.Store
	tables  kvstore.Memory
	failure atomic.Pointer[error]
}

func (s *failingStore) Err() error {
	if err := s.failure.Load(); err != nil {
		return *err
	}
	return nil
}

func (s *failingStore) Decide(ctx context.Context, checks []store.Check) error {
	if err := s.Err(); err != nil {
		return err
	}
	return s.Store.Decide(ctx, checks)
}

func (s *failingStore) Put(ctx context.Context, table string, r kvstore.Record) (bool, error) {
	if err := s.Err(); err != nil {
		return false, err
	}
	return s.tables.Put(ctx, table, r)
}

func (s *failingStore) Read(ctx context.Context, table, cursor string) (kvstore.Page, error) {
	if err := s.Err(); err != nil {
		return kvstore.Page{}, err
	}
	return s.tables.Read(ctx, table, cursor)
}

// sendLoad sends 500 requests per second to each node, and returns the number admitted.
func sendLoad(duration time.Duration, nodes []*engine.Engine) (admittedCount int) {
	const interval = 2 * time.Millisecond
	for range duration / interval {
		for _, node := range nodes {
			admission := node.Decide(context.Background(), new(policy.StaticRequest))
			if admission.Outcome().String() == "allowed" {
				admittedCount++
			}
			admission.Finish()
		}
		time.Sleep(interval)
	}
	return admittedCount
}

func TestGlobalLimitIsDividedInAnOutage(t *testing.T) {
	for name, c := range map[string]struct {
		loadedNodeCount int // nodes that receive traffic before the outage
		uptime          time.Duration
	}{
		"idle for a second":   {0, time.Second},
		"loaded for a second": {3, 1100 * time.Millisecond},
		"one node loaded":     {1, 6 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				backend := &failingStore{Store: weir.NewMemoryStore(weir.MemoryOptions{})}
				defer time.Sleep(time.Second)
				defer backend.failure.Store(&store.ErrClosed)
				var nodes []*engine.Engine
				for range 3 {
					file := testutil.Must(compiler.Parse("weir.yaml", []byte("limits: {api: {key: global, rate: 300/s}}")))
					limiter := testutil.Must(weir.New(weir.WithStore(backend), weir.WithLogger(testutil.DiscardLogger)))
					nodes = append(nodes, engine.New(file.Policy, limiter, testutil.DiscardLogger))
				}
				sendLoad(c.uptime, nodes[:c.loadedNodeCount])
				backend.failure.Store(new(fmt.Errorf("outage: %w", store.ErrNotApplied)))
				sendLoad(time.Second, nodes) // exhausts the burst capacity
				if rate := sendLoad(4*time.Second, nodes) / 4; rate < 225 || rate > 375 {
					t.Errorf("admitted %d requests per second, expected 225 to 375", rate)
				}
			})
		})
	}
}

// runOutage runs test on three nodes with the limit api, after their store has failed.
// Before that, the first node receives slightly more than a third of the traffic.
func runOutage(t *testing.T, limit string, test func(t *testing.T, nodes []*engine.Engine)) {
	synctest.Test(t, func(t *testing.T) {
		backend := &failingStore{Store: weir.NewMemoryStore(weir.MemoryOptions{})}
		defer time.Sleep(time.Second)
		defer backend.failure.Store(&store.ErrClosed)
		var nodes []*engine.Engine
		for range 3 {
			file := testutil.Must(compiler.Parse("weir.yaml", []byte("limits: {api: "+limit+"}")))
			limiter := testutil.Must(weir.New(weir.WithStore(backend), weir.WithLogger(testutil.DiscardLogger)))
			nodes = append(nodes, engine.New(file.Policy, limiter, testutil.DiscardLogger))
		}
		for i := range 61 {
			admission := nodes[i%3].Decide(t.Context(), new(policy.StaticRequest))
			admission.ObserveFailure(0, false) // refunds a reservation
			admission.Finish()
		}
		time.Sleep(8 * time.Second) // until the smoothed shares have converged
		backend.failure.Store(new(fmt.Errorf("outage: %w", store.ErrNotApplied)))
		test(t, nodes)
	})
}

func TestGlobalConcurrencyLimitIsDividedInAnOutage(t *testing.T) {
	runOutage(t, "{key: global, concurrent: 30}", func(t *testing.T, nodes []*engine.Engine) {
		admittedCount := 0
		for i := range 90 {
			admission := nodes[i%3].Decide(t.Context(), new(policy.StaticRequest))
			defer admission.Finish()
			if admission.Status == 0 {
				admittedCount++
			}
		}
		if admittedCount != 30 {
			t.Errorf("admitted %d concurrent requests, expected 30", admittedCount)
		}
	})
}

func TestGlobalCostAboveANodesShareIsChargedInFull(t *testing.T) {
	runOutage(t, "{key: global, rate: 30/s, capacity: 1}", func(t *testing.T, nodes []*engine.Engine) {
		if rate := sendLoad(4*time.Second, nodes) / 4; rate < 22 || rate > 38 {
			t.Errorf("admitted %d requests per second, expected 22 to 38", rate)
		}
	})
	runOutage(t, "{key: global, rate: 100/month, cost: {reserve: 40, settle: response.headers.X-Cost}}", func(t *testing.T, nodes []*engine.Engine) {
		var used int64
		for i := range 90 {
			admission := nodes[i%3].Decide(t.Context(), new(policy.StaticRequest))
			if text, _ := admission.Detach(); text != "" && nodes[i%3].Settle(t.Context(), text, 0, new(int64(5)), nil) == nil {
				used += 5
			}
			admission.Finish()
		}
		if used == 0 || used > 100 {
			t.Errorf("%d units were used, expected 5 to 100", used)
		}
	})
}
