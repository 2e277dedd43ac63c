package overrides_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/control/kvstore"
	"github.com/weir/weir/internal/control/overrides"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/testutil"
)

// A storeClient is one node's connection to a replaceable store. Its calls fail
// while partitioned is set.
type storeClient struct {
	store       *atomic.Pointer[kvstore.Memory]
	partitioned atomic.Bool
}

func (c *storeClient) Err() error {
	if c.partitioned.Load() {
		return errors.New("network partition")
	}
	return nil
}

func (c *storeClient) Put(ctx context.Context, table string, r kvstore.Record) (bool, error) {
	if err := c.Err(); err != nil {
		return false, err
	}
	return c.store.Load().Put(ctx, table, r)
}

func (c *storeClient) Read(ctx context.Context, table, cursor string) (kvstore.Page, error) {
	if err := c.Err(); err != nil {
		return kvstore.Page{}, err
	}
	return c.store.Load().Read(ctx, table, cursor)
}

type testNode struct {
	*overrides.Syncer
	engine *engine.Engine
	client *storeClient
}

type testCluster struct {
	t     *testing.T
	store atomic.Pointer[kvstore.Memory]
}

// runWithCluster runs test on a fake clock, with two nodes that share a store.
func runWithCluster(t *testing.T, test func(t *testing.T, c *testCluster, a, b *testNode)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		c := &testCluster{t: t}
		c.store.Store(new(kvstore.Memory))
		test(t, c, c.startNode(), c.startNode())
	})
}

func (c *testCluster) startNode() *testNode {
	file := testutil.Must(compiler.CompileLimits("ip", weir.TokenBucket(1, time.Hour).Named("api")))
	e := engine.New(file.Policy, testutil.Must(weir.New()), testutil.DiscardLogger)
	client := &storeClient{store: &c.store}
	syncer := overrides.NewSyncer(c.t.Context(), overrides.SyncerOptions{
		KV: client, Log: testutil.DiscardLogger, StoreErr: client.Err, OnChange: e.SetOverrides,
	})
	go syncer.Run(c.t.Context())
	return &testNode{syncer, e, client}
}

// setMode overrides the mode of the limit "api". An empty mode clears the override,
// and a ttl of 0 means no expiry.
func (n *testNode) setMode(mode string, ttl time.Duration) error {
	record := overrides.Record{Limit: "api", Mode: mode, CreatedAt: time.Now(), Cleared: mode == ""}
	if ttl > 0 {
		record.ExpiresAt = record.CreatedAt.Add(ttl)
	}
	return n.Apply(context.Background(), record)
}

func (c *testCluster) mustSetMode(n *testNode, mode string, ttl time.Duration) {
	c.t.Helper()
	if err := n.setMode(mode, ttl); err != nil {
		c.t.Fatal(err)
	}
}

func (c *testCluster) assertModeAfter(delay time.Duration, expected policy.Mode, nodes ...*testNode) {
	c.t.Helper()
	time.Sleep(delay)
	for i, n := range nodes {
		if actual := n.engine.Modes()["api"]; actual != expected {
			c.t.Errorf("node %d is in mode %v, expected %v", i+1, actual, expected)
		}
	}
}

func TestRecordsReplicateAndExpire(t *testing.T) {
	runWithCluster(t, func(t *testing.T, c *testCluster, a, b *testNode) {
		c.mustSetMode(a, "shadow", time.Minute)
		c.assertModeAfter(0, policy.Shadow, a, c.startNode())
		c.assertModeAfter(300*time.Millisecond, policy.Shadow, b)
		c.mustSetMode(b, "off", 10*time.Second) // the last write wins, even with a shorter TTL
		c.assertModeAfter(300*time.Millisecond, policy.Off, a, b)
		c.assertModeAfter(10*time.Second, policy.Enforce, a, b, c.startNode())
		if err := a.setMode("", 0); !errors.Is(err, overrides.ErrNotFound) || len(b.ListActive()) != 0 {
			t.Errorf("clearing an expired override returned %v with %v active, expected ErrNotFound and none", err, b.ListActive())
		}
	})
}

