package main

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
)

// saturationPercent is the utilization at which a core is reported as a bottleneck.
const saturationPercent = 95

// printReport prints results as Markdown, and returns the number of missed targets plus
// invalid runs.
func printReport(out io.Writer, results []scenarioResult) (failureCount int) {
	for remaining := results; len(remaining) > 0; {
		groupSize := 1
		for groupSize < len(remaining) && remaining[groupSize].groupName() == remaining[0].groupName() {
			groupSize++
		}
		printGroup(out, remaining[:groupSize])
		remaining = remaining[groupSize:]
	}
	return printTargets(out, results) + printInvalidRuns(out, results)
}

func (sc scenario) groupName() string {
	group, _, _ := strings.Cut(sc.name, "/")
	return group
}

func printGroup(out io.Writer, results []scenarioResult) {
	table := [][]string{{"Scenario", "Implementation"}}
	for _, m := range columns {
		table[0] = append(table[0], string(m))
	}
	table[0] = append(table[0], "Notes")
	for _, r := range results {
		for _, impl := range r.implementations {
			row := []string{r.name, impl.name}
			for _, m := range columns {
				row = append(row, formatNumber(r.aggregateMetric(impl.name, m)))
			}
			table = append(table, append(row, r.formatNotes(impl.name)))
		}
	}
	printTable(out, results[0].groupName(), table)
}

func (r scenarioResult) formatNotes(implementationName string) string {
	var notes []string
	if r.runErrors[implementationName] != nil {
		notes = append(notes, string(statusInvalid))
	}
	// The metricRSS condition excludes libraries, which have no RSS metric and are
	// expected to saturate both cores.
	if r.aggregateMetric(implementationName, metricRSS) > 0 && r.aggregateMetric(implementationName, metricCore1) >= saturationPercent {
		notes = append(notes, "core 1 saturated")
	}
	return strings.Join(notes, ", ")
}

func printTargets(out io.Writer, results []scenarioResult) (missedCount int) {
	table := [][]string{{"Scenario", "Target", "Measured", "Status"}}
	appendRow := func(scenarioName, target string, measuredValue float64, status targetStatus) {
		table = append(table, []string{scenarioName, target, formatNumber(measuredValue), string(status)})
		if status == statusMissed {
			missedCount++
		}
	}
	var excessCounts []float64
	exactnessStatus := statusMet
	for _, r := range results {
		for _, t := range r.targets {
			measuredValue, status := r.evaluateTarget(t)
			appendRow(r.name, t.String(), measuredValue, status)
		}
		for _, impl := range r.implementations {
			if !strings.HasPrefix(impl.name, "Weir") {
				continue
			}
			if excessCount := r.aggregateMetric(impl.name, metricExcess); !math.IsNaN(excessCount) {
				excessCounts = append(excessCounts, excessCount)
			}
			if r.runErrors[impl.name] != nil {
				exactnessStatus = statusInvalid
			}
		}
	}
	if excessCounts != nil {
		if slices.Max(excessCounts) > 0 {
			exactnessStatus = statusMissed
		}
		appendRow("all scenarios", "Weir: admissions over the limit = 0", slices.Max(excessCounts), exactnessStatus)
	}
	printTable(out, "Targets", table)
	return missedCount
}

func printInvalidRuns(out io.Writer, results []scenarioResult) (invalidCount int) {
	table := [][]string{{"Scenario", "Implementation", "Error"}}
	for _, r := range results {
		for _, impl := range r.implementations {
			if err := r.runErrors[impl.name]; err != nil {
				table = append(table, []string{r.name, impl.name, fmt.Sprintf("%.400s", strings.Join(strings.Fields(err.Error()), " "))})
			}
		}
	}
	printTable(out, "Invalid runs", table)
	return len(table) - 1
}

// printTable prints table, whose first row is the header, as Markdown. It omits empty
// columns, and prints nothing if there are no data rows.
func printTable(out io.Writer, title string, table [][]string) {
	if len(table) == 1 {
		return
	}
	lines := make([]string, len(table)+1)
	for column := range table[0] {
		if !slices.ContainsFunc(table[1:], func(row []string) bool { return row[column] != "" }) {
			continue
		}
		width := 3
		for _, row := range table {
			width = max(width, len([]rune(row[column])))
		}
		for i, row := range table {
			lines[i+min(i, 1)] += fmt.Sprintf("| %-*s ", width, strings.ReplaceAll(row[column], "|", `\|`))
		}
		lines[1] += "|" + strings.Repeat("-", width+2)
	}
	fmt.Fprintf(out, "\n### %s\n\n%s|\n", title, strings.Join(lines, "|\n"))
}

// formatNumber formats v with three significant digits. It returns "" for NaN, which means
// not measured.
func formatNumber(v float64) string {
	switch {
	case math.IsNaN(v):
		return ""
	case v >= 1e6:
		return formatNumber(v/1e6) + "M"
	case v >= 1e4:
		return formatNumber(v/1e3) + "k"
	case v >= 100:
		return strconv.FormatFloat(v, 'f', 0, 64)
	case v < 0.0005:
		return "0"
	}
	return strconv.FormatFloat(v, 'g', 3, 64)
}
