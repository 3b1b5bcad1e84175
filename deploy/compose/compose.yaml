# A router, Redis and two workers on one machine's CPUs. From this folder:
#   CROSSDOCK_API_KEY=... docker compose up --build
name: crossdock

x-worker: &worker
  build: {context: ../.., dockerfile: deploy/Dockerfile, target: worker-cpu}
  environment:
    HF_TOKEN: ${HF_TOKEN:-}
  volumes: [models:/data]
  restart: unless-stopped
  stop_grace_period: 70s
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"]
    start_period: 10m

services:
  router:
    build: {context: ../.., dockerfile: deploy/Dockerfile, target: router}
    environment:
      CROSSDOCK_REDIS: redis://redis:6379
      CROSSDOCK_API_KEY: ${CROSSDOCK_API_KEY:?choose the admin key}
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:50051:50051"]
    # The folder, since a mount of the file would not follow an editor that renames it.
    volumes: [./policy:/etc/crossdock:ro, router:/data]
    depends_on: [redis]
    restart: unless-stopped
    stop_grace_period: 70s
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8080/readyz')"]

  redis:
    image: redis:8
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    volumes: [redis:/data]
    restart: unless-stopped

  chat:
    <<: *worker
    command: [--model, "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]

  bulk:
    <<: *worker
    command: [--model, "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}", --framework, jax]

volumes:
  router:
  redis:
  models:
