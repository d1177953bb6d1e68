# The team stack. `infra/up WORKSPACE` writes the passwords to .env and starts it. See docs/deployment.md.
# `make test-services` runs these same commands, variables and health checks without Docker.
name: morrow

x-lasting: &lasting
  restart: unless-stopped
  init: true
  security_opt: [no-new-privileges:true]
  logging:
    driver: local

x-checked: &checked
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 5m

x-image: &image
  image: morrow:local
  pull_policy: never
  cap_drop: [ALL]

x-no-reports: &no-reports
  DO_NOT_TRACK: "1"
  MLFLOW_DISABLE_TELEMETRY: "true"
  MLFLOW_MODEL_CATALOG_URI: ""
  PREFECT_SERVER_ANALYTICS_ENABLED: "false"
  PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: "false"

x-s3: &s3
  AWS_ACCESS_KEY_ID: morrow
  AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?Start the stack with infra/up}
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  # MLflow's client and each task of a run also retry, and the delays multiply.
  AWS_MAX_ATTEMPTS: "2"
  AWS_EC2_METADATA_DISABLED: "true"

x-logins: &logins
  <<: [*no-reports, *s3]
  MLFLOW_TRACKING_USERNAME: morrow
  MLFLOW_TRACKING_PASSWORD: ${MLFLOW_PASSWORD:?}
  MORROW_REDIS_PASSWORD: ${REDIS_PASSWORD:?}
  MORROW_EVENTS_ACCESS_KEY_ID: ${MORROW_EVENTS_ACCESS_KEY_ID:-}
  MORROW_EVENTS_SECRET_ACCESS_KEY: ${MORROW_EVENTS_SECRET_ACCESS_KEY:-}
  MORROW_WEBHOOK: ${MORROW_WEBHOOK:-}
  PREFECT_API_URL: http://prefect:4200/api
  PREFECT_API_AUTH_STRING: morrow:${PREFECT_PASSWORD:?}

# The workspace is mounted at its host path, so that its settings and a Docker pool's mounts are valid on both sides.
x-in-workspace: &in-workspace
  <<: *image
  user: ${MORROW_USER:?}
  working_dir: ${MORROW_WORKSPACE:?}
  environment: *logins
  volumes:
    - type: bind
      source: ${MORROW_WORKSPACE:?}
      target: ${MORROW_WORKSPACE:?}
    - type: bind
      source: ${MORROW_EVENTS:-/dev/null}
      target: ${MORROW_EVENTS:-/mnt/no-events}
      read_only: true

