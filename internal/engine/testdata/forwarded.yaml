trusted_proxies: [10.0.0.0/8]
client_ip_header: forwarded
limits:
  client: {rate: 1/min}
tests:
  - name: the client is the rightmost untrusted "for"
    steps:
      - {request: GET /, ip: 203.0.113.7, expect: {allowed: 1}}
      - {request: GET /, ip: 10.0.0.1, headers: {Forwarded: "for=203.0.113.7"}, expect: {allowed: 0}}
      - {request: GET /, ip: 10.0.0.1, headers: {Forwarded: 'proto=https; For="203.0.113.7:_port";by=10.0.0.1'}, expect: {allowed: 0}}
      - {request: GET /, ip: 10.0.0.1, headers: {Forwarded: ["for=198.51.100.1, for=203.0.113.7", "for=10.0.0.2,"]}, expect: {allowed: 0}}
      - {request: GET /, ip: 10.0.0.1, headers: {Forwarded: 'for=203.0.113.7;host="a\",for=198.51.100.1;b"'}, expect: {allowed: 0}}
      - {request: GET /, ip: 10.0.0.1, headers: {Forwarded: 'for=198.51.100.1;host=", for=203.0.113.7'}, expect: {allowed: 0}}
      - {request: GET /, ip: 10.0.0.1, headers: {Forwarded: 'for="[2001:db8::1]:4711"'}, expect: {allowed: 1}}
      - {request: GET /, ip: "2001:db8::2", expect: {allowed: 0}}
  - name: the last proxy is the client if a hop lacks exactly one address
    steps:
      - {request: GET /, ip: 10.0.0.1, expect: {allowed: 1}}
      - {request: GET /, ip: 10.0.0.1, headers: {Forwarded: "for=198.51.100.1, for=_hidden"}, expect: {allowed: 0}}
      - {request: GET /, ip: 10.0.0.1, headers: {Forwarded: "for=198.51.100.1, proto=https"}, expect: {allowed: 0}}
      - {request: GET /, ip: 10.0.0.1, headers: {Forwarded: "for=198.51.100.1;for=198.51.100.2"}, expect: {allowed: 0}}
      - {request: GET /, ip: 10.0.0.1, headers: {X-Forwarded-For: 198.51.100.1}, expect: {allowed: 0}}
