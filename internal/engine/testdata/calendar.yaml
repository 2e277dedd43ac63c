limits:
  daily: {when: {path: /daily}, rate: 1/day, timezone: America/Los_Angeles}
  monthly: {when: {path: /monthly}, rate: [100/s, 2/month]}
tests:
  - name: a day ends at local midnight, including across DST transitions
    steps:
      - {request: GET /daily, repeat: 2, expect: {allowed: 1, retry_after: 8h}}
      - {after: 69d}
      - {request: GET /daily, after: 8h, repeat: 2, expect: {allowed: 1, retry_after: 23h}}
      - {after: 237d}
      - {request: GET /daily, after: 23h, repeat: 2, expect: {allowed: 1, retry_after: 25h}}
  - name: a month is a calendar month
    steps:
      - {request: GET /monthly, after: 30d, repeat: 3, expect: {allowed: 2, retry_after: 1d}}
      - {request: GET /monthly, after: 1d, repeat: 3, expect: {allowed: 2, retry_after: 29d}}
