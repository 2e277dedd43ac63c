package admin

import (
	"net/http"

	"github.com/weir/weir/internal/control/membership"
	"github.com/weir/weir/internal/control/overrides"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/policy"
)

// This file defines the JSON bodies of the /v1 API, which docs/admin.md documents.

// Status is the response to GET /v1/status.
type Status struct {
	// NodeID identifies the responding node. Limits come from that node's policy.
	NodeID string            `json:"node"`
	Nodes  []membership.Node `json:"nodes"`
	Limits []LimitStatus     `json:"limits"`
	// PartialWarning is set if Nodes omits the other nodes, and gives the cause.
	PartialWarning string `json:"partial,omitempty"`
	// DemoEnabled makes the dashboard show the controls of "weir demo".
	DemoEnabled bool `json:"demo,omitempty"`
}

// LimitStatus describes a limit and its effective mode.
type LimitStatus struct {
	Name        string   `json:"name"`
	Mode        string   `json:"mode"`
	Description []string `json:"description"`
	IsMetered   bool     `json:"metered,omitzero"`
	HasQueue    bool     `json:"queued,omitzero"`
	IsAdaptive  bool     `json:"adaptive,omitzero"`
}

// TopKeysResponse is the response to GET /v1/top.
type TopKeysResponse struct {
	Keys           []engine.KeyStats `json:"keys"`
	PartialWarning string            `json:"partial,omitempty"`
}

// ShedKeysResponse is the response to GET /v1/shed.
type ShedKeysResponse struct {
	Keys           []engine.ShedKeyStats `json:"keys"`
	PartialWarning string                `json:"partial,omitempty"`
}

// ExplainRequest is the body of POST /v1/explain. The response is an
// [engine.Explanation].
type ExplainRequest struct {
	Method     string            `json:"method"`
	URL        string            `json:"url"`
	IP         string            `json:"ip,omitempty"`
	Headers    http.Header       `json:"headers,omitempty"`
	Attributes map[string]string `json:"attributes,omitempty"`
	Body       string            `json:"body,omitempty"`
}

// KeyRequest is the body of POST /v1/reset and /v1/overrides/clear. Key is sent in the
// body because it may be secret, and URLs are often logged.
type KeyRequest struct {
	Limit  string   `json:"limit"`
	Key    []string `json:"key"`
	Reason string   `json:"reason,omitempty"`
}

// ResetResponse is the response to POST /v1/reset.
type ResetResponse struct {
	Limit string     `json:"limit"`
	Key   policy.Key `json:"key"`
}

// OverrideRequest is the body of POST /v1/overrides. The response is an
// [overrides.Record], as for every call that sets or clears an override or a mode.
type OverrideRequest struct {
	KeyRequest
	Rates      []string `json:"rates,omitempty"`
	Capacity   int64    `json:"capacity,omitempty"`
	Concurrent *int64   `json:"concurrent,omitempty"`
	Duration   string   `json:"for"`
}

// ModeRequest is the body of POST /v1/mode. The Mode "clear" restores the mode in the
// policy file.
type ModeRequest struct {
	Limit    string `json:"limit"`
	Mode     string `json:"mode"`
	Duration string `json:"for,omitempty"`
	Reason   string `json:"reason,omitempty"`
}

// OverrideList is the response to GET /v1/overrides.
type OverrideList struct {
	Overrides []OverrideListItem `json:"overrides"`
	Modes     []OverrideListItem `json:"modes"`
}

// An OverrideListItem is a record that is neither expired nor cleared.
type OverrideListItem struct {
	overrides.Record
	// InactiveReason is set if the override is invalid for the active policy.
	InactiveReason string `json:"inactive,omitempty"`
}

// Error is the body of every response whose status is not 200.
type Error struct {
	Message string `json:"error"`
}