services:
  postgres:
    <<: *lasting
    image: postgres:17-bookworm
    command: [postgres, -h, 0.0.0.0, -p, "5432"]
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
      # By default the image requires no password on loopback.
      POSTGRES_INITDB_ARGS: --auth-host=scram-sha-256
      MLFLOW_DATABASE_PASSWORD: ${MLFLOW_DATABASE_PASSWORD:?}
      PREFECT_DATABASE_PASSWORD: ${PREFECT_DATABASE_PASSWORD:?}
    volumes:
      - postgres:/var/lib/postgresql/data
      - ./databases.sql:/docker-entrypoint-initdb.d/databases.sql:ro
    healthcheck:
      <<: *checked
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=postgres]

  redis:
    <<: *lasting
    image: redis:7-bookworm
    user: redis
    # The password is passed on standard input, so that it does not appear in the process list.
    command:
      - sh
      - -c
      - |
        exec redis-server - --bind 0.0.0.0 --port 6379 --dir /data --appendonly yes <<END
        requirepass $$REDISCLI_AUTH
        END
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?}
    ports: ["127.0.0.1:6379:6379"]
    volumes: [redis:/data]
    healthcheck:
      <<: *checked
      test: [CMD, redis-cli, -e, -h, 127.0.0.1, -p, "6379", ping]

  s3:
    <<: *lasting
    image: chrislusf/seaweedfs:4.18
    # Only the S3 gateway has authentication, so the master, the volume server and the filer bind to loopback.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -master.telemetry=false
      - -master.peers=none
      - -master.port=9333
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=1024
      - -volume.port=8080
      - -volume.max=0
      - -volume.preStopSeconds=0
      - -filer.port=8888
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
    environment:
      AWS_ACCESS_KEY_ID: morrow
      AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?}
      WEED_JWT_FILER_SIGNING_KEY: ${S3_SIGNING_KEY:?}
    ports: ["127.0.0.1:8333:8333"]
    volumes: [s3:/data]
    healthcheck:
      <<: *checked
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]

  bucket:
    <<: *image
    command: [python, -c, "import s3fs; s3fs.S3FileSystem().makedirs('morrow', exist_ok=True)"]
    environment: *s3
    depends_on:
      s3: {condition: service_healthy}

  prefect:
    <<: [*lasting, *image]
    command: [prefect, server, start, --host, 0.0.0.0, --port, "4200", --analytics-off]
    environment:
      <<: *no-reports
      PREFECT_SERVER_API_AUTH_STRING: morrow:${PREFECT_PASSWORD:?}
      PREFECT_SERVER_DATABASE_DRIVER: postgresql+asyncpg
      PREFECT_SERVER_DATABASE_HOST: postgres
      PREFECT_SERVER_DATABASE_PORT: "5432"
      PREFECT_SERVER_DATABASE_NAME: prefect
      PREFECT_SERVER_DATABASE_USER: prefect
      PREFECT_SERVER_DATABASE_PASSWORD: ${PREFECT_DATABASE_PASSWORD:?}
      PREFECT_SERVER_UI_API_URL: http://127.0.0.1:4200/api
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
      PREFECT_SERVER_UI_STATIC_DIRECTORY: ui
    ports: ["127.0.0.1:4200:4200"]
    healthcheck:
      <<: *checked
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:4200/api/ready"]
    depends_on:
      postgres: {condition: service_healthy}

  mlflow:
    <<: [*lasting, *image]
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --port=5000
      - --workers=1
      - --app-name=basic-auth
      - --allowed-hosts=mlflow:5000,127.0.0.1:*,localhost:*
      - --backend-store-uri=postgresql+psycopg:///mlflow
      - --artifacts-destination=s3://morrow/mlflow
      - --uvicorn-opts=--no-access-log
    environment:
      <<: [*no-reports, *s3]
      PGHOST: postgres
      PGPORT: "5432"
      PGUSER: mlflow
      PGPASSWORD: ${MLFLOW_DATABASE_PASSWORD:?}
      MLFLOW_AUTH_CONFIG_PATH: /etc/mlflow.ini
      MLFLOW_AUTH_ADMIN_USERNAME: morrow
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_PASSWORD:?}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SIGNING_KEY:?}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["127.0.0.1:5000:5000"]
    volumes: [./mlflow.ini:/etc/mlflow.ini:ro]
    healthcheck:
      <<: *checked
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:5000/health"]
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

  # Runs `morrow restore` at each start. `docker compose run --rm morrow ARGUMENTS` runs any other command.
  morrow:
    <<: *in-workspace
    entrypoint: [morrow]
    command: [restore]
    depends_on:
      mlflow: {condition: service_healthy}
      prefect: {condition: service_healthy}
      redis: {condition: service_healthy}

  worker:
    <<: [*lasting, *in-workspace]
    command: [morrow, schedule, --health-port, "8081"]
    healthcheck:
      <<: *checked
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8081/health"]
    depends_on:
      morrow: {condition: service_completed_successfully}

  server:
    <<: [*lasting, *in-workspace]
    command: [morrow, serve, --host, 0.0.0.0, --port, "8000"]
    environment:
      # The server records a move of MLflow's alias, and pushes that decision to the archive.
      <<: [*no-reports, *s3]
      MLFLOW_TRACKING_USERNAME: morrow
      MLFLOW_TRACKING_PASSWORD: ${MLFLOW_PASSWORD:?}
      MORROW_REDIS_PASSWORD: ${REDIS_PASSWORD:?}
      MORROW_TOKEN: ${MORROW_TOKEN:?}
    ports: ["127.0.0.1:8000:8000"]
    healthcheck:
      <<: *checked
      # /health returns 503 until there is a champion, and a new workspace has none.
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8000/openapi.json"]
    depends_on:
      # It runs regardless of the other services' health, and returns popular items until the store is populated.
      redis: {condition: service_started}

networks:
  default:
    name: morrow

volumes:
  postgres:
  redis:
  s3:
