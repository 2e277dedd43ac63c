# weir replay --config examples/replay/weir.yaml examples/replay/access.log
upstream: http://localhost:3000
limits:
  per-client:
    rate: 15/min
  failed-logins:
    when: {method: POST, path: /login}
    rate: 5/min
    algorithm: sliding_window_log
    count: {status: [401]}
    on_exceeded: {ban: 10min}
  per-key:
    when: {has: headers.X-API-Key}
    key: headers.X-API-Key
    rate: 1000/h
