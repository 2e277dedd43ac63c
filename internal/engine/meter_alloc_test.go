//go:build !race

package engine_test

import (
	"testing"

	"github.com/weir/weir/internal/testutil"
)

// The race detector makes sync.Pool discard items.
func TestMeteredDecisionDoesNotAllocate(t *testing.T) {
	e := newEngine(t, "limits: {budget: {key: ip, meter: true, rate: 1000000/month}}")
	request := newGetRequest("/")
	testutil.AssertEqual(t, "allocations", testing.AllocsPerRun(1000, func() { e.Decide(t.Context(), request).Finish() }), 0)
}
