package simulation

import (
	"flag"
	"fmt"
	"hash/fnv"
	"maps"
	"math"
	"math/rand/v2"
	"strings"
	"testing"
	"testing/cryptotest"
	"testing/synctest"
	"time"

	"github.com/weir/weir/internal/limiter/algorithm"
	"github.com/weir/weir/internal/limiter/memstore"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/policy/compiler"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/store"
)

var operationCount = flag.Int("operations", 20_000, "the total number of simulated operations")

const (
	nodeCount          = 3
	operationsPerEpoch = 250
	epochsPerSeed      = 10
	// shortPeriod is the period of the limits whose usage expires during a run.
	shortPeriod = 4 * time.Second
)

var algorithms = []string{"token_bucket", "fixed_window", "sliding_window_counter", "sliding_window_log"}

// buildPolicyYAML returns a policy in which each path has a long-lived limit, a short-lived
// one and a concurrency limit for each client, and a global limit.
func buildPolicyYAML() string {
	var text strings.Builder
	text.WriteString("limits:\n  slots: {when: {path: /cost/*}, key: query.client, concurrent: 4}\n")
	text.WriteString("  total: {key: global, rate: 100000/30d, algorithm: fixed_window}\n")
	for _, kind := range []struct {
		name, settings string
		capacity       int
	}{
		{"plain", "cost: 2", 8},
		{"count", "count: {status: 401}", 3},
		{"cost", fmt.Sprintf("cost: {reserve: %d, settle: response.headers.X-Cost}", reservedCost), 3 * reservedCost},
	} {
		for _, algorithm := range algorithms {
			commonFields := fmt.Sprintf("when: {path: /%s/%s}, key: query.client, algorithm: %s, %s", kind.name, algorithm, algorithm, kind.settings)
			longRate := fmt.Sprintf("%d/30d", 4*kind.capacity)
			if algorithm == "token_bucket" {
				longRate = fmt.Sprintf("1/30d, capacity: %d", 4*kind.capacity)
			}
			fmt.Fprintf(&text, "  long-%s-%s: {%s, rate: %s}\n", kind.name, algorithm, commonFields, longRate)
			fmt.Fprintf(&text, "  short-%s-%s: {%s, rate: %d/%v}\n", kind.name, algorithm, commonFields, kind.capacity, shortPeriod)
		}
	}
	return text.String()
}

type modelID struct {
	rule      [2]uint64
	keyDigest string
}

type simulation struct {
	t        *testing.T
	random   *rand.Rand
	policy   *policy.Policy
	server   *memstore.Store
	nodes    []*node
	requests []*request

	models    map[modelID]*counterModel
	modelList []*counterModel
	// lostNonce is set if a reservation may have been lost in this epoch.
	lostNonce bool

	counts map[string]int
	// trace is the stored usage at every checkpoint.
	trace []int64
}

func selectRandom[T any](s *simulation, values ...T) T { return values[s.random.IntN(len(values))] }

func (s *simulation) getCounterModel(rule *store.Rule, key string) *counterModel {
	id := modelID{rule.ID, getKeyDigest(key)}
	if s.models[id] == nil {
		s.models[id] = &counterModel{rule: rule, key: strings.Clone(key)}
		s.modelList = append(s.modelList, s.models[id])
	}
	return s.models[id]
}

// recordIncompleteCheck widens the model's bounds for a check whose call was incomplete.
func (s *simulation) recordIncompleteCheck(n *node, c *store.Check, outcomeKnown bool) {
	s.counts["incomplete checks"]++
	if !outcomeKnown {
		s.counts["unknown outcomes"]++
	}
	m := s.models[modelID{c.Rule.ID, getKeyDigest(c.Key)}]
	if m == nil && s.policy.Limit(c.Rule.Name) != nil {
		m = s.getCounterModel(c.Rule, c.Key)
	}
	switch {
	case m == nil:
		if !outcomeKnown {
			s.lostNonce = true
			markUncertain(n.failedSettlements)
		}
	case c.Mode == store.Clear: // Reset returned an error, but may have been applied
		m.resetOutcomeUnknown = true
	case c.Mode != store.Peek:
		// The node rolls this charge back, unless it crashes first.
		rolledBack := m.addCharge(max(c.Cost, -c.Cost))
		rolledBack.finalCost, rolledBack.delayed, rolledBack.uncertain = 0, true, !outcomeKnown
		n.unflushed = append(n.unflushed, rolledBack)
	}
}

