package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/weir/weir/internal/control/membership"
	"github.com/weir/weir/internal/control/overrides"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/internal/transport/netaddr"
	"github.com/weir/weir/store"
)

const (
	maxRequestBytes    = 1 << 20
	maxReasonBytes     = 500
	defaultTopKeyCount = 20
	// defaultClientAddress is used for an explain request that has no "ip".
	defaultClientAddress = "192.0.2.1"
)

type api struct {
	engine      *engine.Engine
	syncer      *overrides.Syncer
	reporter    *membership.Reporter
	storeErr    func() error
	log         *slog.Logger
	demoEnabled bool
}

func (a *api) registerRoutes(mux *http.ServeMux) {
	mux.Handle("GET /v1/status", NewJSONHandler(a.getStatus))
	mux.Handle("GET /v1/top", NewJSONHandler(a.getTopKeys))
	mux.Handle("GET /v1/shed", NewJSONHandler(a.getShedKeys))
	mux.Handle("GET /v1/usage", NewJSONHandler(a.listUsage))
	mux.Handle("GET /v1/overrides", NewJSONHandler(a.listOverrides))
	mux.Handle("POST /v1/explain", NewJSONBodyHandler(a.explainRequest))
	mux.Handle("POST /v1/reset", NewJSONBodyHandler(a.resetKey))
	mux.Handle("POST /v1/overrides", NewJSONBodyHandler(a.setOverride))
	mux.Handle("POST /v1/overrides/clear", NewJSONBodyHandler(a.clearOverride))
	mux.Handle("POST /v1/mode", NewJSONBodyHandler(a.setMode))
}

// NewJSONHandler returns an HTTP handler that encodes the result of handler as JSON. An error
// becomes a 400, except for a body over 1 MiB (413), [overrides.ErrNotStored] and
// [store.ErrUnavailable] (503), and [overrides.ErrNotFound] (404).
func NewJSONHandler[Out any](handler func(*http.Request) (Out, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.Body = http.MaxBytesReader(w, r.Body, maxRequestBytes)
		out, err := handler(r)
		_, tooLarge := errors.AsType[*http.MaxBytesError](err)
		switch {
		case err == nil:
			writeJSON(w, http.StatusOK, out)
		case tooLarge:
			writeError(w, http.StatusRequestEntityTooLarge, "the body is larger than 1 MiB")
		case errors.Is(err, overrides.ErrNotStored), errors.Is(err, store.ErrUnavailable):
			writeError(w, http.StatusServiceUnavailable, err.Error())
		case errors.Is(err, overrides.ErrNotFound):
			writeError(w, http.StatusNotFound, err.Error())
		default:
			writeError(w, http.StatusBadRequest, err.Error())
		}
	})
}

// NewJSONBodyHandler is like [NewJSONHandler], but first decodes the JSON request body, rejecting unknown fields.
func NewJSONBodyHandler[In, Out any](handler func(context.Context, In) (Out, error)) http.Handler {
	return NewJSONHandler(func(r *http.Request) (out Out, err error) {
		var in In
		decoder := json.NewDecoder(r.Body)
		decoder.DisallowUnknownFields()
		if err := decoder.Decode(&in); err != nil {
			return out, fmt.Errorf("invalid JSON body for %s: %w", r.URL.Path, err)
		}
		return handler(r.Context(), in)
	})
}

func writeJSON(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // fails only if the client has disconnected
}

func writeError(w http.ResponseWriter, status int, message string) {
	writeJSON(w, status, Error{message})
}

func formatPartialWarning(err error) string {
	if err == nil {
		return ""
	}
	return "only this node is shown, since the store is unavailable: " + err.Error()
}

func (a *api) getStatus(r *http.Request) (Status, error) {
	nodes, err := a.reporter.ListNodes(r.Context())
	for i := range nodes {
		nodes[i].TopKeys, nodes[i].ShedKeys = nil, nil
	}
	status := Status{NodeID: a.reporter.ID(), Nodes: nodes, Limits: []LimitStatus{}, PartialWarning: formatPartialWarning(err), DemoEnabled: a.demoEnabled}
	modes := a.engine.Modes()
	for _, l := range a.engine.Policy().Limits {
		status.Limits = append(status.Limits, LimitStatus{l.Name, modes[l.Name].String(), l.Describe(), l.IsMetered(), l.Queue != nil, l.IsAdaptive()})
	}
	return status, nil
}

