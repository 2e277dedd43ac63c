package main

import (
	"bufio"
	"encoding/csv"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"net/url"
	"os"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir/internal/engine"
)

type usageCommand struct {
	Limit  string   `arg:"" help:"The limit's name."`
	Key    []string `arg:"" optional:"" help:"The key's parts in order; by default every key."`
	Period string   `placeholder:"previous|DATE" help:"Each key's previous period, or the one at a date, month or time; by default the current one."`
	CSV    bool     `help:"Print the usage as CSV."`
	adminFlags
}

// usagePages yields the non-empty pages of a listing, or an error. Each is printed before the
// next is fetched, so memory use does not depend on the number of keys.
type usagePages = iter.Seq2[[]engine.Usage, error]

func (c *usageCommand) Run() error {
	switch {
	case c.JSON && c.CSV:
		return errors.New("--json and --csv are both set; choose one")
	case c.JSON:
		return printUsageJSON(c.fetchPages)
	case c.CSV:
		return printUsageCSV(c.fetchPages)
	}
	return printUsageTable(c.fetchPages)
}

func (c *usageCommand) fetchPages(yield func([]engine.Usage, error) bool) {
	query := url.Values{"limit": {c.Limit}, "key": c.Key, "period": {c.Period}}
	for {
		var report engine.UsageReport
		if err := c.callAPI("/v1/usage?"+query.Encode(), nil, &report); err != nil {
			if query.Has("cursor") {
				err = fmt.Errorf("the output is incomplete: %w", err)
			}
			yield(nil, err)
			return
		}
		if len(report.Usage) > 0 && !yield(report.Usage, nil) || report.NextCursor == "" {
			return
		}
		query.Set("cursor", report.NextCursor)
	}
}

func formatTimestamp(t time.Time) string { return t.Format(time.RFC3339Nano) }

func formatQuota(quota *int64, unlimitedText string) string {
	if quota == nil {
		return unlimitedText
	}
	return strconv.FormatInt(*quota, 10)
}

func printUsageTable(pages usagePages) error {
	header := "USED QUOTA START END KEY"
	for page, err := range pages {
		if err != nil {
			return err
		}
		rows := make([][]any, len(page))
		for i, u := range page {
			rows[i] = []any{u.Used, formatQuota(u.Quota, "unlimited"), formatTimestamp(u.PeriodStart), formatTimestamp(u.PeriodEnd), strings.Join(u.Key, " ")}
		}
		printTable(header, rows)
		header = ""
	}
	if header != "" {
		printNote("no usage in that period")
	}
	return nil
}

// printUsageJSON prints one document, which an error leaves unterminated.
func printUsageJSON(pages usagePages) error {
	output, separator := bufio.NewWriter(os.Stdout), "\n  "
	_, _ = output.WriteString(`{"usage": [`) // Flush returns a write error
	for page, err := range pages {
		if err != nil {
			return err
		}
		for _, u := range page {
			encoded, _ := json.Marshal(u)
			fmt.Fprintf(output, "%s%s", separator, encoded)
			separator = ",\n  "
		}
		if err := output.Flush(); err != nil {
			return err
		}
	}
	_, _ = output.WriteString("\n]}\n")
	return output.Flush()
}

func printUsageCSV(pages usagePages) error {
	output := csv.NewWriter(os.Stdout)
	_ = output.Write([]string{"limit", "key", "used", "quota", "period_start", "period_end"}) // Error returns a write error
	for page, err := range pages {
		if err != nil {
			return err
		}
		for _, u := range page {
			key := strings.Join(u.Key, "")
			if len(u.Key) > 1 {
				encoded, _ := json.Marshal(u.Key)
				key = string(encoded)
			}
			_ = output.Write([]string{
				escapeCell(u.Limit), escapeCell(key), strconv.FormatInt(u.Used, 10), formatQuota(u.Quota, ""),
				formatTimestamp(u.PeriodStart), formatTimestamp(u.PeriodEnd),
			})
		}
		if output.Flush(); output.Error() != nil {
			break
		}
	}
	output.Flush()
	return output.Error()
}

var (
	// formulaStart matches where a spreadsheet can find a formula: at the start of a cell, or
	// after a character that some locales use as a separator. It also matches an apostrophe,
	// so that distinct texts stay distinct.
	formulaStart = regexp.MustCompile(`(^|[;\t\n])([\p{Zs}"]*[-=+@－＝＋＠'])`)
	// numericText matches what a spreadsheet converts to a number, a date or a time, and
	// exactInteger the part of that whose digits it preserves.
	numericText  = regexp.MustCompile(`^([\d,]*\.?\d+([eE][-+]?\d+)?%?|\d{1,4}([-/:]\d{1,4}){1,2})$`)
	exactInteger = regexp.MustCompile(`^(0|[1-9]\d{0,10})$`)
)

// escapeCell inserts an apostrophe wherever a spreadsheet would evaluate or alter text.
func escapeCell(text string) string {
	text = replaceControlCharacters(text)
	if strings.IndexAny(text, "\t\n") == 0 || numericText.MatchString(text) && !exactInteger.MatchString(text) {
		return "'" + formulaStart.ReplaceAllString(text, "$1'$2")
	}
	return formulaStart.ReplaceAllString(text, "$1'$2")
}