// advanceTime sleeps, and waits for the nodes' background work.
func advanceTime(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

// runEpoch runs operations and faults. Most epochs omit the faults that make a call's
// outcome unknown, so that the model usually gives an exact value instead of a range.
func (s *simulation) runEpoch() {
	faults := []fault{noFault, noFault, stallFault, stallFault, overloadFault}
	losesOutcomes := s.random.IntN(3) == 0
	if losesOutcomes {
		faults = append(faults, lostRequestFault, lostReplyFault)
	}
	for range operationsPerEpoch {
		advanceTime(time.Duration(s.random.Int64N(int64(50 * time.Millisecond))))
		index := s.random.IntN(nodeCount)
		switch n, choice := s.nodes[index], s.random.IntN(1000); {
		case choice < 500:
			s.startRequest(n)
		case choice < 860:
			if len(s.requests) > 0 {
				selectedRequest := selectRandom(s, s.requests...)
				s.endRequests(func(r *request) bool { return r == selectedRequest && s.endRequest(r) })
			}
		case len(s.modelList) == 0:
		case choice < 910:
			s.callLibrary(n)
		case choice < 925:
			s.resetCounter(n, selectRandom(s, s.modelList...))
		case choice < 993:
			s.injectFault(n, selectRandom(s, faults...))
		default:
			s.restartNode(index, losesOutcomes && s.random.IntN(2) == 0)
		}
	}
}

// injectFault starts f on one or all partitions, of one or all nodes.
func (s *simulation) injectFault(n *node, f fault) {
	s.counts["fault changes"]++
	partitions := selectRandom(s, []int{0, 1}, []int{0, 1}, []int{0}, []int{1})
	for _, n := range selectRandom(s, s.nodes, []*node{n}) {
		for _, partition := range partitions {
			n.connection.setFault(partition, f, 1+s.random.IntN(5))
		}
	}
}

// recoverNodes ends every fault and request, and waits for the write-back.
func (s *simulation) recoverNodes() {
	flushNodes := func() {
		for _, n := range s.nodes {
			if !n.waitForWriteBack(time.Second) {
				s.t.Fatalf("the write-back did not end: %+v", n.getDistributed().Stats())
			}
			n.unflushed, n.failedSettlements = nil, nil
		}
	}
	for _, n := range s.nodes {
		n.connection.clearFaults()
	}
	flushNodes()
	for attempt := 0; len(s.requests) > 0; attempt++ {
		if attempt == 20 {
			s.t.Fatalf("%d reservations cannot be settled", len(s.requests))
		}
		s.endRequests(s.endRequest)
		flushNodes()
	}
}

// compareWithModel checks every counter, and starts the next epoch from the stored usage.
func (s *simulation) compareWithModel(epoch int) {
	for _, m := range s.modelList {
		peek := []store.Check{{Rule: m.rule, Key: m.key, Mode: store.Peek}}
		applyChecks(s.server, peek)
		stored := algorithm.ParamsAt(m.rule, peek[0].Now).InUse(peek[0].Usage)
		if p, usage := &m.rule.Params, peek[0].Usage; p.Kind == store.TokenBucket && m.isLongLived() {
			// Millionths of a token drain in a run, and a refund may be too small by that
			// amount.
			stored = usage.Used + int64(math.Round(float64(usage.Extra)/float64(p.Period*p.Resolution)))
		}
		low, high := m.getBounds(peek[0].Now)
		if stored < low || stored > high {
			s.t.Errorf("epoch %d: %s has usage %d, expected %d to %d; charges: %s", epoch, m.rule.Name, stored, low, high, formatCharges(m.charges, peek[0].Now))
		}
		switch {
		case len(m.charges) == 0:
		case low == high:
			s.counts["exact comparisons"]++
		default:
			s.counts["bounded comparisons"]++
		}
		s.trace = append(s.trace, stored)
		if *m = (counterModel{rule: m.rule, key: m.key}); m.isLongLived() {
			m.checkpointUsage = stored
		}
	}
	s.lostNonce = false
	advanceTime(policy.LeaseTTL + 20*shortPeriod) // short-lived usage expires
}

func formatCharges(charges []*charge, now int64) string {
	var text strings.Builder
	for _, c := range charges {
		fmt.Fprintf(&text, "\n\t%d at %d µs, settled to %d at %d µs, delayed %t, uncertain %t", c.cost, c.admittedAt-now, c.finalCost, c.settledAt-now, c.delayed, c.uncertain)
	}
	return text.String()
}

// runSimulation returns the event counts, and a hash of the stored usage at each checkpoint.
func runSimulation(t *testing.T, seed uint64) (counts map[string]int, traceHash uint64) {
	cryptotest.SetGlobalRandom(t, seed)
	s := &simulation{
		random: rand.New(rand.NewPCG(seed, 0)), models: make(map[modelID]*counterModel), counts: make(map[string]int),
		policy: testutil.Must(compiler.Parse("weir.yaml", []byte(buildPolicyYAML()))).Policy,
	}
	synctest.Test(t, func(t *testing.T) {
		s.t, s.server = t, memstore.New(memstore.Options{Clock: time.Now})
		for range nodeCount {
			s.nodes = append(s.nodes, s.startNode())
		}
		defer func() {
			for _, n := range s.nodes {
				n.connection.close()
			}
			advanceTime(time.Second)
		}()
		for epoch := range epochsPerSeed {
			s.runEpoch()
			s.recoverNodes()
			s.compareWithModel(epoch)
		}
	})
	hash := fnv.New64()
	fmt.Fprint(hash, s.trace)
	return s.counts, hash.Sum64()
}

func TestStoredUsageMatchesTheModel(t *testing.T) {
	totals := make(map[string]int)
	for seed := range uint64(*operationCount / (epochsPerSeed * operationsPerEpoch)) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			counts, _ := runSimulation(t, seed)
			for name, count := range counts {
				totals[name] += count
			}
		})
	}
	t.Log(totals)
}

func TestSimulationIsDeterministic(t *testing.T) {
	expectedCounts, expectedHash := runSimulation(t, 1)
	if counts, hash := runSimulation(t, 1); hash != expectedHash || !maps.Equal(counts, expectedCounts) {
		t.Errorf("the second run has counts %v and hash %x, expected %v and %x", counts, hash, expectedCounts, expectedHash)
	}
	for _, name := range []string{"refused", "resets", "restarts", "cancellations", "incomplete checks", "exact comparisons"} {
		if expectedCounts[name] == 0 {
			t.Errorf("the run has no %s", name)
		}
	}
}
