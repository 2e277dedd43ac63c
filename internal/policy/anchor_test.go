package policy

import (
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/limiter/algorithm"
)

func TestParseAnchor(t *testing.T) {
	location := time.FixedZone("", 2*3600)
	for expected, texts := range map[Anchor][]string{
		{Month: 1, Day: 31}: {"2024-01-31", " 2024-01-31\r", "31", "2024-01-30T22:00:00Z", "2024-01-31T00:00"},
		{Month: 2, Day: 29, Second: 9*3600 + 30*60}: {
			"2024-02-29T09:30:00", "2024-02-29 09:30", "2024-02-29T07:30:00.999Z", "2024-02-29T02:30:00-05:00", "2024-02-29T07:30Z",
			"2024-02-29 07:30:00.123456+00", "2024-02-29 08:30:00 +0100", "1709191800", "1709191800123",
		},
		{}: {"", "0", "32", "20240131", "2023-02-29", "2024-1-31", "31/01/2024", "2024-01-31T25:00:00Z", "2024-01-31x", "-1", "null"},
	} {
		for _, text := range texts {
			if actual, err := ParseAnchor(text, location); actual != expected || (err != nil) != expected.IsZero() {
				t.Errorf("ParseAnchor(%q) = %+v, %v; expected %+v", text, actual, err, expected)
			}
		}
	}
}

func TestAnchoredQuotasAreCached(t *testing.T) {
	l := &Limit{key: new(KeyExtractor), anchor: NewAttributeAnchor(new(Attribute))}
	original, err := l.compileRates([]weir.Limit{{Rate: 5, Calendar: weir.Month}}, 0)
	if err != nil {
		t.Fatal(err)
	}
	for second := range int32(3 * anchorCacheSize) { // so that entries are replaced
		anchor := Anchor{Month: 1, Day: 15, Second: second}
		q := l.anchor.getAnchoredQuotas(original, anchor)[0]
		expected := time.Date(2024, time.March, 15, 0, 0, int(second), 0, time.UTC).UnixMicro()
		if start, _ := algorithm.GetWindow(q.Rule, expected); start != expected || q.Rule.ID != original[0].Rule.ID {
			t.Fatalf("anchor %+v: the window of rule %x starts at %d, expected %x and %d", anchor, q.Rule.ID, start, original[0].Rule.ID, expected)
		}
	}
	allocationCount := testing.AllocsPerRun(10, func() {
		anchor, _ := ParseAnchor("2024-01-31T09:00:00Z", nil)
		l.anchor.getAnchoredQuotas(original, anchor)
	})
	if allocationCount != 0 {
		t.Errorf("a cached anchor makes %v allocations, expected 0", allocationCount)
	}
}

func TestGetWindowWithoutAnchor(t *testing.T) {
	location, _ := time.LoadLocation("America/New_York")
	rule, _ := weir.Limit{Algorithm: weir.AlgorithmFixedWindow, Rate: 1, Calendar: weir.Month, Location: location}.Compile()
	for now := time.Date(2024, time.January, 1, 0, 0, 0, 0, location); now.Year() < 2026; now = now.Add(17 * time.Hour) {
		expected := time.Date(now.Year(), now.Month(), 1, 0, 0, 0, 0, location)
		if start, end := algorithm.GetWindow(rule, now.UnixMicro()); start != expected.UnixMicro() || end != expected.AddDate(0, 1, 0).UnixMicro() {
			t.Fatalf("at %v: got %v to %v, expected the month from %v", now, time.UnixMicro(start), time.UnixMicro(end), expected)
		}
	}
}
