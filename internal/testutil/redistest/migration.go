package redistest

import (
	"strconv"

	"github.com/weir/weir/internal/testutil"
)

// Migration is a slot migration in progress. Until Finish, the source replies ASK for
// keys that it does not hold, and TRYAGAIN for a command whose keys are on both nodes.
type Migration struct {
	cluster        *Cluster
	slot           int
	source, target *Server
}

// BeginMigration marks slot as migrating to the primary target, and moves no keys.
func (c *Cluster) BeginMigration(slot int, target *Server) *Migration {
	c.tb.Helper()
	m := &Migration{cluster: c, slot: slot, source: c.Owner(slot), target: target}
	m.setSlot(m.target, "IMPORTING", m.source)
	m.setSlot(m.source, "MIGRATING", m.target)
	return m
}

// MoveKeys moves up to limit keys and returns their number.
func (m *Migration) MoveKeys(limit int) int {
	tb := m.cluster.tb
	tb.Helper()
	keys, err := m.source.Do("CLUSTER", "GETKEYSINSLOT", strconv.Itoa(m.slot), strconv.Itoa(limit)).AsStrSlice()
	if err != nil {
		tb.Fatalf("redistest: CLUSTER GETKEYSINSLOT: %v", err)
	}
	if len(keys) == 0 {
		return 0
	}
	timeout := strconv.FormatInt(testutil.WaitTimeout.Milliseconds(), 10)
	command := []string{"MIGRATE", loopback, strconv.Itoa(m.target.port), "", "0", timeout}
	if m.target.Password != "" {
		command = append(command, "AUTH", m.target.Password)
	}
	m.source.Do(append(append(command, "KEYS"), keys...)...)
	return len(keys)
}

// Finish moves the remaining keys, assigns the slot to the target, and returns when every
// running node reports the new owner.
func (m *Migration) Finish() {
	m.cluster.tb.Helper()
	for movedCount := 1; movedCount > 0; {
		movedCount = m.MoveKeys(1000)
	}
	// The target is updated first, or the two nodes would redirect clients to each other.
	m.setSlot(m.target, "NODE", m.target)
	m.setSlot(m.source, "NODE", m.target)
	m.cluster.WaitForFailover(m.slot, m.source)
}

func (m *Migration) setSlot(node *Server, state string, peer *Server) {
	m.cluster.tb.Helper()
	node.Do("CLUSTER", "SETSLOT", strconv.Itoa(m.slot), state, peer.getClusterID())
}
