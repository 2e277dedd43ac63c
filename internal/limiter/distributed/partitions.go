package distributed

import (
	"context"
	"slices"

	"github.com/weir/weir/store"
)

// localPartition is the partition number of the write-back buffer, which holds the
// fallback's charges.
const localPartition = -1

func (l *Limiter) getPartition(c *store.Check) int {
	if refundsLocalCharge(c) {
		return localPartition
	}
	return l.backend.Partition(c.CounterKey())
}

// decideMultiPartition decides checks whose counters may be in several partitions.
func (l *Limiter) decideMultiPartition(ctx context.Context, checks []store.Check) error {
	first := l.getPartition(&checks[0])
	if !slices.ContainsFunc(checks[1:], func(c store.Check) bool { return l.getPartition(&c) != first }) {
		return l.decidePartition(ctx, checks)
	}
	return l.decideSequentially(ctx, checks, l.groupByPartition(checks))
}

// groupByPartition returns the checks' indexes, in one group for each partition. The
// groups are ordered by their last index.
func (l *Limiter) groupByPartition(checks []store.Check) (groups [][]int) {
	groupIndexes := make(map[int]int) // index in groups, by partition
	for i := range slices.Backward(checks) {
		p := l.getPartition(&checks[i])
		if _, ok := groupIndexes[p]; !ok {
			groupIndexes[p], groups = len(groups), append(groups, nil)
		}
		groups[groupIndexes[p]] = append(groups[groupIndexes[p]], i)
	}
	for _, group := range groups {
		slices.Reverse(group)
	}
	slices.Reverse(groups)
	return groups
}

// newRollback returns the refund of c's whole charge. A bucket without minima would exclude
// the units drained since the charge, and under overlapping rollbacks those amounts add up
// to more than it refills. A whole refund is too high by at most the units that drain in a
// round trip.
func newRollback(c *store.Check) store.Check {
	rollback := c.Adjustment(-c.Cost)
	if c.Rule.Params.Kind == store.TokenBucket && !c.Rule.Refundable {
		rollback.ChargedAt = store.CurrentWindow
	}
	return rollback
}

// decideSequentially charges each group of check indexes in order, and rolls the
// charges back if one group refuses or fails. A charge that is held for a round trip
// may cause another request to be refused, but never to be admitted. Groups after a
// refusal are still read, because RetryAfter must cover every limit.
func (l *Limiter) decideSequentially(ctx context.Context, checks []store.Check, groups [][]int) error {
	var (
		group, refunds []store.Check
		refundIndexes  []int // index in checks of each refund
		firstErr       error
	)
	allowed := true
	for _, indexes := range groups {
		if firstErr != nil { // only the unconditional checks must still be applied
			indexes = slices.DeleteFunc(indexes, func(i int) bool { return !isAdjustment(&checks[i]) })
		}
		group = group[:0]
		for _, i := range indexes {
			c := checks[i]
			if !allowed && c.Mode.IsConditional() {
				c.Mode = store.Peek
			}
			group = append(group, c)
		}
		if len(group) == 0 {
			continue
		}
		err := l.decidePartition(ctx, group)
		if firstErr == nil {
			firstErr = err
		}
		allowed = allowed && err == nil && store.AllAllowed(group)
		for j, i := range indexes {
			c := &checks[i]
			c.CheckResult, c.LocalID = group[j].CheckResult, group[j].LocalID
			if err == nil && c.Charged && c.Mode.IsConditional() {
				refunds, refundIndexes = append(refunds, newRollback(c)), append(refundIndexes, i)
			}
		}
	}
	if allowed || len(refunds) == 0 {
		return firstErr
	}
	_ = l.decideMultiPartition(context.WithoutCancel(ctx), refunds) // on an error the refunds are buffered
	for j, i := range refundIndexes {
		checks[i].Charged, checks[i].Now, checks[i].Usage = false, refunds[j].Now, refunds[j].Usage
	}
	return firstErr
}
