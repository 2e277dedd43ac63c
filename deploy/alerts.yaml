# Prometheus alert rules for Weir. Add this file to rule_files.
# Each job is treated as one deployment.
groups:
  - name: weir
    rules:
      - alert: WeirNodeDown
        expr: up == 0 and on (job, instance) last_over_time(weir_build_info[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          description: The node is down, or its admin listener is unreachable.

      - alert: WeirStoreFailing
        expr: weir_store_degraded == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use Redis"
          description: Its limits follow on_failure, and are not shared. `weir status` gives the cause.

      - alert: WeirUsageDropped
        expr: increase(weir_write_back_dropped_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} dropped usage that Redis has not recorded"
          description: The write-back buffer filled during an outage. Raise store.max_keys.

      - alert: WeirStoreSlow
        expr: histogram_quantile(0.99, sum by (job, le) (rate(weir_store_call_duration_seconds_bucket[5m]))) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "1% of the calls from {{ $labels.job }} to Redis take over 50 ms"
          description: A call that exceeds store.timeout (default 100 ms) triggers on_failure.

      - alert: WeirCannotDecide
        expr: |
          sum by (job) (rate(weir_requests_total{outcome=~"unavailable|overloaded"}[5m]))
            / sum by (job) (rate(weir_requests_total[5m])) > 0.01
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} answers {{ $value | humanizePercentage }} of requests with 503"
          description: A queue is full, or Redis is failing under a limit whose on_failure is closed.

      - alert: WeirLimitRefusesMost
        expr: |
          sum by (job, limit) (rate(weir_limit_requests_total{outcome=~"refused|banned"}[5m]))
            / sum by (job, limit) (rate(weir_limit_requests_total[5m])) > 0.5
          and sum by (job, limit) (rate(weir_limit_requests_total[5m])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.limit }} refuses {{ $value | humanizePercentage }} of its requests"
          description: "`weir top {{ $labels.limit }} --refused` shows whether that is one client or many."

      - alert: WeirQueueSheds
        expr: |
          sum by (job, limit) (rate(weir_queue_shed_total{priority=~"high|normal"}[5m]))
            / sum by (job, limit) (rate(weir_limit_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.limit }} sheds {{ $value | humanizePercentage }} of its requests, apart from those of low priority"
          description: "Demand exceeds capacity. `weir top {{ $labels.limit }} --shed` shows whether that is one client or many."

      - alert: WeirPolicyDoesNotLoad
        expr: weir_policy_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot load its policy"
          description: The previous policy is active, and a restart would fail. `weir check` gives the cause.

      - alert: WeirPoliciesDiffer
        expr: count by (job) (count by (job, hash) (weir_policy_info)) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The nodes of {{ $labels.job }} run {{ $value }} different policies"
          description: "`weir status` shows each node's policy."

      - alert: WeirUpstreamFailing
        expr: |
          sum by (job) (rate(weir_proxy_upstream_errors_total[5m]))
            / sum by (job) (rate(weir_requests_total{outcome="allowed"}[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The upstreams of {{ $labels.job }} fail {{ $value | humanizePercentage }} of requests"
          description: The log names the upstream and the cause.

      - alert: WeirAtMaxConnections
        expr: rate(weir_proxy_refused_connections_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is refusing connections"
          description: Raise max_connections, or add nodes.
