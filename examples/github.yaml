# yaml-language-server: $schema=../weir.schema.json
#
# An API modelled on GitHub's: an hourly quota that depends on the token, and
# secondary limits against abuse. The rates are illustrative, not GitHub's
# actual limits.

upstream: ${UPSTREAM:-http://localhost:3000}

attributes:
  # Tokens missing from the lookup are anonymous, so forged tokens gain no quota.
  user: {from: headers.Authorization, lookup: lookups/github-users.yaml, show: true}
  app:
    from: headers.Authorization
    lookup: {"ghu_enterprise_*": enterprise}

# With these patterns, "route" groups all IDs of an endpoint under one counter.
routes:
  - path: /repos/{owner}/{repo}
  - path: /repos/{owner}/{repo}/issues
  - path: /repos/{owner}/{repo}/pulls

limits:
  anonymous:
    unless: [{has: user}, {path: /rate_limit}]
    rate: 60/h
    algorithm: fixed_window

  # One counter for all of a user's tokens, with two maximums: calls through an
  # enterprise app consume the personal quota too.
  core:
    when: {has: user}
    unless: {path: /rate_limit}
    key: user
    rate: {by: app, enterprise: 15000/h, default: 5000/h}
    algorithm: fixed_window
    count: {except: 304} # 304 Not Modified is refunded
    headers: true

  # Secondary limits are omitted from headers. Without a user, the key is the
  # client address.
  points:
    key: [user, route]
    rate: 900/min
    cost: {by: method, GET: 1, OPTIONS: 1, default: 5}
    headers: false

  search:
    when: {path: /search}
    key: user
    rate: 30/min

  content-creation:
    when:
      method: POST
      path: ["/repos/{owner}/{repo}/issues", "/repos/{owner}/{repo}/pulls"]
    key: user
    rate: [80/min, 500/h]
    algorithm: sliding_window_log
    headers: false
    on_exceeded:
      status_code: 403
      response_body: '{"message": "You are creating content too quickly. Retry in {{retry_after}} s."}'

  in-flight:
    key: user
    concurrent: 100

tests:
  - name: an anonymous address is allowed 60 requests per hour
    steps:
      - {request: GET /users/ada, repeat: 61, expect: {allowed: 60, refused_by: anonymous, retry_after: 1h}}
      - {request: GET /rate_limit, expect: {allowed: 1}}
      - {request: GET /users/ada, ip: 203.0.113.9, expect: {allowed: 1}}
      - {request: GET /users/ada, headers: {Authorization: Bearer made_up}, expect: {refused_by: anonymous}}
      - {request: GET /users/ada, headers: &ada {Authorization: Bearer ghp_ada_laptop}, expect: {allowed: 1}}
      - {after: 1h, request: GET /users/ada, repeat: 61, expect: {allowed: 60}}

  - name: a user's tokens share one counter, with different maximums
    steps:
      - request: GET /user
        headers: *ada
        expect: {headers: {X-RateLimit-Limit: 5000, X-RateLimit-Remaining: 4999}}
      - request: GET /user
        headers: {Authorization: token ghu_enterprise_ada}
        expect: {headers: {X-RateLimit-Limit: 15000, X-RateLimit-Remaining: 14998}}
      - request: GET /user
        headers: {Authorization: Bearer ghp_grace_laptop}
        expect: {headers: {X-RateLimit-Remaining: 4999}}

  - name: a 304 response is refunded
    request: GET /user
    headers: *ada
    repeat: 3
    response: {status: 304}
    expect: {headers: {X-RateLimit-Remaining: 5000}}

  - name: a write costs five points, counted per route
    steps:
      - {request: PATCH /repos/ada/engine, headers: *ada, repeat: 181, expect: {allowed: 180, refused_by: points}}
      - {request: GET /repos/ada/notes, headers: *ada, expect: {refused_by: points}}
      - {request: GET /repos/ada/engine/pulls, headers: *ada, expect: {allowed: 1}}

  - name: search has a separate limit
    request: GET /search/code?q=weir
    headers: *ada
    repeat: 31
    expect: {allowed: 30, refused_by: search, retry_after: 2s}

  - name: issues and pull requests share a counter
    steps:
      - {request: POST /repos/ada/engine/issues, headers: *ada, repeat: 50, expect: {allowed: 50}}
      - request: POST /repos/ada/engine/pulls
        headers: *ada
        repeat: 31
        expect: {allowed: 30, refused_by: content-creation, status: 403, retry_after: 1min}

  - name: a user is allowed 100 concurrent requests
    request: GET /user
    headers: *ada
    in_flight: true
    repeat: 101
    expect: {allowed: 100, refused_by: in-flight}
