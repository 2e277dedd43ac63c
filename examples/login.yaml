# yaml-language-server: $schema=../weir.schema.json
#
# Brute-force protection for login and password reset. The rates are illustrative.

upstream: ${UPSTREAM:-http://localhost:3000}

# Without trusted_proxies, all clients share the load balancer's address, and one client
# can trigger a ban of that address.
trusted_proxies: [10.0.0.0/8]

attributes:
  # Read from a form or from JSON. "Ada@Example.com " is normalized to ada@example.com.
  email: {from: body.email, lowercase: true}

limits:
  # Limits failed logins to one account from any address. Each attempt is reserved before it is
  # forwarded, so parallel guesses cannot exceed the limit. There is no ban,
  # because an attacker could use it to lock out any account.
  account-failures:
    when: &login {method: POST, path: /login}
    key: email
    rate: 5/30min
    algorithm: sliding_window_log
    count: {status: 401, reset_on: 303} # set reset_on to your success status

  # Limits failed logins from one address to any account. There is no reset_on, because an
  # attacker could log in to their own account between guesses.
  address-failures:
    when: *login
    unless: {ip: 198.51.100.0/24} # office network, with shared addresses
    rate: 30/3min
    algorithm: sliding_window_log
    count: {status: 401}
    on_exceeded:
      status_code: 403
      response_body: Too many failed logins. Try again in {{retry_after}} seconds.
      ban: 1h

  # Every request sends an email, so all are charged. "weir check" warns that each
  # arbitrary email value creates a counter that expires after a day. The key cannot be
  # verified before the request, so reset-requests bounds the counters to about 7,200 per
  # client address.
  reset-mails:
    when: &reset {method: POST, path: /password/reset}
    key: email
    rate: [2/h, 5/day]
    algorithm: sliding_window_log
    headers: false # headers would reveal other users' reset requests

  reset-requests:
    when: *reset
    rate: 25/5min

tests:
  - name: five failed logins block an account for 30 minutes
    steps:
      - &wrong
        request: POST /login
        body: email=ada@example.com&password=guess
        response: {status: 401}
        repeat: 6
        expect: {allowed: 5, refused_by: account-failures, retry_after: 30min}
      - {<<: *wrong, ip: 203.0.113.9, body: {email: "Ada@Example.com "}, expect: {allowed: 0}}
      - {<<: *wrong, request: POST //LOGIN/, expect: {allowed: 0}}
      - {<<: *wrong, body: email=grace@example.com}
      - {request: GET /login, expect: {allowed: 1}}
      - {<<: *wrong, after: 30min}

  - name: concurrent attempts cannot exceed the limit, and start no ban
    request: POST /login
    body: email=ada@example.com
    in_flight: true
    repeat: 50
    expect: {allowed: 5, refused_by: account-failures}

  - name: a successful login resets the account's failure count
    steps:
      - {<<: *wrong, repeat: 4, expect: {allowed: 4}}
      - {<<: *wrong, response: {status: 303}, repeat: 40, expect: {allowed: 40}}
      - *wrong

  - name: a duplicate email field is rejected with 400
    request: POST /login
    body: email=decoy@example.com&email=ada@example.com
    expect: {status: 400}

  - name: thirty failures ban an address from logging in
    steps:
      - &spray
        request: POST /login
        ip: 10.0.0.1
        headers: {X-Forwarded-For: 203.0.113.7}
        body: email=1@example.com
        response: {status: 401}
        repeat: 5
        expect: {allowed: 5}
      - {<<: *spray, body: email=2@example.com}
      - {<<: *spray, body: email=3@example.com}
      - {<<: *spray, body: email=4@example.com}
      - {<<: *spray, body: email=5@example.com}
      - {<<: *spray, body: email=6@example.com}
      - &next
        <<: *spray
        body: email=7@example.com
        repeat: 1
        expect: {refused_by: address-failures, status: 403, retry_after: 1h}
      - {<<: *next, headers: {X-Forwarded-For: 203.0.113.8}, expect: {allowed: 1}}
      - {<<: *next, request: GET /help, response: {status: 200}, expect: {allowed: 1}}
      - {<<: *next, after: 59min, expect: {status: 403, retry_after: 1min}}
      - {<<: *next, after: 1min, expect: {allowed: 1}}

  - name: an email address is allowed two resets per hour and five per day
    steps:
      - &forgot
        request: POST /password/reset
        body: email=ada@example.com
        repeat: 3
        expect: {allowed: 2, refused_by: reset-mails, retry_after: 1h}
      - {<<: *forgot, after: 1h}
      - {<<: *forgot, after: 1h, expect: {allowed: 1, retry_after: 22h}}
