package demo

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir/internal/server/admin"
)

var algorithms = []string{"token_bucket", "fixed_window", "sliding_window_counter", "sliding_window_log"}

// settingsUpdate is the body of POST /v1/demo. An omitted field is unchanged.
type settingsUpdate struct {
	Load              *int64  `json:"load"`
	Algorithm         *string `json:"algorithm"`
	StoreDisconnected *bool   `json:"cut"`
	ServiceMillis     *int64  `json:"service_ms"`
}

// stateResponse is the response of GET and POST /v1/demo.
type stateResponse struct {
	Load              int64    `json:"load"`
	MaxLoad           int64    `json:"max_load"`
	Algorithm         string   `json:"algorithm"`
	Algorithms        []string `json:"algorithms"`
	StoreDisconnected bool     `json:"cut"`
	// ResponseCounts (per gateway) and FailedCount are counted by the clients, since the start
	// of the last simulated outage.
	ResponseCounts []int64 `json:"answered"`
	FailedCount    int64   `json:"failed"`

	// ServiceMillis is the backend's mean time per request, and Capacity its requests per second.
	ServiceMillis    int64   `json:"service_ms"`
	MinServiceMillis int64   `json:"min_service_ms"`
	MaxServiceMillis int64   `json:"max_service_ms"`
	Capacity         float64 `json:"capacity"`
	// SuccessCount and TimeoutCount are counted by the clients, from the start until Time.
	SuccessCount int64     `json:"succeeded"`
	TimeoutCount int64     `json:"timed_out"`
	Time         time.Time `json:"at"`
}

func (d *demo) newControlHandler() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /v1/demo", admin.NewJSONHandler(func(*http.Request) (stateResponse, error) { return d.getState(), nil }))
	mux.Handle("POST /v1/demo", admin.NewJSONBodyHandler(d.applySettings))
	mux.Handle("POST /v1/demo/burst", admin.NewJSONHandler(func(r *http.Request) (burstResult, error) { return d.runBurst(r.Context()) }))
	return mux
}

func (d *demo) getState() stateResponse {
	s := stateResponse{
		Load: d.load.Load(), MaxLoad: maxLoad, Algorithm: d.algorithm.Load().(string), Algorithms: algorithms,
		StoreDisconnected: d.faults.disconnected.Load(), Time: time.Now(),
		ServiceMillis: d.backend.serviceMillis.Load(), MinServiceMillis: minServiceMillis, MaxServiceMillis: maxServiceMillis, Capacity: d.backend.getCapacity(),
	}
	for _, c := range d.clients {
		s.SuccessCount, s.TimeoutCount = s.SuccessCount+c.allowedCount.Load(), s.TimeoutCount+c.timeoutCount.Load()
	}
	for _, g := range d.gateways {
		s.ResponseCounts, s.FailedCount = append(s.ResponseCounts, g.responseCount.Load()), s.FailedCount+g.failedCount.Load()
	}
	return s
}

func (d *demo) applySettings(_ context.Context, update settingsUpdate) (stateResponse, error) {
	switch {
	case update.Load != nil && (*update.Load < 0 || *update.Load > maxLoad):
		return stateResponse{}, fmt.Errorf("load is %d; must be from 0 to %d requests per second", *update.Load, maxLoad)
	case update.ServiceMillis != nil && (*update.ServiceMillis < minServiceMillis || *update.ServiceMillis > maxServiceMillis):
		return stateResponse{}, fmt.Errorf("service_ms is %d; must be from %d to %d", *update.ServiceMillis, minServiceMillis, maxServiceMillis)
	case update.Algorithm != nil && !slices.Contains(algorithms, *update.Algorithm):
		return stateResponse{}, fmt.Errorf("algorithm is %q; must be one of %s", *update.Algorithm, strings.Join(algorithms, ", "))
	}
	if update.Load != nil {
		d.load.Store(*update.Load)
	}
	if update.ServiceMillis != nil {
		d.backend.serviceMillis.Store(*update.ServiceMillis)
	}
	if update.Algorithm != nil {
		d.algorithm.Store(*update.Algorithm)
		for _, g := range d.gateways {
			g.requestReload()
		}
	}
	if update.StoreDisconnected != nil && !d.faults.disconnected.Swap(*update.StoreDisconnected) && *update.StoreDisconnected {
		for _, g := range d.gateways {
			g.responseCount.Store(0)
			g.failedCount.Store(0)
		}
	}
	return d.getState(), nil
}
