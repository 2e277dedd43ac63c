package overrides

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/config/suggest"
	"github.com/weir/weir/internal/policy"
)

// Validate returns an error if o cannot apply to p.
func Validate(p *policy.Policy, o Override) error { return addToSet(policy.NewOverrideSet(p), p, &o) }

// Compile returns the set for [policy.Input], or nil if list is empty. It omits the
// overrides that cannot apply to p, for example because a reload removed their limit.
func Compile(p *policy.Policy, list []Override) *policy.OverrideSet {
	if len(list) == 0 {
		return nil
	}
	set := policy.NewOverrideSet(p)
	for i := range list {
		_ = addToSet(set, p, &list[i])
	}
	return set
}

// addToSet leaves set unchanged if it returns an error.
func addToSet(set *policy.OverrideSet, p *policy.Policy, o *Override) error {
	l, err := p.FindLimit(o.Limit)
	if err != nil {
		return err
	}
	if o.Key == nil {
		modeNames := policy.ListModeNames()
		mode := slices.Index(modeNames, o.Mode)
		if mode < 0 {
			return fmt.Errorf("%.80q is not a mode; %s", o.Mode, suggest.FormatHint(o.Mode, modeNames))
		}
		set.SetMode(l, policy.Mode(mode))
		return nil
	}
	cache := o.cache
	if cache == nil {
		cache = new(compileCache)
	}
	result := cache.getOrCompile(l, o)
	if result.err == nil {
		set.SetKeyOverride(l, o.Key.Digest, result.override)
	}
	return result.err
}

// A compileCache holds the last compilation of one key override, so that a change to
// the set compiles only the overrides that changed.
type compileCache struct{ last atomic.Pointer[compileResult] }

type compileResult struct {
	limit    *policy.Limit
	override *policy.CompiledKeyOverride
	err      error
}

func (c *compileCache) getOrCompile(l *policy.Limit, o *Override) *compileResult {
	if last := c.last.Load(); last != nil && last.limit == l {
		return last
	}
	keyOverride, err := parseKeyOverride(l, o)
	result := &compileResult{limit: l, err: err}
	if err == nil {
		result.override = keyOverride.Compile()
	}
	c.last.Store(result)
	return result
}

func parseKeyOverride(l *policy.Limit, o *Override) (policy.KeyOverride, error) {
	result := policy.KeyOverride{Capacity: o.Capacity, Concurrency: o.Concurrent}
	switch {
	case len(o.Rates) == 0 && o.Concurrent == nil:
		return result, errors.New("an override needs a rate, or a number of concurrent requests")
	case o.Concurrent != nil && !l.LimitsConcurrency():
		return result, fmt.Errorf("%s does not limit concurrent requests", l.Name)
	case o.Concurrent != nil && (*o.Concurrent < 0 || *o.Concurrent > policy.MaxConcurrency):
		return result, errors.New("the number of concurrent requests must be from 0 to 10^9")
	case o.Capacity != 0 && len(o.Rates) != 1:
		return result, errors.New("a capacity requires a single rate")
	}
	for _, text := range o.Rates {
		if strings.EqualFold(strings.TrimSpace(text), policy.Unlimited) {
			result.ReplacesAll = true
		} else {
			rate, err := parseOverrideRate(l, text, o.Capacity)
			if err != nil {
				return result, err
			}
			result.ReplacesAll = rate.Rate == 0
			if !result.ReplacesAll && slices.ContainsFunc(result.Rates, func(other weir.Limit) bool { return other.Window() == rate.Window() }) {
				return result, fmt.Errorf("%.80q has the same period as another rate; specify one rate per period", text)
			}
			result.Rates = append(result.Rates, rate)
		}
		if result.ReplacesAll && len(o.Rates) > 1 {
			return result, fmt.Errorf("%.80q covers every rate of the limit; give it alone", text)
		}
	}
	return result, nil
}

func parseOverrideRate(l *policy.Limit, text string, capacity int64) (weir.Limit, error) {
	rate, err := policy.ParseRate(text)
	if err != nil {
		return rate, fmt.Errorf("%.80q %w", text, err)
	}
	if rate.Rate == 0 {
		rate, _ = policy.ParseRate("0")
	} else if rate, err = matchDeclaredPeriod(l, rate); err != nil {
		return rate, err
	}
	return rate, l.ValidateRate(rate, capacity)
}

// matchDeclaredPeriod returns rate with the equally long period that l declares (such
// as day for 24h), so that the override uses the same counter.
func matchDeclaredPeriod(l *policy.Limit, rate weir.Limit) (weir.Limit, error) {
	periods := make(map[string]bool)
	for _, declaredRate := range l.ListDeclaredRates() {
		if declaredRate.Window() == rate.Window() {
			declaredRate.Rate = rate.Rate
			return declaredRate, nil
		}
		periods["N/"+policy.FormatPeriod(declaredRate)] = true
	}
	choices := append(slices.Sorted(maps.Keys(periods)), "0", policy.Unlimited)
	return rate, fmt.Errorf("%s has no rate per %s to replace; use %s", l.Name, policy.FormatPeriod(rate), strings.Join(choices, ", "))
}
