http:
  routers:
    app: {rule: "PathPrefix(`/`)", service: app, middlewares: [limit]}
  middlewares:
    limit:
      rateLimit:
        average: {{.Limit}}
        burst: {{.Limit}}
        period: {{.Seconds}}s
        sourceCriterion: {requestHeaderName: X-API-Key}
        redis:
          endpoints: ["{{.RedisHost}}:{{.RedisPort}}"]
          poolSize: {{.Callers}}
  services:
    app:
      loadBalancer:
        serversTransport: pooled
        servers: [{url: "http://{{.Upstream}}"}]
  serversTransports:
    pooled: {maxIdleConnsPerHost: {{.Callers}}}
