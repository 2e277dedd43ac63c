package admin

import (
	"testing"
	"time"

	"github.com/weir/weir/internal/testutil"
)

func TestParsePeriodTime(t *testing.T) {
	location := time.FixedZone("", -5*3600)
	now := time.Date(2025, 3, 1, 2, 0, 0, 0, time.UTC).UnixMicro() // 28 February in location
	for text, expected := range map[string]string{
		"2025-01-31":                "2025-02-01T04:59:59Z",
		"2024-02":                   "2024-03-01T04:59:59Z",
		"2025-02-28":                "2025-03-01T02:00:00Z",
		"2025-02":                   "2025-03-01T02:00:00Z",
		"2025-01-31T09:00:00+01:00": "2025-01-31T08:00:00Z",
	} {
		testutil.AssertEqual(t, text, time.UnixMicro(testutil.Must(parsePeriodTime(text, location, now))).UTC().Format(time.RFC3339), expected)
	}
}
