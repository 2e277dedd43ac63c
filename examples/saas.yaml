# yaml-language-server: $schema=../weir.schema.json
#
# A SaaS API with free, pro and enterprise plans. Accounts stay in the application's
# database: Weir posts {"value": "THE API KEY"} to the account service, which answers 404
# or a record such as
#
#   {"id": "acme", "plan": "enterprise", "status": "active", "since": "2025-01-31", "monthly_requests": 25000000}

upstream: ${UPSTREAM:-http://localhost:3000}
usage_path: /api/usage # a customer's own usage; operators run "weir usage monthly"

attributes:
  account:
    from: [headers.X-API-Key, headers.Authorization]
    lookup_url: ${ACCOUNTS_URL:-http://localhost:3001/resolve}
    lookup_headers: {Authorization: "Bearer ${ACCOUNTS_TOKEN:-development}"}
    cache: 30s
    # If the service fails and the key's record is not cached, answer 503 instead of 401.
    on_failure: closed
    show: true

routes:
  # The application trusts these headers, and never sees the API key.
  - path: /api
    request_headers:
      X-Account: "{{account.id}}"
      X-Plan: "{{account.plan}}"
      X-API-Key: ""
      Authorization: ""

limits:
  # Other pages need no account, so they never wait for the service.
  public:
    unless: {path: /api}
    rate: 300/min

  unknown-key:
    when: {path: /api}
    unless: [{has: account.id}, {method: OPTIONS}]
    rate: 0
    on_exceeded: {status_code: 401, response_body: '{"error": "The API key is not valid."}'}

  suspended:
    when: {path: /api, account.status: suspended}
    rate: 0
    on_exceeded: {status_code: 402, response_body: '{"error": "The account is suspended."}'}

  # All of an account's keys share its counters.
  burst:
    when: {path: /api, has: account.id}
    key: account.id
    rate: {by: account.plan, enterprise: 1000/s, pro: 100/s, default: 10/s}

  # A contract's monthly_requests overrides the plan's quota. Each month starts on the
  # account's own day, and the application is notified before the quota is spent.
  monthly:
    when: {path: /api, has: account.id}
    key: account.id
    rate:
      from: account.monthly_requests
      default: {by: account.plan, enterprise: 10000000/month, pro: 1000000/month, default: 1000/month}
    billing_anchor: account.since
    meter: true
    notify:
      at: [80%, 100%]
      url: ${WEBHOOK_URL:-http://localhost:3001/usage-alerts}
      secret: ${WEBHOOK_SECRET:-whsec_c2V0IFdFQkhPT0tfU0VDUkVUIGluIHByb2R1Y3Rpb24=}

  exports:
    when: {method: POST, path: /api/exports, has: account.id}
    key: account.id
    concurrent: {by: account.plan, enterprise: 10, pro: 2, default: 0}

# Tests do not call the service. "attributes" gives the record that it would return.
tests:
  - name: an unknown key gets 401, and public pages need none
    steps:
      - {request: GET /api/projects, headers: {X-API-Key: unknown}, expect: {status: 401}}
      - {request: GET /pricing, expect: {allowed: 1}}

  - name: the application receives the account instead of the key
    request: GET /api/projects
    headers: {X-API-Key: key-1, X-Account: forged, X_Plan: enterprise}
    attributes: {account: {id: acme, plan: pro}}
    expect:
      request_headers: {X-Account: acme, X-Plan: pro, X_Plan: "", X-API-Key: ""}

  - name: an upgrade applies to the usage so far
    steps:
      - request: GET /api/projects
        attributes: {account: {id: acme, plan: free}}
        repeat: 11
        expect: {allowed: 10, refused_by: burst}
      - request: GET /api/projects
        attributes: {account: {id: acme, plan: pro}}
        repeat: 100
        expect: {allowed: 90, refused_by: burst}

  - name: a contract overrides the plan's monthly quota
    steps:
      - request: GET /api/projects
        attributes: &contract {account: {id: acme, plan: enterprise, monthly_requests: 500}}
        repeat: 501
        expect: {allowed: 500, refused_by: monthly}
      - {after: 31d, request: GET /api/projects, attributes: *contract, expect: {allowed: 1}}

  - name: the month starts on the account's day
    request: GET /api/projects
    attributes: {account: {id: acme, plan: pro, monthly_requests: 5, since: "2024-03-15"}}
    repeat: 6
    expect: {allowed: 5, refused_by: monthly, retry_after: 14d}

  - name: a suspended account gets 402
    request: GET /api/projects
    attributes: {account: {id: acme, plan: pro, status: suspended}}
    expect: {status: 402}

  - name: the pro plan runs two exports at once
    request: POST /api/exports
    attributes: {account: {id: acme, plan: pro}}
    in_flight: true
    repeat: 3
    expect: {allowed: 2, refused_by: exports}
