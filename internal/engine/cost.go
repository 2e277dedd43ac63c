package engine

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/weir/weir/internal/limiter/algorithm"
)

// ErrInvalidCost is returned for a settlement whose cost names an unknown limit.
var ErrInvalidCost = errors.New("cost")

// Used returns the units that are charged to the result's counter, rounded up. It exceeds
// Capacity if a settlement has overdrawn the counter.
func (r *Result) Used() int64 {
	return algorithm.ParamsAt(r.check.Rule, r.check.Now).InUse(r.check.Usage)
}

// newSuppliedCostGetter returns the responseOutcome.getCost for the costs that a caller
// supplies for the reservation text. It copies them, because a settlement may be applied
// after the caller has returned.
func (e *Engine) newSuppliedCostGetter(text string, cost *int64, limitCosts map[string]int64) (func(*Result) (int64, bool), error) {
	if cost != nil {
		amount := *cost
		return func(*Result) (int64, bool) { return amount, true }, nil
	}
	pending, err := decodeReservation(text)
	if err != nil {
		return nil, err
	}
	amounts := make(map[string]int64)
	for name, amount := range limitCosts {
		// A reload may have removed a limit of the reservation.
		if slices.ContainsFunc(pending.Charges, func(c pendingCharge) bool { return c.Limit == name }) {
			amounts[strings.Clone(name)] = amount
		} else if _, err := e.Policy().FindLimit(name); err != nil {
			return nil, fmt.Errorf("%w: %w", ErrInvalidCost, err)
		}
	}
	return func(r *Result) (int64, bool) {
		amount, found := amounts[r.Match.Limit.Name]
		return amount, found
	}, nil
}
