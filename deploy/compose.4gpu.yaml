# Two workers of each role on four GPUs: docker compose -f deploy/compose.4gpu.yaml up --build
name: transom

include: [compose.yaml]

# By their aliases, the router and Prometheus find these beside the first two.
services:
  context-2:
    extends: { file: compose.yaml, service: context }
    command: [context, --device, "cuda:2"]
    networks: { default: { aliases: [context] } }
  generation-2:
    extends: { file: compose.yaml, service: generation }
    command: [generation, --device, "cuda:3"]
    networks: { default: { aliases: [generation] } }
