package redisstore_test

import (
	"context"
	"net/netip"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/control/kvstore"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
)

const clientAddress = "192.0.2.1"

// A pollCountingStore counts the replicator's reads.
type pollCountingStore struct {
	*redisstore.Store
	readCount atomic.Int64
}

func (s *pollCountingStore) Put(ctx context.Context, table string, r kvstore.Record) (bool, error) {
	return kvstore.Unwrap(s.Store).Put(ctx, table, r)
}

func (s *pollCountingStore) Read(ctx context.Context, table, cursor string) (kvstore.Page, error) {
	page, err := kvstore.Unwrap(s.Store).Read(ctx, table, cursor)
	if err == nil {
		s.readCount.Add(1)
	}
	return page, err
}

// An engineNode enforces the limit "api" of a policy.
type engineNode struct {
	*engine.Engine
	t     *testing.T
	store *pollCountingStore
}

func newEngineNode(t *testing.T, server *redistest.Server, limit string) *engineNode {
	t.Helper()
	store := &pollCountingStore{Store: testutil.Must(redisstore.New(server.URL(), redisstore.Options{Timeout: 250 * time.Millisecond, Logger: testutil.DiscardLogger}))}
	t.Cleanup(store.Close)
	file := testutil.Must(compiler.Parse("weir.yaml", []byte("limits: {api: "+limit+"}")))
	limiter := testutil.Must(weir.New(weir.WithStore(store), weir.WithLogger(testutil.DiscardLogger)))
	return &engineNode{engine.New(file.Policy, limiter, testutil.DiscardLogger), t, store}
}

// waitForReplication returns when n has merged a record that another node is publishing.
func (n *engineNode) waitForReplication() {
	n.t.Helper()
	testutil.WaitUntil(n.t, "a record to be published", func() bool {
		records, _ := kvstore.ReadAll(n.t.Context(), kvstore.Unwrap(n.store.Store), "replicated")
		return len(records) > 0
	})
	readCount := n.store.readCount.Load()
	testutil.WaitUntil(n.t, "three polls", func() bool { return n.store.readCount.Load() >= readCount+3 })
}

// assertAdmitted sends one request from address for each of expected.
func (n *engineNode) assertAdmitted(address string, expected ...bool) {
	n.t.Helper()
	for i := range expected {
		admission := n.Decide(n.t.Context(), &policy.StaticRequest{Address: netip.MustParseAddr(address)})
		if outcome := admission.Outcome().String(); (outcome == "allowed") != expected[i] {
			n.t.Errorf("request %d from %s was %s, expected admitted to be %v", i+1, address, outcome, expected[i])
		}
		admission.Finish()
	}
}

func TestBanIsEnforcedByAnIdleNodeInAnOutage(t *testing.T) {
	t.Parallel()
	const limit = "{key: ip, rate: 1/h, on_exceeded: {ban: 1h}}"
	server := redistest.Start(t)
	a, c := newEngineNode(t, server, limit), newEngineNode(t, server, limit)
	a.assertAdmitted(clientAddress, true, false)
	c.waitForReplication()
	server.Pause()
	defer server.Resume()
	c.assertAdmitted(clientAddress, false)
	c.assertAdmitted("192.0.2.2", true)
}

func TestResetIsReplicatedToTheFallbackOfAnotherNode(t *testing.T) {
	t.Parallel()
	const limit = "{key: ip, rate: 2/month}"
	server := redistest.Start(t)
	a, b := newEngineNode(t, server, limit), newEngineNode(t, server, limit)
	server.Pause()
	b.assertAdmitted(clientAddress, true, true, false)
	server.Resume()
	testutil.WaitUntil(t, "the write-back", func() bool { return !b.Limiter().Degraded() })

	api := a.Policy().Limit("api")
	key := testutil.Must(a.Policy().ParseKey(api, []string{clientAddress}))
	testutil.WaitUntilSuccess(t, "the reset", func() error { return a.Reset(t.Context(), api, key) })
	b.waitForReplication()
	server.Pause()
	defer server.Resume()
	b.assertAdmitted(clientAddress, true, true, false)
}
