# Two hub processes behind one port, with PostgreSQL, Redis and S3.
# Untried: no Docker engine has run this. docs/guides/operations.md says how to start it.
name: covey

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: covey
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?Set S3_SECRET in .env}

services:
  hub:
    build: .
    deploy:
      replicas: 2
    restart: unless-stopped
    stop_grace_period: 30s
    depends_on:
      postgres:
        condition: service_healthy
    environment:
      <<: *s3-keys
      AWS_ENDPOINT: http://s3:8333
      COVEY_HUB_DATABASE: postgresql://covey@postgres/covey
      COVEY_HUB_FILES: s3://covey/hub
      COVEY_REDIS_URL: redis://redis
      COVEY_HUB_DRAIN_SECONDS: "5"
      COVEY_HUB_NAMES: ${HUB_NAMES:-hub}
      COVEY_HUB_METRICS_TOKEN: ${METRICS_TOKEN:-}
      FORWARDED_ALLOW_IPS: "*" # only the proxy reaches the hubs
      PGPASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in .env}

  proxy:
    image: caddy:2
    restart: unless-stopped
    depends_on: [hub]
    ports: ["127.0.0.1:7420:7420"]
    configs:
      - source: caddyfile
        target: /etc/caddy/Caddyfile

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: covey
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in .env}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=covey]
      interval: 2s
      retries: 30

  redis:
    image: redis:8
    restart: unless-stopped
    command: [redis-server, --save, ""] # it holds only wake-ups

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command: [server, -s3, -dir=/data, -ip=127.0.0.1, -ip.bind=127.0.0.1, -s3.ip.bind=0.0.0.0, -master.telemetry=false]
    environment: *s3-keys
    volumes: ["s3:/data"]

configs:
  caddyfile:
    content: |
      :7420 {
        reverse_proxy {
          dynamic a hub 7420 {
            refresh 2s
          }
          lb_try_duration 10s
          fail_duration 5s
        }
      }

volumes:
  postgres:
  s3:
