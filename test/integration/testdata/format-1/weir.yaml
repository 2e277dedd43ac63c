# The policy under which redis.txt was stored. Limit names, algorithms, periods and
# keys are hashed into the Redis keys, so they must not change.
envoy: {config: envoy.yaml}
attributes:
  user: {}
  channel: {}
limits:
  token-bucket: {when: {path: /token-bucket}, key: user, rate: 10/min}
  fixed-window: {when: {path: /fixed-window}, key: user, rate: 10/h, algorithm: fixed_window}
  sliding-counter: {when: {path: /sliding-counter}, key: user, rate: 100/10s, algorithm: sliding_window_counter}
  sliding-log: {when: {path: /sliding-log}, key: user, rate: 10/min, algorithm: sliding_window_log}

  day: {when: {path: /day}, key: user, rate: 100/day, timezone: UTC}
  week: {when: {path: /week}, key: user, rate: 100/week, timezone: UTC}
  month: {when: {path: /month}, key: user, rate: 100/month}
  zoned-day: {when: {path: /zoned-day}, key: user, rate: 100/day, timezone: America/Los_Angeles}
  zoned-month: {when: {path: /zoned-month}, key: user, rate: 100/month, timezone: Asia/Kolkata}

  address: {when: {path: /address}, key: ip, rate: 100/day}
  header: {when: {path: /header}, key: headers.X-API-Key, rate: 100/day}
  compound: {when: {path: /compound}, key: [user, channel], rate: 100/day}
  global: {when: {path: /global}, key: global, rate: 100/day}

  concurrency: {when: {path: /concurrency}, key: user, concurrent: 3}
  tokens:
    when: {path: /tokens}
    key: user
    rate: 1000/day
    cost: {reserve: query.max_tokens, settle: response.body.tokens}
  login:
    when: {path: /login}
    key: user
    rate: 3/day
    algorithm: sliding_window_log
    count: {status: 401}
    on_exceeded: {ban: 1h}

  overridden: {when: {path: /overridden}, key: user, rate: 10/min}
  shadowed: {when: {path: /shadowed}, key: user, rate: 0}
