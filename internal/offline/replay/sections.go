package replay

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/dustin/go-humanize"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/policy"
)

// A section is a formatted part of the report, shared by the text and HTML output.
type section struct {
	Title    string
	Lines    []string
	Warnings []string
	Charts   []chart
	// The first row of each table is the header.
	Tables [][][]string
	Code   string
}

func (s *section) addLine(format string, args ...any) {
	s.Lines = append(s.Lines, fmt.Sprintf(format, args...))
}

func (r *Report) buildSections() []section {
	sections := []section{r.buildSummarySection()}
	for _, l := range r.Limits {
		sections = append(sections, r.buildLimitSection(l))
	}
	if r.Comparison != nil {
		sections = append(sections, r.buildComparisonSection(r.Comparison))
	}
	for _, c := range r.Algorithms {
		sections = append(sections, buildAlgorithmSection(c))
	}
	for _, s := range r.Suggestions {
		sections = append(sections, buildSuggestionSection(s))
	}
	return sections
}

func (r *Report) buildSummarySection() section {
	s := section{Title: "Replay of " + r.Policy, Warnings: slices.Clone(r.Warnings)}
	s.addLine("%s, from %s to %s UTC.", formatCount(r.RequestCount, "request"), formatTime(r.StartTime), formatTime(r.EndTime))
	r.describeOutcome(&s, &r.Outcome)
	if r.SkippedCount > 0 {
		s.Warnings = append(s.Warnings, fmt.Sprintf("%s of %s could not be read:", formatNumber(r.SkippedCount), formatCount(r.LineCount, "line")))
		for _, p := range r.Problems {
			s.Warnings = append(s.Warnings, fmt.Sprintf("  %s:%d: %s", p.File, p.Line, p.Reason))
		}
	}
	return s
}

func (r *Report) describeOutcome(s *section, o *Outcome) {
	skippedCount := len(slices.DeleteFunc(slices.Clone(o.Limits), func(l Limit) bool { return l.LimitStats != nil }))
	if skippedCount == len(o.Limits) {
		s.addLine("No limit was evaluated, so the report has no refusal counts.")
		return
	}
	s.addLine("%s allowed, %s refused (%s).", formatNumber(o.AllowedCount), formatNumber(o.RefusedCount), formatPercent(o.RefusedCount, r.RequestCount))
	if skippedCount > 0 {
		s.addLine("That leaves out %s not evaluated.", formatCount(skippedCount, "limit"))
	}
	if o.DelayedCount > 0 {
		s.addLine("Delayed %s of the allowed requests.", formatNumber(o.DelayedCount))
	}
	if o.InvalidCount > 0 {
		s.addLine("%s could not be counted, and would have received status 400.", formatNumber(o.InvalidCount))
	}
	s.addLine("Peak load: %s offered, %s at the backend.", r.PeakOffered, o.PeakAllowed)
	a := r.buildAxis()
	s.Charts = []chart{
		{"Requests", a, layer{"allowed", a.sumByColumn(o.allowedSeries)}, layer{"refused", a.sumByColumn(r.offeredSeries)}},
		{"Busiest second", a, layer{"at the backend", a.maxByColumn(o.allowedSeries)}, layer{"held back", a.maxByColumn(r.offeredSeries)}},
	}
}

func (p Peak) String() string {
	if p.PerSecond == 0 {
		return "nothing"
	}
	return fmt.Sprintf("%s/s (%s)", formatNumber(p.PerSecond), formatTime(p.At))
}

func (l Limit) formatSummary() string {
	switch {
	case l.LimitStats == nil:
		return "Not evaluated: " + l.SkipReason + "."
	case l.MatchedCount == 0:
		return "Matched no request."
	}
	refusedText, delayedText := "Refused", "Delayed"
	if l.Mode == policy.Shadow.String() {
		refusedText, delayedText = "In shadow mode. Would have refused", "Would have delayed"
	}
	text := fmt.Sprintf("%s %s of %s (%s), from %s.", refusedText, formatNumber(l.RefusedCount), formatCount(l.MatchedCount, "request"),
		formatPercent(l.RefusedCount, l.MatchedCount), formatCount(l.ClientsRefused, "client"))
	if l.BannedCount > 0 {
		text += fmt.Sprintf(" %s of them started a ban or arrived during one.", formatNumber(l.BannedCount))
	}
	if l.DelayedCount > 0 {
		text += fmt.Sprintf(" %s %s.", delayedText, formatNumber(l.DelayedCount))
	}
	return text
}

