package redisstore_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
)

// startLeakCheck returns a function that waits until all goroutines started after this
// call have exited and the servers have no connections from stores.
func startLeakCheck(t *testing.T, servers ...*redistest.Server) func() {
	existing := goleak.IgnoreCurrent()
	return func() {
		t.Helper()
		for _, server := range servers {
			testutil.WaitUntil(t, "connections to close", func() bool { return !strings.Contains(listClients(server), "addr=127.0.0.1") })
		}
		testutil.WaitUntil(t, "goroutines to end", func() bool { return goleak.Find(existing) == nil })
	}
}

func TestCloseReleasesGoroutinesAndConnections(t *testing.T) {
	server, group := redistest.Start(t), redistest.StartSentinel(t)
	assertNoLeaks := startLeakCheck(t, server)
	for _, url := range []string{server.URL(), group.URL()} {
		nodes := newNodeGroup(t, url, redisstore.Options{})
		nodes.assertSharedQuota("client", quota)
		nodes.close()
		nodes.close()
		if _, err := nodes[0].Decide(t.Context(), newChecks("other", quotaRules...)); !errors.Is(err, weir.ErrClosed) {
			t.Errorf("Decide after Close returned %v, expected ErrClosed", err)
		}
	}
	assertNoLeaks()
}

func TestCloseOnFailingClusterReleasesResources(t *testing.T) {
	cluster := redistest.StartCluster(t, 3, 0)
	assertNoLeaks := startLeakCheck(t, cluster.Nodes[1:]...)
	nodes := newNodeGroup(t, cluster.URL(), redisstore.Options{Timeout: testutil.WaitTimeout})
	cluster.Nodes[0].Kill()
	nodes.sendRequests(nodes[0].findKeyInPartition(0, "on the killed primary"), 1)
	nodes.waitForOutage()

	cluster.Nodes[1].Pause()
	var callers sync.WaitGroup
	for _, n := range nodes {
		callers.Go(func() {
			key := n.findKeyInPartition(partitionCount/2, "on the paused primary")
			if _, err := n.Decide(t.Context(), newChecks(key, quotaRules...)); !errors.Is(err, weir.ErrClosed) {
				t.Errorf("a decision interrupted by Close returned %v, expected ErrClosed", err)
			}
		})
	}
	nodes.assertSharedQuota(nodes[0].findKeyInPartition(partitionCount-1, "on the healthy primary"), quota)
	nodes.close()
	callers.Wait()
	cluster.Nodes[1].Resume()
	assertNoLeaks()
}

func TestCloseAbortsConnectionHandshake(t *testing.T) {
	server := redistest.Start(t)
	proxy := redistest.StartProxy(t, server)
	assertNoLeaks := startLeakCheck(t, server)
	n := newNode(t, withParameters(proxy.URL(), "dial_timeout=1m"), redisstore.Options{Timeout: testutil.WaitTimeout})
	server.Pause()
	proxy.CloseConnections()
	testutil.WaitUntil(t, "a decision to wait for a new connection", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		_, err := n.Decide(ctx, newChecks("client", countingRules...))
		return errors.Is(err, context.DeadlineExceeded)
	})
	n.store.Close()
	server.Resume()
	assertNoLeaks()
}
