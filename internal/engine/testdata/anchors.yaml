attributes:
  since: {from: headers.Since}
limits:
  last-day: {when: {path: /last-day}, rate: 1/month, billing_anchor: "2021-05-31"}
  leap-day: {when: {path: /leap-day}, rate: 1/year, billing_anchor: "2020-02-29"}
  skipped-time: {when: {path: /skipped}, rate: 1/month, billing_anchor: "2023-06-10 02:30", timezone: America/New_York}
  account: {when: {path: /account}, rate: [100/s, 2/month], billing_anchor: since}
  yearly: {when: {path: /yearly}, rate: 1/year, billing_anchor: since}
tests:
  - name: day 31 is the last day of a shorter month
    steps:
      - {request: GET /last-day, repeat: 2, expect: {allowed: 1, retry_after: 30d}}
      - {request: GET /last-day, after: 30d, repeat: 2, expect: {allowed: 1, retry_after: 29d}}
      - {request: GET /last-day, after: 29d, repeat: 2, expect: {allowed: 1, retry_after: 31d}}
      - {request: GET /last-day, after: 31d, repeat: 2, expect: {allowed: 1, retry_after: 30d}}
  - name: February 29 is February 28 in a common year
    steps:
      - {request: GET /leap-day, repeat: 2, expect: {allowed: 1, retry_after: 59d}}
      - {request: GET /leap-day, after: 59d, repeat: 2, expect: {allowed: 1, retry_after: 365d}}
  - name: a time that daylight saving skips is the transition
    steps:
      - {request: GET /skipped, after: 69d, repeat: 2, expect: {allowed: 1, retry_after: 7h}}
  - name: an absent or invalid anchor is the calendar
    steps:
      - {request: GET /account, repeat: 3, expect: {allowed: 2, retry_after: 31d}}
      - {request: GET /account, headers: {Since: soon}, expect: {allowed: 0, retry_after: 31d}}
      - {request: GET /yearly, repeat: 2, expect: {allowed: 1, retry_after: 366d}}
  - name: an anchor that is moved to the present starts an empty period
    steps:
      - {request: GET /account, headers: {Since: 2023-03-01}, repeat: 3, expect: {allowed: 2, retry_after: 31d}}
      - {request: GET /account, headers: {Since: 2024-01-20}, after: 19d, repeat: 3, expect: {allowed: 2, retry_after: 31d}}
      - {request: GET /account, headers: {Since: 2023-03-01}, expect: {allowed: 0}} # a node with the old record
  - name: usage that was charged within the new period lasts until its end
    steps:
      - {request: GET /account, headers: {Since: 2023-03-01}, after: 14d, repeat: 2, expect: {allowed: 2}}
      - {request: GET /account, headers: {Since: 2023-03-10}, expect: {allowed: 0, retry_after: 26d}}
      - {request: GET /account, headers: {Since: 2023-03-10}, after: 20d, expect: {allowed: 0, retry_after: 6d}}
      - {request: GET /account, headers: {Since: 2023-03-10}, after: 6d, expect: {allowed: 1}}
  - name: an absent anchor discards no usage
    steps:
      - {request: GET /account, headers: {Since: 2023-03-20}, after: 25d, repeat: 2, expect: {allowed: 2}}
      - {request: GET /account, after: 10d, expect: {allowed: 0, retry_after: 15d}}