func (r *Report) buildLimitSection(l Limit) section {
	s := section{Title: "Limit " + l.Name, Lines: []string{l.formatSummary()}}
	if l.LimitStats == nil || l.RefusedCount == 0 {
		return s
	}
	a, peak := r.buildAxis(), l.Timeline[0]
	for _, m := range l.Timeline {
		if m.RefusedCount > peak.RefusedCount {
			peak = m
		}
	}
	s.addLine("The worst %s began at %s, with %s.", formatDuration(float64(a.step)), formatTime(peak.At), formatCount(peak.RefusedCount, "refusal"))
	s.Charts = []chart{{Title: "Refusals", axis: a, Total: layer{"refused", a.sumByColumn(l.refusalSeries)}}}
	table := [][]string{{"Client", "Refused", "First", "Last"}}
	for _, c := range l.TopClients {
		table = append(table, []string{c.Client, formatNumber(c.RefusedCount), formatTime(c.FirstRefusalTime), formatTime(c.LastRefusalTime)})
	}
	s.addTable(table)
	return s
}

func (s *section) addTable(table [][]string) {
	if len(table) > 1 {
		s.Tables = append(s.Tables, table)
	}
}

func (r *Report) buildComparisonSection(c *Comparison) section {
	s := section{Title: "Changing to " + c.Policy}
	r.describeOutcome(&s, &c.Outcome)
	for _, l := range c.Limits {
		s.addLine("Limit %s: %s", l.Name, l.formatSummary())
	}
	s.addLine("Gaining: %s, with %s newly allowed in all.", formatCount(c.LessRefusedClientCount, "client"), formatCount(c.NewlyAllowed, "request"))
	s.addLine("Losing: %s, with %s newly refused in all.", formatCount(c.MoreRefusedClientCount, "client"), formatCount(c.NewlyRefused, "request"))
	addChangeTable := func(heading string, changes []ClientChange) {
		table := [][]string{{heading, "Refused before", "Refused after"}}
		for _, change := range changes {
			table = append(table, []string{change.Client, formatNumber(change.RefusedBefore), formatNumber(change.RefusedAfter)})
		}
		s.addTable(table)
	}
	addChangeTable("Gains", c.LessRefusedClients)
	addChangeTable("Loses", c.MoreRefusedClients)
	return s
}

func buildAlgorithmSection(c AlgorithmComparison) section {
	s := section{Title: "Algorithms for " + c.Limit}
	table := [][]string{{"Algorithm", "Refused", "Clients", "Worst burst"}}
	for _, t := range c.Results {
		if t.AlgorithmStats == nil {
			s.addLine("%s was not evaluated: %s.", t.Algorithm, t.SkipReason)
			continue
		}
		var bursts []string
		for _, b := range t.MaxBursts {
			bursts = append(bursts, formatNumber(b.AllowedCost)+" in "+formatDuration(b.Seconds))
		}
		table = append(table, []string{t.Algorithm, formatNumber(t.RefusedCount), formatNumber(t.ClientsRefused), strings.Join(bursts, ", ")})
	}
	if e := c.CounterError; e != nil {
		s.addLine("Against the log, the counter is wrong on %s of requests: it allows %s that the log refuses, and refuses %s that it allows.",
			formatPercent(e.WronglyAllowed+e.WronglyRefused, e.MatchedCount), formatNumber(e.WronglyAllowed), formatNumber(e.WronglyRefused))
	}
	s.addTable(table)
	return s
}

func buildSuggestionSection(suggestion Suggestion) section {
	s := section{Title: "Suggestion for " + suggestion.Limit, Code: suggestion.YAML}
	if suggestion.ClientCount == 0 {
		s.addLine("None: the limit matched no request.")
		return s
	}
	unaffectedCount := int64(suggestion.ClientCount - suggestion.ClientsRefused)
	s.addLine("The lowest numbers that leave %v%% of clients untouched. Keep the limit's other fields.", suggestion.Percent)
	s.addLine("Replayed, they leave %s of %s untouched (%s), and refuse %s.",
		formatNumber(unaffectedCount), formatCount(suggestion.ClientCount, "client"), formatPercent(unaffectedCount, int64(suggestion.ClientCount)), formatCount(suggestion.RefusedCount, "request"))
	return s
}

func formatNumber[N int | int64](n N) string { return humanize.Comma(int64(n)) }

func formatCount[N int | int64](n N, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return formatNumber(n) + " " + noun
}

// formatPercent formats part/total. It never rounds a non-zero part to 0%, or a part
// below total to 100%.
func formatPercent(part, total int64) string {
	switch percentage := 100 * float64(part) / float64(max(total, 1)); {
	case part > 0 && percentage < 0.01:
		return "under 0.01%"
	case part < total && percentage > 99.99:
		return "over 99.99%"
	default:
		return strconv.FormatFloat(percentage, 'f', 2, 64) + "%"
	}
}

func formatTime(t time.Time) string { return t.Format(time.DateTime) }

// formatDuration formats seconds in the duration syntax of policy files.
func formatDuration(seconds float64) string {
	text := strings.TrimPrefix(policy.FormatRate(weir.Limit{Period: time.Duration(seconds*1e6+0.5) * time.Microsecond}), "0/")
	if !unicode.IsDigit(rune(text[0])) {
		return "1" + text
	}
	return text
}
