package redistest

import (
	"strings"
	"testing"
)

func TestClusterFailsOver(t *testing.T) {
	t.Parallel()
	c := StartCluster(t, 3, 1)
	setValue(t, connectClient(t, c.URL()), "k", "v")
	c.WaitForSync()

	slot := c.Slot("k")
	oldPrimary := c.Owner(slot)
	replica := c.Replicas(oldPrimary)[0]
	oldPrimary.Kill()
	if promoted := c.WaitForFailover(slot, oldPrimary); promoted != replica {
		t.Fatalf("promoted %s, expected %s", promoted.Addr, replica.Addr)
	}
	assertValue(t, replica, "k", "v")

	oldPrimary.Restart()
	waitForReplica(t, replica, oldPrimary)
}

func TestSlotMigratesIncrementally(t *testing.T) {
	t.Parallel()
	c := StartCluster(t, 3, 0, "--requirepass", "secret")
	slot := c.Slot("{a}")
	source, target := c.Owner(slot), c.Owner(0)
	source.Do("MSET", "{a}1", "one", "{a}2", "two")

	migration := c.BeginMigration(slot, target)
	assertValue(t, source, "{a}1", "one")
	assertRedirect(t, source, "{a}absent", "ASK")
	if movedCount := migration.MoveKeys(1); movedCount != 1 {
		t.Errorf("moved %d keys, expected 1", movedCount)
	}
	migration.Finish()

	if owner := c.Owner(slot); owner != target {
		t.Errorf("owner = %s, expected %s", owner.Addr, target.Addr)
	}
	assertRedirect(t, source, "{a}1", "MOVED")
	assertValue(t, target, "{a}1", "one")
	assertValue(t, target, "{a}2", "two")
}

func assertRedirect(t *testing.T, s *Server, key, kind string) {
	t.Helper()
	if _, err := s.Try("GET", key); err == nil || !strings.Contains(err.Error(), kind) {
		t.Errorf("GET %s: error %v, expected %s", key, err, kind)
	}
}
