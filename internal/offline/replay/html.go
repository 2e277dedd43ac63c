package replay

import (
	_ "embed"
	"fmt"
	"html/template"
	"io"
	"slices"
)

//go:embed report.html
var pageSource string

var pageTemplate = template.Must(template.New("report").Parse(pageSource))

// WriteHTML writes the report to w as one HTML page without scripts or external resources.
func (r *Report) WriteHTML(w io.Writer) error { return pageTemplate.Execute(w, r.buildSections()) }

// A chart is a bar chart over time. Foreground, if it has values, is drawn over Total,
// so Total.Name labels the visible remainder: Total minus Foreground.
type chart struct {
	Title             string
	axis              timeAxis
	Foreground, Total layer
}

type layer struct {
	Name   string
	Values []int64
}

// A column is one bar of a chart. Its heights are percentages of the chart height.
type column struct {
	ForegroundHeight, TotalHeight float64
	Label                         string
}

// FormatStep returns the duration of one column.
func (c chart) FormatStep() string { return formatDuration(float64(c.axis.step)) }

// FormatTimeLabels returns the labels of the start, middle and end of the x-axis.
func (c chart) FormatTimeLabels() []string {
	start, end := c.axis.getColumnTime(0), c.axis.getColumnTime(c.axis.columnCount)
	return []string{formatTime(start), formatTime(start.Add(end.Sub(start) / 2)), formatTime(end)}
}

// FormatScaleLabels returns the labels of the top, middle and bottom of the y-axis.
func (c chart) FormatScaleLabels() []string {
	return []string{formatNumber(c.computeScaleMax()), formatNumber(c.computeScaleMax() / 2), "0"}
}

// computeScaleMax returns the y-axis maximum: a round, even number that is at least
// the largest value.
func (c chart) computeScaleMax() int64 {
	maxValue := slices.Max(slices.Concat(c.Foreground.Values, c.Total.Values))
	for unit := int64(1); ; unit *= 10 {
		for _, n := range []int64{2, 4, 6, 8, 10, 12, 16} {
			if n*unit >= maxValue {
				return n * unit
			}
		}
	}
}

// BuildColumns returns the columns in time order.
func (c chart) BuildColumns() []column {
	columns, scaleMax := make([]column, c.axis.columnCount), c.computeScaleMax()
	computeHeight := func(n int64) float64 { return float64(n*10_000/scaleMax) / 100 }
	for i, total := range c.Total.Values {
		label, foreground := formatTime(c.axis.getColumnTime(i))+":", int64(0)
		if c.Foreground.Values != nil {
			foreground = c.Foreground.Values[i]
			label += fmt.Sprintf(" %s %s,", formatNumber(foreground), c.Foreground.Name)
		}
		columns[i] = column{computeHeight(foreground), computeHeight(total), fmt.Sprintf("%s %s %s", label, formatNumber(max(total-foreground, 0)), c.Total.Name)}
	}
	return columns
}
