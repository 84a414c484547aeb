# No GPU: docker compose -f deploy/compose.cpu.yaml up --build
# Use Docker Compose 2.26 or later: early releases ignore `!reset`, and would still ask for GPUs.
name: transom

services:
  router:
    extends: { file: compose.yaml, service: router }
    build: { target: cpu }
  context:
    extends: { file: compose.yaml, service: context }
    build: { target: cpu }
    command: [context, --device, cpu, --threads, "${THREADS:-1}"]
    deploy: !reset null
  generation:
    extends: { file: compose.yaml, service: generation }
    build: { target: cpu }
    command: [generation, --device, cpu, --threads, "${THREADS:-1}"]
    deploy: !reset null
  namespaces:
    extends: { file: compose.yaml, service: namespaces }
  valkey:
    extends: { file: compose.yaml, service: valkey }
  prometheus:
    extends: { file: compose.yaml, service: prometheus }
  grafana:
    extends: { file: compose.yaml, service: grafana }

volumes:
  cache:
  secrets:
  prometheus:
