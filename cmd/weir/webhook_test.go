package main_test

import (
	"encoding/json/v2"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/weir/weir/internal/testutil"
	"github.com/weir/weir/internal/testutil/redistest"
)

const webhookSecret = "whsec_MDEyMzQ1Njc4OTAxMjM0NTY3ODkwMTIzNDU2Nzg5"

// A webhookReceiver verifies signatures, and records the percent of each message that it accepts.
type webhookReceiver struct {
	t         *testing.T
	url       string
	anchor    string // half a year ago, so that no period ends during a test
	isFailing atomic.Bool

	mu       sync.Mutex
	percents []int
}

func startWebhookReceiver(t *testing.T) *webhookReceiver {
	receiver := &webhookReceiver{t: t, anchor: time.Now().AddDate(0, -6, 0).Format(time.DateOnly)}
	server := httptest.NewServer(receiver)
	t.Cleanup(server.Close)
	receiver.url = server.URL
	return receiver
}

func (r *webhookReceiver) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	body, err := io.ReadAll(request.Body)
	if err != nil || r.isFailing.Load() {
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	}
	var event struct{ Data struct{ Percent int } }
	if err := testutil.Must(standardwebhooks.NewWebhook(webhookSecret)).Verify(body, request.Header); err != nil || json.Unmarshal(body, &event, json.MatchCaseInsensitiveNames(true)) != nil {
		r.t.Errorf("invalid message %s: %v", body, err)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.percents = append(r.percents, event.Data.Percent)
}

func (r *webhookReceiver) waitForPercents(expected ...int) {
	r.t.Helper()
	testutil.WaitUntilSuccess(r.t, "webhooks", func() error {
		r.mu.Lock()
		defer r.mu.Unlock()
		if slices.Sort(r.percents); !slices.Equal(r.percents, expected) {
			return fmt.Errorf("accepted %v, expected %v", r.percents, expected)
		}
		return nil
	})
}

// buildArgs returns the flags of a node that allows 10 requests and has its own state file.
func (r *webhookReceiver) buildArgs(isMetered bool, extraArgs ...string) []string {
	config := writePolicyFile(r.t, fmt.Sprintf(`%s
limits:
  budget: {rate: 10/year, billing_anchor: %s, meter: %t, notify: {at: [80%%, 100%%], url: %q, secret: %s}}`,
		longStoreTimeout, r.anchor, isMetered, r.url, webhookSecret))
	return append(extraArgs, "--upstream", startBackend(r.t, "").url, "--config", config, "--state-file", filepath.Join(r.t.TempDir(), "state"))
}

func (n *node) sendAllowedRequests(requestCount int) {
	n.t.Helper()
	sendConcurrently(requestCount, func(int) httpResult { return n.getProxy("/") }).assertEqual(n.t, statusCounts{200: requestCount})
}

func TestWebhookSurvivesReceiverOutageAndRestart(t *testing.T) {
	t.Parallel()
	for _, store := range []string{"state file", "redis", "cluster"} {
		t.Run(store, func(t *testing.T) {
			t.Parallel()
			receiver := startWebhookReceiver(t)
			args := receiver.buildArgs(false)
			switch store {
			case "redis":
				args = append(args, "--redis", redistest.Start(t).URL())
			case "cluster":
				args = append(args, "--redis", redistest.StartCluster(t, 3, 0).URL())
			}
			n := startNode(t, args...)
			n.sendAllowedRequests(8)
			receiver.waitForPercents(80)
			receiver.isFailing.Store(true)
			n.stopWithSignal(syscall.SIGTERM)

			n = startNode(t, args...)
			n.sendAllowedRequests(2)
			refusal := n.getProxy("/")
			if dayCount := testutil.Must(strconv.Atoi(refusal.header.Get("Retry-After"))) / 86400; dayCount < 175 || dayCount > 190 {
				t.Errorf("the restored quota refuses for %d days, expected about half a year until the anchor", dayCount)
			}
			n.waitForLog("a webhook was not accepted")
			testutil.AssertEqual(t, "pending webhooks", n.readMetric("weir_webhooks_pending"), 1)
			n.stopWithSignal(syscall.SIGTERM)
			receiver.isFailing.Store(false)
			startNode(t, args...)
			receiver.waitForPercents(80, 100)
		})
	}
}

func TestWebhookSurvivesRedisOutageAndRestart(t *testing.T) {
	t.Parallel()
	for _, isMetered := range []bool{true, false} {
		t.Run(fmt.Sprint("meter ", isMetered), func(t *testing.T) {
			t.Parallel()
			receiver, redis := startWebhookReceiver(t), redistest.Start(t)
			args := receiver.buildArgs(isMetered, "--redis", redis.URL())
			redis.Kill()
			// Neither node reaches a share alone, and no request follows the outage.
			restarted, other := startNode(t, args...), startNode(t, receiver.buildArgs(isMetered, "--redis", redis.URL())...)
			restarted.sendAllowedRequests(5)
			other.sendAllowedRequests(5)
			restarted.stopWithSignal(syscall.SIGTERM)
			redis.Restart()
			testutil.WaitUntil(t, "the other node has read the meter", func() bool { return other.readMetric("weir_webhook_queue_length") == 0 })
			startNode(t, args...)
			receiver.waitForPercents(80, 100)
		})
	}
}

func TestWebhookSurvivesRedisDataLoss(t *testing.T) {
	t.Parallel()
	receiver, redis := startWebhookReceiver(t), redistest.Start(t)
	receiver.isFailing.Store(true)
	n := startNode(t, receiver.buildArgs(true, "--redis", redis.URL())...)
	n.sendAllowedRequests(8)
	n.waitForLog("a webhook was not accepted")
	redis.Do("FLUSHALL")
	receiver.isFailing.Store(false)
	receiver.waitForPercents(80)
}
