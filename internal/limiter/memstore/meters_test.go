package memstore

import (
	"fmt"
	"testing"
	"time"

	"github.com/weir/weir/internal/limiter/metering"
	"github.com/weir/weir/store"
)

func TestMetersAreBoundedAndNeverEvicted(t *testing.T) {
	const maxKeys = 10
	now := time.Date(2027, 1, 1, 0, 0, 0, 0, time.UTC)
	m := New(Options{MaxKeys: maxKeys, Clock: func() time.Time { return now }})
	limitRule := &store.Rule{Params: store.Params{Kind: store.FixedWindow, Capacity: 100, Period: time.Hour.Microseconds(), Resolution: 1}}
	meterRule := metering.NewRule(store.Meter{Limit: "budget", Start: now.UnixMicro(), End: now.AddDate(0, 1, 0).UnixMicro()})
	for range 2 {
		for i := range 3 * maxKeys {
			key := fmt.Sprintf("%0*d", store.MeterKeyLength, i)
			m.DecideValidated([]store.Check{{Rule: limitRule, Key: key, Cost: 1}, {Rule: meterRule, Key: key + fmt.Sprint(i), Cost: 1, Mode: store.Shadow}})
		}
	}
	page, err := m.ListMeters(t.Context(), store.MeterQuery{Limit: "budget", At: now.UnixMicro()})
	if err != nil || len(page.Readings) != maxKeys {
		t.Fatalf("got %d meters and the error %v, expected %d", len(page.Readings), err, maxKeys)
	}
	for i, reading := range page.Readings {
		if reading.Name != fmt.Sprint(i) || reading.Used != 2 {
			t.Errorf("meter %d is %+v, expected the usage 2", i, reading)
		}
	}

	m.meters.sweep(now.AddDate(0, 14, 0).UnixMicro() - 1)
	if count, droppedCount := m.MeterStats(); count != maxKeys || droppedCount != 4*maxKeys {
		t.Errorf("got %d meters and %d dropped charges, expected %d and %d", count, droppedCount, maxKeys, 4*maxKeys)
	}
	m.meters.sweep(now.AddDate(0, 14, 0).UnixMicro())
	if count, _ := m.MeterStats(); count != 0 {
		t.Errorf("got %d meters after their expiry, expected 0", count)
	}
}
