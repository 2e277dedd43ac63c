package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/term"

	"github.com/weir/weir/internal/offline/accesslog"
	"github.com/weir/weir/internal/offline/replay"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/compiler"
)

type replayCommand struct {
	Logs       []string          `arg:"" optional:"" name:"log" help:"Access logs, plain or gzipped; - or none for standard input."`
	Config     string            `required:"" env:"WEIR_CONFIG" placeholder:"FILE" help:"Policy file to evaluate."`
	Compare    string            `placeholder:"FILE" help:"Second policy file; list the clients that it refuses less or more often."`
	Algorithms bool              `help:"Evaluate each limit under all four algorithms."`
	Suggest    bool              `help:"Find the lowest rates at which --share percent of clients are never refused."`
	Share      string            `default:"99" placeholder:"PERCENT" help:"Percentage of clients that --suggest must never refuse; 99 by default."`
	JSON       bool              `help:"Print the report as JSON."`
	HTML       string            `placeholder:"OUT" help:"Also write the report as an HTML page with charts."`
	Top        uint16            `default:"10" placeholder:"N" help:"Maximum number of clients in each list; 10 by default."`
	Field      map[string]string `placeholder:"NAME=KEY" mapsep:"," help:"JSON key of a log field, as in ip=client.address."`
	Horizon    time.Duration     `default:"5m" help:"Reordering window for out-of-order lines."`
}

func (c *replayCommand) Run() error {
	opts, err := c.buildOptions()
	if err != nil {
		return err
	}
	var bar progressBar
	if term.IsTerminal(int(os.Stderr.Fd())) {
		opts.Log.Progress = bar.drawProgress
	}
	report, err := replay.Run(c.Logs, opts)
	if bar.clearLine(); err != nil {
		return err
	}
	if !c.JSON {
		printLine(os.Stdout, "%s", report.FormatText())
	} else if err := printJSON(report); err != nil {
		return err
	}
	if c.HTML == "" {
		return nil
	}
	var page bytes.Buffer
	if err := report.WriteHTML(&page); err != nil {
		return err
	}
	return os.WriteFile(c.HTML, page.Bytes(), 0o666)
}

func (c *replayCommand) buildOptions() (opts replay.Options, err error) {
	if len(c.Logs) == 0 {
		if term.IsTerminal(int(os.Stdin.Fd())) {
			return opts, errors.New("no log to replay; pass a file path or pipe a log to standard input")
		}
		c.Logs = []string{"-"}
	}
	if c.Horizon < 0 {
		return opts, fmt.Errorf("--horizon is %v; must be a non-negative duration, such as 5m", c.Horizon)
	}
	if err := c.validateHTMLPath(); err != nil {
		return opts, err
	}
	opts = replay.Options{
		CompareAlgorithms: c.Algorithms, TopN: int(c.Top),
		Log: accesslog.Options{Mapping: c.Field, Horizon: c.Horizon, Stdin: os.Stdin},
	}
	if c.Suggest {
		// Values up to 1 are rejected, because 0.99 is more likely a fraction than 0.99%.
		if opts.SuggestPercent, err = strconv.ParseFloat(strings.TrimSuffix(c.Share, "%"), 64); err != nil || !(opts.SuggestPercent > 1 && opts.SuggestPercent <= 100) {
			return opts, fmt.Errorf("--share %s is invalid; must be a percentage above 1 and at most 100, such as 99.9", c.Share)
		}
	}
	if opts.Policy, err = loadPolicy(c.Config); err == nil && c.Compare != "" {
		opts.Compare, err = loadPolicy(c.Compare)
	}
	return opts, err
}

func loadPolicy(path string) (*policy.Policy, error) {
	file, err := compiler.Load(path)
	if err != nil {
		return nil, err
	}
	return file.Policy, nil
}

// validateHTMLPath returns an error if c.HTML is a non-empty file without an HTML
// extension, so that "--html *.log" cannot overwrite a log.
func (c *replayCommand) validateHTMLPath() error {
	if info, err := os.Stat(c.HTML); err == nil && info.Size() > 0 && info.Mode().IsRegular() {
		if name := strings.ToLower(c.HTML); !strings.HasSuffix(name, ".html") && !strings.HasSuffix(name, ".htm") {
			return fmt.Errorf("--html would overwrite %s; use a new path or one that ends in .html", c.HTML)
		}
	}
	return nil
}

// A progressBar redraws a single line on standard error.
type progressBar struct {
	lastDrawTime time.Time
	bytesRead    int64
	// restartCount is the number of passes over the log before the current one.
	restartCount int
}

func (b *progressBar) drawProgress(bytesRead, totalBytes int64) {
	const width, interval = 30, 100 * time.Millisecond
	if bytesRead < b.bytesRead {
		b.restartCount++
	}
	if b.bytesRead = bytesRead; time.Since(b.lastDrawTime) < interval {
		return
	}
	b.lastDrawTime = time.Now()
	text := fmt.Sprint(bytesRead>>20, " MiB")
	if totalBytes > 0 {
		bytesRead = min(bytesRead, totalBytes) // a log can grow while it is read
		filledWidth := int(bytesRead * width / totalBytes)
		text = fmt.Sprintf("%s%s %3d%%", strings.Repeat("█", filledWidth), strings.Repeat("░", width-filledWidth), bytesRead*100/totalBytes)
	}
	if b.restartCount > 0 {
		text += fmt.Sprint("  pass ", b.restartCount+1)
	}
	fmt.Fprintf(os.Stderr, "\rReplaying %s\x1b[K", text)
}

func (b *progressBar) clearLine() {
	if !b.lastDrawTime.IsZero() {
		fmt.Fprint(os.Stderr, "\r\x1b[K")
	}
}
