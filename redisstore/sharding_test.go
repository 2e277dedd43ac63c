package redisstore_test

import (
	"fmt"
	"testing"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
	"github.com/weir/weir/store"
)

// A Cluster node that owns every slot and refuses CLUSTER commands behaves like a sharded
// Redis behind one endpoint.
func TestShardedRedisBehindOneEndpoint(t *testing.T) {
	t.Parallel()
	server := redistest.StartCluster(t, 1, 0).Nodes[0]
	setACL(append(readDocumentedACL(t), "-cluster"), server)
	nodes := newNodeGroup(t, withCredentials(server.URL(), documentedCredentials), redisstore.Options{})
	const userCount, globalLimit = 30, 50
	global := compileRules(weir.FixedWindow(globalLimit, year))[0]
	actual := nodes.decideConcurrently(userCount, func(i int) []weir.Check {
		return append(newChecks(fmt.Sprint("user-", i), quotaRules...), weir.Check{Rule: global, Key: "global", Cost: 1, Mode: store.Reserve})
	})
	if actual != (decisionCounts{admittedCount: globalLimit}) {
		t.Errorf("got %+v, expected %d admitted, all by Redis", actual, globalLimit)
	}
	nodes.assertSharedQuota(nodes[0].findKeyInPartition(partitionCount-1, "last"), quota)
}

func TestEndpointThatBecomesShardedIsDetected(t *testing.T) {
	t.Parallel()
	single, sharded := redistest.Start(t), redistest.StartCluster(t, 1, 0).Nodes[0]
	setACL(append(readDocumentedACL(t), "-cluster"), single, sharded)
	proxy := redistest.StartProxy(t, single)
	s := newStore(t, withCredentials(proxy.URL(), documentedCredentials), redisstore.Options{})
	if partition := s.Partition("client"); partition != 0 {
		t.Fatalf("a single server has the partition %d", partition)
	}
	proxy.SetTarget(sharded)
	proxy.CloseConnections()
	testutil.WaitUntilSuccess(t, "a decision with a receipt", func() error {
		return s.Decide(t.Context(), []weir.Check{{Rule: quotaRules[0], Key: "client", Cost: 1, Mode: store.Reserve}})
	})
	if s.Partition("client") == 0 {
		t.Error("the store still has one partition")
	}
}
