package policy

import (
	"maps"
	"slices"
	"sync"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/config/yamlfile"
	"github.com/weir/weir/internal/policy/urlpath"
)

// Mode is the enforcement mode of a limit.
type Mode uint8

// The modes. A limit in Shadow mode is counted and reported, but affects no response.
const (
	Enforce Mode = iota
	Shadow
	Off
)

var modeNames = []string{"enforce", "shadow", "off"}

// ListModeNames returns the names of the modes, indexed by [Mode].
func ListModeNames() []string { return slices.Clone(modeNames) }

func (m Mode) String() string { return modeNames[m] }

// A Limit is one entry of "limits", or a route's "rate_limit".
type Limit struct {
	// The fields that every request reads are declared first: with a thousand limits, each
	// additional cache line is a cache miss.

	// Index is the limit's index in [Policy.Limits].
	Index int
	Mode  Mode
	// Headers reports whether the limit appears in response headers.
	Headers     bool
	settlesCost bool
	// matchedByIndex is set if the index returns the limit only when "when" is true.
	matchedByIndex bool
	// Count is nil if every response is counted.
	Count *Count
	// Ban is nil unless a refusal bans the key.
	Ban *Ban
	// Queue is nil unless requests wait for the limit.
	Queue       *Queue
	key         *KeyExtractor
	rates       *Selector[*RateSet]
	capacity    *Selector[int64]
	concurrency *Selector[int64]
	cost        *CostExpression
	anchor      *BillingAnchor
	unless      Condition
	meter       *limitMeter // nil unless the limit is metered

	Name    string
	Refusal Refusal
	// Notify is nil unless the limit sends threshold webhooks.
	Notify          *Notify
	when            Condition
	privatePatterns []*urlpath.Pattern // visible to this limit only
	dependencies    dependencies

	// template has the fields that are common to all of the limit's rules.
	template     weir.Limit
	hasAlgorithm bool
	// hasMultipleRates is set if several rates can apply at once; labels then include the period.
	hasMultipleRates bool
	// quotaCache has the quotas whose parameters depend on the request.
	quotaCache struct {
		sync.RWMutex
		quotas map[quotaKey][]*Quota
	}

	origin *yamlfile.Problem // see LimitSpec.Origin
}

// Sources lists the attributes that the limit reads directly from the request or
// the caller, such as "ip", "headers.X-Api-Key" and "jwt.sub".
func (l *Limit) Sources() []string { return l.dependencies.sources }

// OfflineSources is [Limit.Sources] for an evaluation that calls no service, whose caller
// must supply fields such as "account.plan". A test for the record itself needs its "id".
func (l *Limit) OfflineSources() []string { return l.dependencies.offlineSources }

// NeedsBody reports whether the limit reads the request body or its size.
func (l *Limit) NeedsBody() bool { return l.dependencies.evaluationCost == evaluationCostBody }

// SettlesCost reports whether the limit reads a cost from the response.
func (l *Limit) SettlesCost() bool { return l.settlesCost }

// LimitsConcurrency reports whether the limit counts in-flight requests.
func (l *Limit) LimitsConcurrency() bool { return l.concurrency != nil }

// DelaysRequests reports whether the limit can delay a request instead of refusing it.
func (l *Limit) DelaysRequests() bool { return l.template.MaxDelay > 0 || l.Queue != nil }

// ListRates lists the limit's compiled rates, across all cases of its tables.
func (l *Limit) ListRates() (rates []weir.Limit) {
	for _, set := range l.rates.IterateLeaves() {
		for _, q := range set.quotas {
			rates = append(rates, q.Limit)
		}
	}
	return rates
}

// ListDeclaredRates is like [Limit.ListRates], but returns the rates as written, before
// the limit's algorithm, capacity and time zone are applied.
func (l *Limit) ListDeclaredRates() (rates []weir.Limit) {
	for _, set := range l.rates.IterateLeaves() {
		rates = append(rates, set.rates...)
	}
	return rates
}

func (l *Limit) collectDependencies(selectorAttributes []*Attribute) {
	for _, a := range selectorAttributes {
		l.dependencies.mergeDependencies(a.dependencies)
	}
	l.dependencies.mergeDependencies(l.key.dependencies)
	if l.Queue != nil {
		l.dependencies.mergeDependencies(l.Queue.FairBy.dependencies)
	}
	for _, clause := range slices.Concat(l.when, l.unless) {
		for i := range clause {
			l.dependencies.mergeDependencies(clause[i].collectDependencies())
		}
	}
}

// ListCounterRules returns a rule for each counter that the limit can have for a key: those
// of every tier, and the ban. Concurrency leases are excluded, because the requests
// that acquired them release them.
func (l *Limit) ListCounterRules() []*weir.Rule {
	rulesByID := make(map[[2]uint64]*weir.Rule)
	addRules := func(quotas []*Quota) {
		for _, q := range quotas {
			for _, rule := range []*weir.Rule{q.Rule, q.Settled} {
				if rule != nil && !rule.Leased {
					rulesByID[rule.ID] = rule
				}
			}
		}
	}
	for _, set := range l.rates.IterateLeaves() {
		addRules(set.quotas)
	}
	// A rate read from an attribute has its own period, which may be cached only on
	// another node, so the common periods are always included.
	for _, unit := range []string{"s", "min", "h", "day", "week", "month", "year"} {
		rate, _ := ParseRate("1/" + unit)
		quotas, _ := l.compileRates([]weir.Limit{rate, l.adaptAttributeRate(rate)}, 0) // nil if the algorithm does not support the period
		addRules(quotas)
	}
	l.quotaCache.RLock()
	defer l.quotaCache.RUnlock()
	for _, quotas := range l.quotaCache.quotas {
		addRules(quotas)
	}
	if l.Ban != nil {
		rulesByID[l.Ban.checkRule.ID] = l.Ban.checkRule
	}
	return slices.Collect(maps.Values(rulesByID))
}

// IsGlobal reports whether the limit has one counter for all clients.
func (l *Limit) IsGlobal() bool { return len(l.key.parts) == 0 }
