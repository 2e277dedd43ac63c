package engine

import (
	"context"

	"github.com/weir/weir/internal/control/overrides"
	"github.com/weir/weir/internal/policy"
)

// SetOverrides replaces the modes and overrides. They persist across SetPolicy.
func (e *Engine) SetOverrides(list []overrides.Override) {
	e.policyMu.Lock()
	defer e.policyMu.Unlock()
	next := *e.current.Load()
	e.overrides, next.overrides = list, overrides.Compile(next.Policy, list)
	e.current.Store(&next)
}

// Modes returns each limit's current mode, by name.
func (e *Engine) Modes() map[string]policy.Mode {
	current, modes := e.current.Load(), make(map[string]policy.Mode)
	for _, l := range current.Limits {
		modes[l.Name] = current.overrides.Mode(l)
	}
	return modes
}

// Reset deletes key's usage and ban under l.
func (e *Engine) Reset(ctx context.Context, l *policy.Limit, key policy.Key) error {
	return e.limiter.Reset(ctx, l.ListCounterRules(), key.Digest)
}

// findOverride returns the override that applied to m, or nil.
func (e *Engine) findOverride(m *policy.Match) *overrides.Override {
	e.policyMu.Lock()
	defer e.policyMu.Unlock()
	for i := range e.overrides {
		if o := &e.overrides[i]; m.Overridden && o.Limit == m.Limit.Name && o.Key != nil && o.Key.Digest == m.Key {
			return o
		}
	}
	return nil
}
