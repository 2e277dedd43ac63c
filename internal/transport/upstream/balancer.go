package upstream

import (
	"context"
	"errors"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/limiter/clock"
)

// A Balancer selects the target with the fewest requests that await a response head,
// and breaks ties in round-robin order. It skips ejected servers unless no other server remains.
type Balancer struct {
	targets []*Target
	// targetCopies[i] holds copies of targets[i], so that each attempt has its own state
	// without an allocation.
	targetCopies  []sync.Pool
	nextIndex     atomic.Uint64
	onUnreachable func(*Target, *Error)
}

// NewBalancer returns a Balancer over urls. getServer supplies the Server of each URL's
// origin. onUnreachable is called for each connect or TLS failure.
func NewBalancer(urls []*url.URL, getServer func(Origin) *Server, onUnreachable func(*Target, *Error)) *Balancer {
	b := &Balancer{targetCopies: make([]sync.Pool, len(urls)), onUnreachable: onUnreachable}
	for i, targetURL := range urls {
		target := &Target{Server: getServer(NewOrigin(targetURL)), Host: "localhost"}
		if targetURL.Scheme != "unix" {
			target.Host, target.BasePath = targetURL.Host, strings.TrimSuffix(targetURL.EscapedPath(), "/")
		}
		b.targets = append(b.targets, target)
		b.targetCopies[i].New = func() any { return new(*target) }
	}
	return b
}

// TryTargets calls send with each target, at most once, until one is reachable. Any
// other error is returned immediately, because the server may have processed the request.
// send must return an [*Error] only for a failure of the upstream, and should call
// [Target.RecordResponse]. b must have at least one target.
func (b *Balancer) TryTargets(ctx context.Context, send func(*Target) error) error {
	var failedIndexes []int
	for {
		var (
			index int
			err   error
		)
		if len(b.targets) == 1 { // with a single target, load and health are not tracked
			err = send(b.targets[0])
		} else {
			index, err = b.sendToBestTarget(ctx, failedIndexes, send)
		}
		if err == nil || ctx.Err() != nil || !IsUnreachable(err) {
			return err
		}
		failure, _ := errors.AsType[*Error](err)
		b.onUnreachable(b.targets[index], failure)
		if failedIndexes = append(failedIndexes, index); len(failedIndexes) == len(b.targets) {
			return err
		}
	}
}

func (b *Balancer) sendToBestTarget(ctx context.Context, excludedIndexes []int, send func(*Target) error) (index int, err error) {
	now := clock.GetUptime()
	index, isTrial := b.selectTarget(now, excludedIndexes)
	target := b.targetCopies[index].Get().(*Target)
	target.startAttempt(now, isTrial)
	result := outcomeInconclusive // if send panics
	defer func() {
		target.finishAttempt(result)
		b.targetCopies[index].Put(target)
	}()
	if err = send(target); err == nil {
		result = outcomeSuccess
	} else {
		result = target.classifyError(ctx, err)
	}
	return index, err
}

// selectTarget returns the index of the least-loaded target that is not in
// excludedIndexes, preferring available targets. isTrial reports whether it started a
// trial request to an ejected target.
func (b *Balancer) selectTarget(now time.Duration, excludedIndexes []int) (index int, isTrial bool) {
	for {
		index, isAvailable := b.findLeastLoaded(now, excludedIndexes)
		if target := b.targets[index]; !isAvailable || !target.isEjected.Load() {
			return index, false
		} else if target.tryStartTrial(now) {
			return index, true
		}
	}
}

// findLeastLoaded returns an unavailable target only if every target outside excludedIndexes
// is unavailable.
func (b *Balancer) findLeastLoaded(now time.Duration, excludedIndexes []int) (bestIndex int, isBestAvailable bool) {
	targetCount := len(b.targets)
	startIndex := int((b.nextIndex.Add(1) - 1) % uint64(targetCount))
	bestOffset, bestLoad := -1, int64(0)
	for offset := range targetCount {
		index := (startIndex + offset) % targetCount
		if slices.Contains(excludedIndexes, index) {
			continue
		}
		isAvailable, load := b.targets[index].isAvailable(now), b.targets[index].outstandingCount.Load()
		if bestOffset < 0 || isAvailable && !isBestAvailable || isAvailable == isBestAvailable && load < bestLoad {
			bestIndex, bestOffset, bestLoad, isBestAvailable = index, offset, load, isAvailable
		}
		if isBestAvailable && bestLoad == 0 {
			break
		}
	}
	if bestOffset > 0 { // otherwise the successor of a skipped server is selected in twice as many ties
		b.nextIndex.Add(uint64(bestOffset))
	}
	return bestIndex, isBestAvailable
}
