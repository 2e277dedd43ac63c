package statefile

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/weir/weir/internal/limiter/metering"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/store"
)

func chargeMeter(f *File, name string, cost, quota int64) {
	rule := metering.NewRule(store.Meter{Limit: "budget", Start: startTime.UnixMicro(), End: startTime.AddDate(0, 1, 0).UnixMicro(), Quota: quota})
	applyCheck(f, store.Check{Rule: rule, Key: fmt.Sprintf("%*s%s", store.MeterKeyLength, name, name), Cost: cost, Mode: store.Force})
}

func formatMeters(t *testing.T, f *File) string {
	var texts []string
	for _, reading := range testutil.Must(f.counters.ListMeters(t.Context(), store.MeterQuery{Limit: "budget", At: startTime.UnixMicro()})).Readings {
		texts = append(texts, fmt.Sprintf("%s=%d/%d", reading.Name, reading.Used, reading.Quota))
	}
	slices.Sort(texts)
	return fmt.Sprint(texts)
}

func TestMetersAreRestored(t *testing.T) {
	x := newFixture(t)
	f := x.openFile()
	chargeMeter(f, "a", 5, 10)
	chargeMeter(f, "b", 2, store.NoQuota)
	chargeMeter(f, "refunded", 3, 10)
	testutil.AssertNoError(t, f.flushChanges(false))
	chargeMeter(f, "a", 1, 20)
	chargeMeter(f, "refunded", -3, 10)
	testutil.AssertNoError(t, f.flushChanges(false))
	const expected = "[a=6/20 b=2/-1]"
	testutil.AssertEqual(t, "meters from the log", formatMeters(t, x.openAfterCrash(f)), expected)

	f.stopLoops()
	f.loops.Wait()
	testutil.AssertNoError(t, f.compactLog(t.Context()))
	x.maxKeys = 1
	testutil.AssertEqual(t, "meters from a snapshot, beyond max_keys", formatMeters(t, x.openAfterCrash(f)), expected)

	x.elapsed.Store(int64(15 * 31 * 24 * time.Hour))
	testutil.AssertEqual(t, "meters after 15 months", x.openAfterCrash(f).counters.Len(), 0)
}
