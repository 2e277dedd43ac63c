package webhook

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"golang.org/x/sync/errgroup"

	"github.com/weir/weir/internal/policy"
	"github.com/weir/weir/store"
)

// This file delivers the messages in the outbox.

const (
	attemptTimeout = 10 * time.Second
	// leaseDuration is how long the other nodes leave a message to the node that attempts it.
	leaseDuration = attemptTimeout + 5*time.Second

	minBackoff, maxBackoff = time.Second, 5 * time.Minute
	// maxRetryAfter bounds the delay that a receiver can request.
	maxRetryAfter = time.Hour

	// A round attempts up to maxRoundSize messages of one limit, maxAttemptsInFlight at a
	// time, so that a slow receiver delays no other limit.
	maxRoundSize        = 1024
	maxAttemptsInFlight = 8
	// maxResponseBytes bounds the part of a response that is read to reuse its connection.
	maxResponseBytes = 64 << 10
)

// readOutbox applies the table's changes to n.outbox. A message that is missing from the table
// is kept: if the store has lost it, its next lease restores it.
func (n *Notifier) readOutbox(ctx context.Context) error {
	records, _, err := n.outboxReader.ReadChanges(ctx)
	for id, record := range records {
		if m, ok := decodeMessage(record); ok {
			n.outbox[id] = m
		} else {
			delete(n.outbox, id)
		}
	}
	now := time.Now()
	for id, m := range n.outbox {
		if now.After(m.expiresAt) {
			delete(n.outbox, id)
			n.expiredCount.Add(1)
			n.opts.Log.Error("discarded a webhook that was not accepted within 30 days", "limit", m.Limit, "webhook_id", id)
		}
	}
	n.pendingCount.Store(int64(len(n.outbox)))
	return err
}

// startRounds starts a round for each limit that has due messages and no running round. After ctx is
// done, a round starts no attempt. attemptCtx cancels those in flight.
func (n *Notifier) startRounds(ctx, attemptCtx context.Context) {
	now, dueByLimit := time.Now(), make(map[string][]message)
	for _, m := range n.outbox {
		if !m.NextAttemptAt.After(now) {
			if _, isActive := n.activeLimits.Load(m.Limit); !isActive {
				dueByLimit[m.Limit] = append(dueByLimit[m.Limit], m)
			}
		}
	}
	for limit, messages := range dueByLimit {
		if n.findNotify(limit) == nil { // another node, or a later policy, may have it
			continue
		}
		if _, isActive := n.activeLimits.LoadOrStore(limit, nil); !isActive {
			n.rounds.Go(func() {
				defer n.activeLimits.Delete(limit)
				n.runRound(ctx, attemptCtx, messages)
			})
		}
	}
}

// runRound attempts the messages that have been due the longest. Those of one key are
// attempted one at a time, in ascending order of share.
func (n *Notifier) runRound(ctx, attemptCtx context.Context, messages []message) {
	slices.SortFunc(messages, func(a, b message) int { return a.NextAttemptAt.Compare(b.NextAttemptAt) })
	messagesByKey := make(map[string][]message)
	for _, m := range messages[:min(len(messages), maxRoundSize)] {
		messagesByKey[m.KeyDigest] = append(messagesByKey[m.KeyDigest], m)
	}
	var workers errgroup.Group
	workers.SetLimit(maxAttemptsInFlight)
	for _, keyMessages := range messagesByKey {
		slices.SortFunc(keyMessages, func(a, b message) int {
			return cmp.Or(cmp.Compare(a.PeriodEnd, b.PeriodEnd), cmp.Compare(a.Share, b.Share))
		})
		workers.Go(func() error {
			for _, m := range keyMessages {
				if ctx.Err() != nil {
					break
				}
				if isLeased, err := n.attemptDelivery(attemptCtx, m); err != nil || !isLeased {
					return err // or another node has this key's messages
				}
			}
			return nil
		})
	}
	if err := workers.Wait(); err != nil {
		n.opts.Log.Warn("cannot update the webhook outbox; the message is retried", "error", err.Error())
	}
}

