package admin

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/weir/weir/internal/engine"
)

var (
	queueWaitingDesc = newDesc("weir_queue_waiting", "Requests in a limit's queues.", "limit")
	queueWaitDesc    = newDesc("weir_queue_wait_seconds", "Waits of the requests that were admitted from a queue.", "limit")
	queueShedDesc    = newDesc("weir_queue_shed_total", "Requests that left a queue unserved, by priority and cause.", "limit", "priority", "cause")

	adaptiveLimitDesc       = newDesc("weir_adaptive_limit", "Requests that may be in flight, summed over keys and upstreams.", "limit")
	adaptiveControllersDesc = newDesc("weir_adaptive_controllers", "Controllers of an adaptive limit, by whether overload has reduced their limit.", "limit", "state")
	adaptiveInFlightDesc    = newDesc("weir_adaptive_in_flight", "Requests that hold a slot of an adaptive limit.", "limit")
	adaptiveLatencyDesc     = newDesc("weir_adaptive_latency_seconds", "Mean time to the first byte, in the last measurement of the slowest backend.", "limit")
)

func (s metricSink) emitQueueMetrics(limitName string, queue *engine.QueueStats) {
	s.emitGauge(queueWaitingDesc, float64(queue.WaiterCount), limitName)
	s <- prometheus.MustNewConstHistogram(queueWaitDesc, queue.WaitCount, queue.WaitSeconds, queue.WaitHistogram, limitName)
	for priority, countByCause := range queue.ShedCounts {
		for cause, count := range countByCause {
			s.emitCounter(queueShedDesc, count, limitName, priority, cause)
		}
	}
	if adaptive := queue.Adaptive; adaptive != nil {
		s.emitGauge(adaptiveLimitDesc, float64(adaptive.Limit), limitName)
		s.emitGauge(adaptiveControllersDesc, float64(adaptive.ReducedCount), limitName, "reduced")
		s.emitGauge(adaptiveControllersDesc, float64(adaptive.ControllerCount-adaptive.ReducedCount), limitName, "at_max")
		s.emitGauge(adaptiveInFlightDesc, float64(adaptive.InFlightCount), limitName)
		s.emitGauge(adaptiveLatencyDesc, adaptive.LatencySeconds, limitName)
	}
}
