package http1

import (
	"net/http"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/limiter/clock"
)

type formattedDate struct {
	unixSeconds int64
	text        string
}

var (
	wallClock  = clock.New(nil)
	cachedDate atomic.Pointer[formattedDate]
)

// FormatDate returns the current time as the value of a Date field. The result is
// cached for each second.
func FormatDate() string {
	unixSeconds, date := wallClock.Now()/1e6, cachedDate.Load()
	if date == nil || date.unixSeconds != unixSeconds {
		date = &formattedDate{unixSeconds, time.Unix(unixSeconds, 0).UTC().Format(http.TimeFormat)}
		cachedDate.Store(date)
	}
	return date.text
}
