package replay

import (
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"
)

// FormatText formats the report as plain text.
func (r *Report) FormatText() string {
	var b strings.Builder
	for _, s := range r.buildSections() {
		fmt.Fprintf(&b, "%s\n", s.Title)
		for _, line := range slices.Concat(s.Lines, s.Warnings) {
			fmt.Fprintf(&b, "  %s\n", line)
		}
		for _, c := range s.Charts {
			if c.Foreground.Values == nil { // a sparkline can show only one layer
				fmt.Fprintf(&b, "  %s  |%s|  %s\n", formatTime(r.StartTime), renderSparkline(c.Total.Values), formatTime(r.EndTime))
			}
		}
		for _, table := range s.Tables {
			b.WriteString("\n")
			columns := tabwriter.NewWriter(&b, 0, 0, 3, ' ', 0)
			for _, row := range table {
				fmt.Fprintf(columns, "  %s\n", strings.Join(row, "\t"))
			}
			columns.Flush()
		}
		if s.Code != "" {
			fmt.Fprintf(&b, "\n%s", s.Code)
		}
		b.WriteString("\n")
	}
	return strings.TrimSpace(b.String())
}

func renderSparkline(values []int64) string {
	const width = 36
	var peaks []int64
	for group := range slices.Chunk(values, (len(values)+width-1)/width) {
		peaks = append(peaks, slices.Max(group))
	}
	bars, maxPeak := []rune(" ▁▂▃▄▅▆▇█"), max(slices.Max(peaks), 1)
	line := make([]rune, len(peaks))
	for i, n := range peaks {
		line[i] = bars[(n*int64(len(bars)-1)+maxPeak-1)/maxPeak]
	}
	return string(line)
}
