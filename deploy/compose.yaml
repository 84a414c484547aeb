# Two GPUs: docker compose -f deploy/compose.yaml up --build
name: transom

x-transom: &transom
  build: { context: .., dockerfile: deploy/Dockerfile, target: cuda }
  restart: unless-stopped
  stop_grace_period: 40s
  environment: &environment
    TRANSOM_CONFIG: /etc/transom.yaml
    TRANSOM_MODEL: ${MODEL:-EleutherAI/gpt-neo-125m}
    HF_TOKEN:
  volumes:
    - ./transom.yaml:/etc/transom.yaml:ro
    - cache:/cache
    - secrets:/secrets

x-health: &health
  interval: 5s
  timeout: 5s
  start_period: 3h # the first start downloads the model

# For direct copies, UCX needs both workers in one PID and one IPC namespace, and each to see the other's GPU.
x-worker: &worker
  <<: *transom
  depends_on: [namespaces]
  pid: service:namespaces
  ipc: service:namespaces
  cap_add: [SYS_PTRACE]
  ulimits: { memlock: -1 }
  environment:
    <<: *environment
    UCX_NET_DEVICES: ${UCX_NET_DEVICES:-eth0}
    TRANSOM_KV_STORE:
  deploy:
    resources:
      reservations:
        devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

services:
  router:
    <<: *transom
    command: [router]
    init: true
    environment:
      <<: *environment
      TRANSOM_API_KEY:
    ports: ["${PUBLISH_ON:-127.0.0.1}:8000:8000"]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]

  context:
    <<: *worker
    command: [context, --device, "cuda:0"]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8001/health')"]

  generation:
    <<: *worker
    command: [generation, --device, "cuda:1"]
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8002/health')"]

  # It only holds the workers' namespaces. If a worker did, its death would take the other along.
  namespaces:
    image: busybox:1.37.0
    command: [sleep, "2147483647"]
    user: "10001"
    init: true
    ipc: shareable
    shm_size: 2gb
    network_mode: none
    restart: unless-stopped

  # A store for KV: TRANSOM_KV_STORE=valkey://valkey docker compose -f deploy/compose.yaml --profile store up
  valkey:
    image: valkey/valkey:9.1.0
    profiles: [store]
    restart: unless-stopped
    # volatile-ttl evicts what expires soonest, which is what was used longest ago, and retained KV last.
    command:
      - valkey-server
      - --maxmemory
      - ${STORE_SIZE:-8gb}
      - --maxmemory-policy
      - volatile-ttl
      - --save
      - ""
      - --protected-mode
      - "no"
      - --requirepass
      - ${STORE_PASSWORD:-}
    environment:
      REDISCLI_AUTH: ${STORE_PASSWORD:-}
    healthcheck:
      test: [CMD, valkey-cli, -e, ping]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/ready"]

  grafana:
    image: grafana/grafana:12.1.1
    restart: unless-stopped
    # Anyone who reaches it may look, and nobody can log in, so it has no password.
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/service.json
    ports: ["${PUBLISH_ON:-127.0.0.1}:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/dashboards:ro
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]

volumes:
  cache:
  secrets:
  prometheus:
