package membership

import (
	"context"
	"errors"
	"net/netip"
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
)

// A storeClient is one node's connection to a store. Its calls fail while
// partitioned is set.
type storeClient struct {
	store       kvstore.Store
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
	return c.store.Put(ctx, table, r)
}

func (c *storeClient) Read(ctx context.Context, table, cursor string) (kvstore.Page, error) {
	if err := c.Err(); err != nil {
		return kvstore.Page{}, err
	}
	return c.store.Read(ctx, table, cursor)
}

type testNode struct {
	*Reporter
	client *storeClient
	cancel context.CancelFunc
}

func startNode(t *testing.T, store kvstore.Store) *testNode {
	file := testutil.Must(compiler.CompileLimits("ip", weir.TokenBucket(1, time.Hour).Named("api")))
	e := engine.New(file.Policy, testutil.Must(weir.New()), testutil.DiscardLogger)
	client := &storeClient{store: store}
	reporter := NewReporter(Options{Engine: e, KV: client, StoreErr: client.Err})
	ctx, cancel := context.WithCancel(t.Context())
	go reporter.Run(ctx)
	return &testNode{reporter, client, cancel}
}

func (n *testNode) sendRequests(ip string, count int) {
	for range count {
		n.opts.Engine.Decide(context.Background(), &policy.StaticRequest{Address: netip.MustParseAddr(ip)}).Finish()
	}
}

func TestTopKeysAreSummedAcrossNodes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := new(kvstore.Memory)
		a, b := startNode(t, store), startNode(t, store)
		a.sendRequests("192.0.2.1", 4)
		a.sendRequests("192.0.2.2", 3)
		b.sendRequests("192.0.2.2", 3)
		b.sendRequests("192.0.2.3", 1)
		time.Sleep(1500 * time.Millisecond)
		nodes := testutil.Must(a.ListNodes(t.Context()))
		if keys := MergeTopKeys(nodes, "", false); len(keys) != 3 || keys[0].Key.Text != "192.0.2.2" || keys[0].RequestCount != 6 {
			t.Errorf("by requests: %+v, expected 3 keys, the first 192.0.2.2 with 6", keys)
		}
		if keys := MergeTopKeys(nodes, "api", true); len(keys) != 2 || keys[0].RefusedCount != 4 {
			t.Errorf("by refusals: %+v, expected 2 keys, the first with 4", keys)
		}
	})
}

func TestStoppedAndPartitionedNodesAreDeregistered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store := new(kvstore.Memory)
		observer, stopped, partitioned := startNode(t, store), startNode(t, store), startNode(t, store)
		assertNodeCount := func(expected int) {
			t.Helper()
			synctest.Wait()
			if nodes := testutil.Must(observer.ListNodes(t.Context())); len(nodes) != expected {
				t.Errorf("%d nodes are listed, expected %d", len(nodes), expected)
			}
		}
		time.Sleep(1500 * time.Millisecond)
		assertNodeCount(3)

		stopped.cancel()
		partitioned.client.partitioned.Store(true)
		assertNodeCount(2)
		time.Sleep(heartbeatTTL)
		assertNodeCount(1)
		if nodes, err := partitioned.ListNodes(t.Context()); err == nil || len(nodes) != 1 || nodes[0].Store.Error == "" {
			t.Errorf("a partitioned node listed %+v, %v; expected only itself, with a store error", nodes, err)
		}
	})
}
