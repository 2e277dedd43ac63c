package demo

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/weir/weir/internal/policy/compiler"
)

const (
	burstLimit  = 10
	burstWindow = 3 * time.Second
	// The first batch starts minLeadTime before a window boundary. If it completes after the
	// boundary, the burst is retried with twice the lead time, up to maxLeadTime.
	minLeadTime = 150 * time.Millisecond
	maxLeadTime = 8 * minLeadTime
)

// A burstResult is the response of POST /v1/demo/burst: the outcome of two batches of
// requests, one on each side of a window boundary.
type burstResult struct {
	Limit          int               `json:"limit"`
	WindowSeconds  float64           `json:"window_sec"`
	SentCount      int               `json:"sent"`
	ElapsedSeconds float64           `json:"took_sec"`
	Results        []algorithmResult `json:"results"`
}

// An algorithmResult counts the requests that one algorithm allowed before and after the
// window boundary.
type algorithmResult struct {
	Algorithm     string `json:"algorithm"`
	AllowedBefore int    `json:"before"`
	AllowedAfter  int    `json:"after"`
}

// buildBurstLimits returns the settings for one limit per algorithm. The limits have the
// same key and rate, and different paths.
func buildBurstLimits() (settings []compiler.Option) {
	for _, algorithm := range algorithms {
		limit := "limits.burst-" + algorithm[strings.LastIndex(algorithm, "_")+1:]
		settings = append(settings,
			compiler.Set("demo", limit+".when.path", "/burst/"+algorithm),
			compiler.Set("demo", limit+".key", "customer"),
			compiler.Set("demo", limit+".rate", fmt.Sprintf("%d/%v", burstLimit, burstWindow)),
			compiler.Set("demo", limit+".algorithm", algorithm),
		)
	}
	return settings
}

func (d *demo) runBurst(ctx context.Context) (burstResult, error) {
	if !d.burstMutex.TryLock() {
		return burstResult{}, errors.New("a burst is already in progress")
	}
	defer d.burstMutex.Unlock()
	for leadTime := minLeadTime; leadTime <= maxLeadTime && ctx.Err() == nil; leadTime *= 2 {
		windowMillis := burstWindow.Milliseconds()
		windowEnd := time.UnixMilli((time.Now().Add(leadTime).UnixMilli()/windowMillis + 1) * windowMillis)
		customer := "burst at " + windowEnd.Format(time.TimeOnly) // a new key, with its full quota

		sleepUntil(ctx, windowEnd.Add(-leadTime))
		startTime := time.Now()
		allowedBefore := d.sendBatch(ctx, customer)
		if time.Now().After(windowEnd) {
			continue
		}
		sleepUntil(ctx, windowEnd.Add(10*time.Millisecond))
		allowedAfter := d.sendBatch(ctx, customer)

		result := burstResult{Limit: burstLimit, WindowSeconds: burstWindow.Seconds(), SentCount: 2 * burstLimit, ElapsedSeconds: time.Since(startTime).Seconds()}
		for i, algorithm := range algorithms {
			result.Results = append(result.Results, algorithmResult{algorithm, allowedBefore[i], allowedAfter[i]})
		}
		return result, ctx.Err()
	}
	return burstResult{}, errors.New("the first batch did not complete before the window boundary; the machine is overloaded")
}

// sendBatch sends burstLimit requests per algorithm, alternating between the gateways, and
// returns the allowed counts in the order of algorithms.
func (d *demo) sendBatch(ctx context.Context, customer string) []int {
	allowedCounts := make([]int, len(algorithms))
	var senders sync.WaitGroup
	for i, algorithm := range algorithms {
		senders.Go(func() {
			for n := range burstLimit {
				if d.sendRequest(ctx, d.gateways[n%len(d.gateways)], "/burst/"+algorithm, customer) == http.StatusOK {
					allowedCounts[i]++
				}
			}
		})
	}
	senders.Wait()
	return allowedCounts
}

func sleepUntil(ctx context.Context, deadline time.Time) {
	select {
	case <-time.After(time.Until(deadline)):
	case <-ctx.Done():
	}
}
