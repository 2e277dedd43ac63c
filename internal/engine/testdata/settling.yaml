limits:
  tokens:
    when: {path: /body}
    rate: 100/min
    cost: {reserve: body.max_tokens, settle: [response.body.usage.in, response.body.usage.out]}
  points:
    when: {path: /header}
    rate: 10/min
    algorithm: fixed_window
    cost: {reserve: 5, settle: {first: [response.headers.X-Exact, response.headers.X-Cost]}}
  failures:
    when: {path: /login}
    rate: 3/min
    algorithm: sliding_window_log
    count: {status: [401, 5xx], except: 503, reset_on: 204}
    on_exceeded: {status_code: 403, ban: 1h}
  plain-ban: {when: {path: /ban}, rate: 1/s, on_exceeded: {ban: 10s}}
  in-flight: {when: {path: /slow}, concurrent: 2}
tests:
  - name: the unused part of a reservation is refunded
    steps:
      - {request: POST /body, body: {max_tokens: 80}, response: {body: {usage: {in: 4, out: 6}}}, repeat: 4, expect: {allowed: 3}}
  - name: without a reported cost the reserved cost is charged
    steps:
      - {request: POST /body, body: {max_tokens: 40}, response: {status: 500, body: {usage: {out: -5}}}, expect: {allowed: 1}}
      - {request: POST /body, body: {max_tokens: 40}, repeat: 2, expect: {allowed: 1}}
  - name: a settled cost may exceed the remaining quota
    steps:
      - request: POST /body
        response:
          headers: {Content-Type: text/event-stream}
          body: "data: {\"usage\":{\"in\":50,\"out\":1}}\n\ndata: {\"usage\":{\"out\":149}}\n\ndata: [DONE]\n\n"
        expect: {allowed: 1}
      - {request: POST /body, expect: {allowed: 0, retry_after: 60}}
  - name: a header settles before the response is sent
    steps:
      - {request: GET /header, response: {headers: {X-Cost: 2}}, expect: {headers: {X-RateLimit-Remaining: 8}}}
      - {request: GET /header, response: {headers: {X-Cost: 2, X-Exact: 0}}, expect: {headers: {X-RateLimit-Remaining: 8}}}
  - name: only the listed statuses count
    steps:
      - {request: POST /login, response: {status: 200}, repeat: 9, expect: {allowed: 9, headers: {RateLimit: ""}}}
      - {request: POST /login, response: {status: 503}, repeat: 9, expect: {allowed: 9}}
      - {request: POST /login, response: {status: 401}, repeat: 2, expect: {allowed: 2}}
      - {request: POST /login, response: {status: 204}, expect: {allowed: 1}}
      - {request: POST /login, response: {status: 500}, repeat: 4, expect: {allowed: 3, status: 403, retry_after: 1h}}
  - name: a ban is never extended, and covers only its limit
    steps:
      - {request: GET /ban, repeat: 2, expect: {allowed: 1, retry_after: 10}}
      - {request: GET /ban, after: 6s, repeat: 5, expect: {allowed: 0, retry_after: 4, headers: {X-RateLimit-Remaining: 0}}}
      - {request: GET /other, expect: {allowed: 1}}
      - {request: GET /ban, after: 3999ms, expect: {allowed: 0}}
      - {request: GET /ban, after: 1ms, expect: {allowed: 1}}
  - name: reservations in flight refuse, but start no ban
    steps:
      - {request: POST /login, in_flight: true, repeat: 5, expect: {allowed: 3, retry_after: 60}}
  - name: a request with no response counts towards a ban
    steps:
      - {request: POST /login, repeat: 4, expect: {allowed: 3, retry_after: 1h}}
  - name: slots are held while in flight, for any duration
    steps:
      - {request: GET /slow, repeat: 9, expect: {allowed: 9}}
      - {request: GET /slow, in_flight: true, repeat: 3, expect: {allowed: 2, retry_after: 1}}
      - {request: GET /slow, after: 1h, expect: {allowed: 0}}
