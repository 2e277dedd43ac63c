# Two gateways that share one limit, on ports 8080 and 8081, in front of a sample service.
#
#   export WEIR_ADMIN_TOKEN=$(openssl rand -hex 32)
#   docker compose -f deploy/compose.yaml up --build
name: weir

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-gateway: &gateway
  <<: *confined
  build: {context: .., dockerfile: deploy/Dockerfile}
  command: [serve, --config, /etc/weir/weir.yaml]
  environment:
    WEIR_UPSTREAM: http://app:3000
    WEIR_REDIS: redis://redis:6379
    WEIR_ADMIN_LISTEN: ":8089"
    WEIR_ADMIN_TOKEN: ${WEIR_ADMIN_TOKEN:?set it to a long random string}
  # Mount the directory: a file mount does not follow an atomic rename.
  volumes: ["./policy:/etc/weir:ro"]
  networks: [default, store]
  depends_on: [app, redis]
  healthcheck: # "weir status" is the image's only HTTP client
    test: [CMD, /weir, status]
    interval: 10s
  stop_grace_period: 30s

services:
  # Remove 127.0.0.1 from a gateway's first port to serve other machines.
  gateway-1:
    <<: *gateway
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:8089:8089"]
  gateway-2:
    <<: *gateway
    ports: ["127.0.0.1:8081:8080"]

  redis:
    <<: *confined
    image: redis:8-alpine
    user: redis
    command: [redis-server, --maxmemory, 256mb, --maxmemory-policy, noeviction, --appendonly, "yes"]
    volumes: ["counters:/data"]
    networks: [store]

  # Replace this echo service with your own.
  app:
    <<: *confined
    image: traefik/whoami:v1.11
    user: "65532:65532"
    command: [--port, "3000"]

networks:
  store: {internal: true}

volumes:
  counters:
