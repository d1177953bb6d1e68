name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    container: python:3.14-bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run

  compose:
    name: End-to-end run in the team stack
    runs-on: ubuntu-latest
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
        working-directory: infra
    steps:
      - uses: actions/checkout@v6
      - name: Build the image, and create a workspace with it
        run: |
          mkdir "$RUNNER_TEMP/shop"
          ./new-env "$RUNNER_TEMP/shop" >.env
          docker build --tag morrow:local --file Dockerfile ..
          docker compose run --rm --no-deps morrow simulate source --days 24 --users 700 --items 40
          docker compose run --rm --no-deps morrow init . --events source/events --items source/items.parquet \
            --set objectives.retention_days=3 --set registry.uri=http://mlflow:5000 --set store.redis=redis:6379 \
            --set archive.remote=s3://morrow/archive --set schedule.pool=process
      - run: ./up
      - name: Run a day through the work pool, approve it, serve it and reproduce it
        run: |
          docker compose exec -T worker prefect deployment run morrow/morrow --param date=2024-01-22 --watch
          docker compose run --rm morrow approve 1 --override --reason 'A trial of the stack'
          token=$(sed -n 's/^MORROW_TOKEN=//p' .env)
          curl --fail --retry 10 --header "Authorization: Bearer $token" --json '{"user_id": "1", "k": 3}' \
            http://127.0.0.1:8000/v1/recommend | jq --exit-status '.version == 1 and (.items | length) == 3'
          docker compose run --rm morrow reproduce 1
      - name: Run the next day in a Docker work pool
        run: |
          sed -i 's/^  pool: process$/  pool: docker/; s/^    network: null$/    network: morrow/' \
            "$RUNNER_TEMP/shop/params.yaml"
          echo "COMPOSE_FILE=compose.yaml:compose.docker-pool.yaml" >>.env
          echo "DOCKER_GROUP=$(stat -c %g /var/run/docker.sock)" >>.env
          ./up
          docker compose exec -T worker prefect deployment run morrow/morrow --param date=2024-01-23 --watch
      - name: Rebuild the workspace from the archive
        run: |
          docker compose run --rm morrow clone s3://morrow/archive rebuilt
          docker compose run --rm -T morrow -C rebuilt status --json |
            jq --exit-status '.champion == 1 and (.versions | length) == 2'
      - if: failure()
        run: docker compose logs
