package demo

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// workPath is the only path that needs a worker, so that a slow backend does not affect
	// the demo's other requests.
	workPath    = "/api/items"
	workerCount = 8

	minServiceMillis, maxServiceMillis = 40, 400
	// serviceJitter is the fraction by which a service time may differ from the mean.
	serviceJitter = 0.2
	// maxBacklog bounds the wait for a worker, and so the time that the backend needs to
	// recover. It exceeds clientTimeout, so a full backlog yields no timely response.
	maxBacklog = 2 * time.Second
)

// A backend is the sample backend. It serves workPath in arrival order with workerCount
// simulated workers and, like most servers, completes the work of a client that has left.
type backend struct {
	serviceMillis atomic.Int64

	mu sync.Mutex
	// idleAt is the time at which each worker completes the work assigned to it.
	idleAt [workerCount]time.Time
}

func (b *backend) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.URL.Path == workPath {
		doneAt, isAssigned := b.assignWorker()
		if sleepUntil(r.Context(), doneAt); !isAssigned {
			http.Error(w, "the sample backend's backlog is full", http.StatusGatewayTimeout)
			return
		}
	}
	serveSampleResponse(w, r)
}

// assignWorker returns the time at which a new request completes, or fails if isAssigned is false.
func (b *backend) assignWorker() (doneAt time.Time, isAssigned bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	now, firstIdleAt := time.Now(), slices.MinFunc(b.idleAt[:], time.Time.Compare)
	backlog := max(firstIdleAt.Sub(now), 0)
	if backlog > maxBacklog {
		return now.Add(maxBacklog), false
	}
	serviceMillis := float64(b.serviceMillis.Load()) * (1 + serviceJitter*(2*rand.Float64()-1))
	doneAt = now.Add(backlog + time.Duration(serviceMillis*float64(time.Millisecond)))
	b.idleAt[slices.Index(b.idleAt[:], firstIdleAt)] = doneAt
	return doneAt, true
}

// getCapacity returns the number of requests that the workers can complete per second.
func (b *backend) getCapacity() float64 { return workerCount * 1000 / float64(b.serviceMillis.Load()) }

func serveSampleResponse(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	fmt.Fprintln(w, `{"message":"Hello from the sample backend"}`)
}
