package fairqueue

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
)

// A modelFlow is a flow of a model that uses linear searches instead of heaps and lists.
type modelFlow struct {
	entries      []*Entry[int] // oldest first
	startTag     float64
	isOverloaded bool
}

func (f *modelFlow) getNextEntry() *Entry[int] {
	if f.isOverloaded {
		return f.entries[len(f.entries)-1]
	}
	return f.entries[0]
}

func (f *modelFlow) getRank() float64 {
	return f.startTag + f.getNextEntry().Cost/f.getNextEntry().Weight
}

type modelPriority struct {
	flows       map[string]*modelFlow
	virtualTime float64
}

func (p *modelPriority) getFlow(key string) *modelFlow {
	if p.flows[key] == nil {
		p.flows[key] = &modelFlow{startTag: p.virtualTime}
	}
	return p.flows[key]
}

func (p *modelPriority) removeEntry(e *Entry[int]) {
	f := p.flows[e.Key]
	if f.entries = slices.DeleteFunc(f.entries, func(other *Entry[int]) bool { return other == e }); len(f.entries) == 0 {
		delete(p.flows, e.Key)
	}
	if len(p.flows) == 0 {
		p.virtualTime = 0
	}
}

// newRandomEntry uses weights that are powers of two, so that all tags are exact.
func newRandomEntry(random *rand.Rand) *Entry[int] {
	key := random.IntN(6)
	return &Entry[int]{Key: fmt.Sprint(key), Priority: random.IntN(PriorityCount), Weight: float64(int(1) << (key % 3)), Cost: float64(1 + random.IntN(9))}
}

func TestQueueMatchesModel(t *testing.T) {
	for seed := range uint64(100) {
		var (
			random = rand.New(rand.NewPCG(seed, 0))
			queue  Queue[int]
			model  [PriorityCount]modelPriority
			linked []*Entry[int]
		)
		for i := range model {
			model[i].flows = make(map[string]*modelFlow)
		}
		for step := range 500 {
			switch operation := random.IntN(10); {
			case operation < 5 || len(linked) == 0:
				e := newRandomEntry(random)
				queue.Push(e)
				f := model[e.Priority].getFlow(e.Key)
				f.entries, linked = append(f.entries, e), append(linked, e)
			case operation == 5:
				e := linked[random.IntN(len(linked))]
				queue.Drop(e)
				model[e.Priority].flows[e.Key].isOverloaded = true
				model[e.Priority].removeEntry(e)
			default:
				e := queue.Pop()
				p := &model[e.Priority]
				f := p.flows[e.Key]
				isValid := e == f.getNextEntry() && !slices.ContainsFunc(linked, func(other *Entry[int]) bool {
					return other.Priority < e.Priority || other.Priority == e.Priority && p.flows[other.Key].getRank() < f.getRank()
				})
				if !isValid {
					t.Fatalf("seed %d, step %d: Pop returned %+v, which is not next in the model", seed, step, e)
				}
				p.virtualTime, f.startTag = max(p.virtualTime, f.getRank()), f.getRank()
				if p.removeEntry(e); operation == 6 {
					queue.Return(e)
					f = p.getFlow(e.Key)
					if f.startTag -= e.Cost / e.Weight; f.isOverloaded {
						f.entries = append(f.entries, e)
					} else {
						f.entries = slices.Insert(f.entries, 0, e)
					}
				} else if operation == 7 {
					if queue.Refund(e); p.flows[e.Key] != nil {
						f.startTag, f.isOverloaded = f.startTag-e.Cost/e.Weight, true
					}
				}
			}
			linked = slices.DeleteFunc(linked, func(e *Entry[int]) bool { return !e.IsLinked() })
			for i := range model {
				if p := &queue.priorities[i]; queue.Len() != len(linked) || p.Len() != len(model[i].flows) || len(p.flowsByKey) != p.Len() {
					t.Fatalf("seed %d, step %d: %d entries and %d flows, expected %d and %d", seed, step, queue.Len(), p.Len(), len(linked), len(model[i].flows))
				}
			}
		}
	}
}

// Self-clocked fair queueing bounds the difference in cost per weight between two backlogged
// flows by the sum of their largest requests.
func TestBackloggedFlowsShareCostByWeight(t *testing.T) {
	const maxCost = 100
	weights := []float64{1, 1, 2.5, 4}
	for seed := range uint64(20) {
		var queue Queue[int]
		random, shares := rand.New(rand.NewPCG(seed, 0)), make([]float64, len(weights))
		pushEntry := func(i int) {
			queue.Push(&Entry[int]{Value: i, Key: fmt.Sprint(i), Weight: weights[i], Cost: float64(1 + random.IntN(maxCost>>i))})
		}
		for i := range 2 * len(weights) {
			pushEntry(i / 2)
		}
		for step := range 2000 {
			e := queue.Pop()
			pushEntry(e.Value)
			if shares[e.Value] += e.Cost / e.Weight; slices.Max(shares)-slices.Min(shares) > 2*maxCost {
				t.Fatalf("seed %d, step %d: the costs per weight are %v", seed, step, shares)
			}
		}
	}
}

func TestOccupancyMatchesModel(t *testing.T) {
	for seed := range uint64(50) {
		var (
			random    = rand.New(rand.NewPCG(seed, 0))
			occupancy Occupancy[int]
			linked    []*Entry[int] // oldest first
		)
		listFlow := func(e *Entry[int]) []*Entry[int] {
			return slices.DeleteFunc(slices.Clone(linked), func(other *Entry[int]) bool { return other.Key != e.Key || other.Priority != e.Priority })
		}
		getRank := func(e *Entry[int]) float64 { return float64(e.Priority)*1000 + float64(len(listFlow(e)))/e.Weight }
		for step := range 200 {
			added := newRandomEntry(random)
			occupancy.Add(added)
			linked = append(linked, added)
			maxRank := math.Inf(-1)
			for _, e := range linked {
				maxRank = max(maxRank, getRank(e))
			}
			oldest, newest := occupancy.FindLargestFlow(added)
			entries := listFlow(oldest)
			if getRank(oldest) != maxRank || oldest != entries[0] || newest != entries[len(entries)-1] ||
				getRank(added) == maxRank && newest != added || occupancy.Len() != len(linked) {
				t.Fatalf("seed %d, step %d: got %+v and %+v, expected the ends of a flow of rank %g", seed, step, oldest, newest, maxRank)
			}
			if len(linked) > 20 {
				i := random.IntN(len(linked))
				occupancy.Remove(linked[i])
				linked = slices.Delete(linked, i, i+1)
			}
		}
	}
}
