# yaml-language-server: $schema=../weir.schema.json
#
# Overload protection for a shop, and fair shares of an LLM provider's tokens. The numbers are
# illustrative. docs/overload.md explains them.

upstream: ${UPSTREAM:-http://localhost:3000}

attributes:
  # An unknown key has no tenant, so its requests are shared by client address.
  tenant: {from: headers.X-API-Key, lookup: {key-acme: acme, key-globex: globex}}
  plan: {from: tenant, lookup: {acme: premium}}

limits:
  # Each node finds the upstream's capacity. "concurrent: adaptive" needs no max.
  backend:
    concurrent: {adaptive: {max: 500}}
    queue:
      fair_by: tenant
      priority: {by: route, /checkout: high, /reports: low, default: normal}
      weight: &weight {by: plan, premium: 4, default: 1}

  # The report database has 4 connections, for all nodes together.
  reports:
    when: {path: /reports}
    key: global
    concurrent: 4
    queue: {timeout: 5s, fair_by: tenant}

  # The provider admits 60,000 tokens a minute. Tenants share them by cost and weight.
  provider-tokens:
    when: {path: /assistant}
    key: global
    rate: 60000/min
    cost: {reserve: 5000, settle: response.body.usage.total_tokens}
    queue: {timeout: 10s, fair_by: tenant, weight: *weight}

# Tests do not wait or measure latency: an adaptive limit stays at its max.
tests:
  - name: requests beyond the adaptive limit get 503
    request: GET /products
    in_flight: true
    repeat: 501
    expect: {allowed: 500, refused_by: backend, status: 503, retry_after: 1s}

  - name: reports have four slots, and leave the rest to other requests
    steps:
      - {request: GET /reports, in_flight: true, repeat: 6, expect: {allowed: 4, refused_by: reports, status: 429}}
      - {request: POST /checkout, expect: {allowed: 1}}

  - name: the bucket admits its capacity, and what it refills within the timeout
    request: POST /assistant
    in_flight: true
    repeat: 20
    expect: {allowed: 14, refused_by: provider-tokens}
