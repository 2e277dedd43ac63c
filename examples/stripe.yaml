# yaml-language-server: $schema=../weir.schema.json
#
# An API modelled on Stripe's: a rate for each account, a lower one for each
# endpoint, and low rates for individual objects. The rates are illustrative, not
# Stripe's actual limits.

upstream: ${UPSTREAM:-http://localhost:3000}

attributes:
  # An unknown key has no account, and is counted by client address.
  account: {from: headers.Authorization, lookup: lookups/stripe-accounts.yaml, show: true}
  environment:
    from: headers.Authorization
    lookup: {"sk_live_*": live, "rk_live_*": live, "*": sandbox}
    show: true

routes:
  - path: /v1/charges
  - path: /v1/customers
  - path: /v1/customers/{id}
  - path: /v1/payment_intents
  - path: /v1/refunds

limits:
  account:
    unless: {path: /v1/billing/meter_events}
    key: [account, environment]
    rate: {by: environment, live: 100/s, default: 25/s}

  # "route" is the pattern, so all IDs of an operation share one counter.
  endpoint:
    unless: {path: /v1/billing/meter_events}
    key: [account, environment, method, route]
    rate:
      by: route
      /v1/files: 20/s
      /v1/charges/search: 20/s
      /v1/customers/search: 20/s
      default: 25/s

  meter-events:
    when: {path: /v1/billing/meter_events}
    key: [account, environment]
    rate: 1000/s

  payment-intent-updates:
    when: {method: POST, path: "/v1/payment_intents/{intent}"}
    key: [account, params.intent]
    rate: 1000/h

  # The subscription ID is a field of the posted form. "weir check" warns that each
  # arbitrary ID creates a counter that expires after a day. Only the upstream can
  # validate an ID; "endpoint" caps the rate of new counters at 25 a second for each
  # client.
  subscription-invoices:
    when: {method: POST, path: /v1/invoices, exact: true, has: body.subscription}
    key: [account, body.subscription]
    rate: [10/min, 20/day]
    algorithm: sliding_window_log

  in-flight:
    key: [account, environment]
    concurrent: {by: environment, live: 50, default: 10}

tests:
  - name: an account's endpoints share 100 requests per second
    steps:
      - request: GET /v1/charges
        headers: &live {Authorization: Bearer sk_live_acme}
        repeat: 26
        expect: {allowed: 25, refused_by: endpoint}
      - {request: POST /v1/charges, headers: *live, repeat: 25, expect: {allowed: 25}}
      - {request: GET /v1/customers, headers: *live, repeat: 25, expect: {allowed: 25}}
      - {request: GET /v1/refunds, headers: *live, repeat: 25, expect: {allowed: 25}}
      - {request: POST /v1/refunds, headers: {Authorization: Bearer rk_live_acme}, expect: {refused_by: account}}
      - {request: POST /v1/refunds, headers: {Authorization: Bearer sk_live_globex}, expect: {allowed: 1}}
      - {request: POST /v1/billing/meter_events, headers: *live, repeat: 1001, expect: {allowed: 1000, refused_by: meter-events}}
      - {after: 100ms, request: POST /v1/refunds, headers: *live, repeat: 11, expect: {allowed: 10, refused_by: account}}

  - name: the sandbox has a lower rate and a separate counter
    steps:
      - {request: GET /v1/charges, headers: &sandbox {Authorization: Bearer sk_test_acme}, repeat: 25, expect: {allowed: 25}}
      - {request: GET /v1/refunds, headers: *sandbox, expect: {refused_by: account}}
      - {request: GET /v1/charges, headers: *live, expect: {allowed: 1}}

  - name: all IDs of an operation share a counter
    steps:
      - {request: GET /v1/customers/cus_1, headers: *live, repeat: 25, expect: {allowed: 25}}
      - {request: GET /v1/customers/cus_2, headers: *live, expect: {refused_by: endpoint}}
      - {request: GET /v1/customers/search, headers: *live, repeat: 21, expect: {allowed: 20, refused_by: endpoint}}

  - name: /v1/files allows 20 reads and 20 writes per second
    steps:
      - {request: GET /v1/files, headers: *live, repeat: 21, expect: {allowed: 20}}
      - {request: POST /v1/files, headers: *live, repeat: 21, expect: {allowed: 20}}

  - name: each payment intent has its own hourly limit
    steps:
      - {request: POST /v1/payment_intents/pi_1, headers: *live, repeat: 25, expect: {allowed: 25}}
      - after: 1s
        request: POST /v1/payment_intents/pi_1/confirm
        headers: *live
        expect:
          headers: {RateLimit: '"endpoint";r=24;t=1, "account";r=99;t=1, "payment-intent-updates";r=974;t=3'}

  - name: a subscription is allowed 10 invoices per minute and 20 per day
    steps:
      - &invoices
        request: POST /v1/invoices
        headers: *live
        body: customer=cus_1&subscription=sub_1
        repeat: 11
        expect: {allowed: 10, refused_by: subscription-invoices, retry_after: 1min}
      - {<<: *invoices, after: 1min, expect: {allowed: 10, retry_after: 23h59m}}
      - {<<: *invoices, body: subscription=sub_2}

  - name: the sandbox allows ten concurrent requests
    request: GET /v1/charges
    headers: *sandbox
    in_flight: true
    repeat: 11
    expect: {allowed: 10, refused_by: in-flight}
