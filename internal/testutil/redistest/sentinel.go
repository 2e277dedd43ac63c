package redistest

import (
	"fmt"
	"strings"
	"testing"

	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/testcert"
)

// MasterSet is the primary's name in the sentinels' configuration.
const MasterSet = "weir"

// Sentinel is a primary and a replica monitored by three sentinels, with a failure
// timeout of 1 s.
type Sentinel struct {
	// Nodes are the two data servers, the original primary first.
	Nodes []*Server
	// Sentinels are the servers that monitor Nodes.
	Sentinels []*Server

	tb testing.TB
}

// StartSentinel returns when the group can fail over. args are passed to both data
// servers.
func StartSentinel(tb testing.TB, args ...string) *Sentinel {
	tb.Helper()
	return startSentinel(tb, nil, []string{"--sentinel"}, args)
}

// StartSentinelTLS is like StartSentinel, but every server requires TLS, and the
// sentinels require sentinelPassword.
func StartSentinelTLS(tb testing.TB, certs *testcert.Set, sentinelPassword string, args ...string) *Sentinel {
	tb.Helper()
	return startSentinel(tb, certs, []string{"--requirepass", sentinelPassword, "--sentinel"}, args)
}

func startSentinel(tb testing.TB, certs *testcert.Set, sentinelArgs, args []string) *Sentinel {
	tb.Helper()
	primary := StartTLS(tb, certs, args...)
	replica := startServer(tb, serverSpec{
		config: dataNodeConfig + fmt.Sprintf("replicaof %s %d\n", loopback, primary.port),
		args:   args,
	}.withTLS(certs))
	// A sentinel discovers replicas at startup, and then only every 10 s.
	waitForReplica(tb, primary, replica)

	g := &Sentinel{Nodes: []*Server{primary, replica}, tb: tb}
	for range 3 {
		g.Sentinels = append(g.Sentinels, startServer(tb, serverSpec{config: formatSentinelConfig(primary), args: sentinelArgs}.withTLS(certs)))
	}
	g.publishHelloMessages(primary)
	g.WaitForSync()
	return g
}

func formatSentinelConfig(primary *Server) string {
	config := fmt.Sprintf(`
sentinel monitor %[1]s %[2]s %[3]d 2
sentinel down-after-milliseconds %[1]s 1000
sentinel failover-timeout %[1]s 3000
`, MasterSet, loopback, primary.port)
	if primary.Password != "" {
		config += fmt.Sprintf("sentinel auth-pass %s %q\n", MasterSet, primary.Password)
	}
	return config
}

// publishHelloMessages sends the hello messages that the sentinels would otherwise
// take 2 s to exchange.
func (g *Sentinel) publishHelloMessages(primary *Server) {
	g.tb.Helper()
	for _, source := range g.Sentinels {
		// Address, ID and epoch of the sender; name, address and epoch of the primary.
		hello := fmt.Sprintf("%s,%d,%s,0,%s,%s,%d,0",
			loopback, source.port, source.queryString("SENTINEL", "MYID"), MasterSet, loopback, primary.port)
		for _, target := range g.Sentinels {
			if target != source {
				target.Do("PUBLISH", "__sentinel__:hello", hello)
			}
		}
	}
}

// URL returns a URL with the sentinels' addresses and the master set.
func (g *Sentinel) URL() string {
	return formatSeedURL(g.Sentinels, "master_set="+MasterSet)
}

// Primary returns the primary that all running sentinels report. Until a failover
// completes, that server may be down.
func (g *Sentinel) Primary() *Server {
	g.tb.Helper()
	return g.WaitForFailover(nil)
}

// Replica returns the data server that is not the Primary.
func (g *Sentinel) Replica() *Server {
	g.tb.Helper()
	if g.Primary() == g.Nodes[0] {
		return g.Nodes[1]
	}
	return g.Nodes[0]
}

// WaitForFailover returns the primary once it is not oldPrimary.
func (g *Sentinel) WaitForFailover(oldPrimary *Server) *Server {
	g.tb.Helper()
	return primaryQuery{observers: g.Sentinels, candidates: g.Nodes, queryAddr: queryPrimary}.waitForAgreement(g.tb, oldPrimary)
}

func queryPrimary(sentinel *Server) (string, error) {
	hostAndPort, err := sentinel.Do("SENTINEL", "GET-MASTER-ADDR-BY-NAME", MasterSet).AsStrSlice()
	return strings.Join(hostAndPort, ":"), err
}

// WaitForSync returns when the replica has every write made so far and the running
// sentinels are connected to it, so that a failover would lose no data.
func (g *Sentinel) WaitForSync() {
	g.tb.Helper()
	waitForReplica(g.tb, g.Primary(), g.Replica())
	for _, sentinel := range filterRunning(g.Sentinels) {
		testutil.WaitUntilSuccess(g.tb, sentinel.Addr+" to discover the replica", func() error { return checkPromotable(sentinel) })
	}
}

func checkPromotable(sentinel *Server) error {
	replicas, err := sentinel.Do("SENTINEL", "REPLICAS", MasterSet).ToArray()
	if err != nil {
		return err
	}
	if len(replicas) != 1 {
		return fmt.Errorf("the sentinel lists %d replicas, expected 1", len(replicas))
	}
	replica, err := replicas[0].AsStrMap()
	if err != nil {
		return err
	}
	// The run ID is empty until the sentinel has read the replica's INFO.
	if replica["flags"] != "slave" || replica["runid"] == "" {
		return fmt.Errorf("the replica is not promotable: %v", replica)
	}
	return nil
}
