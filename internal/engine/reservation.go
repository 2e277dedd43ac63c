package engine

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"strings"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/store"
)

const (
	// ReservationTTL is how long a reservation can be settled, unless it is renewed.
	// A reservation that has only concurrency slots expires after policy.LeaseTTL.
	ReservationTTL = 15 * time.Minute
	// RenewInterval is how often a reservation with concurrency slots must be renewed.
	RenewInterval = policy.LeaseTTL / 2
)

var (
	// ErrMalformedReservation is returned for text that is not an encoded reservation.
	ErrMalformedReservation = errors.New("this is not a reservation; send it exactly as it was given")
	// ErrReservationClosed is returned for a reservation whose nonce is not in the store.
	ErrReservationClosed = errors.New("the reservation has been settled or renewed, or has expired")

	errNonceBuffered = fmt.Errorf("%w: the node that issued the reservation has not yet written it to the store", store.ErrUnavailable)
)

// A reservation is an admission's unsettled charges, encoded so that any node can
// settle them.
//
// It is not signed. Instead its whole text is the key of a single-use nonce in the
// store: a bucket charged with two tokens, one of which drains in the reservation's
// TTL. Each attempt to consume it refunds one token, so only the first attempt, and
// only within the TTL, reads nonzero usage. A text that was never issued has no usage.
type reservation struct {
	Nonce   string          `json:"n"`
	Charges []pendingCharge `json:"c"`
	// SlotsID identifies the adaptive slots that the issuing node holds for the request.
	SlotsID string `json:"a,omitzero"`
	// BufferedAt is the time of issue if the nonce was buffered instead of stored. A
	// missing nonce may then still be buffered, so consuming the nonce writes a tombstone.
	BufferedAt int64 `json:"b,omitzero"`
}

// A pendingCharge is one unsettled charge.
type pendingCharge struct {
	Limit       string         `json:"l"`
	Quota       policy.QuotaID `json:"q,omitzero"`
	Key         string         `json:"k"`
	Cost        int64          `json:"c"`
	ChargedAt   int64          `json:"t"`
	Lease       bool           `json:"s,omitzero"`
	SettlesCost bool           `json:"f,omitzero"`
	LocalID     uint64         `json:"w,omitzero"`
	// Meter is set, instead of Quota, for a meter's charge.
	Meter *pendingMeter `json:"m,omitzero"`
}

var costNonceRule, slotNonceRule = newNonceRule(ReservationTTL), newNonceRule(policy.LeaseTTL)

func newNonceRule(ttl time.Duration) *store.Rule {
	limit := weir.TokenBucket(1, ttl).WithCapacity(2).Named("\x00reservation")
	limit.OnFailure = weir.FailLocal
	rule, _ := limit.Compile()
	return rule
}

func (r *reservation) newNonceCheck(text string, cost int64) store.Check {
	rule := slotNonceRule
	if slices.ContainsFunc(r.Charges, func(c pendingCharge) bool { return !c.Lease }) {
		rule = costNonceRule
	}
	return store.Check{Rule: rule, Key: text, Cost: cost, Mode: store.Force, ChargedAt: store.CurrentWindow}
}

// newClosingCheck returns the check to apply after the nonce is consumed.
func (r *reservation) newClosingCheck(text string) store.Check {
	if r.BufferedAt != 0 {
		return r.newNonceCheck("tombstone "+text, 2) // two tokens drain in twice the nonce's TTL
	}
	return r.newNonceCheck(text, -1) // deletes the counter
}

// encode returns r as text with a checksum, which distinguishes corruption from expiry.
func (r *reservation) encode() string {
	data, _ := json.Marshal(r)
	return base64.RawURLEncoding.EncodeToString(binary.BigEndian.AppendUint32(data, crc32.ChecksumIEEE(data)))
}

func decodeReservation(text string) (r reservation, err error) {
	data, err := base64.RawURLEncoding.Strict().DecodeString(text)
	end := len(data) - crc32.Size
	// The decoder ignores line breaks, but text that contains one differs from the nonce's key.
	if err != nil || end < 0 || strings.ContainsAny(text, "\r\n") ||
		crc32.ChecksumIEEE(data[:end]) != binary.BigEndian.Uint32(data[end:]) || json.Unmarshal(data[:end], &r) != nil {
		return r, ErrMalformedReservation
	}
	return r, nil
}