// attemptDelivery leases m, sends it, and stores the outcome. It returns only errors of the store.
func (n *Notifier) attemptDelivery(attemptCtx context.Context, m message) (isLeased bool, err error) {
	// The outcome of a cancelled attempt must still be stored. The store has its own timeout.
	ctx, limiter, notify := context.WithoutCancel(attemptCtx), n.opts.Engine.Limiter(), n.findNotify(m.Limit)
	if notify == nil {
		return false, nil
	}
	// Of the nodes that have read the same revision, only one can write the next.
	scheduleAttempt := func(delay time.Duration) (bool, error) {
		m.revision, m.NextAttemptAt = m.revision+1, time.Now().Add(delay)
		return n.opts.KV.Put(ctx, OutboxTable, m.toRecord())
	}
	m.AttemptCount++
	if isLeased, err = scheduleAttempt(leaseDuration); !isLeased {
		return false, err
	}
	marker := []store.Check{m.newMarkerCheck(store.Peek, limiter.Now())}
	if err = n.readCounters(ctx, marker); err != nil {
		return true, err
	}
	if marker[0].Usage.Used == 0 { // otherwise its tombstone was not written, or this node missed it
		if retryAfter, err := n.sendMessage(attemptCtx, notify, &m); err != nil {
			n.failureCount.Add(1)
			n.opts.Log.Warn("a webhook was not accepted, and is retried", "limit", m.Limit, "webhook_id", m.id, "attempts", m.AttemptCount, "error", err.Error())
			_, err = scheduleAttempt(max(computeBackoff(m.AttemptCount), retryAfter))
			return true, err
		}
		n.deliveredCount.Add(1)
		limiter.Adjust([]store.Check{m.newMarkerCheck(store.Force, limiter.Now())})
	}
	_, err = n.opts.KV.Put(ctx, OutboxTable, m.toTombstone())
	return true, err
}

// computeBackoff returns the delay after attemptCount failures. It doubles, with a jitter of up to a quarter.
func computeBackoff(attemptCount int) time.Duration {
	backoff := min(minBackoff<<min(max(attemptCount-1, 0), 20), maxBackoff)
	return backoff - rand.N(backoff/4)
}

// sendMessage posts m, and returns an error unless the status is 2xx. The error does not contain the URL.
func (n *Notifier) sendMessage(ctx context.Context, notify *policy.Notify, m *message) (retryAfter time.Duration, err error) {
	request, err := newRequest(ctx, notify, m)
	var response *http.Response
	if err == nil {
		response, err = n.client.Do(request)
	}
	if urlErr, ok := errors.AsType[*url.Error](err); ok {
		return 0, urlErr.Err
	} else if err != nil {
		return 0, err
	}
	defer response.Body.Close()
	_, _ = io.CopyN(io.Discard, response.Body, maxResponseBytes)
	if response.StatusCode/100 == 2 {
		return 0, nil
	}
	seconds, _ := strconv.ParseUint(response.Header.Get("Retry-After"), 10, 32)
	return min(time.Duration(seconds)*time.Second, maxRetryAfter), fmt.Errorf("the response has status %d", response.StatusCode)
}

func newRequest(ctx context.Context, notify *policy.Notify, m *message) (*http.Request, error) {
	signer, err := standardwebhooks.NewWebhookRaw(notify.SigningKey)
	if err != nil {
		return nil, err
	}
	now := time.Now()
	signature, err := signer.Sign(m.id, now, m.Body)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, notify.URL.String(), bytes.NewReader(m.Body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("User-Agent", "weir")
	request.Header.Set(standardwebhooks.HeaderWebhookID, m.id)
	request.Header.Set(standardwebhooks.HeaderWebhookTimestamp, strconv.FormatInt(now.Unix(), 10))
	request.Header.Set(standardwebhooks.HeaderWebhookSignature, signature)
	return request, nil
}
