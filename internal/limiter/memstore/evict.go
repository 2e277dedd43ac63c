package memstore

import (
	"math"
	"math/rand/v2"

	"github.com/weir/weir/internal/limiter/algorithm"
	"github.com/weir/weir/store"
)

// An evictionScore estimates how much usage would be lost by evicting a slot. It is
// never 0. From the most significant, its bits are:
//
//	16  the share of the limit in use at the last write, as the upper half of a
//	    float32, which distinguishes one in a million from two
//	 8  the fraction of the usage's lifetime, in 255ths, for which the key is refused
//	 8  decayLinear or decayNone, and dirtyFlag
//
// It is part of the state file's format.
type evictionScore uint32

const (
	decayLinear evictionScore = 1 << iota // the share falls linearly until the usage expires
	decayNone
	// dirtyFlag is set by every write of the usage, and cleared when the usage is encoded.
	// Storing it in the score adds no cost to a decision.
	dirtyFlag

	shareMask   evictionScore = 0xffff << 16
	refusedMask evictionScore = 0xff << 8
)

func computeScore(params *algorithm.Params, usage store.State) evictionScore {
	capacity := max(params.Capacity, 1)
	share := float32(min(params.InUse(usage), capacity)) / float32(capacity)
	score := evictionScore(math.Float32bits(share))&shareMask | dirtyFlag
	if params.Kind == store.TokenBucket || params.Kind == store.SlidingCounter {
		return score | decayLinear
	}
	return score | decayNone
}

// withRefusal returns score with its refusal field set to the fraction of the usage's
// lifetime for which cost exceeds the limit. storedState is the state at the last write,
// and usage is the current state.
func (score evictionScore) withRefusal(params *algorithm.Params, storedState, usage store.State, cost int64) evictionScore {
	if cost > params.Capacity {
		return score
	}
	elapsed := getElapsedFraction(storedState, params.RetryAt(usage, cost))
	return score&^refusedMask | evictionScore(min(math.Ceil(elapsed*math.MaxUint8), math.MaxUint8))<<8
}

// getElapsedFraction returns the position of t between usage.At (0) and usage.Expires (1).
func getElapsedFraction(usage store.State, t int64) float64 {
	return float64(max(t-usage.At, 0)) / float64(max(usage.Expires-usage.At, 1))
}

// getRank returns the share of the limit in use at now, plus 1 while the key is refused.
func (score evictionScore) getRank(usage store.State, now int64) float64 {
	rank, elapsed := float64(math.Float32frombits(uint32(score&shareMask))), getElapsedFraction(usage, now)
	if score&decayLinear != 0 {
		rank *= 1 - elapsed
	}
	if elapsed*math.MaxUint8 < float64(score&refusedMask>>8) {
		rank++
	}
	return rank
}

// evictSlots frees a sixteenth of a full table, which amortizes its cost over many inserts.
func (t *table) evictSlots(now int64) {
	ranks := make([]float64, 0, t.keyCount)
	t.removeIf(func(s *slot, score evictionScore) bool {
		if s.usage.Expires > now {
			ranks = append(ranks, score.getRank(s.usage, now))
		}
		return s.usage.Expires <= now
	})
	excess := t.keyCount - (t.maxKeys - max(t.maxKeys/16, 1))
	if excess <= 0 {
		return
	}
	// Refused keys are evicted only if fewer than max(excess/4, 1) keys are unrefused.
	unrefusedCount := 0
	for _, rank := range ranks {
		if rank <= 1 {
			unrefusedCount++
		}
	}
	if unrefusedCount >= max(excess/4, 1) {
		excess = min(excess, unrefusedCount)
	}
	threshold, tiesToEvict := selectKthSmallest(ranks, excess)
	remainingTies := 0
	for _, rank := range ranks {
		if rank == threshold {
			remainingTies++
		}
	}
	t.removeIf(func(s *slot, score evictionScore) bool {
		rank := score.getRank(s.usage, now)
		isEvicted := rank < threshold
		// Ties are sampled uniformly. Evicting them in slot order would free only the start
		// of the array, and new keys would merge the remaining slots into one probe
		// cluster.
		if rank == threshold && remainingTies > 0 {
			if isEvicted = rand.N(remainingTies) < tiesToEvict; isEvicted {
				tiesToEvict--
			}
			remainingTies--
		}
		if isEvicted && t.changes != nil {
			t.recordRemoval(s.id(), true)
		}
		return isEvicted
	})
}

// selectKthSmallest returns the nth smallest of ranks, and how many of the n smallest
// equal it. It is a quickselect, and reorders ranks. Sorting would be 40% of the run time
// when every key is new.
func selectKthSmallest(ranks []float64, n int) (threshold float64, tieCount int) {
	for {
		pivot, lowerIndex, upperIndex := ranks[rand.N(len(ranks))], 0, len(ranks)
		for i := 0; i < upperIndex; {
			switch rank := ranks[i]; {
			case rank < pivot:
				ranks[i], ranks[lowerIndex] = ranks[lowerIndex], rank
				i, lowerIndex = i+1, lowerIndex+1
			case rank > pivot:
				upperIndex--
				ranks[i], ranks[upperIndex] = ranks[upperIndex], rank
			default:
				i++
			}
		}
		switch {
		case n <= lowerIndex:
			ranks = ranks[:lowerIndex]
		case n > upperIndex:
			ranks, n = ranks[upperIndex:], n-upperIndex
		default:
			return pivot, n - lowerIndex
		}
	}
}
