x-preflight: &preflight {Origin: "https://app.example", Access-Control-Request-Method: GET}
attributes:
  plan: {from: headers.X-Key, lookup: {a: pro, b: basic, c: internal}}
  quota: {from: headers.X-Key, lookup: {a: 7/h, b: "3", c: unlimited}}
limits:
  plans: {when: {path: /plans}, key: headers.X-Key, rate: {by: plan, basic: 5/h, pro: 100/h, internal: unlimited, default: 2/h}}
  quotas: {when: {path: /quotas}, key: headers.X-Key, rate: {from: quota, default: 2/h}}
  bursts: {when: {path: /bursts}, rate: 1/h, capacity: {by: plan, pro: 6, default: 2}}
  slots: {when: {path: /slots}, concurrent: {by: plan, pro: 4, internal: unlimited, default: 1}}
  methods: {when: {path: /methods}, rate: {by: method, GET: 9/h, default: 2/h}}
  routes: {when: {path: /routes}, rate: {by: route, /routes/search: 50/h, default: 2/h}}
  open: {when: {path: /open}, rate: {by: plan, basic: 1/h, default: unlimited}}
  shared: {when: {path: /shared}, key: global, rate: {by: plan, pro: 100/h, default: 2/h}}
tests:
  - name: preflights have their own counter at the most permissive finite tier
    steps:
      - {request: OPTIONS /plans, headers: *preflight, repeat: 101, expect: {allowed: 100}}
      - {request: GET /plans, headers: *preflight, repeat: 3, expect: {allowed: 2}}
      - {request: GET /plans, headers: {X-Key: a}, repeat: 101, expect: {allowed: 100}}
  - {name: a rate from a lookup, request: OPTIONS /quotas, headers: *preflight, repeat: 10, expect: {allowed: 7}}
  - {name: a capacity, request: OPTIONS /bursts, headers: *preflight, repeat: 10, expect: {allowed: 6}}
  - {name: a concurrency limit, request: OPTIONS /slots, headers: *preflight, repeat: 10, in_flight: true, expect: {allowed: 4}}
  - {name: a table by method, request: OPTIONS /methods, headers: *preflight, repeat: 10, expect: {allowed: 9}}
  - {name: the route is known, request: OPTIONS /routes/login, headers: *preflight, repeat: 10, expect: {allowed: 2}}
  - {name: an unlimited default still applies, request: OPTIONS /open, headers: *preflight, repeat: 10, expect: {allowed: 10}}
  - {name: a global counter is shared, request: OPTIONS /shared, headers: *preflight, repeat: 10, expect: {allowed: 2}}
  - name: a request with a key keeps that key's tier
    steps:
      - {request: OPTIONS /plans, headers: {<<: *preflight, X-Key: b}, repeat: 10, expect: {allowed: 5}}
      - {request: OPTIONS /plans, headers: {<<: *preflight, X-Key: made-up}, repeat: 10, expect: {allowed: 2}}
      - {request: OPTIONS /bursts, headers: {<<: *preflight, X-Key: made-up}, repeat: 10, expect: {allowed: 2}}
  - name: a request with a body or a method override is not a preflight
    steps:
      - {request: GET /plans, repeat: 2, expect: {allowed: 2}}
      - {request: OPTIONS /plans, headers: *preflight, body: x, expect: {allowed: 0}}
      - {request: OPTIONS /plans, headers: {<<: *preflight, X-HTTP-Method-Override: GET}, expect: {allowed: 0}}
      - {request: "OPTIONS /plans?_method=GET", headers: *preflight, expect: {allowed: 0}}
