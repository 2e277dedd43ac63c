package memorybudget

import (
	"math"
	"runtime/debug"
	"sync"
)

// defaultMemoryLimit applies to a process that has no memory limit.
const defaultMemoryLimit = 2 << 30

// maxSoleAccountLimit suffices to read and decompress the largest configurable body, 1 GiB.
const maxSoleAccountLimit = 3 << 30

// ComputeLimit returns the budget for this process: 5/8 of the runtime's memory limit.
// The other 3/8 is for counters, garbage and the margin for evicted accounts.
func ComputeLimit() int64 {
	memoryLimit := debug.SetMemoryLimit(-1)
	if memoryLimit == math.MaxInt64 {
		memoryLimit = defaultMemoryLimit
	}
	return memoryLimit / 8 * 5
}

var getDefault = sync.OnceValue(func() *Budget {
	b := New(ComputeLimit())
	b.singleAccountLimit = max(b.limit, min(debug.SetMemoryLimit(-1)/8*7, maxSoleAccountLimit))
	return b
})

// Default returns the budget of this process, which the first call sizes by [ComputeLimit].
// So that a body of the maximum size fits an otherwise idle node, one account's
// [Reservation] may exceed the budget, up to 7/8 of the runtime's memory limit or 3 GiB.
func Default() *Budget { return getDefault() }
