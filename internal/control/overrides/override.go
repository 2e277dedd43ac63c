package overrides

import (
	"fmt"
	"slices"
	"strings"

	"github.com/weir/weir/internal/policy"
)

// An Override is an operator's runtime change to a limit: either its mode, or its
// quotas for one key. Its JSON encoding is part of the stored format.
type Override struct {
	Limit string `json:"limit"`
	// Mode is "enforce", "shadow" or "off". It is used only if Key is nil.
	Mode string `json:"mode,omitempty"`

	Key *policy.Key `json:"key,omitempty"`
	// Rates each replace the limit's rate of the same period. A single "0" or
	// "unlimited" replaces all of its rates.
	Rates      []string `json:"rates,omitempty"`
	Capacity   int64    `json:"capacity,omitempty"`
	Concurrent *int64   `json:"concurrent,omitempty"`

	// cache is set in the overrides that a [Syncer] passes to OnChange.
	cache *compileCache
}

// Setting describes the values that o sets, such as "shadow" or "200/min, capacity 50".
func (o *Override) Setting() string {
	if o.Key == nil {
		return o.Mode
	}
	parts := slices.Clone(o.Rates)
	if o.Capacity != 0 {
		parts = append(parts, fmt.Sprint("capacity ", o.Capacity))
	}
	if o.Concurrent != nil {
		parts = append(parts, fmt.Sprint("concurrent ", *o.Concurrent))
	}
	return strings.Join(parts, ", ")
}
