route:
  path: /api/v1/orders
  rate_limit:
    key_extractor: "headers['X-API-Key']"
    algorithm: "token_bucket"
    capacity: 100
    refill_rate_per_sec: 10
    on_exceeded:
      status_code: 429
      response_body: '{"error": "Too Many Requests", "retry_after_sec": 1}'
