package main

import (
	"cmp"
	"fmt"
	"net/url"
	"slices"
	"time"

	"github.com/weir/weir/internal/control/membership"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/server/admin"
)

type statusCommand struct{ adminFlags }

func (c *statusCommand) Run() error {
	return c.callAndPrint("/v1/status", nil, func(status admin.Status) {
		var nodeRows, limitRows [][]any
		allowedCounts, refusedCounts := make(map[string]uint64), make(map[string]uint64)
		for _, n := range status.Nodes {
			health := "healthy"
			if !n.Store.Healthy {
				health = "degraded: " + cmp.Or(n.Store.Error, "writing back usage")
			}
			nodeRows = append(nodeRows, []any{n.ID, n.Host, n.Version, n.ReportTime.Sub(n.StartTime).Round(time.Second), n.PolicyHash, n.Store.Kind + ", " + health})
			for _, l := range n.Limits {
				allowedCounts[l.Name] += l.AllowedCount + l.DelayedCount
				refusedCounts[l.Name] += l.RefusedCount + l.BannedCount + l.ShadowRefusedCount
			}
		}
		for _, l := range status.Limits {
			limitRows = append(limitRows, []any{l.Name, l.Mode, allowedCounts[l.Name], refusedCounts[l.Name]})
		}
		printTable("NODE HOST VERSION UP POLICY STORE", nodeRows)
		fmt.Println()
		printTable("LIMIT MODE ALLOWED REFUSED", limitRows)
		if queueRows := buildQueueRows(status); queueRows != nil {
			fmt.Println()
			printTable("QUEUE NODE LIMIT IN-FLIGHT LATENCY WAITING MEAN-WAIT SHED", queueRows)
		}
		if slices.ContainsFunc(status.Nodes, func(n membership.Node) bool { return n.PolicyHash != status.Nodes[0].PolicyHash }) {
			printNote("the nodes do not all have the same policy")
		}
		printNote(status.PartialWarning)
	})
}

// buildQueueRows returns a row for each limit with a queue, on each node that has used it.
func buildQueueRows(status admin.Status) (rows [][]any) {
	formatSeconds := func(seconds float64) string {
		if seconds == 0 {
			return "-"
		}
		return time.Duration(seconds * float64(time.Second)).Round(100 * time.Microsecond).String()
	}
	for _, n := range status.Nodes {
		for _, l := range n.Limits {
			if l.Queue == nil {
				continue
			}
			var limit, inFlight, latency any = "-", "-", "-"
			if adaptive := l.Queue.Adaptive; adaptive != nil {
				limit, inFlight, latency = formatAdaptiveLimit(adaptive), adaptive.InFlightCount, formatSeconds(adaptive.LatencySeconds)
			}
			meanWait := formatSeconds(l.Queue.WaitSeconds / float64(max(l.Queue.WaitCount, 1)))
			rows = append(rows, []any{l.Name, n.ID, limit, inFlight, latency, l.Queue.WaiterCount, meanWait, l.Queue.SumShedCounts()})
		}
	}
	slices.SortStableFunc(rows, func(a, b []any) int { return cmp.Compare(a[0].(string), b[0].(string)) })
	return rows
}

// formatAdaptiveLimit omits the limits that are at their maximum, which would dominate the sum.
func formatAdaptiveLimit(stats *engine.AdaptiveStats) string {
	switch stats.ReducedCount {
	case 0:
		return "max"
	case stats.ControllerCount:
		return fmt.Sprint(stats.ReducedLimit)
	}
	return fmt.Sprintf("%d (%d more at max)", stats.ReducedLimit, stats.ControllerCount-stats.ReducedCount)
}

type topCommand struct {
	Limit   string `arg:"" optional:"" help:"Show only the keys of this limit."`
	Refused bool   `xor:"ranking" help:"Sort by refusals instead of requests."`
	Shed    bool   `xor:"ranking" help:"Show the fair_by keys whose requests a queue has shed."`
	Count   int    `name:"number" short:"n" default:"20" help:"Number of keys to show."`
	adminFlags
}

func (c *topCommand) Run() error {
	query := url.Values{"limit": {c.Limit}, "n": {fmt.Sprint(c.Count)}}
	if c.Shed {
		return c.callAndPrint("/v1/shed?"+query.Encode(), nil, func(shed admin.ShedKeysResponse) {
			var rows [][]any
			for _, k := range shed.Keys {
				rows = append(rows, []any{k.ShedCount, k.Limit, k.Key.Text})
			}
			printKeyTable("SHED LIMIT FAIR-BY", rows, shed.PartialWarning)
		})
	}
	query.Set("refused", fmt.Sprint(c.Refused))
	return c.callAndPrint("/v1/top?"+query.Encode(), nil, func(top admin.TopKeysResponse) {
		var rows [][]any
		for _, k := range top.Keys {
			rows = append(rows, []any{k.RequestCount, k.RefusedCount, k.Limit, k.Key.Text})
		}
		printKeyTable("REQUESTS REFUSED LIMIT KEY", rows, top.PartialWarning)
	})
}

func printKeyTable(header string, rows [][]any, partialWarning string) {
	if printTable(header, rows); rows == nil {
		printNote("no matching keys in the last 1 to 2 minutes")
	}
	printNote(partialWarning)
}
