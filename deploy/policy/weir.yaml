# A starter policy for compose.yaml and weir.service. See docs/policy.md.
upstream: http://localhost:3000

# List any load balancer here, or all clients share the counter of its address.
# trusted_proxies: [10.0.0.0/24]

# shutdown_delay + drain must be below the 30 s shutdown grace period.
timeouts: {shutdown_delay: 5s, drain: 20s}

limits:
  per-client: {rate: 100/min}
