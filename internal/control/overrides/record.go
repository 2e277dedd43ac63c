package overrides

import "time"

// A Record is an [Override] with its reason and its validity period. Its JSON
// encoding is the stored format, which every later version must read.
type Record struct {
	Override
	Reason    string    `json:"reason,omitempty"`
	CreatedAt time.Time `json:"at"`
	// ExpiresAt is zero for a mode override that does not expire.
	ExpiresAt time.Time `json:"until,omitzero"`
	// Cleared marks a tombstone, which removes the override of the same limit and key.
	Cleared bool `json:"cleared,omitempty"`
}

// formatName returns the record's name in the store, which is part of the stored format.
func (r *Record) formatName() string {
	if r.Key == nil {
		return "mode " + r.Limit
	}
	return "override " + r.Key.Digest + " " + r.Limit
}

func (r *Record) isActiveAt(now time.Time) bool {
	return !r.Cleared && (r.ExpiresAt.IsZero() || r.ExpiresAt.After(now))
}
