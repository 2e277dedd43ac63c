max_body_size: 100B
attributes:
  email: {from: body.user.email, lowercase: true}
limits:
  reset: {when: {method: POST, path: /reset}, key: email, rate: 1/h}
  tools: {when: {path: /chat, has: body.tools}, rate: 1/h}
  watched: {when: {path: /watched}, key: body.id, rate: 1/h, mode: shadow}
  typed: {when: {path: /typed, body.stream: True, body.top_p: 1.0, headers.Authorization: Bearer abc}, rate: 0}
x-form: &form {Content-Type: application/x-www-form-urlencoded}
tests:
  - name: a condition value matches equivalent encodings in the request
    request: POST /typed
    headers: {Authorization: bearer abc}
    body: {stream: true, top_p: 1}
    expect: {refused_by: typed}
  - name: all encodings of a field share one counter
    steps:
      - {request: POST /reset, body: {user: {email: a@example.com}}, expect: {allowed: 1}}
      - {request: POST /reset, body: ' {"USER": {"\u0065mail": " A@example.com"}}', headers: {Content-Type: text/plain}, expect: {status: 429}}
      - {request: POST /reset, body: "user%5Bemail%5D=a%40example.com", headers: *form, expect: {status: 429}}
      - {request: POST /reset, body: {user: {email: b@example.com}}, expect: {allowed: 1}}
  - name: an ambiguous or oversized body is refused
    steps:
      - {request: POST /reset, body: '{"user":{"email":"a"},"user":{"email":"b"}}', expect: {status: 400}}
      - {request: POST /reset, body: '{"user":{"email":["a"]}}', expect: {status: 400}}
      - {request: POST /reset, body: '{"user":{"email":"a"}} trailing', expect: {status: 400}}
      - {request: POST /reset, body: "user.email=a&user[email]=b", headers: *form, expect: {status: 400}}
      - {request: POST /reset, body: "x", headers: {Content-Encoding: compress}, expect: {status: 415}}
      - request: POST /reset
        body: &large "0123456789012345678901234567890123456789012345678901234567890123456789012345678901234567890123456789+"
        expect: {status: 413}
  - name: a body is read only for a limit that matches
    steps:
      - {request: PUT /reset, body: *large, expect: {allowed: 1}}
      - {request: POST /other, body: *large, expect: {allowed: 1}}
  - name: a list value satisfies "has"
    steps:
      - {request: POST /chat, body: {tools: [a]}, repeat: 2, expect: {allowed: 1}}
      - {request: POST /chat, body: {tools: null}, expect: {allowed: 1}}
  - name: a shadow limit causes no error
    steps:
      - {request: POST /watched, body: *large, expect: {allowed: 1}}
      - {request: POST /watched, body: '{"id":1,"id":2}', expect: {allowed: 1}}