// parseRankingQuery returns the parameters "limit" and "n".
func (a *api) parseRankingQuery(query url.Values) (limit string, keyCount int, err error) {
	limit = query.Get("limit")
	if _, err := a.engine.Policy().FindLimit(limit); limit != "" && err != nil {
		return "", 0, err
	}
	keyCount, err = strconv.Atoi(cmp.Or(query.Get("n"), strconv.Itoa(defaultTopKeyCount)))
	if err != nil || keyCount < 1 || keyCount > membership.MaxTopKeys {
		return "", 0, fmt.Errorf("n must be from 1 to %d", membership.MaxTopKeys)
	}
	return limit, keyCount, nil
}

func (a *api) getShedKeys(r *http.Request) (ShedKeysResponse, error) {
	limit, keyCount, err := a.parseRankingQuery(r.URL.Query())
	if err != nil {
		return ShedKeysResponse{}, err
	}
	nodes, err := a.reporter.ListNodes(r.Context())
	keys := membership.MergeShedKeys(nodes, limit)
	return ShedKeysResponse{keys[:min(keyCount, len(keys))], formatPartialWarning(err)}, nil
}

func (a *api) getTopKeys(r *http.Request) (TopKeysResponse, error) {
	query := r.URL.Query()
	limit, keyCount, err := a.parseRankingQuery(query)
	if err != nil {
		return TopKeysResponse{}, err
	}
	byRefused, err := strconv.ParseBool(cmp.Or(query.Get("refused"), "false"))
	if err != nil {
		return TopKeysResponse{}, errors.New("refused must be true or false")
	}
	nodes, err := a.reporter.ListNodes(r.Context())
	keys := membership.MergeTopKeys(nodes, limit, byRefused)
	return TopKeysResponse{keys[:min(keyCount, len(keys))], formatPartialWarning(err)}, nil
}

