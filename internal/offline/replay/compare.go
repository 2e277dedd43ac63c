package replay

import (
	"cmp"
	"net/netip"
	"slices"
)

// A Comparison is the outcome of a second policy and its difference from the first.
// Clients are identified by address, because the policies may use different keys.
type Comparison struct {
	Outcome
	// NewlyAllowed counts the requests refused only by the first policy, and
	// NewlyRefused those refused only by the second.
	NewlyAllowed int64 `json:"newly_allowed"`
	NewlyRefused int64 `json:"newly_refused"`
	// LessRefusedClientCount counts the clients with fewer refusals under the second
	// policy, and MoreRefusedClientCount those with more.
	LessRefusedClientCount int            `json:"clients_gaining"`
	MoreRefusedClientCount int            `json:"clients_losing"`
	LessRefusedClients     []ClientChange `json:"gainers,omitempty"`
	MoreRefusedClients     []ClientChange `json:"losers,omitempty"`
}

// A ClientChange is the refusal count of one client under each policy.
type ClientChange struct {
	Client        string `json:"client"`
	RefusedBefore int64  `json:"refused_before"`
	RefusedAfter  int64  `json:"refused_after"`
}

type policyComparer struct {
	baselineRun, candidateRun *engineRun
	refusals                  map[[16]byte]refusalCounts // keyed by client address; pointer-free, so the GC does not scan it
	Comparison
}

type refusalCounts struct{ refusedBefore, refusedAfter int64 }

func newPolicyComparer(baselineRun, candidateRun *engineRun) *policyComparer {
	return &policyComparer{baselineRun: baselineRun, candidateRun: candidateRun, refusals: make(map[[16]byte]refusalCounts)}
}

func (c *policyComparer) compareDecisions() {
	for i, baselineDecision := range c.baselineRun.decisions {
		candidateDecision := c.candidateRun.decisions[i]
		if !baselineDecision.refused && !candidateDecision.refused {
			continue
		}
		client := c.baselineRun.policy.NormalizeClient(baselineDecision.client).As16()
		n := c.refusals[client]
		if baselineDecision.refused {
			n.refusedBefore++
		} else {
			c.NewlyRefused++
		}
		if candidateDecision.refused {
			n.refusedAfter++
		} else {
			c.NewlyAllowed++
		}
		c.refusals[client] = n
	}
}

func (c *policyComparer) buildComparison(candidateOutcome Outcome, topN int) *Comparison {
	// listChanges returns the topN clients whose refusal count changed in the direction
	// of sign, largest change first, and the number of all such clients.
	listChanges := func(sign int64) (changes []ClientChange, count int) {
		computeDelta := func(c ClientChange) int64 { return sign * (c.RefusedAfter - c.RefusedBefore) }
		truncateToTopN := func() {
			slices.SortFunc(changes, func(a, b ClientChange) int {
				return cmp.Or(cmp.Compare(computeDelta(b), computeDelta(a)), cmp.Compare(a.Client, b.Client))
			})
			changes = changes[:min(len(changes), topN)]
		}
		for client, n := range c.refusals {
			if change := (ClientChange{RefusedBefore: n.refusedBefore, RefusedAfter: n.refusedAfter}); computeDelta(change) > 0 {
				change.Client = c.baselineRun.policy.FormatClient(netip.AddrFrom16(client).Unmap())
				if changes, count = append(changes, change), count+1; len(changes) > 2*topN {
					truncateToTopN()
				}
			}
		}
		truncateToTopN()
		return changes, count
	}
	result := c.Comparison
	result.Outcome = candidateOutcome
	result.LessRefusedClients, result.LessRefusedClientCount = listChanges(-1)
	result.MoreRefusedClients, result.MoreRefusedClientCount = listChanges(+1)
	return &result
}
