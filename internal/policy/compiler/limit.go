package compiler

import (
	"net/http"
	"slices"
	"strings"
	"time"
	_ "time/tzdata" // for container images without a time zone database
	"unicode"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/config"
	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/store"
)

var limitFields = []string{
	"rate", "key", "when", "unless", "key_extractor", "refill_rate_per_sec", "algorithm", "capacity", "timezone",
	"concurrent", "cost", "count", "on_exceeded", "mode", "on_failure", "headers", "meter",
	"billing_anchor", "notify", "queue",
}

// algorithmNames is indexed by weir.Algorithm.
var algorithmNames = []string{"token_bucket", "fixed_window", "sliding_window_counter", "sliding_window_log"}

// A limitState links a limit of the file to its nodes, for errors and warnings.
type limitState struct {
	spec      policy.LimitSpec
	limit     *policy.Limit // nil until spec is complete
	nameNode  yamlfile.Node
	rateNodes map[*policy.RateSet]yamlfile.Node
}

// compileLimit compiles the limit at n, whose name is at nameNode. scope is the
// condition of the enclosing route, or nil.
func (c *compiler) compileLimit(name string, nameNode, n yamlfile.Node, scope policy.Clause) {
	c.registerLimitName(name, nameNode)
	state := &limitState{nameNode: nameNode, rateNodes: make(map[*policy.RateSet]yamlfile.Node)}
	c.limits, c.currentLimit = append(c.limits, state), state
	defer func() { c.currentLimit = nil }()

	spec, fields := &state.spec, n.Fields(limitFields...)
	spec.Name, spec.Origin = name, new(nameNode.Problem(""))
	spec.Mode = policy.Mode(fields["mode"].ChoiceIndex(policy.ListModeNames()...))
	spec.When, spec.Unless = c.compileCondition(fields["when"], false), c.compileCondition(fields["unless"], true)
	if scope != nil {
		spec.When = spec.When.AddScope(scope)
	}
	adaptiveOptions, keyNode := compileAdaptive(fields["concurrent"]), getAliasedField(fields, "key", "key_extractor")
	spec.Key, spec.Refusal.Status = c.compileKey(keyNode), http.StatusTooManyRequests
	if adaptiveOptions != nil {
		spec.Concurrency, spec.Refusal.Status = policy.NewFixedSelector(int64(adaptiveOptions.Max)), http.StatusServiceUnavailable
		if !keyNode.Present() {
			spec.Key = c.builder.AddKey(nil)
		}
	}
	c.compileQueue(spec, fields["queue"], adaptiveOptions)
	spec.Count = compileCount(fields["count"])
	spec.Cost = c.compileCost(fields["cost"])
	spec.OnFailure = config.ReadFailurePolicy(fields["on_failure"])
	compileOnExceeded(spec, fields["on_exceeded"])
	spec.Algorithm, spec.HasAlgorithm = weir.Algorithm(fields["algorithm"].ChoiceIndex(algorithmNames...)), fields["algorithm"].Present()
	if fields["timezone"].Present() {
		spec.Location = readTimeZone(fields["timezone"])
	}
	c.compileQuotaSelectors(spec, fields)
	spec.Headers = fields["headers"].Bool(spec.Concurrency == nil && spec.Count == nil)
	spec.Meter = fields["meter"].Bool(false)
	spec.Notify = c.compileNotify(fields["notify"])
	c.compileBillingAnchor(spec, fields["billing_anchor"])
	c.buildLimit(state, fields)
	validateQueue(state, fields)
	if spec.Meter {
		c.validateMeter(state, fields["meter"])
	} else if spec.Notify != nil {
		c.validateMeterPeriods(state, fields["notify"], "notify")
	}

	if spec.Rates == nil && spec.Concurrency == nil {
		n.Errorf("the limit has no rate; add one such as \"rate: 100/min\", or \"concurrent: 10\"")
	} else if spec.Rates == nil {
		for _, field := range []string{"algorithm", "capacity", "timezone", "cost", "count"} {
			fields[field].Errorf("%s requires a rate, and the limit has only concurrent; add a rate, or remove it", field)
		}
		if spec.BanDuration > 0 || spec.MaxDelay > 0 {
			fields["on_exceeded"].Errorf("ban and delay require a rate, and the limit has only concurrent; add a rate, or remove them")
		}
	}
}

func (c *compiler) registerLimitName(name string, nameNode yamlfile.Node) {
	const maxNameBytes = 200
	if name == "" || len(name) > maxNameBytes || strings.ContainsFunc(name, func(r rune) bool { return !unicode.IsPrint(r) }) {
		nameNode.Errorf("a limit's name must be 1 to %d printable characters", maxNameBytes)
	}
	if existing := c.limitNodes[name]; existing.Present() {
		nameNode.Errorf("the limit on line %d is named %q too; rename one", existing.Line(), name)
	}
	c.limitNodes[name] = nameNode
}

