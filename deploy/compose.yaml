# The three roles on PostgreSQL, with the sandbox seller to buy from. In this folder:
#
#   for name in POSTGRES_PASSWORD API_TOKEN SELLER_TOKEN; do echo "$name=$(openssl rand -hex 24)"; done > .env
#   echo "ADCP_LEDGER_KEY=$(openssl rand -base64 32)" >> .env
#   docker compose up --build
name: adcp-ledger

x-ledger: &ledger
  build: ..
  image: adcp-ledger
  restart: unless-stopped
  read_only: true
  stop_grace_period: 90s
  volumes:
    - ./adcp-ledger.toml:/etc/adcp-ledger/adcp-ledger.toml:ro
  environment:
    DATABASE_URL: postgres://postgres:${POSTGRES_PASSWORD:?}@postgres/postgres?sslmode=disable
    ADCP_LEDGER_KEY: ${ADCP_LEDGER_KEY:?}
    API_TOKEN: ${API_TOKEN:?}
    SELLER_TOKEN: ${SELLER_TOKEN:?}
  depends_on:
    migrate:
      condition: service_completed_successfully

services:
  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]
      interval: 1s
      retries: 60

  migrate:
    <<: *ledger
    command: [migrate]
    restart: "no"
    depends_on:
      postgres:
        condition: service_healthy

  api:
    <<: *ledger
    command: [serve, --role, api]
    ports:
      - 127.0.0.1:8420:8420

  receiver:
    <<: *ledger
    command: [serve, --role, receiver]

  worker:
    <<: *ledger
    command: [serve, --role, worker]

  seller:
    <<: *ledger
    command:
      - sandbox
      - --listen=0.0.0.0:8430
      - --token=${SELLER_TOKEN:?}
      - '--options={"allow_remote_callbacks": true}'

volumes:
  postgres:
