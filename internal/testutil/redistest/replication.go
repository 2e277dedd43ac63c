package redistest

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/weir/weir/internal/testutil"
)

// formatSeedURL lists every server, so that a client can start with any of them down.
func formatSeedURL(servers []*Server, params ...string) string {
	var query []string
	for _, s := range servers[1:] {
		query = append(query, "addr="+s.Addr)
	}
	return strings.TrimSuffix(servers[0].URL()+"?"+strings.Join(append(query, params...), "&"), "?")
}

// filterRunning returns the servers that are neither killed nor paused.
func filterRunning(servers []*Server) []*Server {
	return slices.DeleteFunc(slices.Clone(servers), func(s *Server) bool { return !s.isRunning() })
}

// A primaryQuery queries each observer for the address of the primary among candidates.
type primaryQuery struct {
	observers  []*Server
	candidates []*Server
	queryAddr  func(observer *Server) (addr string, err error)
}

// waitForAgreement returns the candidate that every running observer reports as primary,
// once it differs from oldPrimary. oldPrimary may be nil.
func (q primaryQuery) waitForAgreement(tb testing.TB, oldPrimary *Server) *Server {
	tb.Helper()
	var primary *Server
	testutil.WaitUntilSuccess(tb, "agreement on a primary", func() (err error) {
		if primary, err = q.getAgreedPrimary(); err == nil && primary == oldPrimary {
			return fmt.Errorf("the primary is still %s", oldPrimary.Addr)
		}
		return err
	})
	return primary
}

func (q primaryQuery) getAgreedPrimary() (*Server, error) {
	var addrs []string
	for _, observer := range filterRunning(q.observers) {
		addr, err := q.queryAddr(observer)
		if err != nil {
			return nil, err
		}
		addrs = append(addrs, addr)
	}
	if len(addrs) == 0 {
		return nil, errors.New("no server is running")
	}
	addrs = slices.Compact(addrs)
	i := slices.IndexFunc(q.candidates, func(s *Server) bool { return s.Addr == addrs[0] })
	if len(addrs) > 1 || i < 0 {
		return nil, fmt.Errorf("the reported primaries are %q", addrs)
	}
	return q.candidates[i], nil
}

// waitForReplica returns when replica reaches the primary's current replication offset.
func waitForReplica(tb testing.TB, primary, replica *Server) {
	tb.Helper()
	offset := primary.InfoInt("master_repl_offset")
	testutil.WaitUntilSuccess(tb, replica.Addr+" to synchronize with "+primary.Addr, func() error {
		if !replica.isReplicaOf(primary) || replica.Info("master_link_status") != "up" {
			return errors.New("the replica is not connected")
		}
		if lag := offset - replica.InfoInt("master_repl_offset"); lag > 0 {
			return fmt.Errorf("the replication lag is %d bytes", lag)
		}
		return nil
	})
}

func (s *Server) isReplicaOf(primary *Server) bool {
	s.tb.Helper()
	return loopback+":"+s.Info("master_port") == primary.Addr
}
