package main

import (
	"math"

	"github.com/weir/weir/internal/testutil/overloadsim"
)

// findBestFixedLimit returns the limit per node whose lowest goodput over scenarios is the
// highest, on the virtual clock. The scenarios share a backend and a node count. It tries
// quarters of the backend's worker count, from 0.5 to 4 times that count.
func findBestFixedLimit(scenarios []*overloadsim.Scenario) (bestLimit int) {
	bestGoodput := math.Inf(-1)
	for quarterCount := 2; quarterCount <= 16; quarterCount++ {
		limit, lowestGoodput := max(quarterCount*scenarios[0].WorkerCount/(4*len(scenarios[0].NodeShares)), 1), math.Inf(1)
		for _, s := range scenarios {
			result := overloadsim.Run(s, 1, func(node *overloadsim.Node) overloadsim.Limiter { return &fixedLimiter{node, limit} })
			if lowestGoodput = min(lowestGoodput, computeGoodput(s, result)); lowestGoodput <= bestGoodput {
				break
			}
		}
		if lowestGoodput > bestGoodput {
			bestLimit, bestGoodput = limit, lowestGoodput
		}
	}
	return bestLimit
}

// A fixedLimiter simulates a fixed "concurrent" without a queue.
type fixedLimiter struct {
	node          *overloadsim.Node
	freeSlotCount int
}

func (l *fixedLimiter) Arrive(r *overloadsim.Request) {
	if l.freeSlotCount == 0 {
		l.node.Shed(r)
		return
	}
	l.freeSlotCount--
	l.node.Forward(r)
}

func (l *fixedLimiter) Leave(*overloadsim.Request)                        {}
func (l *fixedLimiter) Respond(*overloadsim.Request, overloadsim.Outcome) {}
func (l *fixedLimiter) Release(*overloadsim.Request)                      { l.freeSlotCount++ }
