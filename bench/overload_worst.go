package main

import (
	"io"
	"math"
	"slices"
)

// maxLossRatio bounds the goodput that Weir loses in its worst scenario, over what a peer
// loses in its own.
const maxLossRatio = 0.5

// A worstScenario is the scenario in which an implementation has the least goodput.
type worstScenario struct {
	name string
	// lostPercent is NaN if the implementation has no sample.
	lostPercent   float64
	hasInvalidRun bool
}

func findWorstScenario(results []scenarioResult, implementationName string) worstScenario {
	worst := worstScenario{lostPercent: math.NaN()}
	for _, r := range results {
		worst.hasInvalidRun = worst.hasInvalidRun || r.runErrors[implementationName] != nil
		if lost := max(100-r.aggregateMetric(implementationName, metricGoodput), 0); !math.IsNaN(lost) && (worst.name == "" || lost > worst.lostPercent) {
			worst.name, worst.lostPercent = r.name, lost
		}
	}
	return worst
}

// evaluateLossTarget compares Weir's worst scenario with a peer's.
func evaluateLossTarget(weirWorst, peerWorst worstScenario) targetStatus {
	switch {
	case weirWorst.hasInvalidRun, peerWorst.hasInvalidRun:
		return statusInvalid
	case weirWorst.name == "", peerWorst.name == "":
		return statusNotRun
	case weirWorst.lostPercent <= maxLossRatio*peerWorst.lostPercent:
		return statusMet
	}
	return statusMissed
}

// printWorstScenarios prints each implementation's worst scenario, and returns the number of
// peers against which Weir misses maxLossRatio.
func printWorstScenarios(out io.Writer, results []scenarioResult) (missedCount int) {
	// A limiter that starts low loses most in a cold start, which would hide its other results.
	overloaded := slices.DeleteFunc(slices.Clone(results), func(r scenarioResult) bool { return r.workload.overload.IsHealthy })
	weirWorst := findWorstScenario(results, weirAdaptive.name)
	table := [][]string{{"Implementation", "Worst scenario", "% lost", "Weir's loss ÷ this", "Status", "Worst overloaded scenario", "% lost"}}
	for _, impl := range results[0].implementations {
		worst, worstOverloaded := findWorstScenario(results, impl.name), findWorstScenario(overloaded, impl.name)
		lossRatio, status := math.NaN(), targetStatus("")
		if !impl.runsGateway {
			if status = evaluateLossTarget(weirWorst, worst); status == statusMissed {
				missedCount++
			}
			if worst.lostPercent > 0 {
				lossRatio = weirWorst.lostPercent / worst.lostPercent
			}
		}
		table = append(table, []string{
			impl.name, worst.name, formatNumber(worst.lostPercent), formatNumber(lossRatio), string(status), worstOverloaded.name, formatNumber(worstOverloaded.lostPercent),
		})
	}
	printTable(out, "Target: Weir's worst scenario loses at most half as much goodput as each peer's worst", table)
	return missedCount
}
