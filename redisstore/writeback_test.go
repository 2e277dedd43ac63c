package redisstore_test

import (
	"strconv"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
	"github.com/weir/weir/redisstore"
)

// BenchmarkWriteBack reports the time to write back a long outage, and the slowest decision
// that is made meanwhile.
func BenchmarkWriteBack(b *testing.B) {
	const counterCount = 1_300_000
	for range b.N {
		b.StopTimer()
		server := redistest.Start(b)
		backend := testutil.Must(redisstore.New(server.URL(), redisstore.Options{Logger: testutil.DiscardLogger}))
		lim := testutil.Must(weir.New(weir.FixedWindow(100, 30*24*time.Hour), weir.WithStore(backend), weir.WithLogger(testutil.DiscardLogger)))
		server.Pause()
		for i := range counterCount {
			testutil.Must(lim.Allow(b.Context(), strconv.Itoa(i)))
		}
		server.Resume()
		b.StartTimer()

		var maxLatency time.Duration
		for i := 0; lim.Degraded(); i++ {
			start := time.Now()
			testutil.Must(lim.Allow(b.Context(), strconv.Itoa(i*7919%counterCount)))
			maxLatency = max(maxLatency, time.Since(start))
			time.Sleep(time.Millisecond)
		}
		if keyCount := queryInt(server, "DBSIZE"); keyCount < counterCount {
			b.Errorf("Redis has %d keys, expected at least %d", keyCount, counterCount)
		}
		b.ReportMetric(float64(maxLatency.Milliseconds()), "max-ms/decision")
		backend.Close()
	}
}
