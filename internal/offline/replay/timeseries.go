package replay

import (
	"container/heap"
	"math"
	"time"
)

const microsPerSecond = int64(time.Second / time.Microsecond)

// A timeSeries aggregates samples into time steps. The step size increases as needed
// to bound the number of points.
type timeSeries struct {
	stepLevel int // argument of getStepSeconds
	points    []point
}

type point struct {
	// start is in seconds since the Unix epoch.
	start int64
	// peak is the largest single sample.
	sum, peak int64
}

// stepSeconds lists the step sizes. Each divides the next, so points merge exactly.
var stepSeconds = []int64{1, 5, 10, 30, 60, 300, 600, 1800, 3600, 3 * 3600, 6 * 3600, 12 * 3600, 24 * 3600}

func getStepSeconds(level int) int64 {
	last := len(stepSeconds) - 1
	return stepSeconds[min(level, last)] << max(level-last, 0)
}

// addSample adds amount at a Unix time in seconds, which must not decrease.
func (s *timeSeries) addSample(second, amount int64) {
	s.mergePoint(point{second, amount, amount})
	// Beyond 2*maxColumns points, every chart uses a larger step, so downsample.
	for len(s.points) > 2*maxColumns {
		oldPoints := s.points
		s.stepLevel, s.points = s.stepLevel+1, s.points[:0]
		for _, p := range oldPoints {
			s.mergePoint(p)
		}
	}
}

func (s *timeSeries) mergePoint(p point) {
	p.start -= p.start % getStepSeconds(s.stepLevel)
	if n := len(s.points); n > 0 && s.points[n-1].start == p.start {
		s.points[n-1].sum, s.points[n-1].peak = s.points[n-1].sum+p.sum, max(s.points[n-1].peak, p.peak)
	} else {
		s.points = append(s.points, p)
	}
}

// A rateCounter counts requests per wall-clock second and tracks the peak.
type rateCounter struct {
	timeSeries
	second, count    int64
	peak, peakSecond int64
}

// addRequest counts one request. timeMicros must not decrease between calls.
func (c *rateCounter) addRequest(timeMicros int64) {
	if second := timeMicros / microsPerSecond; second != c.second {
		c.flushSecond()
		c.second = second
	}
	c.count++
}

func (c *rateCounter) flushSecond() {
	if c.count > c.peak {
		c.peak, c.peakSecond = c.count, c.second
	}
	if c.count > 0 {
		c.addSample(c.second, c.count)
	}
	c.count = 0
}

// A backendLoad counts allowed requests. A delayed request is counted at the time
// its delay ends.
type backendLoad struct {
	rateCounter
	readyTimes  timeHeap
	peakWaiters int
}

func (b *backendLoad) admitRequest(now int64, delay time.Duration) {
	b.releaseReady(now)
	if delay == 0 {
		b.addRequest(now)
		return
	}
	heap.Push(&b.readyTimes, now+delay.Microseconds())
	b.peakWaiters = max(b.peakWaiters, len(b.readyTimes))
}

func (b *backendLoad) releaseReady(now int64) {
	for len(b.readyTimes) > 0 && b.readyTimes[0] <= now {
		b.addRequest(heap.Pop(&b.readyTimes).(int64))
	}
}

func (b *backendLoad) flushAll() {
	b.releaseReady(math.MaxInt64)
	b.flushSecond()
}

// timeHeap is a min-heap of Unix times in microseconds.
type timeHeap []int64

func (h timeHeap) Len() int           { return len(h) }
func (h timeHeap) Less(i, j int) bool { return h[i] < h[j] }
func (h timeHeap) Swap(i, j int)      { h[i], h[j] = h[j], h[i] }
func (h *timeHeap) Push(t any)        { *h = append(*h, t.(int64)) }

func (h *timeHeap) Pop() any {
	t := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return t
}