// Detach moves the admission's unsettled charges into a reservation and returns its
// text, which is empty if there are none. Its slots expire unless they are renewed.
func (a *Admission) Detach() (text string, hasSlots bool) {
	pending := reservation{SlotsID: a.detachSlots()}
	if hasSlots = pending.SlotsID != ""; !a.hasUnsettled && a.renewer == nil && !hasSlots {
		return "", false
	}
	a.cancelSettlement()
	for i := range a.Results {
		r := &a.Results[i]
		if r.unsettled || r.isLease() && r.check.Charged {
			pending.Charges = append(pending.Charges, pendingCharge{
				Limit: r.Match.Limit.Name, Quota: r.Quota.ID(), Key: r.Match.Key, Cost: r.check.Cost, ChargedAt: r.check.Usage.At,
				Lease: r.isLease(), SettlesCost: r.settlesCost, LocalID: r.check.LocalID,
			})
			hasSlots = hasSlots || r.isLease()
		}
	}
	pending.Charges = a.appendPendingMeters(pending.Charges)
	return a.engine.issueReservation(&pending), hasSlots
}

func (e *Engine) issueReservation(r *reservation) (text string) {
	writeNonce := func(bufferedAt int64) *store.Check {
		r.Nonce, r.BufferedAt = rand.Text(), bufferedAt
		nonce := []store.Check{r.newNonceCheck(r.encode(), 2)}
		e.limiter.Adjust(nonce)
		return &nonce[0]
	}
	nonce := writeNonce(0)
	if nonce.Degraded {
		e.limiter.Adjust([]store.Check{nonce.Adjustment(-nonce.Cost)})
		nonce = writeNonce(nonce.Now)
	}
	return nonce.Key
}

// consumeReservation validates text and consumes its nonce; at most one call succeeds.
// If the store consumes the nonce after consumeReservation has returned an error, the
// reservation is passed to onLateResult instead.
func (e *Engine) consumeReservation(ctx context.Context, text string, onLateResult func(r *reservation, text string)) (*reservation, error) {
	r, err := decodeReservation(text)
	if err != nil {
		return nil, err
	}
	nonce := []store.Check{r.newNonceCheck(text, -1)}
	err = e.limiter.Try(ctx, nonce, func(nonce []store.Check) {
		if e.acceptNonce(&r, &nonce[0]) {
			onLateResult(&r, nonce[0].Key)
		}
	})
	switch {
	case err == nil && e.acceptNonce(&r, &nonce[0]):
		return &r, nil
	case r.BufferedAt != 0 && e.isClosed(ctx, &r, text), r.BufferedAt == 0 && err == nil:
		return nil, ErrReservationClosed
	}
	return nil, cmp.Or(err, errNonceBuffered)
}

// acceptNonce reports whether the check that consumed r's nonce was the first to do so.
func (e *Engine) acceptNonce(r *reservation, nonce *store.Check) bool {
	if nonce.Usage.Expires <= nonce.Usage.At {
		return false
	}
	if remote := e.limiter.Distributed(); remote != nil && r.BufferedAt != 0 && !nonce.Degraded {
		// A refund needs the time at which the issuing node flushed its buffered charge.
		// The nonce was in the same flush, one Period before nonce.Usage.Expires.
		for _, c := range r.Charges {
			remote.EstimateWriteTime(c.LocalID, nonce.Usage.Expires-nonce.Rule.Params.Period)
		}
	}
	return true
}

// isClosed reports whether a reservation with a BufferedAt has a tombstone or has expired.
func (e *Engine) isClosed(ctx context.Context, r *reservation, text string) bool {
	tombstone := []store.Check{r.newClosingCheck(text)}
	if _, err := e.limiter.DryRun(ctx, tombstone); err != nil {
		return false
	}
	c := &tombstone[0]
	return c.Usage.Expires > c.Usage.At || c.Now-r.BufferedAt >= c.Rule.Params.Period
}