func (a *api) explainRequest(ctx context.Context, in ExplainRequest) (explanation engine.Explanation, err error) {
	request := &policy.StaticRequest{Header: make(http.Header), Content: []byte(in.Body)}
	if !request.SetLine(cmp.Or(in.Method, http.MethodGet) + " " + in.URL) {
		return explanation, errors.New("method and url must be an HTTP method and a path or URL, such as GET /items")
	}
	var ok bool
	if request.Address, ok = netaddr.Parse(cmp.Or(in.IP, defaultClientAddress)); !ok {
		return explanation, fmt.Errorf("%.80q is not an IP address such as 203.0.113.7", in.IP)
	}
	for name, values := range in.Headers {
		for _, value := range values {
			request.Header.Add(name, value)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(in.Attributes)) {
		if !a.engine.Policy().HasAttribute(name) {
			return explanation, fmt.Errorf("the policy's \"attributes\" has no %.80q", name)
		}
	}
	// Trusted is set so that attributes from trusted-only headers are evaluated too.
	return a.engine.Explain(ctx, policy.Input{Request: request, Attributes: policy.AttributesFromMap(in.Attributes), Trusted: true}), nil
}

func (a *api) resolveKey(ctx context.Context, in KeyRequest) (*policy.Limit, policy.Key, error) {
	p := a.engine.Policy()
	l, err := p.FindLimit(in.Limit)
	if err != nil {
		return nil, policy.Key{}, err
	}
	key, err := p.ParseKey(l, in.Key)
	if err == nil && len(in.Key) == 1 && in.Key[0] == "digest:"+key.Digest {
		key = a.resolveDigest(ctx, l, key)
	}
	return l, key, cmp.Or(err, validateReason(in.Reason))
}

// resolveDigest returns the top key of l that has key's digest, or else key. The result
// has the display text, which identifies the client in logs and override lists.
func (a *api) resolveDigest(ctx context.Context, l *policy.Limit, key policy.Key) policy.Key {
	nodes, _ := a.reporter.ListNodes(ctx) // on error, nodes still contains this node
	for _, k := range membership.MergeTopKeys(nodes, l.Name, false) {
		if k.Key.Digest == key.Digest {
			return k.Key
		}
	}
	return key
}

func validateReason(reason string) error {
	if len(reason) > maxReasonBytes {
		return fmt.Errorf("reason is %d bytes long; the maximum is %d", len(reason), maxReasonBytes)
	}
	return nil
}

func (a *api) resetKey(ctx context.Context, in KeyRequest) (ResetResponse, error) {
	l, key, err := a.resolveKey(ctx, in)
	if err != nil {
		return ResetResponse{}, err
	}
	if l.LimitsConcurrency() && len(l.ListRates()) == 0 {
		return ResetResponse{}, fmt.Errorf("%s has no rate to reset; its concurrency slots are released when their requests finish", l.Name)
	}
	if err := a.engine.Reset(ctx, l, key); err != nil {
		return ResetResponse{}, fmt.Errorf("%w: %w", overrides.ErrNotStored, cmp.Or(a.storeErr(), err))
	}
	a.log.Info("key reset", "limit", l.Name, "key", key.Text, "reason", in.Reason)
	return ResetResponse{l.Name, key}, nil
}

func (a *api) setOverride(ctx context.Context, in OverrideRequest) (overrides.Record, error) {
	_, key, err := a.resolveKey(ctx, in.KeyRequest)
	if err == nil && in.Duration == "" {
		err = errors.New("an override must expire; set \"for\" to a duration such as 1h")
	}
	if err != nil {
		return overrides.Record{}, err
	}
	override := overrides.Override{Limit: in.Limit, Key: &key, Rates: in.Rates, Capacity: in.Capacity, Concurrent: in.Concurrent}
	return a.applyOverride(ctx, override, in.Duration, in.Reason)
}

func (a *api) setMode(ctx context.Context, in ModeRequest) (overrides.Record, error) {
	if err := validateReason(in.Reason); err != nil {
		return overrides.Record{}, err
	}
	override := overrides.Override{Limit: in.Limit, Mode: strings.ToLower(in.Mode)}
	if override.Mode == "clear" {
		return a.applyTombstone(ctx, overrides.Override{Limit: in.Limit}, in.Reason)
	}
	return a.applyOverride(ctx, override, in.Duration, in.Reason)
}

func (a *api) applyOverride(ctx context.Context, override overrides.Override, durationText, reason string) (overrides.Record, error) {
	record := overrides.Record{Override: override, Reason: reason, CreatedAt: time.Now()}
	if durationText != "" {
		duration, err := policy.ParseDuration(durationText)
		if err != nil || duration == 0 {
			return record, fmt.Errorf("%.80q is not a duration such as 30s, 15min, 1h or 7d", durationText)
		}
		record.ExpiresAt = record.CreatedAt.Add(duration)
	}
	if err := overrides.Validate(a.engine.Policy(), override); err != nil {
		return record, err
	}
	return record, a.syncer.Apply(ctx, record)
}

func (a *api) clearOverride(ctx context.Context, in KeyRequest) (overrides.Record, error) {
	_, key, err := a.resolveKey(ctx, in)
	if err != nil {
		// A reload may have removed the limit or changed its key. A digest still
		// identifies the override.
		if key, _ = policy.ParseDigest(strings.Join(in.Key, " ")); key.Digest == "" || validateReason(in.Reason) != nil {
			return overrides.Record{}, err
		}
	}
	return a.applyTombstone(ctx, overrides.Override{Limit: in.Limit, Key: &key}, in.Reason)
}

func (a *api) applyTombstone(ctx context.Context, override overrides.Override, reason string) (overrides.Record, error) {
	record := overrides.Record{Override: override, Reason: reason, CreatedAt: time.Now(), Cleared: true}
	return record, a.syncer.Apply(ctx, record)
}

func (a *api) listOverrides(*http.Request) (OverrideList, error) {
	list, p := OverrideList{Overrides: []OverrideListItem{}, Modes: []OverrideListItem{}}, a.engine.Policy()
	for _, record := range a.syncer.ListActive() {
		item := OverrideListItem{Record: record}
		if err := overrides.Validate(p, record.Override); err != nil {
			item.InactiveReason = err.Error()
		}
		if record.Key != nil {
			list.Overrides = append(list.Overrides, item)
		} else {
			list.Modes = append(list.Modes, item)
		}
	}
	return list, nil
}
