package redistest

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"testing"

	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/testcert"
)

const slotCount = 16384

// clusterConfig disables replica migration, and allows the promotion of a replica
// regardless of data staleness.
const clusterConfig = `
cluster-enabled yes
cluster-node-timeout 1500
cluster-require-full-coverage no
cluster-allow-replica-migration no
cluster-replica-validity-factor 0
`

// Cluster is a Redis Cluster with a node timeout of 1.5 s. It keeps serving the other
// slots when some have no primary.
type Cluster struct {
	// Nodes are all the servers, the original primaries first, in slot order.
	Nodes []*Server

	tb testing.TB
}

// StartCluster divides the slots evenly among the primaries, and returns when every node
// has the slot map. That takes at least 2 s, Redis's startup delay for a primary.
// Failover requires at least three primaries. args are passed to every node.
func StartCluster(tb testing.TB, primaryCount, replicasPerPrimary int, args ...string) *Cluster {
	tb.Helper()
	return StartClusterTLS(tb, nil, primaryCount, replicasPerPrimary, args...)
}

// StartClusterTLS is like StartCluster, but every node requires TLS.
func StartClusterTLS(tb testing.TB, certs *testcert.Set, primaryCount, replicasPerPrimary int, args ...string) *Cluster {
	tb.Helper()
	c := &Cluster{tb: tb}
	for i := range primaryCount * (1 + replicasPerPrimary) {
		node := startServer(tb, serverSpec{config: dataNodeConfig + clusterConfig, args: args}.withTLS(certs))
		// Distinct epochs and a full mesh avoid waiting for gossip to converge.
		node.Do("CLUSTER", "SET-CONFIG-EPOCH", strconv.Itoa(i+1))
		if i < primaryCount {
			node.addSlots(i*slotCount/primaryCount, (i+1)*slotCount/primaryCount)
		}
		for _, peer := range c.Nodes {
			node.Do("CLUSTER", "MEET", loopback, strconv.Itoa(peer.port))
		}
		c.Nodes = append(c.Nodes, node)
	}
	for i, replica := range c.Nodes[primaryCount:] {
		id := c.Nodes[i%primaryCount].getClusterID()
		testutil.WaitUntilSuccess(tb, replica.Addr+" to discover its primary", func() error {
			_, err := replica.Try("CLUSTER", "REPLICATE", id)
			return err
		})
	}
	for i, replica := range c.Nodes[primaryCount:] {
		primary := c.Nodes[i%primaryCount]
		waitForReplica(tb, primary, replica)
		// Redis 7 omits a replica from CLUSTER SLOTS until its replication offset is nonzero.
		primary.Do("FLUSHALL")
	}
	for _, node := range c.Nodes {
		testutil.WaitUntilSuccess(tb, node.Addr+" to receive the slot map", func() error { return c.checkConverged(node) })
	}
	return c
}

func (s *Server) addSlots(first, end int) {
	s.tb.Helper()
	command := []string{"CLUSTER", "ADDSLOTS"} // ADDSLOTSRANGE needs Redis 7.
	for slot := first; slot < end; slot++ {
		command = append(command, strconv.Itoa(slot))
	}
	s.Do(command...)
}

func (s *Server) getClusterID() string {
	s.tb.Helper()
	return s.queryString("CLUSTER", "MYID")
}

func (c *Cluster) checkConverged(node *Server) error {
	ranges, err := querySlotRanges(node)
	if err != nil {
		return err
	}
	listedCount := 0
	for _, r := range ranges {
		listedCount += len(r.addrs)
	}
	if listedCount != len(c.Nodes) {
		return fmt.Errorf("CLUSTER SLOTS lists %d of %d nodes", listedCount, len(c.Nodes))
	}
	if state := parseInfoField(node.queryString("CLUSTER", "INFO"), "cluster_state"); state != "ok" {
		return fmt.Errorf("cluster_state is %q", state)
	}
	return nil
}

// URL returns a URL with the address of every node.
func (c *Cluster) URL() string { return formatSeedURL(c.Nodes) }

// Slot returns the slot that a key hashes to.
func (c *Cluster) Slot(key string) int {
	c.tb.Helper()
	nodes := filterRunning(c.Nodes)
	if len(nodes) == 0 {
		c.tb.Fatal("redistest: no node is running")
	}
	slot, err := nodes[0].Do("CLUSTER", "KEYSLOT", key).AsInt64()
	if err != nil {
		c.tb.Fatalf("redistest: CLUSTER KEYSLOT: %v", err)
	}
	return int(slot)
}

// Owner returns the primary of slot that all running nodes report. Until a failover
// completes, that server may be down.
func (c *Cluster) Owner(slot int) *Server {
	c.tb.Helper()
	return c.WaitForFailover(slot, nil)
}

// WaitForFailover returns a slot's owner once it is not oldPrimary.
func (c *Cluster) WaitForFailover(slot int, oldPrimary *Server) *Server {
	c.tb.Helper()
	queryAddr := func(node *Server) (string, error) { return querySlotOwner(node, slot) }
	return primaryQuery{observers: c.Nodes, candidates: c.Nodes, queryAddr: queryAddr}.waitForAgreement(c.tb, oldPrimary)
}

func querySlotOwner(node *Server, slot int) (string, error) {
	ranges, err := querySlotRanges(node)
	if err != nil {
		return "", err
	}
	for _, r := range ranges {
		if r.first <= slot && slot <= r.last {
			return r.addrs[0], nil
		}
	}
	return "", fmt.Errorf("%s reports no owner of slot %d", node.Addr, slot)
}

// Replicas returns the running nodes that replicate a primary.
func (c *Cluster) Replicas(primary *Server) []*Server {
	c.tb.Helper()
	return slices.DeleteFunc(filterRunning(c.Nodes), func(s *Server) bool { return !s.isReplicaOf(primary) })
}

// WaitForSync returns when the replicas of the running primaries have every write made
// so far, so that a failover would lose no data.
func (c *Cluster) WaitForSync() {
	c.tb.Helper()
	for _, primary := range filterRunning(c.Nodes) {
		for _, replica := range c.Replicas(primary) {
			waitForReplica(c.tb, primary, replica)
		}
	}
}

// slotRange is an entry of CLUSTER SLOTS.
type slotRange struct {
	first, last int
	addrs       []string // the primary, then its replicas
}

func querySlotRanges(node *Server) ([]slotRange, error) {
	entries, err := node.Do("CLUSTER", "SLOTS").ToArray()
	if err != nil {
		return nil, err
	}
	ranges := make([]slotRange, len(entries))
	for i, entry := range entries {
		// An entry is [first, last, [host, port, ...], ...].
		fields, err := entry.ToArray()
		if err != nil {
			return nil, err
		}
		first, firstErr := fields[0].AsInt64()
		last, lastErr := fields[1].AsInt64()
		if err := errors.Join(firstErr, lastErr); err != nil {
			return nil, err
		}
		ranges[i] = slotRange{first: int(first), last: int(last)}
		for _, field := range fields[2:] {
			endpoint, err := field.ToArray()
			if err != nil {
				return nil, err
			}
			port, err := endpoint[1].AsInt64()
			if err != nil {
				return nil, err
			}
			ranges[i].addrs = append(ranges[i].addrs, formatLoopbackAddr(int(port)))
		}
	}
	return ranges, nil
}
