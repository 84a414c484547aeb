# Kimi K2.5 with its INT4 experts, on two machines with 8 H200s each.
# NOT YET RUN ON GPUS. It is sized by `transom plan --config deploy/recipes/kimi-k2.5.yaml`.
#
# Give all three the same TRANSOM_CLUSTER_TOKEN, and put the machines' names in the two URLs:
#   transom context --config deploy/recipes/kimi-k2.5.yaml
#   transom generation --config deploy/recipes/kimi-k2.5.yaml
#   transom router --config deploy/recipes/kimi-k2.5.yaml
model: moonshotai/Kimi-K2.5
device: cuda
tensor-parallel-size: 8
kv-cache-size: 40GiB # on each GPU, beside 71 GiB of weights
kv-cache-dtype: fp8 # every rank holds all of MLA's cache; this changes answers slightly

context:
  host: 0.0.0.0
  port: 8001

generation:
  host: 0.0.0.0
  port: 8002

router:
  context-url: http://context:8001
  generation-url: http://generation:8002
