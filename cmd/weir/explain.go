package main

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/server/admin"
)

type explainCommand struct {
	Method string            `arg:"" help:"HTTP method, such as GET."`
	URL    string            `arg:"" help:"Path with an optional query, or an absolute URL."`
	IP     string            `placeholder:"ADDR" help:"Client IP address; by default an unused example address."`
	Header []string          `short:"H" sep:"none" placeholder:"K:V" help:"Request header. Repeatable."`
	Attr   map[string]string `mapsep:"none" placeholder:"K=V" help:"Value of a policy attribute. Repeatable."`
	Data   string            `short:"d" placeholder:"TEXT" help:"Request body."`
	adminFlags
}

func (c *explainCommand) Run() error {
	request := admin.ExplainRequest{Method: c.Method, URL: c.URL, IP: c.IP, Headers: make(http.Header), Attributes: c.Attr, Body: c.Data}
	for _, line := range c.Header {
		name, value, ok := strings.Cut(line, ":")
		if !ok {
			return errors.New(`-H: a header has no colon; write it as "Name: value"`)
		}
		request.Headers.Add(strings.TrimSpace(name), strings.TrimSpace(value))
	}
	return c.callAndPrint("/v1/explain", request, printExplanation)
}

func printExplanation(explanation engine.Explanation) {
	printf := func(format string, args ...any) { printLine(os.Stdout, format, args...) }
	switch {
	case explanation.Allowed:
		printf("Allowed.")
	case explanation.RefusedBy == "":
		printf("Answered with %d: %s.", explanation.Status, explanation.Reason)
	default:
		printf("Refused by %s with %d: %s.", explanation.RefusedBy, explanation.Status, cmp.Or(explanation.Reason, "it would pass in "+formatSecondsAsDuration(explanation.RetryAfter)))
	}
	for _, l := range explanation.Matched {
		printf("\n%s (%s)\n  key       %s", l.Name, l.Mode, l.Key.Text)
		if l.Tier != "" {
			printf("  tier      %s", l.Tier)
		}
		if l.Override != nil {
			printf("  override  %s", l.Override.Setting())
		}
		if l.SettledBy != "" {
			printf("  cost      %d reserved, and settled by %s", l.Cost, l.SettledBy)
		} else if l.Cost > 1 {
			printf("  cost      %d", l.Cost)
		}
		if q := l.Queue; q != nil {
			printf("  queue     %s priority, weight %g, shared by %s", q.Priority, q.Weight, q.FairBy)
		}
		if u := l.Usage; u != nil {
			printf("  metered   %d from %s to %s", u.Used, formatTimestamp(u.PeriodStart), formatTimestamp(u.PeriodEnd))
		}
		for _, q := range l.Quotas {
			state := "full again in " + formatSecondsAsDuration(q.ResetAfter)
			switch {
			case l.Banned:
				state = "banned for " + formatSecondsAsDuration(q.RetryAfter)
			case !q.Allowed && l.Queue != nil && q.Capacity > 0 && (q.Rate == "adaptive" || q.Rate == "concurrent"):
				state = "the request would wait in the queue"
			case !q.Allowed && q.RetryAfter > 0:
				state = "refuses for " + formatSecondsAsDuration(q.RetryAfter)
			case !q.Allowed:
				state = "refuses"
			case q.Remaining == q.Capacity:
				state = "unused"
			case q.Rate == "adaptive":
				state = "on this node"
			}
			if q.BillingAnchor != "" {
				state += "; each period starts on " + q.BillingAnchor
			}
			if q.Degraded {
				state += " (on this node: the store is failing)"
			}
			printf("  %-9s %d of %d left, %s", q.Rate, q.Remaining, q.Capacity, state)
		}
	}
	if len(explanation.Skipped) > 0 {
		printf("\nSkipped")
	}
	for _, l := range explanation.Skipped {
		printf("  %s: %s", l.Name, l.Reason)
	}
	printf("\nAttributes")
	for _, name := range slices.Sorted(maps.Keys(explanation.Attributes)) {
		printf("  %s: %q", name, explanation.Attributes[name])
	}
	if len(explanation.RequestHeaders) > 0 {
		printf("\nRequest headers")
	}
	for _, name := range slices.Sorted(maps.Keys(explanation.RequestHeaders)) {
		if value := explanation.RequestHeaders[name]; value != "" {
			printf("  %s: %q", name, value)
		} else {
			printf("  %s is removed", name)
		}
	}
}

func formatSecondsAsDuration(s float64) string {
	return fmt.Sprint(time.Duration(s * float64(time.Second)).Round(time.Millisecond))
}
