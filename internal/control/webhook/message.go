package webhook

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/control/kvstore"
	"github.com/weir/weir/internal/engine"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/store"
)

// Everything in this file is part of the stored format.

const (
	// OutboxTable is the name of the table of undelivered messages.
	OutboxTable = "webhooks"

	eventType = "usage.threshold_reached"
	// messageLifetime is how long a message is retried.
	messageLifetime = 30 * 24 * time.Hour
	// markerMargin is how long a delivery marker outlasts its period, or a later delivery. It covers late settlements.
	markerMargin = time.Hour
	// A tombstone replaces a delivered message for tombstoneTTL, so that every node sees the change.
	tombstoneTTL      = 30 * time.Second
	tombstoneRevision = 1 << 52
)

// A message is a record of the outbox. Each lease and each failure increments its revision.
type message struct {
	id        string
	revision  int64
	expiresAt time.Time

	Limit     string       `json:"limit"`
	KeyDigest string       `json:"key"`
	Share     policy.Share `json:"share"`
	// PeriodEnd is in Unix microseconds.
	PeriodEnd     int64           `json:"period_end"`
	AttemptCount  int             `json:"attempts,omitzero"`
	NextAttemptAt time.Time       `json:"next_attempt"`
	Body          json.RawMessage `json:"body"`
}

// An event is the body of a webhook.
type event struct {
	Type      string    `json:"type"`
	Timestamp time.Time `json:"timestamp"`
	Data      eventData `json:"data"`
}

type eventData struct {
	engine.Usage
	Percent float64 `json:"percent"`
}

func newMessage(r *Reading, share policy.Share) message {
	m, now := &r.Meter, time.Now()
	keyDigest, name := string(r.Key[:store.MeterKeyLength]), string(r.Key[store.MeterKeyLength:])
	sum := sha256.Sum256(fmt.Appendf(nil, "%s %d %d %d %s", keyDigest, m.Start, m.End, int64(share), m.Limit))
	data := eventData{engine.NewUsage(m, name, r.Used), share.Percent()}
	body, _ := json.Marshal(event{eventType, now.UTC().Truncate(time.Millisecond), data}) // fails only for a year above 9999
	return message{
		id: fmt.Sprintf("msg_%x", sum[:16]), revision: 1, expiresAt: now.Add(messageLifetime),
		Limit: m.Limit, KeyDigest: keyDigest, Share: share, PeriodEnd: m.End, NextAttemptAt: now, Body: body,
	}
}

func (m *message) toRecord() kvstore.Record {
	value, _ := json.Marshal(m) // Body is valid JSON
	return kvstore.Record{Name: m.id, Revision: m.revision, ExpiresAt: m.expiresAt, Value: value}
}

func (m *message) toTombstone() kvstore.Record {
	return kvstore.Record{Name: m.id, Revision: tombstoneRevision, ExpiresAt: time.Now().Add(tombstoneTTL)}
}

// decodeMessage reports false for a tombstone or a malformed record.
func decodeMessage(r kvstore.Record) (m message, ok bool) {
	m = message{id: r.Name, revision: r.Revision, expiresAt: r.ExpiresAt}
	ok = json.Unmarshal(r.Value, &m) == nil
	return m, ok
}

var markerRule, _ = weir.FixedWindow(1, time.Hour).Named("\x00webhook").Compile()

// newMarkerCheck returns a check of m's delivery marker, a counter whose usage means that m was
// accepted. A table is too small to hold a record for each key until its period ends.
func (m *message) newMarkerCheck(mode store.Mode, now int64) store.Check {
	rule := *markerRule
	// The first window starts at the Unix epoch, so it ends at Period.
	rule.OnFailure, rule.Params.Period = store.FailLocal, max(m.PeriodEnd, now)+markerMargin.Microseconds()
	return store.Check{Rule: &rule, Key: m.id, Cost: 1, Mode: mode}
}
