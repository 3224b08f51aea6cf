# A farm on one Docker host. It needs NATS_TOKEN and ORTYARD_HTTP_TOKEN: see docs/compose.md.
name: ortyard

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-check: &check
  interval: 10s
  timeout: 10s
  start_period: 60s

x-settings: &settings
  NATS_URL: nats://nats:4222
  NATS_TOKEN: ${NATS_TOKEN:?set it in .env, as docs/compose.md shows}
  OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
  ORTYARD_TRACE_URL: http://127.0.0.1:16686

x-ortyard: &ortyard
  <<: *service
  build: .
  init: true
  # Longer than the 30 s that running jobs get.
  stop_grace_period: 40s

x-worker: &worker
  <<: *ortyard
  command: [worker]
  depends_on:
    coordinator: {condition: service_healthy}
  healthcheck:
    <<: *check
    test: [CMD, ortyard, health, --worker]

services:
  nats:
    <<: *service
    image: nats:2.15.3-alpine
    command: [nats-server, --config, /etc/nats/ortyard.conf]
    environment:
      # nats-server parses the value, and without quotes refuses a token that looks like a number or a date.
      QUOTED_TOKEN: "'${NATS_TOKEN:?set it in .env, as docs/compose.md shows}'"
    configs:
      - {source: nats, target: /etc/nats/ortyard.conf}
    volumes: ["nats:/data"]
    ports: ["127.0.0.1:4222:4222"]
    healthcheck:
      <<: *check
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]

  jaeger:
    <<: *service
    image: cr.jaegertracing.io/jaegertracing/jaeger:2.23.0
    ports: ["127.0.0.1:16686:16686"]
    healthcheck:
      <<: *check
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:16686/"]

  coordinator:
    <<: *ortyard
    command: [coordinator]
    environment:
      <<: *settings
      ORTYARD_HTTP_LISTEN: 0.0.0.0
      ORTYARD_HTTP_PORT: "8080"
      ORTYARD_HTTP_TOKEN: ${ORTYARD_HTTP_TOKEN:?set it in .env, as docs/compose.md shows}
    ports: ["127.0.0.1:8080:8080"]
    depends_on:
      nats: {condition: service_healthy}
    healthcheck:
      <<: *check
      test: [CMD, ortyard, health]

  worker:
    <<: *worker
    environment:
      <<: *settings
      ORTYARD_FLAVOUR: cpu

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      context: .
      args:
        RUNTIME: --flavour ${GPU_FLAVOUR:-cuda13} --with-cuda
    environment:
      <<: *settings
      ORTYARD_FLAVOUR: ${GPU_FLAVOUR:-cuda13}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, compute, utility]}

configs:
  nats:
    content: |
      listen: "0.0.0.0:4222"
      # Monitoring has no login, so only the health check can reach it.
      http: "127.0.0.1:8222"
      authorization { token: $$QUOTED_TOKEN }
      max_payload: 8MB
      max_pending: 256MB
      jetstream { store_dir: "/data", sync_interval: always }

volumes:
  nats:
