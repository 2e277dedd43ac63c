trusted_proxies: [10.0.0.0/8]
attributes:
  team: {from: headers.X-Team, trusted: true}
limits:
  client: {rate: 1/min, unless: [{has: team}, {ip: 198.51.100.0/24}]}
tests:
  - name: ports and mapped addresses are one client
    steps:
      - {request: GET /, ip: "192.0.2.1:1000", expect: {allowed: 1}}
      - {request: GET /, ip: "192.0.2.1:2000", expect: {allowed: 0}}
      - {request: GET /, ip: "::ffff:c000:201", expect: {allowed: 0}}
      - {request: GET /, ip: "::ffff:192.0.2.2", expect: {allowed: 1}}
  - name: an IPv6 client is its /64
    steps:
      - {request: GET /, ip: "2001:db8:0:1::1", expect: {allowed: 1}}
      - {request: GET /, ip: "2001:db8:0:1:ffff::2", expect: {allowed: 0}}
      - {request: GET /, ip: "2001:db8:0:2::1", expect: {allowed: 1}}
  - name: an untrusted peer's X-Forwarded-For and trusted attributes are ignored
    steps:
      - {request: GET /, expect: {allowed: 1}}
      - {request: GET /, headers: {X-Forwarded-For: 198.51.100.1, X-Team: a}, expect: {allowed: 0}}
  - name: the client is the rightmost untrusted hop, over all lines
    steps:
      - {request: GET /, ip: 203.0.113.7, expect: {allowed: 1}}
      - {request: GET /, ip: 10.0.0.1, headers: {X-Forwarded-For: ["198.51.100.1, 203.0.113.7:443", "10.0.0.2,, 10.0.0.3"]}, expect: {allowed: 0}}
      - {request: GET /, ip: 10.0.0.1, headers: {X-Forwarded-For: ["203.0.113.7", "[2001:db8::1]:80"]}, expect: {allowed: 1}}
  - name: without a valid hop the proxy's address is the client address
    steps:
      - {request: GET /, ip: 10.0.0.1, expect: {allowed: 1}}
      - {request: GET /, ip: 10.0.0.1, headers: {X-Forwarded-For: "198.51.100.1, unknown"}, expect: {allowed: 0}}
      - {request: GET /, ip: 10.0.0.1, headers: {X-Team: a}, repeat: 3, expect: {allowed: 3}}
