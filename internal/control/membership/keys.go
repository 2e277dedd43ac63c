package membership

import (
	"cmp"
	"slices"
	"strings"

	"github.com/weir/weir/internal/engine"
)

// MergeTopKeys sums the top keys of nodes, and sorts them in descending order of
// requests, or of refusals if byRefused is set. It omits keys for which that count is
// 0. An empty limitName selects all limits.
func MergeTopKeys(nodes []Node, limitName string, byRefused bool) []engine.KeyStats {
	var keys []engine.KeyStats
	for _, node := range nodes {
		keys = append(keys, node.TopKeys...)
	}
	getRanking := func(k engine.KeyStats) (engine.LimitKey, uint64) {
		if byRefused {
			return k.LimitKey, k.RefusedCount
		}
		return k.LimitKey, k.RequestCount
	}
	return mergeKeys(keys, limitName, getRanking, func(sum *engine.KeyStats, k engine.KeyStats) {
		sum.RequestCount += k.RequestCount
		sum.RefusedCount += k.RefusedCount
	})
}

// MergeShedKeys sums the shed keys of nodes, and sorts them in descending order of shed
// requests. An empty limitName selects all limits.
func MergeShedKeys(nodes []Node, limitName string) []engine.ShedKeyStats {
	var keys []engine.ShedKeyStats
	for _, node := range nodes {
		keys = append(keys, node.ShedKeys...)
	}
	getRanking := func(k engine.ShedKeyStats) (engine.LimitKey, uint64) { return k.LimitKey, k.ShedCount }
	return mergeKeys(keys, limitName, getRanking, func(sum *engine.ShedKeyStats, k engine.ShedKeyStats) { sum.ShedCount += k.ShedCount })
}

// mergeKeys combines the entries of each key with addCounts, and sorts the result by the
// count that getRanking returns.
func mergeKeys[T any](entries []T, limitName string, getRanking func(T) (engine.LimitKey, uint64), addCounts func(sum *T, entry T)) []T {
	merged, indexByID := []T{}, make(map[[2]string]int)
	for _, entry := range entries {
		k, _ := getRanking(entry)
		id := [2]string{k.Limit, k.Key.Digest}
		if i, ok := indexByID[id]; ok {
			addCounts(&merged[i], entry)
		} else if limitName == "" || k.Limit == limitName {
			indexByID[id], merged = len(merged), append(merged, entry)
		}
	}
	merged = slices.DeleteFunc(merged, func(entry T) bool { _, count := getRanking(entry); return count == 0 })
	slices.SortFunc(merged, func(a, b T) int {
		keyA, countA := getRanking(a)
		keyB, countB := getRanking(b)
		return cmp.Or(cmp.Compare(countB, countA), strings.Compare(keyA.Limit, keyB.Limit), strings.Compare(keyA.Key.Text, keyB.Key.Text))
	})
	return merged
}