func (c *compiler) compileQuotaSelectors(spec *policy.LimitSpec, fields yamlfile.Fields) {
	if n := fields["concurrent"]; n.Present() && spec.Concurrency == nil {
		spec.Concurrency = selectorCompiler[int64]{compiler: c, kind: policy.ConcurrencyKind, example: "100", compileLeaf: readConcurrency}.compileSelector(n)
	}
	if n := fields["capacity"]; n.Present() {
		spec.Capacity = selectorCompiler[int64]{compiler: c, kind: policy.CapacityKind, example: "100", compileLeaf: readCapacity}.compileSelector(n)
	}
	switch n := getAliasedField(fields, "rate", "refill_rate_per_sec"); {
	case fields["rate"].Present():
		spec.Rates = selectorCompiler[*policy.RateSet]{compiler: c, kind: policy.RateKind, example: "100/min", compileLeaf: c.compileRateSet}.compileSelector(n)
	case n.Present():
		amount, err := policy.ParseRateAmount(n.NonEmptyString())
		if err != nil {
			n.ReportInvalid("is not a number such as 10 or 0.5")
		}
		spec.Rates = policy.NewFixedSelector(c.newRateSet(n, weir.Limit{Rate: amount, Period: time.Second}))
	}
}

// buildLimit adds state.spec to the policy, and validates its rates against the
// capacity, algorithm and time zone.
func (c *compiler) buildLimit(state *limitState, fields yamlfile.Fields) {
	spec, allowsTimeZone := &state.spec, state.spec.BillingAnchor != nil
	for _, set := range spec.Rates.IterateLeaves() {
		if set == nil { // a table has no default, which is already reported
			spec.Rates, allowsTimeZone = policy.NewFixedSelector(policy.NewRateSet()), true
			break
		}
		allowsTimeZone = allowsTimeZone || slices.ContainsFunc(set.Rates(), func(rate weir.Limit) bool { return rate.Calendar != 0 })
		if len(set.Rates()) > 1 {
			fields["capacity"].Errorf("a capacity requires a single rate; make each rate a separate limit")
		}
	}
	var errorsBySet map[*policy.RateSet]error
	state.limit, errorsBySet = c.builder.AddLimit(spec)
	for _, set := range spec.Rates.IterateLeaves() {
		if err := errorsBySet[set]; err != nil {
			state.rateNodes[set].Errorf("%v", err)
		}
		allowsTimeZone = allowsTimeZone || state.rateNodes[set].HasError() // avoids a cascading timezone error
	}
	if !allowsTimeZone {
		fields["timezone"].Errorf("a time zone needs a rate per day, week or month; change the rate, or remove it")
	}
}

func (c *compiler) compileRateSet(n yamlfile.Node) *policy.RateSet {
	var rates []weir.Limit
	items := n.NonEmptyItems()
	for _, item := range items {
		if strings.EqualFold(item.NonEmptyString(), policy.Unlimited) {
			if len(items) > 1 {
				item.ReportInvalid("cannot be one of several rates; remove it, or the others")
			}
			continue
		}
		rate, err := policy.ParseRate(item.NonEmptyString())
		switch {
		case err != nil:
			item.ReportInvalid("%v", err)
		case slices.ContainsFunc(rates, func(other weir.Limit) bool { return other.Window() == rate.Window() }):
			item.ReportInvalid("has the same period as another rate in the list; keep one")
		default:
			rates = append(rates, rate)
		}
	}
	return c.newRateSet(n, rates...)
}

// newRateSet returns a set for the current limit, whose errors are recorded with n.
func (c *compiler) newRateSet(n yamlfile.Node, rates ...weir.Limit) *policy.RateSet {
	set := policy.NewRateSet(rates...)
	c.currentLimit.rateNodes[set] = n
	return set
}

func readConcurrency(n yamlfile.Node) int64 {
	if strings.EqualFold(n.NonEmptyString(), policy.Unlimited) {
		return policy.UnlimitedConcurrency
	}
	if strings.EqualFold(n.NonEmptyString(), adaptiveKeyword) {
		n.ReportInvalid("cannot be a case of a table; make it a limit of its own, with a condition under \"when\"")
		return 1
	}
	return n.Int(0, policy.MaxConcurrency, 1)
}

func readCapacity(n yamlfile.Node) int64 { return n.Int(1, store.MaxUnits, 1) }

// getAliasedField returns fields[name], or else fields[alias]. It records a problem if both
// are present.
func getAliasedField(fields yamlfile.Fields, name, alias string) yamlfile.Node {
	if !fields[name].Present() {
		return fields[alias]
	}
	fields[alias].Errorf("%s and %s are the same field; keep one", name, alias)
	return fields[name]
}

func readTimeZone(n yamlfile.Node) *time.Location {
	name := n.NonEmptyString()
	location, err := time.LoadLocation(name)
	if err != nil || name == "Local" { // Local may differ between nodes
		n.ReportInvalid("is not a time zone; write its IANA name, such as America/Los_Angeles or UTC")
		return time.UTC
	}
	return location
}
