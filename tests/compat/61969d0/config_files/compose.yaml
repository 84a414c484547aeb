model: some/model
# The options of the compose services. docs/running.md lists them all.
host: 0.0.0.0
cluster-token-file: /secrets/cluster-token

router:
  port: 8000
  # Each name stands for all containers that have it.
  context-url: http://context:8001
  generation-url: http://generation:8002

context:
  port: 8001

generation:
  port: 8002
