package main

import (
	"testing"

	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/testutil"
)

func TestFormatAdaptiveLimitOmitsMaximums(t *testing.T) {
	for expected, stats := range map[string]engine.AdaptiveStats{
		"max":                {ControllerCount: 2, Limit: 200_000},
		"12 (1 more at max)": {ControllerCount: 2, Limit: 100_012, ReducedCount: 1, ReducedLimit: 12},
		"20":                 {ControllerCount: 2, Limit: 20, ReducedCount: 2, ReducedLimit: 20},
	} {
		testutil.AssertEqual(t, "limit", formatAdaptiveLimit(&stats), expected)
	}
}
