limits:
  items: {when: {path: "/items/{id}"}, rate: 1/min}
  per-user: {when: {path: "/users/{id}"}, key: params.id, rate: 2/min}
  per-post: {when: {path: "/users/{user}/posts/{id}"}, key: params.id, rate: 1/min}
  reads: {when: {method: get, host: "*.example.com", path: /doc, exact: true}, rate: 1/min}
  priced:
    when: {path: /priced}
    rate: 10/min
    cost: {by: path, /priced/search: 10, "/priced/cheap/{a}/{b}": 0, default: 1}
  per-route: {when: {path: ["/r/{x}", "/r/{x}/sub"]}, key: [ip, route], rate: 1/min}
  tiered: {when: {path: /t}, rate: {by: path, /t/health: unlimited, default: 1/min}}
  routed: {when: {route: /q}, rate: 1/min}
  free: {when: {path: /q/free}, rate: unlimited}
  watched: {when: {path: [/q/watched, /r/me]}, rate: 9/min, mode: shadow}
tests:
  - name: dot segments and alternative encodings do not create a new parameter value
    steps:
      - {request: GET /users/ada, repeat: 2, expect: {allowed: 2}}
      - {request: GET /users/ADA, expect: {status: 429}}
      - {request: GET /users/./ada, expect: {status: 429}}
      - {request: GET /users/ada/../x, expect: {status: 400}}
      - {request: GET /users/ada/a%2F..%2F%2e%2e%2Fy, expect: {status: 400}}
      - {request: GET /users/7, repeat: 2, expect: {allowed: 2}}
      - {request: GET /users/007, expect: {status: 429}}
  - name: a less restrictive case or route requires every path variant to match
    steps:
      - {request: GET /t/health, repeat: 3, expect: {allowed: 3}}
      - {request: GET /t/HEALTH, repeat: 2, expect: {allowed: 1}}
      - {request: GET /t/health%2Fx, expect: {allowed: 0}}
      - {request: GET /q/free, repeat: 3, expect: {allowed: 3}}
      - {request: GET /q/FREE, repeat: 2, expect: {allowed: 1}}
  - name: a shadow limit's paths change no other limit
    steps:
      - {request: GET /q/watched, repeat: 2, expect: {allowed: 1}}
      - {request: GET /r/1, expect: {allowed: 1}}
      - {request: GET /r/me, expect: {allowed: 0}}
  - name: one counter unless the key names the parameter
    steps:
      - {request: GET /items/1, expect: {allowed: 1}}
      - {request: GET /items/2, expect: {allowed: 0}}
      - {request: GET /users/1, repeat: 2, expect: {allowed: 2}}
      - {request: GET /users/%31;v=2, expect: {allowed: 0}}
      - {request: GET /users/2, expect: {allowed: 1}}
  - name: a limit reads its own pattern's parameter
    steps:
      - {request: GET /users/1/posts/7, expect: {allowed: 1}}
      - {request: GET /users/2/posts/7, expect: {refused_by: per-post}}
      - {request: GET /users/1/posts/8, expect: {allowed: 1}}
      - {request: GET /users/1/posts/9, expect: {refused_by: per-user}}
  - name: GET covers HEAD, and hosts are normalized
    steps:
      - {request: "GET http://a.example.com/doc", expect: {allowed: 1}}
      - {request: "HEAD http://B.C.Example.COM.:8080/doc/", expect: {allowed: 0}}
      - {request: "GET http://example.com/doc", expect: {allowed: 1}}
      - {request: "GET http://a.example.com/doc/1", expect: {allowed: 1}}
      - {request: "POST http://a.example.com/doc", expect: {allowed: 1}}
  - name: no path encoding selects a lower cost
    steps:
      - {request: GET /priced/cheap/a/b/../../../search, repeat: 2, expect: {allowed: 1}}
      - {request: GET /priced/cheap/a/b%2F..%2F..%2F..%2Fsearch, after: 1min, repeat: 2, expect: {allowed: 1}}
      - {request: GET /priced/SEARCH/more, after: 1min, repeat: 2, expect: {allowed: 1}}
      - {request: GET /priced/cheap/a%2Fb/c, repeat: 20, expect: {allowed: 20}}
  - name: the route is the most specific pattern
    steps:
      - {request: GET /r/1, expect: {allowed: 1}}
      - {request: GET /r/2/other, expect: {allowed: 0}}
      - {request: GET /r/2/sub, expect: {allowed: 1}}