func TestRecordsAreRestoredAfterStoreDataLoss(t *testing.T) {
	runWithCluster(t, func(t *testing.T, c *testCluster, a, b *testNode) {
		c.mustSetMode(a, "off", 0)
		time.Sleep(time.Second)
		a.client.partitioned.Store(true)
		b.client.partitioned.Store(true)
		if err := a.setMode("shadow", 0); !errors.Is(err, overrides.ErrNotStored) {
			t.Errorf("a write during the outage returned %v, expected ErrNotStored", err)
		}
		c.assertModeAfter(time.Minute, policy.Off, a, b)
		c.store.Store(new(kvstore.Memory))
		b.client.partitioned.Store(false)
		time.Sleep(time.Second)
		c.assertModeAfter(0, policy.Off, a, b, c.startNode())
	})
}

func TestPartitionedNodeDoesNotRestoreClearedRecord(t *testing.T) {
	runWithCluster(t, func(_ *testing.T, c *testCluster, a, b *testNode) {
		c.mustSetMode(a, "off", time.Hour)
		time.Sleep(time.Second)
		b.client.partitioned.Store(true)
		c.mustSetMode(a, "", 0)
		c.assertModeAfter(time.Minute, policy.Off, b)
		b.client.partitioned.Store(false)
		c.assertModeAfter(time.Second, policy.Enforce, a, b, c.startNode())

		c.mustSetMode(a, "off", time.Minute)
		a.client.partitioned.Store(true)
		c.assertModeAfter(61*time.Second, policy.Enforce, a) // expiry needs no store call
	})
}

// Every later version must read this table name, record name and encoding.
func TestStoredRecordFormat(t *testing.T) {
	runWithCluster(t, func(t *testing.T, c *testCluster, a, _ *testNode) {
		const expectedName = "override D api"
		const expectedValue = `{"limit":"api","key":{"digest":"D","text":"T"},"rates":["5/h"],"capacity":2,"concurrent":0,` +
			`"reason":"R","at":"2000-01-01T00:00:00Z","until":"2000-01-01T01:00:00Z"}`
		now := time.Now().UTC()
		override := overrides.Override{Limit: "api", Key: &policy.Key{Digest: "D", Text: "T"}, Rates: []string{"5/h"}, Capacity: 2, Concurrent: new(int64)}
		if err := a.Apply(t.Context(), overrides.Record{Override: override, Reason: "R", CreatedAt: now, ExpiresAt: now.Add(time.Hour)}); err != nil {
			t.Fatal(err)
		}
		records := testutil.Must(kvstore.ReadAll(t.Context(), c.store.Load(), "controls"))
		if actual := records[expectedName]; string(actual.Value) != expectedValue {
			t.Errorf("stored %s: %s, expected %s: %s", actual.Name, actual.Value, expectedName, expectedValue)
		}
	})
}

func TestChangeDoesNotRecompileOtherOverrides(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const overrideCount = 500
		var active []overrides.Override
		syncer := overrides.NewSyncer(t.Context(), overrides.SyncerOptions{
			KV: new(kvstore.Memory), Log: testutil.DiscardLogger, StoreErr: func() error { return nil },
			OnChange: func(list []overrides.Override) { active = list },
		})
		for i := range overrideCount {
			override := overrides.Override{Limit: "api", Key: &policy.Key{Digest: fmt.Sprint(i)}, Rates: []string{"5/s"}}
			if err := syncer.Apply(t.Context(), overrides.Record{Override: override, CreatedAt: time.Now(), ExpiresAt: time.Now().Add(time.Hour)}); err != nil {
				t.Fatal(err)
			}
		}
		p := compileOverridablePolicy(t)
		if allocations := testing.AllocsPerRun(1, func() { overrides.Compile(p, active) }); allocations > overrideCount/10 {
			t.Errorf("compiling %d known overrides made %v allocations, expected at most %d", len(active), allocations, overrideCount/10)
		}

		// After a reload, the overrides are validated against the new limit.
		reloaded := testutil.Must(compiler.Parse("weir.yaml", []byte("limits: {api: {key: global, rate: 1/h}}"))).Policy
		if overrides.Validate(p, active[0]) != nil || overrides.Validate(reloaded, active[0]) == nil {
			t.Error("expected an override of 5/s to apply only to the policy with a rate per second")
		}
	})
}
