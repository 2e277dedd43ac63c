package policy

import (
	"fmt"
	"net/netip"
	"strings"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/limiter/metering"
	"github.com/weir/weir/internal/overload/adaptive"
	"github.com/weir/weir/internal/policy/urlpath"
)

// Describe returns an English description of the limit, one sentence per element.
func (l *Limit) Describe() []string {
	scope := "Applies to every request"
	if l.when != nil {
		scope = "Applies when " + l.when.String()
	}
	if l.unless != nil {
		scope += ", unless " + l.unless.String()
	}
	lines := []string{scope + ".", "Counts each " + l.key.String() + " apart."}
	if len(l.key.parts) == 0 {
		lines[1] = "Counts all clients together."
	}
	addSentence := func(caseDescription, format string, args ...any) {
		sentence := fmt.Sprintf(format, args...) + "."
		if caseDescription != "" {
			sentence = "For " + caseDescription + ": " + sentence
		}
		lines = append(lines, strings.ToUpper(sentence[:1])+sentence[1:])
	}

	for caseDescription, set := range l.rates.IterateLeaves() {
		if len(set.quotas) == 0 {
			addSentence(caseDescription, "no limit")
		}
		for _, q := range set.quotas {
			addSentence(caseDescription, "%s", describeQuota(q))
		}
	}
	if l.anchor != nil && l.anchor.Attribute != nil {
		addSentence("", "a month or year starts at %s, or else with the calendar's", l.anchor.Attribute.name)
	}
	if l.capacity != nil && l.capacity.fallback != nil {
		for caseDescription, capacity := range l.capacity.IterateLeaves() {
			addSentence(caseDescription, "a capacity of %d (the bursts above are for the largest)", capacity)
		}
	}
	for caseDescription, n := range l.concurrency.IterateLeaves() {
		switch {
		case l.IsAdaptive():
			addSentence("", "%s", describeAdaptive(l.Queue.Adaptive))
		case n == UnlimitedConcurrency:
			addSentence(caseDescription, "any number of requests in flight")
		default:
			addSentence(caseDescription, "admits %d requests in flight at once", n)
		}
	}
	if l.cost != nil {
		l.cost.describeCases("", addSentence)
	}
	if l.Count != nil {
		addSentence("", "counts %s", l.Count)
	}
	if l.IsMetered() {
		addSentence("", "meters each key's settled usage, and keeps each period for %d months", metering.RetentionMonths)
	}
	if l.Notify != nil {
		addSentence("", "%s", l.Notify)
	}
	if l.Queue != nil {
		l.Queue.describe(addSentence)
	} else if l.DelaysRequests() {
		addSentence("", "delays a request for up to %s before refusing it", config.FormatDuration(l.template.MaxDelay))
	}
	if l.Ban != nil {
		addSentence("", "a refusal bans the key for %s", config.FormatDuration(l.Ban.Duration))
	}
	switch l.Mode {
	case Shadow:
		addSentence("", "is in shadow mode: it reports, and refuses nothing")
	case Off:
		addSentence("", "is off")
	}
	return lines
}

func describeAdaptive(opts *adaptive.Options) string {
	text := fmt.Sprintf("each node finds how many requests each upstream can have in flight, from %d to %d", opts.Min, opts.Max)
	if opts.TargetLatency > 0 {
		text += ", and accepts a mean latency of " + config.FormatDuration(opts.TargetLatency)
	}
	return text
}

func (q *Queue) describe(addSentence func(caseDescription, format string, args ...any)) {
	timeout := "a time that follows the upstream's latency"
	if q.Timeout > 0 {
		timeout = "up to " + config.FormatDuration(q.Timeout)
	}
	addSentence("", "a request waits in a queue for %s; the queue is shared fairly by %s", timeout, q.FairBy)
	for caseDescription, priority := range q.Priority.IterateLeaves() {
		if caseDescription != "" || priority != NormalPriority {
			addSentence(caseDescription, "%s priority", priority)
		}
	}
	for caseDescription, weight := range q.Weight.IterateLeaves() {
		if caseDescription != "" || weight != 1 {
			addSentence(caseDescription, "a weight of %g", weight)
		}
	}
}

func describeQuota(q *Quota) string {
	limit, n := q.Limit, q.Rule.Capacity()
	if limit.Rate == 0 {
		return "refuses everything"
	}
	rate, period := FormatRate(limit), config.FormatDuration(limit.Window())
	switch limit.Algorithm {
	case weir.AlgorithmFixedWindow:
		if start := q.DescribePeriodStart(); start != "" {
			rate += " from " + start
		}
		if limit.Location != nil {
			rate += " (" + limit.Location.String() + ")"
		}
		return fmt.Sprintf("admits %s in fixed windows; the worst burst is %d, across the end of a window", rate, 2*n)
	case weir.AlgorithmSlidingWindowCounter:
		return fmt.Sprintf("admits %s by a sliding estimate; the worst burst is %d at once, and under %d in any %s", rate, n, 2*n, period)
	case weir.AlgorithmSlidingWindowLog:
		return fmt.Sprintf("admits %s; the worst burst is %d in any %s", rate, n, period)
	}
	return fmt.Sprintf("admits %s on average; the worst burst is %d at once, and %d in any %s", rate, n, n+int64(limit.Rate), period)
}

func (c *Count) String() string {
	text := "every response"
	if c.included != nil {
		text = "only responses with status " + c.included.String()
	}
	if c.excluded != nil {
		text += ", except " + c.excluded.String()
	}
	if c.resetOn != nil {
		text += "; status " + c.resetOn.String() + " clears the count"
	}
	return text
}

func (s statusList) String() string {
	return joinFormatted(s, " or ", func(status int) string {
		if status < 10 {
			return fmt.Sprint(status, "xx")
		}
		return fmt.Sprint(status)
	})
}

func (c Condition) String() string {
	return joinFormatted(c, ", or ", func(clause Clause) string { return joinFormatted(clause, " and ", Term.String) })
}

func (t Term) String() string {
	switch {
	case t.patterns != nil:
		return "the path is " + joinFormatted(t.patterns, " or ", func(p *urlpath.Pattern) string {
			if p.Exact {
				return "exactly " + p.Text
			}
			return "under " + p.Text
		})
	case t.networks != nil:
		return "ip is in " + joinFormatted(t.networks, " or ", netip.Prefix.String)
	case t.anyPresent != nil:
		return joinFormatted(t.anyPresent, " or ", func(a *Attribute) string { return a.name }) + " is present"
	}
	return t.attribute.name + " is " + joinFormatted(t.writtenValues, " or ", t.attribute.RedactValue)
}

func joinFormatted[T any](items []T, separator string, formatItem func(T) string) string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = formatItem(item)
	}
	return strings.Join(texts, separator)
}