// restoreResult rebuilds the charge's result, or returns nil if p no longer has its
// counter.
func (c *pendingCharge) restoreResult(p *policy.Policy) *Result {
	limit := p.Limit(c.Limit)
	if limit == nil {
		return nil
	}
	if c.Meter != nil {
		return c.restoreMeter(limit)
	}
	quota := limit.FindQuota(c.Quota)
	if quota == nil {
		return nil
	}
	check := &store.Check{Rule: quota.Rule, Key: c.Key, Cost: c.Cost, LocalID: c.LocalID}
	check.Usage.At = c.ChargedAt
	return &Result{Match: &policy.Match{Limit: limit, Key: c.Key, Cost: c.Cost}, Quota: quota, check: check, settlesCost: c.SettlesCost}
}

// Settle settles a reservation, at most once. Limits with "count" use status, unless
// it is 0, and limits with a settled cost use cost or their entry of limitCosts. Other charges are
// unchanged. Concurrency slots are released. After a store error the caller should
// retry: ErrReservationClosed then means that the first attempt has been applied.
func (e *Engine) Settle(ctx context.Context, text string, status int, cost *int64, limitCosts map[string]int64) error {
	getCost, err := e.newSuppliedCostGetter(text, cost, limitCosts)
	if err != nil {
		return err
	}
	outcome := responseOutcome{stage: responseComplete, status: status, getCost: getCost}
	receivedAt := time.Now()
	settlePending := func(pending *reservation, text string) {
		var (
			batch    adjustmentBatch
			released []*policy.Match
		)
		batch.addCheck(nil, pending.newClosingCheck(text))
		for _, c := range pending.Charges {
			switch r := c.restoreResult(e.Policy()); {
			case r == nil:
			case c.Lease:
				batch.addCheck(nil, r.check.Adjustment(-1))
				released = append(released, r.Match)
			default:
				e.settleResult(r, outcome, &batch)
			}
		}
		if id := pending.SlotsID; id != "" && !e.detachedSlots.releaseSlots(id, classifyResponse(status, nil), receivedAt) {
			batch.addCheck(nil, e.detachedSlots.newRemoteReport(id, encodeSettlement(classifyResponse(status, nil))))
		}
		e.applyAdjustments(&batch)
		for _, m := range released {
			e.notifyRelease(m)
		}
	}
	pending, err := e.consumeReservation(ctx, text, settlePending)
	if err == nil {
		settlePending(pending, text)
	} else if !errors.Is(err, ErrReservationClosed) {
		// Otherwise the controller would count the store's outage as the backend's latency.
		if r, decodeErr := decodeReservation(text); decodeErr == nil && r.SlotsID != "" {
			e.detachedSlots.releaseSlots(r.SlotsID, classifyResponse(status, nil), receivedAt)
		}
	}
	return err
}

// Renew renews a reservation's concurrency slots, and returns the reservation that
// replaces it. After a store error, the old reservation remains valid.
func (e *Engine) Renew(ctx context.Context, text string) (string, error) {
	pending, err := e.consumeReservation(ctx, text, func(r *reservation, text string) {
		e.limiter.Adjust([]store.Check{r.newNonceCheck(text, 1)})
	})
	if err != nil {
		return "", err
	}
	checks, renewedCharges := []store.Check{pending.newClosingCheck(text)}, make(map[int]*pendingCharge)
	for i := range pending.Charges {
		c := &pending.Charges[i]
		if r := c.restoreResult(e.Policy()); r != nil && c.Lease {
			renewedCharges[len(checks)] = c
			checks = append(checks, r.check.Renewal())
		}
	}
	if id := pending.SlotsID; id != "" && !e.detachedSlots.renewSlots(id) {
		checks = append(checks, e.detachedSlots.newRemoteReport(id, renewalCost))
	}
	e.limiter.Adjust(checks)
	for i, c := range renewedCharges {
		if renewal := &checks[i]; renewal.Charged { // a failed renewal does not change the slot's expiry
			c.ChargedAt, c.LocalID = renewal.Usage.At, renewal.LocalID
		}
	}
	return e.issueReservation(pending), nil
}
