trusted_proxies: [10.0.0.0/8]
client_ip_header: CF-Connecting-IP
limits:
  client: {rate: 1/min, unless: {ip: 198.51.100.0/24}}
tests:
  - name: the header supplies the address for keys and conditions
    steps:
      - {request: GET /, ip: 10.0.0.1, headers: {CF-Connecting-IP: 203.0.113.7}, expect: {allowed: 1}}
      - {request: GET /, ip: 10.0.0.2, headers: {CF-Connecting-IP: 203.0.113.7, X-Forwarded-For: 203.0.113.9}, expect: {allowed: 0}}
      - {request: GET /, ip: 10.0.0.1, headers: {CF-Connecting-IP: 198.51.100.1}, repeat: 2, expect: {allowed: 2}}
  - name: only the last address counts, even if it is trusted
    request: GET /
    ip: 10.0.0.1
    headers: {CF-Connecting-IP: [198.51.100.1, "198.51.100.2, 10.0.0.9"]}
    repeat: 2
    expect: {allowed: 1}
  - name: an untrusted peer's header is ignored
    request: GET /
    headers: {CF-Connecting-IP: 198.51.100.1}
    repeat: 2
    expect: {allowed: 1}
