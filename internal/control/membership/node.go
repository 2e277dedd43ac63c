package membership

import (
	"time"

	"github.com/weir/weir/internal/engine"
)

// A Node is the content of one heartbeat. Its JSON encoding is both the stored format
// and part of the admin API.
type Node struct {
	ID         string      `json:"id"`
	Host       string      `json:"host"`
	Version    string      `json:"version"`
	StartTime  time.Time   `json:"started"`
	ReportTime time.Time   `json:"at"`
	PolicyHash string      `json:"policy"`
	Store      StoreStatus `json:"store"`
	// Requests counts requests by outcome since StartTime.
	Requests map[string]uint64 `json:"requests"`
	// Limits counts requests by limit since StartTime. It omits limits with no counts.
	Limits  []engine.LimitStats `json:"limits"`
	TopKeys []engine.KeyStats   `json:"keys,omitempty"`
	// ShedKeys is apart from TopKeys, so that no release offers overrides for a fair_by key.
	ShedKeys []engine.ShedKeyStats `json:"shed_keys,omitempty"`
}

// StoreStatus is the health of the counter store, as observed by one node.
type StoreStatus struct {
	Kind    string `json:"kind"`
	Healthy bool   `json:"healthy"`
	Error   string `json:"error,omitempty"`
	// Shared is false if the node keeps its counters in its own memory.
	Shared bool `json:"shared"`
	// DecisionCount is the number of decisions sent to a shared store. It excludes
	// those served from the denial cache.
	DecisionCount uint64 `json:"lookups"`
}
