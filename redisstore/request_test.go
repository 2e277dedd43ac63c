package redisstore

import (
	"errors"
	"testing"

	"github.com/weir/weir"
	"github.com/weir/weir/store"
)

func TestLargestBatchHasDistinctKeyIndexes(t *testing.T) {
	r := new(request)
	for range 2 {
		for i := range maxWeight + store.MaxChecks {
			key := counter{digest: digest{uint64(i), 0}}
			if actual := r.getOrAddKey(key); actual != i {
				t.Fatalf("key %d has index %d, expected %[1]d", i, actual)
			}
		}
	}
}

func TestTooManyChecksReturnsErrNotApplied(t *testing.T) {
	if err := new(Store).Decide(t.Context(), make([]weir.Check, store.MaxChecks+1)); !errors.Is(err, store.ErrNotApplied) {
		t.Errorf("got %v, expected ErrNotApplied", err)
	}
}
