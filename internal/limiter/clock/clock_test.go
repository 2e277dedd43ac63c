package clock

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestSystemClockStepsBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		plain, slewing := New(nil), NewSlewing(nil)
		getLead := func(c *Clock) time.Duration { return time.Until(time.UnixMicro(c.Now())) }
		for _, c := range []*Clock{&plain, &slewing} {
			c.Now()
			c.wallStart.Add(int64(time.Minute)) // simulates a backward step of 1 minute since the last reading
		}
		for elapsed := time.Second; elapsed <= 2*time.Hour; elapsed += time.Second {
			time.Sleep(time.Second)
			if lead, expected := getLead(&slewing), max(time.Minute-elapsed/100, 0); lead != expected || getLead(&plain) != 0 {
				t.Fatalf("after %v the clocks lead by %v and %v, expected %v and 0", elapsed, lead, getLead(&plain), expected)
			}
		}
	})
}
