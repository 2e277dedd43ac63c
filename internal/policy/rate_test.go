package policy_test

import (
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/policy"
)

func TestParseRate(t *testing.T) {
	for text, expected := range map[string]weir.Limit{
		"10/s":            {Rate: 10, Period: time.Second},
		"0.5/S":           {Rate: 0.5, Period: time.Second},
		"30/3min":         {Rate: 30, Period: 3 * time.Minute},
		"50 / 7d":         {Rate: 50, Period: 7 * 24 * time.Hour},
		"100 per minute":  {Rate: 100, Period: time.Minute},
		"1 per 1.5 hours": {Rate: 1, Period: 90 * time.Minute},
		"1/1h30m":         {Rate: 1, Period: 90 * time.Minute},
		"1e12/year":       {Rate: 1e12, Period: 365 * 24 * time.Hour},
		"1.125/s":         {Rate: 1.125, Period: time.Second},
		"0.250/s":         {Rate: 0.25, Period: time.Second},
		"5/200ms":         {Rate: 5, Period: 200 * time.Millisecond},
		"9/week":          {Rate: 9, Calendar: weir.Week},
		"9/1 month":       {Rate: 9, Calendar: weir.Month},
	} {
		actual, err := policy.ParseRate(text)
		reparsed, _ := policy.ParseRate(policy.FormatRate(actual))
		if err != nil || actual != expected || reparsed != expected {
			t.Errorf("%s: got %+v, %v, and %+v after formatting, expected %+v", text, actual, err, reparsed, expected)
		}
	}
}

// FuzzParseRate checks that a valid rate round-trips through FormatRate.
func FuzzParseRate(f *testing.F) {
	f.Add("0.5 per 1.5 hours")
	f.Add("1e3/month")
	f.Fuzz(func(t *testing.T, text string) {
		rate, err := policy.ParseRate(text)
		if _, compileErr := rate.Compile(); err != nil || compileErr != nil {
			return
		}
		if reparsed, err := policy.ParseRate(policy.FormatRate(rate)); err != nil || reparsed.Rate != rate.Rate || reparsed.Window() != rate.Window() {
			t.Errorf("%q is formatted as %q and parsed as %+v, %v, expected the same rate", text, policy.FormatRate(rate), reparsed, err)
		}
	})
}
