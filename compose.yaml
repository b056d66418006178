# Untested: this file's syntax has been checked, but it has never been run. See docs/deployment.md.
#
#   docker compose up --build --wait coordinator
#   export TOWLINE_INVITE=$(docker compose exec -T coordinator towline invite --expires never)
#   docker compose up --build --detach

name: towline

services:
  coordinator:
    build:
      context: .
      target: coordinator
    environment:
      TOWLINE_PUBLIC_URL: coordinator
    healthcheck:
      test: [CMD, towline, status]
      interval: 10s
    ports:
      - 127.0.0.1:5000:5000
    volumes:
      - state:/state
    init: true
    restart: unless-stopped

  worker:
    build:
      context: .
      target: worker
    environment:
      TOWLINE_INVITE:
      TOWLINE_MODEL: ${TOWLINE_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      TOWLINE_STAGES: ${TOWLINE_STAGES:-2}
      HF_TOKEN:
    volumes:
      - models:/models
    deploy:
      replicas: ${TOWLINE_STAGES:-2}
    depends_on:
      - coordinator
    init: true
    restart: on-failure # so that a worker that was drained stays stopped
    stop_grace_period: 30s # it hands its work over for up to 20

volumes:
  state:
  models:
