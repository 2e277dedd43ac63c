package admin

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/weir/weir/internal/config/suggest"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/limiter/metering"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/store"
)

var usageParameters = []string{"limit", "key", "period", "cursor"}

// A usageCursor is the position of a listing. It has the time of the first page, so that a
// period that ends during the listing is listed in full.
type usageCursor struct {
	Limit       string `json:"l"`
	Now         int64  `json:"t"`
	StoreCursor string `json:"c,omitzero"`
}

func (c usageCursor) encode() string {
	data, _ := json.Marshal(c)
	return base64.RawURLEncoding.EncodeToString(data)
}

func decodeUsageCursor(text string) (c usageCursor, err error) {
	if data, err := base64.RawURLEncoding.DecodeString(text); err != nil || json.Unmarshal(data, &c) != nil {
		return c, store.ErrInvalidCursor
	}
	return c, nil
}

// listUsage returns a page of the usage of one limit, or of every metered limit in turn.
func (a *api) listUsage(r *http.Request) (report engine.UsageReport, err error) {
	parameters, err := parseUsageParameters(r.URL.RawQuery)
	if err != nil {
		return report, err
	}
	p := a.engine.Policy()
	names := []string{parameters.Get("limit")}
	if names[0] == "" {
		names = listMeteredLimits(p)
	}
	cursor := usageCursor{Now: a.engine.Limiter().Now()}
	if text := parameters.Get("cursor"); text != "" {
		if cursor, err = decodeUsageCursor(text); err != nil || !slices.Contains(names, cursor.Limit) {
			return report, store.ErrInvalidCursor
		}
		names = names[slices.Index(names, cursor.Limit):]
	}

	report.Usage = []engine.Usage{}
	for _, name := range names {
		if len(report.Usage) >= metering.PageSize {
			report.NextCursor = usageCursor{Limit: name, Now: cursor.Now}.encode()
			break
		}
		query, err := buildMeterQuery(p, name, parameters, cursor)
		if err != nil {
			return report, err
		}
		page, err := a.engine.ListUsage(r.Context(), query)
		if err != nil {
			return report, err
		}
		if report.Usage = append(report.Usage, page.Usage...); page.NextCursor != "" {
			report.NextCursor = usageCursor{name, cursor.Now, page.NextCursor}.encode()
			break
		}
		cursor.StoreCursor = ""
	}
	// The meters of a limit that was renamed or removed can still be listed.
	if name := parameters.Get("limit"); name != "" && cursor.Limit == "" && len(report.Usage) == 0 && report.NextCursor == "" {
		err = validateMeteredLimit(p, name)
	}
	return report, err
}

// parseUsageParameters rejects an unknown parameter, since ignoring it could report the
// wrong period or key.
func parseUsageParameters(rawQuery string) (url.Values, error) {
	parameters, err := url.ParseQuery(rawQuery)
	if err != nil {
		return nil, fmt.Errorf("invalid query: %w", err)
	}
	for _, name := range slices.Sorted(maps.Keys(parameters)) {
		if !slices.Contains(usageParameters, name) {
			return nil, fmt.Errorf("unknown parameter %.80q; %s", name, suggest.FormatHint(name, usageParameters))
		}
	}
	if parameters.Has("key") && parameters.Get("limit") == "" {
		return nil, errors.New("key requires limit")
	}
	return parameters, nil
}

func listMeteredLimits(p *policy.Policy) (names []string) {
	for _, l := range p.Limits {
		if l.IsMetered() {
			names = append(names, l.Name)
		}
	}
	return names
}

func validateMeteredLimit(p *policy.Policy, name string) error {
	l, err := p.FindLimit(name)
	if err == nil && !l.IsMetered() {
		err = fmt.Errorf("%s is not metered; add \"meter: true\" to it", name)
	}
	return err
}

func buildMeterQuery(p *policy.Policy, name string, parameters url.Values, cursor usageCursor) (store.MeterQuery, error) {
	query, location := store.MeterQuery{Limit: name, At: cursor.Now, Cursor: cursor.StoreCursor}, time.UTC
	l, err := p.FindLimit(name)
	if err == nil {
		location = l.Location()
	}
	if parameters.Has("key") {
		if err != nil {
			return query, err
		}
		key, err := p.ParseKey(l, parameters["key"])
		if err != nil {
			return query, err
		}
		query.Key = key.Digest
	}
	switch period := parameters.Get("period"); period {
	case "", "current":
	case "previous":
		query.Previous = true
	default:
		query.At, err = parsePeriodTime(period, location, cursor.Now)
		return query, err
	}
	return query, nil
}

// parsePeriodTime returns the Unix time in microseconds that text selects a period by. For a
// date or a month that is its last instant, so that it selects a period that starts during it,
// or now if that is earlier and in it.
func parsePeriodTime(text string, location *time.Location, now int64) (int64, error) {
	if t, err := time.Parse(time.RFC3339, text); err == nil {
		return t.UnixMicro(), nil
	}
	for _, unit := range []struct {
		layout       string
		months, days int
	}{{time.DateOnly, 0, 1}, {"2006-01", 1, 0}} {
		date, err := time.Parse(unit.layout, text)
		if err != nil {
			continue
		}
		if time.UnixMicro(now).In(location).Format(unit.layout) == text {
			return now, nil
		}
		// Midnight may not exist in location, so the last instant is specified directly.
		return time.Date(date.Year(), date.Month()+time.Month(unit.months), date.Day()+unit.days-1, 23, 59, 59, 999_999_000, location).UnixMicro(), nil
	}
	return 0, fmt.Errorf("the period %.80q is not previous, a date such as 2025-01-31, a month such as 2025-01, or a time such as 2025-01-31T09:00:00Z", text)
}
