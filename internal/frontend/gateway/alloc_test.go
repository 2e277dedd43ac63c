//go:build !race

package gateway

import "testing"

// The race detector makes sync.Pool drop items, so this file is excluded from race builds.
func TestForwardingDoesNotAllocate(t *testing.T) {
	requestFuncs := newRequestFuncs(newFixture(t, plainHTTP1))
	for _, name := range []string{"GET", "POST", "refused", "spent"} {
		if n := testing.AllocsPerRun(500, requestFuncs[name]); n != 0 {
			t.Errorf("%s: %v allocations per request, expected 0", name, n)
		}
	}
}
