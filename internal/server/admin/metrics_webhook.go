package admin

import "github.com/weir/weir/internal/control/webhook"

var (
	webhookAttemptsDesc = newDesc("weir_webhook_attempts_total", "Attempts to deliver a webhook, by result.", "result")
	webhooksPendingDesc = newDesc("weir_webhooks_pending", "Webhooks of all nodes that no receiver has accepted yet.")
	webhookQueueDesc    = newDesc("weir_webhook_queue_length", "Keys whose thresholds this node has yet to compare with the store.")
	webhooksDroppedDesc = newDesc("weir_webhooks_dropped_total", "Usage readings that the full queue rejected, and webhooks that expired.", "cause")
)

// AddWebhooks registers the metrics of notifier.
func (m *Metrics) AddWebhooks(notifier *webhook.Notifier) {
	m.registerCollector(func(s metricSink) {
		stats := notifier.Stats()
		s.emitCounter(webhookAttemptsDesc, stats.DeliveredCount, "accepted")
		s.emitCounter(webhookAttemptsDesc, stats.FailureCount, "failed")
		s.emitGauge(webhooksPendingDesc, float64(stats.PendingCount))
		s.emitGauge(webhookQueueDesc, float64(stats.QueuedCount))
		s.emitCounter(webhooksDroppedDesc, stats.DroppedCount, "queue_full")
		s.emitCounter(webhooksDroppedDesc, stats.ExpiredCount, "expired")
	})
}
