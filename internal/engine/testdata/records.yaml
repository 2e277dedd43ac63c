attributes:
  account:
    from: headers.X-Key
    lowercase: true
    lookup:
      Key-1: {id: acme, plan: pro, limits: {rpm: 3}, teams: [red, blue], note: }
      key-2: {id: acme, plan: pro, limits: {rpm: 3}}
      "trial-*": {id: trial, plan: free}
  tier: {from: account.plan, lookup: {pro: paid}}
  pending: {from: headers.X-Key, lookup: {}}

request_headers:
  X-Account: "{{account.id}}"
  X-Summary: "{{ tier }} for {{account.Teams[1]}}"
  X-Echo: "<{{query.text}}>"
  X-Pending: "{{pending}}{{pending}}"
  X-Debug:
routes:
  - {path: "/models/{model}", request_headers: {x-account: "", X-Model: "{{params.model}}", Authorization: Bearer provider}}
  - {path: /models/public/list}

limits:
  api: {when: {path: /api, has: account}, key: account.id, rate: {from: account.limits.rpm, default: 1/min}}

tests:
  - name: keys of one account share its rate
    steps:
      - {request: GET /api, headers: {X-Key: KEY-1}, repeat: 2, expect: {allowed: 2}}
      - {request: GET /api, headers: {X-Key: key-2}, repeat: 2, expect: {allowed: 1}}
      - {request: GET /api, headers: {X-Key: trial-7}, repeat: 2, expect: {allowed: 1}}
      - {request: GET /api, headers: {X-Key: unknown}, repeat: 5, expect: {allowed: 5}}

  - name: a supplied field makes the record present
    request: GET /api
    attributes: {account.id: other}
    repeat: 2
    expect: {allowed: 1}

  - name: an empty lookup takes supplied text as its result
    request: GET /
    attributes: {pending: x}
    expect: {request_headers: {X-Pending: xx}}

  - name: headers replace the client's copies
    request: GET /?text=caf%C3%A9
    headers: {X-Key: key-1, X-Account: [a, b], X_Account: c, x.account: d, X-Debug: "1", X-Accounts: kept}
    expect:
      request_headers: {X-Account: acme, X_Account: "", x.account: "", X-Debug: "", X-Accounts: kept, X-Summary: paid for blue, X-Echo: <café>}

  - name: a header with an absent attribute is only removed
    request: GET /
    headers: {X-Key: key-2, X-Summary: forged}
    expect: {request_headers: {X-Account: acme, X-Summary: ""}}

  - name: a value cannot inject a header
    steps:
      - {request: "GET /?text=a%0D%0AX-Admin:%201", expect: {request_headers: {X-Echo: "", X-Admin: ""}}}
      - {request: "GET /?text=a%00b", expect: {request_headers: {X-Echo: ""}}}
      - {request: "GET /?text=a%FFb", expect: {request_headers: {X-Echo: ""}}}
      - {request: "GET /?text=a%C2%85b", expect: {request_headers: {X-Echo: ""}}}
      - {request: "GET /?text=a&text=b", expect: {status: 400}}

  - name: a route's headers override the top-level ones
    steps:
      - request: GET /models/large
        headers: &client {X-Key: key-1, Authorization: client, X-Model: forged}
        expect: {request_headers: {X-Account: "", X-Model: large, Authorization: Bearer provider, X-Summary: paid for blue}}
      - {request: GET /models/public/list, headers: *client, expect: {request_headers: {X-Account: acme, Authorization: client}}}
      - {request: TRACE /models/large, headers: *client, expect: {request_headers: {X-Model: large, Authorization: ""}}}
      - {request: GET /models/large/../../other, headers: *client, expect: {request_headers: {X-Model: "", Authorization: ""}}}
