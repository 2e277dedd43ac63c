jwt: {jwks_url: "https://id.example/jwks.json"}
attributes:
  user: {from: headers.X-User}
  plan: {from: user, lookup: {ada: premium, "sk_*": live, "sk_test_*": sandbox, root: internal}}
limits:
  api:
    when: {path: /api}
    key: user
    rate:
      by: plan
      premium: {by: method, POST: 3/min, default: [5/min, 6/h]}
      live: 4/min
      sandbox: 0
      internal: unlimited
      default: 2/min
  claimed: {when: {path: /claimed}, key: jwt.sub, rate: {from: jwt.quota, default: 2/h}}
  burst: {when: {path: /burst}, key: user, rate: 1/h, capacity: {by: plan, premium: 4, default: 2}}
  bytes: {when: {path: /bytes}, rate: 10/h, cost: {from: body_bytes, per: 4}}
  priced: {when: {path: /priced}, rate: 10/h, cost: query.n}
tests:
  - name: the longest prefix takes precedence, and a lookup miss is absent
    steps:
      - {request: GET /api, headers: {X-User: sk_1}, repeat: 9, expect: {allowed: 4}}
      - {request: GET /api, headers: {X-User: sk_test_1}, expect: {status: 429, headers: {Retry-After: ""}}}
      - {request: GET /api, headers: {X-User: root}, repeat: 9, expect: {allowed: 9, headers: {RateLimit: ""}}}
      - {request: GET /api, headers: {X-User: bob}, repeat: 9, expect: {allowed: 2}}
  - name: tables nest, and every rate of a list applies
    steps:
      - {request: POST /api, headers: {X-User: ada}, repeat: 4, expect: {allowed: 3}}
      - {request: GET /api, headers: {X-User: ada}, repeat: 4, expect: {allowed: 2}}
      - {request: GET /api, headers: {X-User: ada}, after: 2min, repeat: 9, expect: {allowed: 4, retry_after: 8min}}
  - name: a change of plan keeps usage
    steps:
      - {request: GET /api, headers: {X-User: bob}, repeat: 3, expect: {allowed: 2}}
      - {request: GET /api, headers: {X-User: bob}, attributes: {plan: live}, repeat: 3, expect: {allowed: 2}}
  - name: a rate from a claim
    steps:
      - {request: GET /claimed, jwt: {sub: a, quota: 5}, repeat: 9, expect: {allowed: 5}}
      - {request: GET /claimed, jwt: {sub: b, quota: 3 per minute}, repeat: 9, expect: {allowed: 3}}
      - {request: GET /claimed, jwt: {sub: c, quota: unlimited}, repeat: 9, expect: {allowed: 9}}
      - {request: GET /claimed, jwt: {sub: d, quota: lots}, repeat: 9, expect: {allowed: 2}}
      - {request: GET /claimed, jwt: {sub: e, quota: 1e12/ms}, repeat: 9, expect: {allowed: 2}}
  - name: a capacity by plan
    steps:
      - {request: GET /burst, headers: {X-User: ada}, repeat: 9, expect: {allowed: 4}}
      - {request: GET /burst, headers: {X-User: bob}, repeat: 9, expect: {allowed: 2}}
  - name: a cost is divided and rounded up
    steps:
      - {request: POST /bytes, body: "123456789", repeat: 4, expect: {allowed: 3}}
      - {request: POST /bytes, repeat: 2, expect: {allowed: 1}}
  - name: a client's cost is at least 1, and never a refund
    steps:
      - {request: "GET /priced?n=-5", expect: {status: 400}}
      - {request: "GET /priced?n=1e30", expect: {status: 400}}
      - {request: "GET /priced?n=NaN", expect: {status: 400}}
      - {request: "GET /priced?n=0x2", expect: {status: 400}}
      - {request: "GET /priced?n=11", expect: {status: 429, headers: {Retry-After: ""}}}
      - {request: "GET /priced?n=7.5", expect: {allowed: 1}}
      - {request: "GET /priced?n=0", repeat: 3, expect: {allowed: 2}}
