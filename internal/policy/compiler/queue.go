package compiler

import (
	"slices"
	"strings"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/overload/adaptive"
	"github.com/weir/weir/internal/policy"
)

const (
	// AdaptiveLimitName is the name of the limit that --adaptive adds.
	AdaptiveLimitName = "adaptive"

	adaptiveKeyword = "adaptive"
	maxQueueTimeout = 10 * time.Minute
)

// compileAdaptive returns the options at n, the value of "concurrent", or nil if that is
// not adaptive.
func compileAdaptive(n yamlfile.Node) *adaptive.Options {
	var settings yamlfile.Node
	switch {
	case n.IsMap() && slices.ContainsFunc(n.Entries(), func(e yamlfile.Entry) bool { return e.Name == "by" }):
		return nil
	case n.IsMap() && slices.ContainsFunc(n.Entries(), func(e yamlfile.Entry) bool { return e.Name == adaptiveKeyword }):
		settings = n.Fields(adaptiveKeyword)[adaptiveKeyword]
	case n.IsMap(), !n.Present(), !strings.EqualFold(n.NonEmptyString(), adaptiveKeyword):
		return nil
	}
	fields := settings.Fields("min", "max", "target_latency")
	opts := &adaptive.Options{
		Min:           int(fields["min"].Int(1, policy.MaxConcurrency, adaptive.DefaultMin)),
		TargetLatency: config.ReadDuration(fields["target_latency"], time.Millisecond, time.Hour, 0),
	}
	if opts.Max = int(fields["max"].Int(1, policy.MaxConcurrency, int64(max(adaptive.DefaultMax, opts.Min)))); opts.Max < opts.Min {
		fields["max"].Errorf("max is %d, which is below min, %d", opts.Max, opts.Min)
	}
	return opts
}

// compileQueue sets spec.Queue. An adaptive limit has a queue even if n is absent.
func (c *compiler) compileQueue(spec *policy.LimitSpec, n yamlfile.Node, adaptiveOptions *adaptive.Options) {
	if !n.Present() && adaptiveOptions == nil {
		return
	}
	fields, defaultTimeout := n.Fields("timeout", "fair_by", "priority", "weight"), policy.DefaultQueueTimeout
	if adaptiveOptions != nil {
		defaultTimeout = 0
	}
	queue := &policy.Queue{
		Timeout: config.ReadDuration(fields["timeout"], time.Millisecond, maxQueueTimeout, defaultTimeout), FairBy: c.compileKey(fields["fair_by"]),
		Priority: policy.NewFixedSelector(policy.NormalPriority), Weight: policy.NewFixedSelector(1.0), Adaptive: adaptiveOptions,
	}
	if n := fields["priority"]; n.Present() {
		queue.Priority = selectorCompiler[policy.Priority]{compiler: c, kind: policy.PriorityKind, example: "normal", subject: "priority", compileLeaf: readPriority}.compileSelector(n)
	}
	if n := fields["weight"]; n.Present() {
		queue.Weight = selectorCompiler[float64]{compiler: c, kind: policy.WeightKind, example: "1", subject: "weight", compileLeaf: readWeight}.compileSelector(n)
	}
	spec.Queue = queue
}

// validateQueue reports the fields that conflict with the queue of a limit that has been built.
func validateQueue(state *limitState, fields yamlfile.Fields) {
	switch spec := &state.spec; {
	case spec.Queue == nil:
	case spec.Queue.Adaptive != nil && spec.Rates != nil:
		fields["concurrent"].Errorf("an adaptive limit cannot also have a rate; move the rate to a limit of its own")
	case spec.Concurrency != nil:
	case spec.MaxDelay > 0 || spec.BanDuration > 0:
		fields["queue"].Errorf("a rate with a queue can neither delay nor ban; remove the queue, or those fields of on_exceeded")
	case slices.ContainsFunc(state.limit.ListRates(), func(rate weir.Limit) bool { return rate.Algorithm != weir.AlgorithmTokenBucket }):
		fields["queue"].Errorf("a queue needs concurrent, or a rate whose algorithm is token_bucket")
	}
}

func readPriority(n yamlfile.Node) policy.Priority {
	return policy.Priority(n.ChoiceIndex(policy.ListPriorityNames()...))
}

func readWeight(n yamlfile.Node) float64 {
	weight, ok := policy.ParseWeight(n.NonEmptyString())
	if !ok {
		n.ReportInvalid("is not a weight; write a number from 0.000001 to 1000000, such as 4")
	}
	return weight
}
