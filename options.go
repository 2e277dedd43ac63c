package weir

import "log/slog"

// An Option configures [New]. A [Limit] is an Option.
type Option interface{ apply(*config) }

type config struct {
	limits    []Limit
	store     Store
	onFailure FailurePolicy
	maxKeys   int
	log       *slog.Logger
}

func (l Limit) apply(c *config) { c.limits = append(c.limits, l) }

type optionFunc func(*config)

func (f optionFunc) apply(c *config) { f(c) }

// WithStore holds usage in s instead of a new memory store. Limiters on one store
// share the counters of limits that have the same name, algorithm and period.
func WithStore(s Store) Option { return optionFunc(func(c *config) { c.store = s }) }

// WithFailurePolicy sets the failure policy of the limits whose OnFailure is 0.
func WithFailurePolicy(p FailurePolicy) Option {
	return optionFunc(func(c *config) { c.onFailure = p })
}

// WithMaxKeys caps the counters in the limiter's own memory store: its default
// store, or its fallback while another store is failing.
func WithMaxKeys(n int) Option { return optionFunc(func(c *config) { c.maxKeys = n }) }

// WithLogger sets the logger that receives one record when the store starts failing
// and one when it recovers. The default is [slog.Default].
func WithLogger(log *slog.Logger) Option { return optionFunc(func(c *config) { c.log = log }) }

// A CallOption changes one call of [Limiter.Allow] or [Limiter.Wait].
type CallOption struct {
	cost    int64
	hasCost bool
	dryRun  bool
}

// Cost charges n units instead of 1. A cost of 0 charges nothing, and is refused
// only if usage exceeds the limit or the rate is 0.
func Cost(n int64) CallOption { return CallOption{cost: n, hasCost: true} }

// DryRun makes the call return its decision without charging any limit.
func DryRun() CallOption { return CallOption{dryRun: true} }

func parseCallOptions(opts []CallOption) (cost int64, dryRun bool) {
	cost = 1
	for _, opt := range opts {
		if opt.hasCost {
			cost = opt.cost
		}
		dryRun = dryRun || opt.dryRun
	}
	return cost, dryRun
}
