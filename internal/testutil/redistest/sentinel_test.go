package redistest

import "testing"

func TestSentinelFailsOver(t *testing.T) {
	t.Parallel()
	g := StartSentinel(t)
	setValue(t, connectClient(t, g.URL()), "k", "v")
	g.WaitForSync()

	oldPrimary, replica := g.Primary(), g.Replica()
	oldPrimary.Kill()
	if promoted := g.WaitForFailover(oldPrimary); promoted != replica {
		t.Fatalf("promoted %s, expected %s", promoted.Addr, replica.Addr)
	}
	assertValue(t, replica, "k", "v")
	replica.Do("SET", "k", "writable")
}
