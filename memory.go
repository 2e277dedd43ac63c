package weir

import (
	"time"

	"github.com/weir/weir/internal/limiter/memstore"
)

// MemoryOptions configure [NewMemoryStore]. The zero value selects the defaults.
type MemoryOptions struct {
	// MaxKeys caps the counters, of which there is one for each limit and key. The
	// default is 2,000,000, about 120 MiB without sliding logs. At the cap the store
	// first evicts the counters that have used the smallest share of their limit, and
	// evicts exhausted counters last. The cap is divided among shards, so eviction may
	// begin a few percent below it.
	MaxKeys int
	// Clock replaces the system clock. It is called concurrently.
	Clock func() time.Time
}

// NewMemoryStore returns an empty store in this process's memory. It frees expired
// counters in the background, and does not need to be closed.
func NewMemoryStore(opts MemoryOptions) Store {
	return memstore.New(memstore.Options{MaxKeys: opts.MaxKeys, Clock: opts.Clock})
}
