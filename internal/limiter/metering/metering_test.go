package metering_test

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/limiter/metering"
	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/store"
)

// TestQueryFindsEveryPeriod checks, at random times, that consecutive periods are adjacent
// and that a query reads the index of each period that it selects.
func TestQueryFindsEveryPeriod(t *testing.T) {
	random, berlin := rand.New(rand.NewPCG(1, 2)), testutil.Must(time.LoadLocation("Europe/Berlin"))
	for _, limit := range []weir.Limit{
		{Period: metering.MinPeriod}, {Period: 1 << 22 * time.Microsecond}, {Period: time.Hour}, {Period: 366 * 24 * time.Hour},
		{Calendar: weir.Week}, {Calendar: weir.Month}, {Calendar: weir.Day, Location: berlin}, {Calendar: weir.Month, Location: berlin},
	} {
		limit.Algorithm = weir.AlgorithmFixedWindow
		rule := testutil.Must(limit.Compile())
		findMeter := func(at int64) store.Meter {
			meter := store.Meter{Limit: "budget"}
			meter.Start, meter.End, meter.NextEnd = metering.FindPeriod(rule, at)
			return meter
		}
		for range 1000 {
			at := time.Date(2025, 1, 1, 0, 0, 0, 0, time.UTC).UnixMicro() + random.Int64N(1<<48)
			current := findMeter(at)
			previous := findMeter(current.Start - 1)
			if previous.End != current.Start || previous.NextEnd != current.End || findMeter(current.Start) != current {
				t.Fatalf("%+v at %d: the period %+v does not follow %+v", limit, at, current, previous)
			}
			for _, meter := range []store.Meter{current, previous} {
				query := &store.MeterQuery{Limit: "budget", At: at, Previous: meter == previous}
				if !query.Selects(&meter) || !slices.Contains(metering.ListIndexIDs(query), metering.GetIndexID(metering.NewRule(meter))) {
					t.Fatalf("%+v: the query %+v does not find %+v", limit, query, meter)
				}
			}
		}
	}
}
