limits:
  loose: {when: {path: /two}, rate: 20/min}
  tight: {when: {path: /two}, rate: 2/min}
  lists: {when: {path: /lists}, rate: [20/s, 5000/day], algorithm: fixed_window, concurrent: 3, headers: true}
  bucket: {when: {path: /bucket}, rate: 10/s, capacity: 100}
  slow: {when: {path: /slow}, rate: 1/10s}
  hidden: {when: {path: /hidden}, rate: 1/min, headers: false}
  watching: {when: {path: /shadow}, rate: 1/min, mode: shadow, on_exceeded: {ban: 1h}}
  enforced: {when: {path: /shadow}, rate: 2/min}
  monthly: {when: {path: /monthly}, rate: 1/month}
  closed: {when: {path: /closed}, rate: 0}
  fixed-wait: {when: {path: /fixed-wait}, rate: 1/s, on_exceeded: {headers: {Retry-After: 30}}}
  disabled: {rate: 0, mode: "off"}
  'naïve "x"':
    when: {path: /custom}
    rate: 1/min
    on_exceeded: {status_code: 503, response_body: slow down, headers: {X-Wait: "{{ retry_after }}s"}}
tests:
  - name: X-RateLimit reports the most restrictive limit, and RateLimit lists all limits
    request: GET /two
    expect:
      headers:
        X-RateLimit-Limit: 2
        X-RateLimit-Remaining: 1
        X-RateLimit-Reset: 1704067230
        RateLimit-Policy: '"loose";q=20;w=60, "tight";q=2;w=60'
        RateLimit: '"loose";r=19;t=3, "tight";r=1;t=30'
  - name: each rate of a list has a label
    request: GET /lists
    expect:
      headers:
        RateLimit-Policy: '"lists/s";q=20;w=1, "lists/day";q=5000;w=86400, "lists/concurrent";q=3;qu="concurrent-requests"'
        RateLimit: '"lists/s";r=19;t=1, "lists/day";r=4999;t=86400, "lists/concurrent";r=2'
  - {request: GET /bucket, expect: {headers: {X-RateLimit-Limit: 100, RateLimit-Policy: '"bucket";q=100;w=10'}}}
  - name: Retry-After is never 0
    steps:
      - {request: GET /slow, expect: {allowed: 1, headers: {Retry-After: "", Cache-Control: ""}}}
      - {request: GET /slow, after: 9.7s, expect: {headers: {Retry-After: 1, Cache-Control: no-store, RateLimit: '"slow";r=0;t=1'}}}
  - {request: GET /hidden, repeat: 2, expect: {headers: {Retry-After: 60, RateLimit: "", X-RateLimit-Limit: ""}}}
  - name: x-should-retry is false unless the retry delay is at most a minute
    steps:
      - {request: GET /slow, expect: {allowed: 1, headers: {retry-after-ms: "", x-should-retry: ""}}}
      - {request: GET /slow, after: 8.7501s, expect: {headers: {retry-after-ms: 1250, x-should-retry: ""}}}
      - {request: GET /hidden, repeat: 2, expect: {headers: {retry-after-ms: 60000, x-should-retry: ""}}}
      - {request: GET /monthly, repeat: 2, expect: {refused: 1, headers: {x-should-retry: "false"}}}
      - {request: GET /closed, expect: {headers: {retry-after-ms: "", x-should-retry: "false"}}}
      - {request: GET /fixed-wait, repeat: 2, expect: {headers: {Retry-After: 30, retry-after-ms: ""}}}
  - name: a shadow limit does not affect the response
    request: GET /shadow
    repeat: 3
    expect: {allowed: 2, refused_by: enforced, retry_after: 30, headers: {RateLimit-Policy: '"enforced";q=2;w=60'}}
  - name: the upstream's X-RateLimit headers are kept if their remaining count is lower
    steps:
      - request: GET /bucket
        response: {headers: {X-RateLimit-Limit: 7, X-RateLimit-Remaining: 3}}
        expect: {headers: {X-RateLimit-Limit: 7, X-RateLimit-Remaining: 3, X-RateLimit-Reset: ""}}
      - request: GET /bucket
        response: {headers: {X-RateLimit-Limit: 900, X-RateLimit-Remaining: 800}}
        expect: {headers: {X-RateLimit-Limit: 100, X-RateLimit-Remaining: 98}}
  - request: GET /custom
    repeat: 2
    expect:
      status: 503
      headers: {X-Wait: 60s, Content-Type: text/plain; charset=utf-8, RateLimit: '"na%C3%AFve %22x%22";r=0;t=60'}
