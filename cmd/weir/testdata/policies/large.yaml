store: {url: "${REDIS_URL}", timeout: 100ms, on_failure: local}   # no url: memory
trusted_proxies: [10.0.0.0/8]
jwt: {jwks_url: "https://id.example/jwks.json", issuer: "https://id.example", audience: api}
attributes:
  user: {from: jwt.sub}
  team: {from: headers.X-Team, trusted: true}       # accepted only from trusted_proxies
  plan: {from: user, lookup: plans.yaml}            # a map, inline or in a file beside this one
  email: {from: body.email, lowercase: true}
routes:
  - {path: "/channels/{channel}/messages", upstream: "http://chat:8080"}
  - {path: /, upstream: ["http://app1:8080", "http://app2:8080"]}
limits:
  anonymous: {unless: [{has: user}, {ip: 10.0.0.0/8}], rate: 60/h}
  api:
    when: {has: user}
    key: user
    rate: {by: plan, premium: [1250/min, 15000/h], internal: unlimited, default: [100/min, 5000/h]}
    cost: {by: method, GET: 1, HEAD: 1, default: 5}
  backend: {key: global, rate: 2000/s, on_exceeded: {delay: 500ms}}
  in-flight: {key: user, concurrent: 100}
  per-channel:
    when: {method: POST, path: "/channels/{channel}/messages"}
    key: [user, params.channel]
    rate: 1/s
    capacity: 5
  output-tokens:
    when: {path: /v1/messages}
    key: [user, body.model]
    rate: 8000/min
    cost: {reserve: body.max_tokens, settle: response.body.usage.output_tokens}
  daily: {key: user, rate: 10000/day, algorithm: fixed_window, timezone: America/Los_Angeles, mode: shadow}
  failed-logins:
    when: {method: POST, path: /login}
    rate: 30/3min
    algorithm: sliding_window_log
    count: {status: [401]}
    on_exceeded: {status_code: 403, ban: 1h}
tests:
  - {request: GET /items, ip: 203.0.113.7, repeat: 61, expect: {allowed: 60, refused_by: anonymous}}
