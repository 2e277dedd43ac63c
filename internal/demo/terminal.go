package demo

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/weir/weir/internal/server"
)

const (
	statsRowFormat = "%-10s %8s %8s  %s"
	barWidth       = 20
)

func (d *demo) printInstructions() {
	storeDescription := "a store in memory"
	if d.Redis != "" {
		storeDescription = "your Redis, under the prefix " + d.keyPrefix
	}
	fmt.Fprintf(d.Out, `Two gateways are in front of a sample backend. They share %s.

  Dashboard: %s

Try them in another terminal. Together they allow you three calls a minute:

  curl -i %s
  curl -i %s

Ctrl-C stops the demo.

`, storeDescription, d.gateways[0].buildURL(server.Admin, "/"), d.gateways[0].buildURL(server.Proxy, "/hello"), d.gateways[1].buildURL(server.Proxy, "/hello"))
}

// printStats prints each client's request counts until ctx is canceled.
func (d *demo) printStats(ctx context.Context) {
	const ticksPerPrint = 10 // applies only if d.Redraw is false
	eraseSequence, tickCount := "", 0
	runPeriodically(ctx, time.Second, func() {
		if tickCount++; !d.Redraw && tickCount%ticksPerPrint != 1 {
			return
		}
		rows := []string{fmt.Sprintf(statsRowFormat, "customer", "allowed", "refused", "share allowed")}
		for _, c := range d.clients {
			rows = append(rows, c.formatStatsRow())
		}
		fmt.Fprintln(d.Out, eraseSequence+strings.Join(rows, "\n"))
		if d.Redraw {
			eraseSequence = fmt.Sprintf("\x1b[%dF\x1b[J", len(rows)) // move the cursor to the first row and erase below it
		}
	})
}

func (c *client) formatStatsRow() string {
	allowedCount, refusedCount, timeoutCount := c.allowedCount.Load(), c.refusedCount.Load(), c.timeoutCount.Load()
	filledWidth := int(allowedCount * barWidth / max(allowedCount+refusedCount+timeoutCount, 1))
	bar := strings.Repeat("█", filledWidth) + strings.Repeat("░", barWidth-filledWidth)
	if timeoutCount > 0 {
		bar += fmt.Sprintf("  %d timed out", timeoutCount)
	}
	if failedCount := c.failedCount.Load(); failedCount > 0 {
		bar += fmt.Sprintf("  %d failed", failedCount)
	}
	return fmt.Sprintf(statsRowFormat, c.name, fmt.Sprint(allowedCount), fmt.Sprint(refusedCount), bar)
}
