package simulation

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strconv"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/policy"
)

const (
	clientCount = 6
	// reservedCost is the cost that policyYAML reserves.
	reservedCost = 20
)

// A request is an admitted request that is not yet settled.
type request struct {
	node *node
	// admission is nil if the request was detached into reservation, as in the decision API.
	admission   *engine.Admission
	reservation string
	// bufferedCharges is the subset of charges admitted while the store was unavailable.
	charges, bufferedCharges []*charge
	status                   int
	cost                     int64
	// retried is set once a settlement has returned an error. That settlement may still be applied.
	retried bool
}

func (s *simulation) newPolicyRequest() *policy.StaticRequest {
	r := new(policy.StaticRequest)
	r.SetLine(fmt.Sprintf("GET /%s/%s?client=%d", selectRandom(s, "plain", "cost", "count"), selectRandom(s, algorithms...), s.random.IntN(clientCount)))
	return r
}

func (s *simulation) startRequest(n *node) {
	admission := n.engine.Decide(context.Background(), s.newPolicyRequest())
	if admission.Status != 0 {
		s.counts["refused"]++
		admission.Finish()
		return
	}
	s.counts["admitted"]++
	r := &request{node: n, admission: admission, status: selectRandom(s, http.StatusOK, http.StatusUnauthorized), cost: s.random.Int64N(reservedCost * 3 / 2)}
	for _, result := range admission.Results {
		c := s.getCounterModel(result.Quota.Rule, result.Match.Key).addCharge(result.Match.Cost)
		if c.model.rule.Leased {
			c.cost, c.finalCost = 1, 1
		}
		if r.charges = append(r.charges, c); result.Degraded {
			r.bufferedCharges = append(r.bufferedCharges, c)
		}
	}
	if s.random.IntN(4) == 0 {
		r.reservation, _ = admission.Detach()
		r.admission = nil
		admission.Finish()
	}
	n.recordWrites(r.charges)
	if r.admission != nil || r.reservation != "" {
		s.requests = append(s.requests, r)
	}
}

// endRequests removes the requests for which end returns true.
func (s *simulation) endRequests(end func(*request) bool) {
	s.requests = slices.DeleteFunc(s.requests, end)
}

// endRequest settles r, and returns false if the settlement must be retried.
func (s *simulation) endRequest(r *request) bool {
	if r.admission == nil {
		return s.settleReservation(r)
	}
	switch s.random.IntN(8) {
	case 0: // the client disconnects before the response
		r.status, r.cost = http.StatusUnauthorized, reservedCost
	case 1:
		r.admission.ObserveFailure(0, false)
		r.status, r.cost = http.StatusOK, 0
	default:
		r.admission.ObserveResponse(r.status, http.Header{"X-Cost": {strconv.FormatInt(r.cost, 10)}})
		r.admission.Settle()
	}
	r.admission.Finish()
	s.setFinalCosts(r)
	r.node.recordWrites(r.charges)
	return true
}

func (s *simulation) setFinalCosts(r *request) {
	for _, c := range r.charges {
		switch limit := s.policy.Limit(c.model.rule.Name); {
		case c.model.rule.Leased, limit.Count != nil && r.status != http.StatusUnauthorized:
			c.setFinalCost(0)
		case limit.SettlesCost():
			c.setFinalCost(r.cost)
		}
	}
}

// settleReservation makes one attempt to settle r, through any node.
func (s *simulation) settleReservation(r *request) bool {
	n := selectRandom(s, r.node, selectRandom(s, s.nodes...))
	if !slices.Contains(s.nodes, n) {
		n = s.nodes[0]
	}
	if !r.retried {
		s.setFinalCosts(r)
	}
	if n != r.node { // n can only estimate when r.bufferedCharges were written back
		markUncertain(r.bufferedCharges)
	}
	var err error
	s.runWithCancellation(n, 8, func(ctx context.Context) { err = n.engine.Settle(ctx, r.reservation, r.status, &r.cost, nil) })
	n.recordWrites(r.charges)
	for _, c := range r.charges {
		c.delayed = c.delayed || err != nil
	}
	switch {
	case err == nil:
		return true
	case s.lostNonce:
		markUncertain(r.charges)
		return true
	case !errors.Is(err, engine.ErrReservationClosed):
		r.retried, n.failedSettlements = true, append(n.failedSettlements, r.charges...)
		return false
	case !r.retried && slices.ContainsFunc(r.charges, func(c *charge) bool { return !c.model.rule.Leased && c.finalCost != c.cost }):
		s.t.Fatalf("the first attempt to settle a reservation returned %v", err)
	}
	return true
}

// runWithCancellation calls run with a context that, with probability 1/n, is cancelled while a
// store call is in flight.
func (s *simulation) runWithCancellation(target *node, n int, run func(context.Context)) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	if s.random.IntN(n) == 0 {
		s.counts["cancellations"]++
		target.connection.setCancelNextCall(cancel)
		defer target.connection.setCancelNextCall(nil)
	}
	run(ctx)
}

// callLibrary charges a counter through weir.Limiter, whose callers can cancel a decision.
func (s *simulation) callLibrary(n *node) {
	m := selectRandom(s, s.modelList...)
	if m.rule.Leased {
		return
	}
	s.runWithCancellation(n, 2, func(ctx context.Context) {
		if d, err := n.limiter.Decide(ctx, []weir.Check{{Rule: m.rule, Key: m.key, Cost: 3}}); err == nil && d.Allowed {
			n.recordWrites([]*charge{m.addCharge(3)})
		}
	})
}

// resetCounter resets a counter. Charges that are unsettled or buffered at that time may
// be ordered before or after the reset.
func (s *simulation) resetCounter(n *node, m *counterModel) {
	if m.rule.Leased {
		return
	}
	if n.engine.Limiter().Reset(context.Background(), []*weir.Rule{m.rule}, m.key) != nil {
		return
	}
	s.counts["resets"]++
	var concurrent []*charge
	for _, r := range s.requests {
		concurrent = append(concurrent, r.charges...)
	}
	for _, other := range s.nodes {
		if other.hasBufferedWrites() {
			concurrent = append(concurrent, other.unflushed...)
		}
	}
	m.checkpointUsage = 0
	m.charges = slices.DeleteFunc(m.charges, func(c *charge) bool { return !c.delayed && !slices.Contains(concurrent, c) })
	markUncertain(m.charges)
}
