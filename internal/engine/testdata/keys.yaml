attributes:
  client: {from: [headers.X-Client, query.client], lowercase: true}
  caller: {}
limits:
  header: {when: {path: /header}, key: "headers['x-api-key']", rate: 1/min}
  bearer: {when: {path: /bearer}, key: headers.Authorization, rate: 1/min}
  query: {when: {path: /query}, key: query.key, rate: 1/min}
  cookie: {when: {path: /cookie}, key: cookies.session, rate: 1/min}
  compound: {when: {path: /compound}, key: [headers.A, headers.B], rate: 1/min}
  named: {when: {path: /named}, key: [client, caller], rate: 1/min}
  plain: {when: {path: /plain}, rate: 1/min}
tests:
  - name: an absent or empty key is counted by address, separately from any supplied value
    steps:
      - {request: GET /header, ip: 192.0.2.1, repeat: 2, expect: {allowed: 1}}
      - {request: GET /header, ip: 192.0.2.1, headers: {X-API-Key: ""}, expect: {allowed: 0}}
      - {request: GET /header, ip: 192.0.2.2, expect: {allowed: 1}}
      - {request: GET /header, ip: 192.0.2.2, headers: {X-API-Key: 192.0.2.1}, expect: {allowed: 1}}
  - name: a repeated key must have equal values
    steps:
      - {request: GET /header, headers: {X-API-Key: [a, b]}, expect: {status: 400}}
      - {request: GET /header, headers: {X-API-Key: [a, a]}, expect: {allowed: 1}}
      - {request: "GET /query?key=a&KEY=b", expect: {status: 400}}
      - {request: GET /cookie, headers: {Cookie: [session=a, session=b]}, expect: {status: 400}}
      - {request: GET /plain, headers: {X-API-Key: [a, b]}, expect: {allowed: 1}}
  - name: all encodings of a key share one counter
    steps:
      - {request: GET /bearer, headers: {Authorization: Bearer x}, expect: {allowed: 1}}
      - {request: GET /bearer, headers: {Authorization: "bearer  x"}, expect: {allowed: 0}}
      - {request: "GET /query?key=a+b", expect: {allowed: 1}}
      - {request: "GET /query?x=%zz&%6Bey=%61%20b", expect: {allowed: 0}}
      - {request: GET /cookie, headers: {Cookie: "a=1; session=abc"}, expect: {allowed: 1}}
      - {request: GET /cookie, headers: {Cookie: 'session="%61bc"'}, expect: {allowed: 0}}
      - {request: GET /named, headers: {X-Client: Ada}, expect: {allowed: 1}}
      - {request: "GET /named?client=ADA", expect: {allowed: 0}}
      - {request: GET /named, attributes: {client: aDa}, expect: {allowed: 0}}
      - {request: GET /named, attributes: {client: ada, caller: batch}, expect: {allowed: 1}}
  - name: compound keys with the same concatenation do not collide
    steps:
      - {request: GET /compound, headers: {A: "a:b", B: c}, expect: {allowed: 1}}
      - {request: GET /compound, headers: {A: a, B: "b:c"}, expect: {allowed: 1}}
      - {request: GET /compound, headers: {A: "{a}", B: "{}"}, repeat: 2, expect: {allowed: 1}}
  - name: preflights use a separate counter
    steps:
      - request: OPTIONS /plain
        headers: {Origin: "https://app.example", Access-Control-Request-Method: GET}
        repeat: 2
        expect: {allowed: 1}
      - {request: GET /plain, expect: {allowed: 1}}
      - {request: OPTIONS /plain, expect: {allowed: 0}}
