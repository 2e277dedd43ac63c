# The envoyproxy/ratelimit configuration under which redis.txt was stored.
domain: edge
descriptors:
  - key: plan
    value: free
    rate_limit: {unit: hour, requests_per_unit: 100}
  - key: client
    rate_limit: {unit: hour, requests_per_unit: 100}
  - key: path
    value: /files/*
    rate_limit: {unit: hour, requests_per_unit: 100}
  - key: path
    value: /shared/*
    share_threshold: true
    rate_limit: {unit: hour, requests_per_unit: 100}
