# yaml-language-server: $schema=../weir.schema.json
#
# A container registry modelled on Docker Hub: pulls per six hours, by address
# or account. The rates are illustrative, not Docker's actual limits.

upstream: ${UPSTREAM:-http://localhost:5000}

# A client without a verified token is anonymous.
jwt:
  jwks_url: ${JWKS_URL:-https://auth.registry.example/jwks.json}
  issuer: auth.registry.example
  audience: registry.example

attributes:
  account: {from: jwt.sub, show: true}
  plan: {from: jwt.plan, lowercase: true}

limits:
  # A pull is a GET of a manifest. Layers are not counted. If your registry allows
  # names deeper than namespace/name, add a path for each depth.
  pulls:
    when:
      method: GET
      path: ["/v2/{name}/manifests", "/v2/{namespace}/{name}/manifests"]
    # Without an account, the key is the IPv4 address or IPv6 /64.
    key: account
    rate:
      by: plan
      pro: unlimited
      team: unlimited
      personal: 200/6h
      default: 100/6h
    algorithm: sliding_window_log
    # GET includes HEAD, which clients use to check for a new version.
    cost: {by: method, HEAD: 0, default: 1}
    on_exceeded:
      response_body: '{"errors": [{"code": "TOOMANYREQUESTS", "message": "Pull limit reached. Log in, or retry in {{retry_after}} s."}]}'

  # Flood protection for all requests and plans.
  abuse:
    rate: 1000/min
    headers: false

tests:
  - name: an address is allowed 100 pulls in any six-hour window
    steps:
      - request: &pull GET /v2/library/alpine/manifests/latest
        repeat: 60
        expect: {allowed: 60, headers: {RateLimit-Policy: '"pulls";q=100;w=21600', X-RateLimit-Remaining: 40}}
      - {after: 5h, request: GET /v2/alpine/manifests/3, repeat: 41, expect: {allowed: 40, refused_by: pulls, retry_after: 1h}}
      - {after: 1h, request: *pull, repeat: 61, expect: {allowed: 60, retry_after: 5h}}

  - name: HEAD requests and layer downloads are not charged
    steps:
      - {request: *pull, repeat: 101, expect: {allowed: 100}}
      - {request: HEAD /v2/library/alpine/manifests/latest, expect: {allowed: 1}}
      - {request: "GET /v2/library/alpine/blobs/sha256:0a1b", expect: {allowed: 1}}

  - name: addresses in one IPv6 /64 share a counter
    steps:
      - {request: *pull, ip: "2001:db8:0:1::1", repeat: 100, expect: {allowed: 100}}
      - {request: *pull, ip: "2001:db8:0:1::2", expect: {refused_by: pulls}}
      - {request: *pull, ip: "2001:db8:0:2::1", expect: {allowed: 1}}

  - name: an account is allowed 200 pulls across addresses, and a plan change applies immediately
    steps:
      - {request: *pull, jwt: &ada {sub: ada, plan: personal}, repeat: 201, expect: {allowed: 200}}
      - {request: *pull, jwt: *ada, ip: 203.0.113.9, expect: {refused_by: pulls}}
      - {request: *pull, jwt: {sub: ada, plan: Pro}, repeat: 300, expect: {allowed: 300}}

  - name: the abuse limit applies to a paid plan
    request: *pull
    jwt: {sub: grace, plan: team}
    repeat: 1001
    expect: {allowed: 1000, refused_by: abuse}
